"""The fast launcher: NVIDIA's ``cuLaunchKernelEx`` through ctypes, with all parameters in one buffer.

Triton's launchers convert every argument at every call, and change their own arguments between releases. Here a
layout's numbers are packed once, so a kernel with a hundred parameters costs the host no more than one with five.
"""

import contextlib
import ctypes
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton

from ..._compat.tensors import stream_readers
from . import internals

Binder = Callable[[Any, int], Callable[..., None]]
"""From a layout in some form and a number of programs, to what queues the kernel with given leading arguments."""

_Frame = tuple[memoryview, Any, Any]
"""The memory that a launch hands to the driver, and the arguments ``config`` and ``extra``, which point to it."""

# A frame begins with a CUlaunchConfig, and has the size of the parameters before the parameters themselves.
_GRID_X = "I"
_REST_OF_SHAPE = struct.Struct("=6I4x")  # Grid y and z, block x, y and z, and the bytes of shared memory.
_STREAM = "Q"
_ATTRIBUTES_AND_SIZE = struct.Struct("=QI4xQ")
_SIZE_AT, _PARAMETERS_AT, _MOST_PARAMETER_BYTES = 56, 64, 4096
_END, _BUFFER_POINTER, _BUFFER_SIZE = range(3)  # The driver's CU_LAUNCH_PARAM_* markers.
_MAY_OVERLAP = (ctypes.c_uint64 * 9)(6, 1)
"""A CUlaunchAttribute that turns on CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, for ``chain.py``."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.frames: list[_Frame] = []
        """A launch takes one out while it uses it, since a signal handler or a finalizer may launch in between."""
        self.context = ctypes.c_void_p()


_thread = _Thread()


class LoadedKernel:
    """A compiled kernel on one GPU, in the primary context that torch uses too."""

    def __init__(self, compiled: Any, device: int, leading: int) -> None:
        self._cuda, self._is_only_gpu = ctypes.CDLL("libcuda.so.1"), torch.cuda.device_count() == 1
        self._device, self._leading, self._context, handle = device, leading, ctypes.c_void_p(), ctypes.c_int()
        self._check(self._cuda.cuDeviceGet(ctypes.byref(handle), device))
        self._check(self._cuda.cuDevicePrimaryCtxRetain(ctypes.byref(self._context), handle))
        with self._in_context():
            self._function = ctypes.c_void_p.from_param(internals.load_function(compiled, device))
        self._shape = _REST_OF_SHAPE.pack(1, 1, 32 * compiled.metadata.num_warps, 1, 1, compiled.metadata.shared)
        self._attributes = (ctypes.addressof(_MAY_OVERLAP), 1) if compiled.metadata.launch_pdl else (0, 0)

    def binder(self, trailing_size: int, public: Binder) -> Binder:
        """Both binders take the parameters after the leading ones as bytes, and launch on the current stream.

        This one leaves a launch to ``public`` while Triton has launch hooks, which only its own launcher calls.
        """
        launch = self._cuda.cuLaunchKernelEx if self._is_only_gpu else self._launch_in_context
        runtime, device, function, shape = triton.knobs.runtime, self._device, self._function, self._shape
        current_stream = stream_readers()[1]
        size = _ATTRIBUTES_AND_SIZE.pack(*self._attributes, 8 * self._leading + trailing_size)
        pack = struct.Struct(f"={_GRID_X}{len(shape)}s{_STREAM}{len(size)}s{self._leading}q{trailing_size}s").pack_into

        def bind(trailing: bytes, programs: int) -> Callable[..., None]:
            def run(*leading: int) -> None:
                try:
                    is_hooked = runtime.launch_enter_hook.calls or runtime.launch_exit_hook.calls
                except AttributeError:
                    is_hooked = _has_plain_hook()
                if is_hooked:
                    return public(trailing, programs)(*leading)
                frames = _thread.frames
                memory, config, extra = frame = frames.pop() if frames else self._new_frame()
                pack(memory, 0, programs, shape, current_stream(device), size, *leading, trailing)
                status = launch(config, function, None, extra)
                frames.append(frame)
                if status:
                    self._check(status)

            return run if programs else lambda *leading: None

        return bind

    def _new_frame(self) -> _Frame:
        """A thread needs one for its first launch, before which it may have no context."""
        if self._is_only_gpu and self._current_context() is None:
            self._check(self._cuda.cuCtxSetCurrent(self._context))
        memory = (ctypes.c_uint64 * ((_PARAMETERS_AT + _MOST_PARAMETER_BYTES) // 8))()
        start = ctypes.addressof(memory)
        extra = (ctypes.c_uint64 * 5)(_BUFFER_POINTER, start + _PARAMETERS_AT, _BUFFER_SIZE, start + _SIZE_AT, _END)
        return memoryview(memory), ctypes.byref(memory), ctypes.byref(extra)

    def _launch_in_context(self, *arguments: Any) -> int:
        """Where there are several GPUs, another may be the current one, and must stay so."""
        if self._current_context() == self._context.value:
            return self._cuda.cuLaunchKernelEx(*arguments)
        with self._in_context():
            return self._cuda.cuLaunchKernelEx(*arguments)

    def _current_context(self) -> int | None:
        self._cuda.cuCtxGetCurrent(ctypes.byref(context := _thread.context))
        return context.value

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        self._check(self._cuda.cuCtxPushCurrent_v2(self._context))
        try:
            yield
        finally:
            self._cuda.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def _check(self, status: int) -> None:
        if status:
            text = ctypes.c_char_p()
            self._cuda.cuGetErrorString(status, ctypes.byref(text))
            raise RuntimeError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")


def _has_plain_hook() -> bool:
    """For programs that put a function, or None, in place of one of Triton's chains of hooks."""
    runtime = triton.knobs.runtime
    return any(getattr(hook, "calls", hook) for hook in (runtime.launch_enter_hook, runtime.launch_exit_hook))
