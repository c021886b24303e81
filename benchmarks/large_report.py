"""The tables for the JSON of ``benchmarks.strips`` and of ``benchmarks.bands``."""

from typing import Any

from .markdown import Row, figure, number, ratio, setup_of_models, table

LINK_BYTES_PER_S, COLLECTIVE_S = 300e9, 30e-6
"""The link of the estimates: what one rank can send, and what each collective takes beyond that."""


def strips(results: dict[str, Any]) -> str:
    rows = results["strips"].values()
    memory = table(
        ["Decode", "Stock, GiB", "`optimize`, GiB", "Tiles, GiB", "Strips, GiB", "Of stock's"],
        (
            [
                row["title"],
                *(
                    number(figure(row, name, "peak_bytes", 2**30), 2)
                    for name in ("stock", "optimize", "tiles", "strips")
                ),
                f"{share:.0%}" if (share := ratio(row, "peak_bytes", "strips", "stock")) else "",
            ]
            for row in rows
        ),
    )
    times = ["Stock, ms", "Tiles, ms", "`optimize`, ms", "Strips, ms", "Over `optimize`", "In GPU time"]
    speed = table(
        ["Decode", *times, "Error of strips", "Error of tiles"],
        (
            [
                row["title"],
                *(number(figure(row, name, "ms"), 0) for name in ("stock", "tiles", "optimize", "strips")),
                *(number(ratio(row, name, "strips", "optimize"), 2) for name in ("ms", "busy_ms")),
                *(number(ratio(row, "error", name, "stock"), 2) for name in ("strips", "tiles")),
            ]
            for row in rows
        ),
    )
    return f"{setup_of_models(results)}\n\n{memory}\n\n{speed}"


def bands(results: dict[str, Any]) -> str:
    rows = results["bands"].values()
    sent = ["Borders and partials", "Keys and values, MB", "Result, MB"]
    measured = table(
        ["Decode", "One rank alone, GiB", "Each of four, GiB", "Share", *sent, "Distance"], map(_of_four_ranks, rows)
    )
    gains = ["Estimated speed-up", "In GPU time"]
    estimated = table(
        ["Decode", "Ranks", "One rank alone, ms", "A band, ms", "GPU busy, ms", "Collectives", "Sent, MB", *gains],
        (_of_band(row, count, band) for row in rows for count, band in row["bands"].items()),
    )
    return f"{setup_of_models(results)}\n\n{measured}\n\n{estimated}"


def _of_four_ranks(row: Row) -> list[str]:
    alone, each, sent = row["alone"]["peak_bytes"], row["peak_bytes"], dict(row["sent"])
    large = [number(sent.pop(purpose, 0) / 1e6, 0) for purpose in ("keys and values", "gathers")]
    shares = f"{each / alone:.0%}", f"{sum(sent.values()) / row['activation_bytes']:.2%}"
    return [row["title"], number(alone / 2**30, 2), number(each / 2**30, 2), *shares, *large, f"{row['distance']:.3f}"]


def _of_band(row: Row, count: str, band: Row) -> list[str]:
    link_ms = 1e3 * (band["sent"] / LINK_BYTES_PER_S + band["collectives"] * COLLECTIVE_S)
    times = (number(ms, 0) for ms in (row["alone"]["ms"], band["ms"], band["busy_ms"]))
    gains = (number(row["alone"][name] / (band[name] + link_ms), 1) for name in ("ms", "busy_ms"))
    return [row["title"], count, *times, str(band["collectives"]), number(band["sent"] / 1e6, 0), *gains]
