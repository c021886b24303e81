"""``FillPlan`` and ``BlockPlan``: lists that are checked and turned into tables once, and run many times."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .._compat.autograd import advance_versions, any_requires_grad, is_transformed
from .._compat.compiler import outside_graphs
from .._core.arguments import Scalar, Value, as_int, as_value, check_tensor
from .._core.backend import HAS_TRITON, uses_kernels
from .._core.cache import Recent, memory_guard
from .._core.indices import Checked, Numbers, Regions, as_dim, as_ids, as_part
from .._core.storage import check_storages, check_strided, check_writable
from .._core.values import check_value, stored_element, value_pattern
from .._library.autograd import has_tangent, refuse_gradients, refuse_tangents
from ..kernels.common.records import Pattern, Select
from .fallback import fill_fallback, fill_part_fallback, host_copy
from .lists import as_list, check_no_mixed_meta

if HAS_TRITON:
    from .table import Fill, Tables


class _Step(NamedTuple):
    """One fill of a plan. Pickles hold these fields, and the attributes of ``_Plan``."""

    tensor: Tensor
    value: Scalar
    regions: Checked | None
    dim: int | None


class _Built(NamedTuple):
    tables: "Tables | None"
    plain: list[_Step]
    """The steps on devices where the kernels do not run."""
    inference: Tensor | None
    """One of the tensors that only inference mode may write."""


class _Plan:
    def __init__(self, select: Select) -> None:
        self._select = select
        self._steps: list[_Step] = []
        self._written: list[Tensor] = []
        self._watched: list[Tensor] = []
        """All the tensors whose addresses a table holds. It is gathered again whenever ``_last`` is None."""
        self._recent: Recent[_Built] = Recent()
        self._last: _Built | None = None

    def __getstate__(self) -> dict[str, object]:
        """A copy has other tensors, so it must not inherit their addresses."""
        return {**vars(self), "_recent": Recent(), "_last": None}

    def _add(self, tensor: Tensor, value: Value, regions: Regions | None, dim: int | None) -> None:
        converted = as_value(value)
        for given in (tensor, converted, regions):
            if isinstance(given, Tensor):
                _check_plannable(given)
        if isinstance(converted, Tensor) and converted.is_cpu and not tensor.is_cpu:
            converted = converted.clone()
        step = self._checked(_Step(tensor, converted, regions, dim))  # type: ignore[arg-type]
        self._steps.append(step._replace(dim=dim))
        self._written.append(tensor)
        self._recent, self._last = Recent(), None

    def _checked(self, step: _Step) -> _Step:
        """Check a step against its tensor as it is now, and count its dim from the front."""
        tensor, value, regions, dim = step
        check_value(value, tensor)
        if not isinstance(value, Tensor):
            value_pattern(value, tensor)
        if regions is None:
            return _Step(tensor, value, None, as_dim(self._select, tensor, dim))
        return _Step(tensor, value, *as_part(Select.REGIONS, tensor, regions, dim))

    def _ready(self, check: bool) -> _Built:
        """The build for this run. Whatever can go wrong does so here, before any write."""
        built = self._last
        if built is None:
            used = {id(part): part for step in self._steps for part in step if isinstance(part, Tensor)}
            self._watched = [tensor for tensor in used.values() if not _has_no_data(tensor)]
        watched = self._watched
        if torch.is_grad_enabled() and any_requires_grad(watched):
            refuse_gradients()
        if has_tangent(watched):
            refuse_tangents()
        if built is None or check:
            self._last = None  # Should this raise, not even an unchecked run may use the old addresses.
            built = self._recent.find(watched) or self._recent.add(memory_guard(watched), self._build())
            self._last = built
        if built.inference is not None:
            check_writable(built.inference)
        return built

    def _build(self) -> _Built:
        check_no_mixed_meta(self._written)
        for tensor in self._watched:
            check_storages(tensor)
        steps = [self._checked(step) for step in self._steps if not _has_no_data(step.tensor)]
        fills = [Fill(t, _table_value(value, t), regions, dim) for t, value, regions, dim in steps if uses_kernels(t)]
        return _Built(
            Tables(fills, blocks=self._select == Select.BLOCKS, lasting=True) if fills else None,
            [step for step in steps if not uses_kernels(step.tensor)],
            next((step.tensor for step in steps if step.tensor.is_inference()), None),
        )

    def _run_plain(self, steps: list[_Step], ids: Checked | None) -> None:
        """Read every value and index before the first write, as a launch does."""
        elements = [stored_element(step.value, step.tensor).clone() for step in steps]
        indices = [step.regions if ids is None else ids for step in steps]
        numbers = [None if given is None else host_copy(given) for given in indices]
        for step, element, read in zip(steps, elements, numbers, strict=True):
            if read is None:
                fill_fallback(step.tensor, element)
            else:
                fill_part_fallback(self._select, step.tensor, read, element, step.dim)


class FillPlan(_Plan):
    """Fills of whole tensors and of regions, run together in one launch for each device.

    The plan keeps its tensors alive. Where entries overlap, the later one wins. Values and regions that are tensors on
    the device are read again at every run, and at every replay of a CUDA graph that captured one.

    >>> counts, scores = torch.ones(3, dtype=torch.int64), torch.ones(4)
    >>> plan = FillPlan()
    >>> plan.add(counts)
    >>> plan.add(scores, -torch.inf, regions=[(1, 3)])
    >>> plan.run()
    >>> counts, scores
    (tensor([0, 0, 0]), tensor([1., -inf, -inf, 1.]))
    """

    def __init__(self) -> None:
        super().__init__(Select.REGIONS)

    def add(self, input: Tensor, value: Value = 0, *, regions: Regions | None = None, dim: int | None = None) -> None:
        """Add ``fill_(input, value)`` or, given ``regions``, ``fill_regions_(input, regions, value, dim=dim)``."""
        check_tensor(input)
        self._add(input, value, regions, dim)

    @outside_graphs
    def run(self, *, check: bool = True) -> None:
        """Do all the fills.

        If a tensor has moved or changed its layout, the plan is rebuilt, and if its storage no longer holds it, this
        raises. ``check=False`` skips that test: the caller then keeps every tensor where it was at the last run.
        """
        tables, plain, _ = self._ready(check)
        if tables is not None:
            tables.run()
        if plain:
            self._run_plain(plain, None)
        advance_versions(self._written)


class BlockPlan(_Plan):
    """``fill_blocks_`` on the same tensors again and again, such as a paged cache over all layers.

    The plan keeps its tensors alive. A CUDA graph that captured a run reads the tensor of ids at every replay.

    >>> keys, values = torch.ones(3, 2), torch.ones(3, dtype=torch.int8)
    >>> plan = BlockPlan([keys, values])
    >>> plan.run(torch.tensor([2, -1]))
    >>> keys[:, 0], values
    (tensor([1., 1., 0.]), tensor([1, 1, 0], dtype=torch.int8))
    """

    def __init__(self, tensors: Tensor | Iterable[Tensor], value: Value = 0, *, dim: int = 0) -> None:
        super().__init__(Select.BLOCKS)
        self._dim, converted = as_int(dim, "dim"), as_value(value)
        for tensor in [tensors] if isinstance(tensors, Tensor) else as_list(tensors):
            self._add(tensor, converted, None, self._dim)

    @outside_graphs
    def run(self, ids: Numbers, *, check: bool = True) -> None:
        """Fill the blocks of ``ids``, which are as in ``fill_blocks_``. ``check`` is as in ``FillPlan.run``."""
        tables, plain, _ = self._ready(check)
        if tables is not None and not plain:
            tables.run(tables.as_ids(ids, self._written))
        elif self._written:
            checked = as_ids(ids, self._written, self._dim)
            if tables is not None:
                tables.run(checked)
            self._run_plain(plain, checked)
        advance_versions(self._written)


def _check_plannable(tensor: Tensor) -> None:
    check_strided(tensor)
    if is_transformed(tensor):
        raise TypeError("a plan cannot hold a tensor of a function that torch.func transforms: use fill_")
    if tensor.is_nested or not (_has_no_data(tensor) or type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__):
        raise TypeError(f"a plan needs dense tensors with a storage of their own, got a {type(tensor).__name__}")


def _has_no_data(tensor: Tensor) -> bool:
    """Meta and fake tensors."""
    return tensor.untyped_storage().device.type == "meta"


def _table_value(value: Scalar, like: Tensor) -> Pattern | Tensor:
    """A value on the host is read now, and one on the device at every run."""
    if isinstance(value, Tensor) and (like.is_cpu or not value.is_cpu):
        return value
    return value_pattern(value, like)[0]
