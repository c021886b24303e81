"""The one launch path: to the interpreter, to NVIDIA's driver, or to Triton's public launcher."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from . import internals
from .driver import Binder, LoadedKernel
from .internals import current_target
from .variant import Variant, split_layout

INTERPRETING: bool = triton.knobs.runtime.interpret

_compilers = ThreadPoolExecutor(4, "fillops-compiler")
"""Triton compiles mostly outside Python's lock. No thread starts before a kernel is compiled ahead."""


@dataclass(slots=True)
class Launch(dict[int, Callable[..., None]]):
    """A kernel with everything fixed but its leading arguments, which are int64 addresses and patterns.

    ``launch[device](*leading)`` runs it on the current stream of that GPU, or on the CPU under the interpreter.
    Where ``programs`` is None, each call passes the number of programs first.
    """

    variant: Variant
    programs: int | None
    numbers: tuple[int, ...]

    @classmethod
    def of(
        cls,
        kernel: Any,
        programs: int | None,
        layout: Any,
        index_bits: int,
        *,
        warps: int = 4,
        registers: int | None = None,
        **constants: Any,
    ) -> "Launch":
        """Given a budget of ``registers``, NVIDIA's assembler spends it on loads in flight. Else it uses few."""
        variant, numbers = split_layout(kernel, layout, index_bits, warps, registers, constants)
        return cls(variant, programs, numbers)

    def compile_ahead(self, device: int) -> None:
        """Have another thread compile it for that GPU. Its first run then waits only for what is left of that."""
        if not INTERPRETING:
            _on_gpu(self.variant, device).compile_ahead()

    def __missing__(self, device: int) -> Callable[..., None]:
        bind, layout = _interpreted(self) if INTERPRETING else _on_gpu(self.variant, device).binder(self.numbers)
        if self.programs is None:
            return self.setdefault(device, lambda programs, *leading: bind(layout, programs)(*leading))
        return self.setdefault(device, bind(layout, self.programs))


def _interpreted(launch: Launch) -> tuple[Binder, Any]:
    variant = launch.variant

    def run(layout: Any, programs: int, *leading: int) -> None:
        with internals.quick_interpreter(), np.errstate(all="ignore"):  # Masked elements may divide by 0.
            variant.kernel[(programs,)](*variant.grouped(leading), layout, **variant.unchained)

    return _binder_of(run), variant.layout(launch.numbers, lambda field: tl.constexpr(field.value))


def _binder_of(run: Callable[..., None]) -> Binder:
    return lambda layout, programs: functools.partial(run, layout, programs)


class _OnGpu:
    """A variant on one GPU. The first thread that needs it compiles and loads it, while any others wait."""

    def __init__(self, variant: Variant, device: int) -> None:
        self._variant, self._device, self._lock = variant, device, threading.RLock()
        self._compiled: Any = None
        self._direct: Binder | None = None
        self._ahead: Future[Any] | None = None

    def compile_ahead(self) -> None:
        """The other thread does not load it, and so cannot disturb the capture of a CUDA graph."""
        with self._lock, torch.cuda.device(self._device):
            if self._compiled is None and self._ahead is None:
                self._ahead = _compilers.submit(self._variant.compile, current_target())

    def binder(self, numbers: tuple[int, ...]) -> tuple[Binder, Any]:
        """A binder, and the layout in the form that it takes."""
        with self._lock:
            if self._compiled is None:
                self._load()
        if self._direct is None:
            return _binder_of(self._public), self._variant.layout(numbers)
        return self._direct, self._variant.trailing.pack(*numbers)

    def _load(self) -> None:
        variant, ahead = self._variant, self._ahead
        with torch.cuda.device(self._device):  # The other thread fails if Inductor removes a temporary cache under it.
            compiled = variant.compile() if ahead is None or ahead.cancel() or ahead.exception() else ahead.result()
        if internals.why_not_direct(compiled.metadata.target.backend) is None and internals.is_simple(compiled):
            loaded = LoadedKernel(compiled, self._device, variant.leading)
            self._direct = loaded.binder(variant.trailing.size, _binder_of(self._public_from_bytes))
        self._compiled = compiled

    def _public(self, layout: Any, programs: int, *leading: int) -> None:
        with torch.cuda.device(self._device):
            with self._lock:  # Triton loads the kernel at the first use, and lets other threads see it half loaded.
                launch = self._compiled[programs, 1, 1]
            launch(*self._variant.grouped(leading), layout, *self._variant.constants.values())

    def _public_from_bytes(self, trailing: bytes, *arguments: int) -> None:
        self._public(self._variant.layout(self._variant.trailing.unpack(trailing)), *arguments)


_on_gpus: dict[tuple[Variant, int], _OnGpu] = {}


def _on_gpu(variant: Variant, device: int) -> _OnGpu:
    return _on_gpus.get((variant, device)) or _on_gpus.setdefault((variant, device), _OnGpu(variant, device))
