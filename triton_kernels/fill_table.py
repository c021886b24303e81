"""Fill many views in one launch, from a table on the device.

The table is int64. It starts with the first program of each view, in order, and goes on with one entry for each view:
its base, its ``Pattern``, its ``Rows``, and a size and stride for as many steps as the deepest view has.
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from .fill import fill_block
from .launch import Launch
from .records import Divisor, Pattern, Rows, Step
from .words import pointer, read_pattern

_SLOTS = 1024
_UNIT_STEP = Step(Divisor(1, 1, 0), 0)
_HEAD = tl.constexpr(12)
_PER_STEP = tl.constexpr(4)


@triton.jit
def _find_view(table: tl.tensor, views: tl.tensor, program: tl.tensor) -> tl.tensor:
    """The last view whose first program is not after this one."""
    found = tl.cast(0, tl.int64)
    beyond = tl.cast(views, tl.int64)
    while beyond - found > 1:
        middle = (found + beyond) >> 1
        started = tl.load(table + middle) <= program
        found = tl.where(started, middle, found)
        beyond = tl.where(started, beyond, middle)
    return found


@triton.jit
def _read_divisor(fields: tl.tensor) -> Divisor:
    return Divisor(tl.load(fields), tl.load(fields + 1), tl.load(fields + 2))


@triton.jit
def fill_table_kernel(
    table: tl.tensor, views: tl.tensor, RANK: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr
) -> None:
    """One program fills one block of slots of one view, so the work is balanced by bytes."""
    table = pointer(table, 8)
    program = tl.program_id(0).to(INDEX)
    view = _find_view(table, views, program)
    entry = table + views + view * (_HEAD + _PER_STEP * RANK)
    steps = ()  # type: tuple
    for d in tl.static_range(RANK):
        fields = entry + (_HEAD + _PER_STEP * d)
        steps = steps + (Step(_read_divisor(fields), tl.load(fields + 3)),)
    start, run, line = tl.load(entry + 5), tl.load(entry + 6), tl.load(entry + 7)
    rows = Rows(start, run, line, _read_divisor(entry + 8), tl.load(entry + 11), steps)
    low, high = read_pattern(tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4))
    fill_block(tl.load(entry), rows, program - tl.load(table + view), low, high, 16, True, BLOCK)


def fill_table_launch(views: Sequence[tuple[int, Pattern, Rows]]) -> tuple[Launch, list[int]]:
    """The launch and table for ``(base, pattern, rows)`` views, whose rows are ragged with 64-bit divisors.

    The one leading argument is the table's address.
    """
    rank = max(len(rows.steps) for _, _, rows in views)
    firsts, entries, programs = [], [], 0
    for base, pattern, rows in views:
        firsts.append(programs)
        programs += -(-rows.total // _SLOTS)
        entries += [base, *pattern, rows.start, rows.run, rows.line, *rows.slots, rows.total]
        for step in rows.steps + (_UNIT_STEP,) * (rank - len(rows.steps)):
            entries += [*step.size, step.stride]
    return Launch(fill_table_kernel, programs, len(views), 64, RANK=rank, BLOCK=_SLOTS), firsts + entries
