"""In-place operators that stay right on views inside ``torch.compile``.

The compiler rebuilds a written view from its base, and with dynamic shapes Inductor can lose the view's offset: zeroing
``x[3]`` then zeroes row 0. So it is never shown a written view. Each operator has a private twin that takes the bases,
with each view's place in them as plain integers, and rebuilds the views itself when it runs.

Where the bases cannot be found, or Inductor cannot pass them to an operator that writes, the fill becomes ``copy_``.

Decomposed exported programs name the twins, so their schemas and the encoding below must stay readable.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.autograd import view_base
from .._compat.compiler import FunctionalTensorMode, inductor_refuses, is_hidden_view, share_storage
from .._compat.dispatcher import OpOverload
from .._compat.exporters import is_exporting_to_onnx
from .._compat.tensors import negated_view
from .._core.arguments import tensors_in
from .._core.cache import cached
from .._core.storage import storage_view
from .declaration import Declaration, Linear, Operator, Role
from .dispatch import LIBRARY, register, written_tensors
from .elided import keep_copy


def add_twin(operator: Operator) -> None:
    """Register the twin of an in-place operator, and make functionalization call it for a view."""
    declaration = operator.declaration
    if declaration.by_copies is None:
        raise TypeError(f"the declaration of fillops::{operator.name} is in place, and lacks by_copies")
    kernel, by_copies = operator.on_arguments(declaration.kernel), operator.on_arguments(declaration.by_copies)
    written, comma, others = operator.schema.removesuffix(") -> ()").partition("(")[2].partition(",")
    is_list = "[]" in written

    def on_bases(bases: list[Tensor], places: list[int], kinds: str, *args: object) -> None:
        views = _rebuild(bases, places, kinds)
        kernel(views if is_list else views[0], *args)

    def through_views(bases: list[Tensor], places: list[int], kinds: str, *args: object) -> None:
        if is_exporting_to_onnx():
            raise NotImplementedError(
                f"ONNX has no strides, by which run_decompositions has described a view for fillops::{operator.name}: "
                "export the model, or the program from before that call"
            )
        views = [view.of(bases[view.base]) for view in _decode([base.dim() for base in bases], places, kinds)[1]]
        operator.op(views if is_list else views[0], *args)

    roles = {name: role for name, role in declaration.roles.items() if role is not Role.WRITTEN}
    twin = register(
        f"_on_bases_{operator.name}(Tensor(a!)[] bases, SymInt[] places, str kinds{comma}{others}) -> ()",
        Declaration(
            roles={"bases": Role.WRITTEN, **roles},
            kernel=on_bases,
            fake=lambda *args: None,
            decomposition=through_views,
            derivative=Linear(gradients=None, batching=None),
        ),
    )

    def functionalize(
        mode: FunctionalTensorMode, func: OpOverload, types: Sequence[type], args: Any, kwargs: dict[str, object]
    ) -> object:
        tensors = written_tensors(args[0])
        bases = list({id(base): base for base in map(_base_of, tensors)}.values())
        hidden = any(map(is_hidden_view, bases)) or share_storage(bases)
        if hidden or not all(map(_inductor_takes, tensors_in([bases, *args[1:]]))):
            with mode:
                return by_copies(*args)
        for base in bases:
            keep_copy(base, mode)
        if any(view_base(tensor) is not None for tensor in tensors):
            func, args = twin.op, (bases, *_describe(tensors, bases), *args[1:])
        return mode.__torch_dispatch__(func, types, args, kwargs)

    torch.library.register_torch_dispatch(operator.op, FunctionalTensorMode, functionalize, lib=LIBRARY)


def _base_of(tensor: Tensor) -> Tensor:
    base = view_base(tensor)
    return tensor if base is None else base


def _inductor_takes(tensor: Tensor) -> bool:
    """Inductor fails on a writing operator if it has no code for the dtype of an argument, as for some float8."""
    is_float8 = tensor.is_floating_point() and tensor.itemsize == 1
    return not (tensor.is_meta or tensor.is_complex() or (is_float8 and inductor_refuses(tensor)))


def _describe(views: Sequence[Tensor], bases: Sequence[Tensor]) -> tuple[list[int | torch.SymInt], str]:
    """The ``places`` and ``kinds`` of the views.

    ``places`` holds the strides of each base, then for each view the number of its base, its rank, its distance in
    bytes from the base's first element, its sizes and its strides. ``kinds`` holds each view's dtype and lazy flags.
    """
    numbers = {id(base): number for number, base in enumerate(bases)}
    places: list[int | torch.SymInt] = [stride for base in bases for stride in base.stride()]
    kinds = []
    for view in views:
        base = _base_of(view)
        distance = view.storage_offset() * view.itemsize - base.storage_offset() * base.itemsize
        places += [numbers[id(base)], view.dim(), distance, *view.shape, *view.stride()]
        kinds.append(str(view.dtype).removeprefix("torch.") + " conj" * view.is_conj() + " neg" * view.is_neg())
    return places, ",".join(kinds)


def _rebuild(bases: Sequence[Tensor], places: Sequence[int], kinds: str) -> list[Tensor]:
    strides, views = _decoded(tuple(map(Tensor.dim, bases)), tuple(places), kinds)
    for base, traced in zip(bases, strides, strict=True):
        steps = base.stride()
        differ = steps != traced and any(n > 1 and a != b for n, a, b in zip(base.shape, steps, traced, strict=True))
        if differ and base.numel():
            raise RuntimeError(f"this graph writes to a view of a tensor with strides {traced}, got {steps}")
    return [view.of(bases[view.base]) for view in views]


class _View(NamedTuple):
    base: int
    distance: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    flags: list[str]

    def of(self, base: Tensor) -> Tensor:
        offset = (int(base.storage_offset()) * base.itemsize + self.distance) // self.dtype.itemsize
        if self.dtype is base.dtype and not (self.flags or base.is_conj() or base.is_neg()):
            return base.as_strided(self.shape, self.strides, offset)  # In half the time.
        view = storage_view(base, self.dtype, self.shape, self.strides, offset)
        view = view.conj() if "conj" in self.flags else view
        return negated_view(view) if "neg" in self.flags else view


def _decode(ranks: Sequence[int], places: Sequence[int], kinds: str) -> tuple[list[tuple[int, ...]], list[_View]]:
    """The inverse of ``_describe``: the strides of each base, and the views."""
    fields, views = iter(places), []
    of_bases = [tuple(itertools.islice(fields, rank)) for rank in ranks]
    for kind in kinds.split(","):
        dtype_name, *flags = kind.split()
        number, rank, distance = itertools.islice(fields, 3)
        shape, strides = tuple(itertools.islice(fields, rank)), tuple(itertools.islice(fields, rank))
        views.append(_View(number, distance, shape, strides, getattr(torch, dtype_name), flags))
    return of_bases, views


_decoded = cached()(_decode)
