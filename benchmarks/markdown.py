"""What the reports share."""

from collections.abc import Iterable, Sequence
from typing import Any

COLOURS = {"ours": "#0b7285", "eager": "#adb5bd", "compiled": "#f08c00"}


def number(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def setup_of_models(results: dict[str, Any]) -> str:
    """The sentence that says where, and with which libraries, whole models ran."""
    versions = results["versions"]
    libraries = ", ".join(
        f"{name} {versions[name.lower()]}" for name in ("torch", "Triton", "diffusers") if name.lower() in versions
    )
    return f"Measured on one {results['card']} on {results['date']}, with {libraries} and `--jobs {results['jobs']}`."
