"""Time the first use of each combination of fused steps on a GPU, which compiles its kernels."""

import argparse
from collections.abc import Sequence

import torch

import torch_fillops as fo

from . import timing
from .case import Workload
from .norm_cases import operands_of, our_norm
from .run import select
from .saving import describe_setup
from .turns import Turn, add_jobs_option, empty_caches, in_turns


def measure(workload: Workload, turn: Turn) -> tuple[str, float, float]:
    """For a new process: the case's name, and the seconds of its first forward and its first backward pass."""
    with empty_caches():
        x, given = operands_of(workload, torch.device("cuda"))
        inputs = [tensor.requires_grad_() for tensor in (x, *given.values())]
        norm, results = our_norm(workload["args"], x), []
        # Triton and autograd start once in a process, whatever it runs.
        padded = fo.pad(torch.ones(2, device="cuda", requires_grad=True), (1, 1))
        padded.backward(padded)
        with turn:
            forward = timing.seconds(lambda: results.append(norm(x, given)))
            return workload["name"], forward, timing.seconds(lambda: torch.autograd.grad(results, inputs, results))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_use", description=__doc__)
    add_jobs_option(parser)
    jobs = parser.parse_args(argv).jobs
    print(describe_setup(parser))
    for name, forward, backward in in_turns(measure, select([], ["steps_backward"]), jobs, fresh=True):
        print(f"{name:32} forward {forward:.2f} s, backward {backward:.2f} s", flush=True)


if __name__ == "__main__":
    main()
