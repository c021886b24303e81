"""The files of results: the set-up that each states, and how a run writes or updates one."""

import argparse
import contextlib
import datetime
import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

import torch

import torch_fillops as fo


def add_output_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, default=Path("results.json"), help="default: %(default)s")


def add_update_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--update", action="store_true", help="keep the other cases of an output from the same set-up")


def describe_setup(parser: argparse.ArgumentParser, *libraries: str) -> dict[str, Any]:
    """With the versions of any of these ``libraries`` that are installed. It ends the program without a GPU."""
    if not torch.cuda.is_available() or fo.backend(torch.empty(0, device="cuda")) != "triton":
        parser.error("timing needs a GPU and Triton, with TRITON_INTERPRET unset")
    versions = {
        "torch_fillops": fo.__version__,
        "torch": torch.__version__,
        "triton": importlib.metadata.version("triton"),
        "python": platform.python_version(),
    }
    for library in libraries:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return {"card": torch.cuda.get_device_name(), "date": datetime.date.today().isoformat(), "versions": versions}


def kept(parser: argparse.ArgumentParser, options: argparse.Namespace, setup: dict[str, Any]) -> dict[str, Any]:
    """With ``--update``, the results that the output file holds."""
    if not (options.update and options.output.exists()):
        return {}
    earlier = json.loads(options.output.read_text())
    if any(earlier[key] != setup[key] for key in ("card", "versions")):
        parser.error(f"{options.output} is from another card or other versions: leave out --update")
    return earlier


def save(results: dict[str, Any], path: Path) -> None:
    """Benchmarks call it after each case, so that an interrupted run keeps what it has."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")
