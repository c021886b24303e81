"""What the reports share."""

from collections.abc import Iterable, Sequence

COLOURS = {"ours": "#0b7285", "eager": "#adb5bd", "compiled": "#f08c00"}


def number(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
