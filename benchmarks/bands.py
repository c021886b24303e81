"""Measure large decodes in bands, on one GPU.

Four ranks share the card through gloo, which gives their memory, their traffic and their result. Then one rank of two,
four and eight runs alone, with collectives that do nothing, which gives the time of its band.
"""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import torch_fillops as fo

from . import timing
from .accuracy import relative_error
from .model_cases import LARGE_CASES, ModelCase
from .saving import add_output_option, describe_setup, save
from .turns import Turn, add_jobs_option, in_turns

SHARING, TIMED = 4, (2, 4, 8)
_NAMES = "kl_1024", "kl_4096", "wan", "cogvideox"


def _rank(rank: int, folder: str, names: Sequence[str]) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=SHARING)
    for name in names:
        (model, x, _), case = LARGE_CASES[name].prepared(), LARGE_CASES[name]
        fo.optimize(model, mesh=_mesh())
        report = fo.explain(case.call, model, x)
        row = {"sent": report.sent, "result": report.result.cpu()}
        del report
        row["peak_bytes"] = timing.peak_bytes(functools.partial(case.call, model, x))
        torch.save(row, f"{folder}/{name}-{rank}")
        print(f"Rank {rank} of {SHARING} has decoded {name}", flush=True)
        torch.cuda.empty_cache()
    dist.destroy_process_group()


def _mesh() -> DeviceMesh:
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, "cuda")


def measure(name: str, folder: str, turn: Turn) -> dict[str, Any]:
    (model, x, _), case = LARGE_CASES[name].prepared(), LARGE_CASES[name]
    ranks = [torch.load(f"{folder}/{name}-{rank}", weights_only=False) for rank in range(SHARING)]
    call, bands = functools.partial(case.call, model, x), dict[int, dict[str, float]]()
    row = {
        "name": name,
        "title": case.title,
        "activation_bytes": _activation_bytes(case),
        "peak_bytes": max(rank["peak_bytes"] for rank in ranks),
        "sent": dict(sum((rank["sent"] for rank in ranks[1:]), ranks[0]["sent"])),
        "ranks_agree": all(torch.equal(rank["result"], ranks[0]["result"]) for rank in ranks),
    }
    for count in _as_one_of(model, TIMED):
        report = fo.explain(call)
        bands[count] = {"sent": report.sent.total(), "collectives": report.collectives.total()}
    fo.optimize(model)
    row["distance"] = relative_error(ranks[0]["result"], call().cpu())
    bands[1] = {"peak_bytes": timing.peak_bytes(call)}
    torch.cuda.empty_cache()
    with turn:  # The profiler comes last, since it slows later launches.
        for figure, clock in (("ms", _median_seconds), ("busy_ms", timing.busy_seconds)):
            for count in _as_one_of(model, (1, *TIMED)):
                bands[count][figure] = round(1e3 * clock(call), 2)
        torch.cuda.empty_cache()
    return row | {"alone": bands.pop(1), "bands": bands}


def _as_one_of(model: nn.Module, counts: Sequence[int]) -> Iterator[int]:
    """Make the model a middle rank of so many in turn, with collectives that do nothing."""
    for count in counts:
        dist.init_process_group("fake", store=FakeStore(), rank=count // 2, world_size=count)
        fo.optimize(model, mesh=_mesh(), always=True)
        yield count
        dist.destroy_process_group()


def _median_seconds(call: Callable[[], Any]) -> float:
    warm = min(timing.seconds(call) for _ in range(2))
    return statistics.median(timing.seconds(call) for _ in range(min(max(int(0.5 / warm), 3), 9)))


def _activation_bytes(case: ModelCase) -> int:
    """What all the convolutions of the stock model give."""
    with torch.device("meta"):
        model, found = nn.Module.to(case.build(), torch.bfloat16), []
    for module in model.modules():
        if isinstance(module, (nn.Conv2d, nn.Conv3d)):
            module.register_forward_hook(lambda module, args, result: found.append(result.nbytes))
    case.call(model, torch.empty(case.shape, dtype=torch.bfloat16, device="meta"))
    return sum(found)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bands", description=__doc__)
    parser.add_argument("--name", nargs="+", choices=LARGE_CASES, default=_NAMES, help="run these decodes")
    add_jobs_option(parser)
    add_output_option(parser)
    options = parser.parse_args(argv)
    results: dict[str, Any] = describe_setup(parser, "diffusers") | {"jobs": options.jobs, "bands": {}}
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (folder, options.name), SHARING)
        for row in in_turns(functools.partial(measure, folder=folder), options.name, options.jobs, fresh=True):
            print(row, flush=True)
            results["bands"][row.pop("name")] = row
            save(results, options.output)


if __name__ == "__main__":
    main()
