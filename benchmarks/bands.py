"""Measure large decodes in bands, on one GPU.

Four ranks share the card through gloo, which gives their memory, their traffic and their result. Then one rank of two,
four and eight runs alone, with collectives that do nothing, which gives the time of its band.
"""

import argparse
import copy
import functools
import json
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import torch_fillops as fo

from . import timing
from .model_cases import LARGE_CASES, ModelCase
from .models import relative_error, setup_with_diffusers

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


def measure(name: str, folder: str) -> dict[str, Any]:
    (stock, x, _), case = LARGE_CASES[name].prepared(), LARGE_CASES[name]
    ranks = [torch.load(f"{folder}/{name}-{rank}", weights_only=False) for rank in range(SHARING)]
    fo.optimize(model := copy.deepcopy(stock))
    call = functools.partial(case.call, model, x)
    row = {
        "title": case.title,
        "activation_bytes": _activation_bytes(case),
        "alone": _times(call) | {"peak_bytes": timing.peak_bytes(call)},
        "peak_bytes": max(rank["peak_bytes"] for rank in ranks),
        "sent": dict(sum((rank["sent"] for rank in ranks[1:]), ranks[0]["sent"])),
        "distance": float(f"{relative_error(ranks[0]['result'], call().cpu()):.4g}"),
        "ranks_agree": all(torch.equal(rank["result"], ranks[0]["result"]) for rank in ranks),
        "bands": {},
    }
    for count in TIMED:
        dist.init_process_group("fake", store=FakeStore(), rank=count // 2, world_size=count)
        fo.optimize(model, mesh=_mesh())
        report = fo.explain(call)
        row["bands"][count] = _times(call) | {"sent": report.sent.total(), "collectives": report.collectives.total()}
        dist.destroy_process_group()
    torch.cuda.empty_cache()
    return row


def _times(call: Callable[[], Any]) -> dict[str, float]:
    warm = min(timing.seconds(call) for _ in range(2))
    seconds = statistics.median(timing.seconds(call) for _ in range(min(max(int(0.5 / warm), 1), 9)))
    return {"ms": round(1e3 * seconds, 2), "busy_ms": round(1e3 * timing.busy_seconds(call), 2)}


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
    parser.add_argument("--output", type=Path, default=Path("results.json"), help="default: %(default)s")
    options = parser.parse_args(argv)
    results: dict[str, Any] = setup_with_diffusers(parser) | {"bands": {}}
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (folder, options.name), SHARING)
        for name in options.name:
            results["bands"][name] = measure(name, folder)
            print(results["bands"][name], flush=True)
            options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
