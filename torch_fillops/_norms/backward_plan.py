"""The launches of a norm's backward pass for one layout of its tensors, and the run that allocates for them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._compat.tensors import empty_on
from .._core.backend import HAS_TRITON
from ..kernels.norm.backward_records import Slot
from .call import TABLE_ROWS
from .layouts import Reaches, table_addresses
from .reduction import Reduction

if HAS_TRITON:
    from ..kernels.common.launch import Launch

_ACT_ARG, _RESIDUAL, _MEAN = int(Slot.ACT_ARG), int(Slot.RESIDUAL), int(Slot.MEAN)  # An enum is slow to look up.


class BackwardPlan(NamedTuple):
    gradients: tuple[tuple[Slot, tuple[int, ...], tuple[int, ...], torch.dtype], ...]
    """The slot, shape, strides and dtype of each."""
    reaches: Reaches
    dtype: torch.dtype
    """That of the workspace."""
    total: int
    eps: int
    act_number: int
    reduction: Reduction | None = None
    """It computes the statistics again, where the forward pass kept no table."""
    first: "Launch | None" = None
    """The first pass, or both."""
    totals: "tuple[Launch, ...]" = ()
    second: "Launch | None" = None
    reads_residual: bool = False
    """Whether the second pass reads the residual's gradient, in place of the result's gradient and the residual."""
    workspace: int = 0
    planes: int = 0
    """The numbers in the workspace, and those before its planes."""
    kept: tuple[tuple[Slot, int], ...] = ()
    """The slots that are in the workspace for every launch, and where they begin."""
    staged: tuple[tuple[Slot, int], ...] = ()
    """Those that are there only for the first pass."""

    def run(self, device: int, addresses: Sequence[int], spare: Tensor | None = None) -> list[Tensor]:
        """``addresses`` are those of the operands, the gradient and the table. Any ``spare`` is the first result."""
        gradients, _, dtype, total, eps, act_number, reduction, first, totals, second, reads_residual = self[:11]
        *at, grad, table = addresses
        at[_ACT_ARG] = at[_ACT_ARG] or act_number
        if reduction:
            table = (_computed := empty_on(device, (TABLE_ROWS, total), (total, 1), dtype)).data_ptr()
            reduction.run_alone(device, at[0], at[Slot.INPUT_BIAS], table_addresses(table, total, dtype), eps)
        if table:
            at[_MEAN:] = table_addresses(table, total, dtype)
        results, into, scratch = [], [0] * len(at), 0
        for slot, shape, strides, of_dtype in gradients:
            results.append(result := empty_on(device, shape, strides, of_dtype) if slot or spare is None else spare)
            into[slot] = result.data_ptr()
        written = into
        if self.workspace:
            scratch = (_workspace := empty_on(device, (self.workspace,), (1,), dtype)).data_ptr()
            for slot, start in self.kept:
                into[slot] = scratch + start * dtype.itemsize
            written = into.copy()
            for slot, start in self.staged:
                written[slot] = scratch + start * dtype.itemsize
        if first is not None:
            first[device](*written, *at, grad, eps, scratch + self.planes * dtype.itemsize)
        for launch in totals:
            launch[device](*into, scratch)
        if second is not None:
            second[device](*into, *at, into[_RESIDUAL] if reads_residual else grad, eps)
        return results
