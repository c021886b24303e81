"""The one launch path, and the cache of compiled kernels.

``kernel[grid]`` inspects every argument at every call, and compiles anew when an integer becomes 1 or a multiple of
16. Here the signature is stated instead, so a new size or value never compiles.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from . import internals
from .records import Constant, Rule

INTERPRETING: bool = triton.knobs.runtime.interpret

_COMPILED_IN = (Rule, Constant)
_compiled: dict[tuple[Any, ...], Any] = {}
"""An entry for each variant, whatever the sizes. None is ever dropped, since a CUDA graph may hold its kernel."""


class Launch(dict[int, Callable[..., None]]):
    """A kernel with everything fixed but its leading arguments, which are int64 addresses and patterns.

    ``launch[device](*leading)`` runs it on the current stream of that GPU, or on the CPU under the interpreter.
    Where ``programs`` is None, each call passes the number of programs first. Where sizes seldom come twice, ``layout``
    can be a ``sample``: each call then passes one of the same form last.

    Given a budget of ``registers``, NVIDIA's assembler spends it on loads in flight. Left alone it aims at the fewest.

    The kernel's parameters are the leading ones, then ``layout``, then ``constants`` in their order, then ``INDEX``:
    the integer type of the layout's fields.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int | None,
        layout: Any,
        index_bits: int,
        *,
        warps: int = 4,
        registers: int | None = None,
        sample: bool = False,
        **constants: Any,
    ) -> None:
        self.kernel = kernel
        self.programs = programs
        self.layout = layout
        self.fixed = () if sample else (layout,)
        self.index_bits = index_bits
        self.warps = warps
        self.registers = registers
        self.constants = {**constants, "INDEX": tl.int64 if index_bits == 64 else tl.int32}

    def __missing__(self, device: int) -> Callable[..., None]:
        runner = self._interpreted() if INTERPRETING else self._compiled_for(device)
        return self.setdefault(device, runner if self.programs is None else functools.partial(runner, self.programs))

    def variant(self) -> tuple[Any, ...]:
        """Launches of the same variant share one compiled kernel."""
        return (
            self.kernel.__name__,
            self.warps,
            self.registers,
            _map_fields(self.layout, _kind),
            *self.constants.values(),
        )

    def compile(self, target: Any = None) -> Any:
        """Compile for the current GPU, or for a ``GPUTarget``, which needs no GPU."""
        names, index = self.kernel.arg_names, f"i{self.index_bits}"
        layout_at = len(names) - len(self.constants) - 1
        signature = {
            **dict.fromkeys(names[:layout_at], "i64"),
            names[layout_at]: _map_fields(self.layout, lambda f: index if isinstance(f, int) else "constexpr"),
            **dict.fromkeys(self.constants, "constexpr"),
        }
        constants = dict([*_compiled_in(self.layout, (layout_at,)), *self.constants.items()])
        target = target or triton.runtime.driver.active.get_current_target()
        options = {"num_warps": max(self.warps * 32 // target.warp_size, 1)}  # Ours count 32 threads, and AMD's 64.
        if self.registers and target.backend == "cuda":
            options["maxnreg"] = self.registers
        return triton.compile(ASTSource(self.kernel, signature, constants), target, options)

    def _interpreted(self) -> Callable[..., None]:
        fixed = _map_fields(self.fixed, lambda f: tl.constexpr(f.value) if isinstance(f, _COMPILED_IN) else f)
        kernel, constants = self.kernel, self.constants

        def run(programs: int, *leading: int) -> None:
            with internals.quick_interpreter(), np.errstate(all="ignore"):  # Masked elements may divide by 0.
                kernel[(programs,)](*leading, *fixed, **constants)

        return run

    def _compiled_for(self, device: int) -> Callable[..., None]:
        key, trailing = (device, self.variant()), (*self.fixed, *self.constants.values())
        with torch.cuda.device(device):
            if key not in _compiled:
                _compiled[key] = self.compile()
            compiled = _compiled[key]

            def run(programs: int, *leading: int) -> None:
                with torch.cuda.device(device):
                    compiled[programs, 1, 1](*leading, *trailing)

            return internals.direct_launcher(compiled, device, trailing, run)  # It loads the kernel onto this GPU.


def _map_fields(record: Any, function: Callable[[Any], Any]) -> Any:
    if not isinstance(record, tuple):
        return function(record)
    fields = [_map_fields(field, function) for field in record]
    return tuple(fields) if type(record) is tuple else type(record)(*fields)


def _kind(field: Any) -> Any:
    return int if isinstance(field, int) else field


def _compiled_in(field: Any, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(field, tuple):
        for position, item in enumerate(field):
            yield from _compiled_in(item, (*path, position))
    elif not isinstance(field, int):
        yield path, field.value if isinstance(field, _COMPILED_IN) else 0  # A tuple can compile in numbers only.
