"""Writing a value a strip at a time, into new memory or over a tensor that it reads."""

from collections import deque

from torch import Tensor

from ..._compat.subclasses import storage_id
from ...geometry.rows import overlap, strips_of
from ...kernels.common.records import ceil_div
from .. import sizes
from ..convolutions.filters import sharing_filters
from ..values.base import Computed, Memory, Value, channels_last_strides, copied, count_pass, pending
from ..values.chains import Chain
from ..views import same_layout
from .rows import cut

_USUAL_COUNT = 5
"""The input and the results of a strip then add about half a tensor to the peak. More would mostly cost the host."""
_MOST_BYTES = 2**30
"""No convolution then reaches 2^31 elements, and so none has to run in parts."""


def strip_count(nbytes: int, largest: int) -> int:
    """For a step of this size. The ``largest`` one so far sets the peak, so no other needs smaller strips."""
    if not sizes.LEAST_STRIP_BYTES:
        return _USUAL_COUNT
    wanted = min(nbytes // sizes.LEAST_STRIP_BYTES, round(_USUAL_COUNT * nbytes / largest))
    return max(wanted, ceil_div(nbytes, _MOST_BYTES))


@sharing_filters()
def write_strips(value: Value, out: Tensor, dim: int, first: int, count: int, spent: Value | None) -> None:
    """``out`` is for the rows from ``first`` on. It is new, or holds the same rows of the ``spent`` leaf of the value.

    A strip is then held back until no later one needs the rows that it replaces.
    """
    strips = strips_of(range(first, first + out.shape[dim]), count)
    cuts = deque(cut(value, dim, rows) for rows in strips)
    needed = [[read.rows for read in reads if read.source is spent and read.dim == dim] for _, reads in cuts]
    held: dict[range, Value] = {}
    for at, rows in enumerate(strips):
        if len(strips) > 1:
            count_pass("strip")
        held[rows] = cuts.popleft()[0]
        if spent:
            held[rows] = _apart_from(held[rows], out.narrow(dim, rows.start - first, len(rows)))
        for ready in [
            own for own in held if not any(overlap(own, read) for later in needed[at + 1 :] for read in later)
        ]:
            held.pop(ready).write(out.narrow(dim, ready.start - first, len(ready)), Memory())


def _apart_from(strip: Value, out: Tensor) -> Value:
    """The strip, once it reads nothing more of the storage of ``out``, unless a kernel does so in place."""

    def shares(value: Value | None) -> bool:
        return value is not None and storage_id(value.read()) == storage_id(out)

    def is_out(value: Value) -> bool:
        tensor = value.read()
        begins_alike = tensor.shape == out.shape and tensor.storage_offset() == out.storage_offset()
        return begins_alike and same_layout(out.shape, tensor.stride(), out.stride())

    if chain := pending(strip, Chain):
        in_place = chain.inputs.source, chain.inputs.residual
        others = chain.inputs._replace(source=None, residual=None)  # type: ignore[arg-type]
        if all(is_out(value) for value in in_place if value and shares(value)) and not any(map(shares, others)):
            return strip
    return Computed(copied(strip.read(), channels_last_strides(strip.shape))) if shares(strip) else strip
