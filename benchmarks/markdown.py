"""What the reports share."""

from collections.abc import Iterable, Sequence
from typing import Any

Row = dict[str, Any]

COLOURS = {"ours": "#0b7285", "eager": "#adb5bd", "compiled": "#f08c00"}


def number(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def figure(row: Row, contender: str, name: str, unit: float = 1) -> float | None:
    """None if that contender did not run."""
    return row[contender][name] / unit if name in row.get(contender, {}) else None


def ratio(row: Row, name: str, first: str, second: str) -> float | None:
    above, below = figure(row, first, name), figure(row, second, name)
    return above / below if above is not None and below else None


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def setup_of_models(results: dict[str, Any]) -> str:
    """The sentence that says where, and with which libraries, whole models ran."""
    versions = results["versions"]
    libraries = ", ".join(
        f"{name} {versions[name.lower()]}" for name in ("torch", "Triton", "diffusers") if name.lower() in versions
    )
    return f"Measured on one {results['card']} on {results['date']}, with {libraries} and `--jobs {results['jobs']}`."
