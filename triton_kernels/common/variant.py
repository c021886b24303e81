"""A kernel with all that is compiled into it, and the split of a layout into that and its run-time numbers.

``kernel[grid]`` inspects every argument at every call, and compiles anew when an integer becomes 1 or a multiple of
16. Here the signature is stated instead, so a new size or value never compiles.
"""

import functools
import struct
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource

from .internals import current_target
from .records import Constant, Rule

_COMPILED_IN = (Rule, Constant)
_SCRATCH_POINTERS = "16x"
"""Triton gives every kernel two more parameters, which are null unless it asks for scratch memory."""

_variants: dict[Hashable, "Variant"] = {}
"""None is ever dropped, since a CUDA graph may hold its kernel. Sizes are no part of one, so they are few."""


@dataclass(frozen=True, eq=False)
class Variant:
    """What one compiled kernel serves.

    The kernel's parameters are the leading ones, then the layout, then ``constants`` in their order. The last of those
    is ``INDEX``: the integer type of the layout's numbers. A leading parameter is an int64, or a named tuple of them
    if it is annotated as one. A launch passes all those integers flat.
    """

    kernel: Any
    form: Any
    """The layout, with the type ``int`` in place of each number."""
    index_bits: int
    warps: int
    registers: int | None
    constants: Mapping[str, Any]

    @functools.cached_property
    def _leading_form(self) -> tuple[Any, ...]:
        """The parameters before the layout, with the type ``int`` in place of each integer."""
        kinds = list(self.kernel.fn.__annotations__.values())[: len(self.kernel.arg_names) - len(self.constants) - 1]
        return tuple(kind._make([int] * len(kind._fields)) if hasattr(kind, "_fields") else int for kind in kinds)

    @functools.cached_property
    def leading(self) -> int:
        """How many integers come before the layout."""
        return sum(1 if kind is int else len(kind) for kind in self._leading_form)

    @functools.cached_property
    def unchained(self) -> Mapping[str, Any]:
        """The constants where launches cannot overlap. ``chain.py`` describes the two that differ."""
        return {name: name not in ("WAITS", "RELEASES") and value for name, value in self.constants.items()}

    def grouped(self, leading: Sequence[int]) -> tuple[Any, ...]:
        """Those integers as the kernel's parameters."""
        rest = iter(leading)
        return _map_fields(self._leading_form, lambda _: next(rest))

    def layout(self, numbers: Sequence[int], compiled_in: Callable[[Any], Any] = lambda field: field) -> Any:
        """The layout that has these numbers. Each ``Rule`` and ``Constant`` goes through ``compiled_in``."""
        rest = iter(numbers)
        return _map_fields(self.form, lambda field: next(rest) if field is int else field and compiled_in(field))

    @functools.cached_property
    def trailing(self) -> struct.Struct:
        """From a layout's numbers to the parameters after the leading ones, as NVIDIA's driver takes them."""
        numbers: list[Any] = []
        _walk(self.form, numbers, [])
        count = len(numbers)
        integers = f"{count}q" if self.index_bits == 64 else f"{count}i{count % 2 * 4}x"
        return struct.Struct(f"={integers}{_SCRATCH_POINTERS}")

    def compile(self, target: Any = None) -> Any:
        """Compile for the current GPU, or for a ``GPUTarget``, which needs no GPU."""
        names, layout_at, index = self.kernel.arg_names, len(self._leading_form), f"i{self.index_bits}"
        signature = {
            **dict(zip(names, _map_fields(self._leading_form, lambda _: "i64"), strict=False)),
            names[layout_at]: _map_fields(self.form, lambda field: index if field is int else "constexpr"),
            **dict.fromkeys(self.constants, "constexpr"),
        }
        target = target or current_target()
        own = self.constants if target.backend == "cuda" and target.arch >= 90 else self.unchained
        constants = dict([*_compiled_in(self.form, (layout_at,)), *own.items()])
        options = {
            "num_warps": max(self.warps * 32 // target.warp_size, 1),  # Ours count 32 threads, and AMD's 64.
            "enable_fp_fusion": True,  # Triton 3.9 warns without it, and 3.10 changes its default.
        }
        if self.registers and target.backend == "cuda":
            options["maxnreg"] = self.registers
        if own.get("WAITS"):
            options["launch_pdl"] = True
        return triton.compile(ASTSource(self.kernel, signature, constants), target, options)


def split_layout(
    kernel: Any, layout: Any, index_bits: int, warps: int, registers: int | None, constants: Mapping[str, Any]
) -> tuple[Variant, tuple[int, ...]]:
    """The one variant for all layouts of this form, and the numbers of this one."""
    numbers: list[int] = []
    key = [kernel.__name__, index_bits, warps, registers, *constants.values()]
    _walk(layout, numbers, key)
    if (variant := _variants.get(found := tuple(key))) is None:
        form = _map_fields(layout, lambda field: int if isinstance(field, int) else field)
        constants = {**constants, "INDEX": tl.int64 if index_bits == 64 else tl.int32}
        variant = _variants.setdefault(found, Variant(kernel, form, index_bits, warps, registers, constants))
    return variant, tuple(numbers)


def _walk(record: tuple[Any, ...], numbers: list[int], key: list[Any]) -> None:
    """Gather the numbers of a record in the order of the kernel's parameters, and in ``key`` all the rest."""
    key.append((len(record),))
    for field in record:
        if isinstance(field, tuple):
            _walk(field, numbers, key)
        elif field is None or type(field) is Rule:
            key.append(field)
        elif type(field) is Constant:
            key.append(field.value)
        else:
            numbers.append(field)
            key.append(int)


def _map_fields(record: Any, function: Callable[[Any], Any]) -> Any:
    if not isinstance(record, tuple):
        return function(record)
    fields = [_map_fields(field, function) for field in record]
    return tuple(fields) if type(record) is tuple else type(record)(*fields)


def _compiled_in(field: Any, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(field, tuple):
        for position, item in enumerate(field):
            yield from _compiled_in(item, (*path, position))
    elif field is not int:
        yield path, field.value if isinstance(field, _COMPILED_IN) else 0  # A tuple can compile in numbers only.
