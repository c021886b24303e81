"""The fast launcher: NVIDIA's ``cuLaunchKernelEx`` through ctypes, with all parameters in one buffer.

Triton's launchers convert every argument at every call, and change their own arguments between releases. Here a
layout's numbers are packed once, so a kernel with a hundred parameters costs the host no more than one with five.
"""

import contextlib
import ctypes
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import triton

from ..._compat.tensors import stream_readers
from . import internals

Runner = Callable[..., None]
"""It takes a layout in some form, the number of programs and the leading arguments, and queues the kernel."""

# A frame begins with a CUlaunchConfig, and has the size of the parameters before the parameters themselves.
_GRID_X = "I"
_REST_OF_SHAPE = struct.Struct("=6I4x")  # Grid y and z, block x, y and z, and the bytes of shared memory.
_STREAM = "Q"
_NO_ATTRIBUTES_AND_SIZE = struct.Struct("=16xQ")
_SIZE_AT, _PARAMETERS_AT, _MOST_PARAMETER_BYTES = 56, 64, 4096
_END, _BUFFER_POINTER, _BUFFER_SIZE = range(3)  # The driver's CU_LAUNCH_PARAM_* markers.


class _Frame(NamedTuple):
    """The memory that one launch hands to the driver, which has copied it when it returns."""

    memory: memoryview
    config: Any
    extra: Any
    context: memoryview
    """One word, which the driver sets through ``context_pointer``."""
    context_pointer: Any


_idle_frames: list[_Frame] = []
"""A launch takes one out while it uses it, so that no thread or signal handler can write to it meanwhile."""


class LoadedKernel:
    """A compiled kernel on one GPU, in the primary context that torch uses too."""

    def __init__(self, compiled: Any, device: int, leading: int) -> None:
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._device, self._leading, self._context, handle = device, leading, ctypes.c_void_p(), ctypes.c_int()
        self._check(self._cuda.cuDeviceGet(ctypes.byref(handle), device))
        self._check(self._cuda.cuDevicePrimaryCtxRetain(ctypes.byref(self._context), handle))
        with self._in_context():
            self._function = ctypes.c_void_p(internals.load_function(compiled, device))
        self._shape = _REST_OF_SHAPE.pack(1, 1, 32 * compiled.metadata.num_warps, 1, 1, compiled.metadata.shared)

    def runner(self, trailing_size: int, public: Runner) -> Runner:
        """Both take the parameters after the leading ones as bytes, and launch on the current stream.

        This one leaves a launch to ``public`` while Triton has launch hooks, which only its own launcher calls.
        """
        launch, read_context, runtime = self._cuda.cuLaunchKernelEx, self._cuda.cuCtxGetCurrent, triton.knobs.runtime
        device, function, own_context, shape = self._device, self._function, self._context.value, self._shape
        current_stream, size = stream_readers()[1], _NO_ATTRIBUTES_AND_SIZE.pack(8 * self._leading + trailing_size)
        pack = struct.Struct(f"={_GRID_X}{len(shape)}s{_STREAM}{len(size)}s{self._leading}q{trailing_size}s").pack_into

        def run(trailing: bytes, programs: int, *leading: int) -> None:
            enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook  # Chains, functions or None.
            if getattr(enter, "calls", enter) or getattr(leave, "calls", leave) or not programs:
                return public(trailing, programs, *leading)
            try:
                frame = _idle_frames.pop()
            except IndexError:
                frame = _new_frame()
            memory, config, extra, context, context_pointer = frame
            pack(memory, 0, programs, shape, current_stream(device), size, *leading, trailing)
            read_context(context_pointer)
            if context[0] == own_context:
                status = launch(config, function, None, extra)
            else:  # Another GPU is current, or this thread has not used one yet.
                with self._in_context():
                    status = launch(config, function, None, extra)
            _idle_frames.append(frame)
            if status:
                self._check(status)

        return run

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


def _new_frame() -> _Frame:
    memory, context = (ctypes.c_uint64 * ((_PARAMETERS_AT + _MOST_PARAMETER_BYTES) // 8))(), ctypes.c_uint64()
    start = ctypes.addressof(memory)
    extra = (ctypes.c_uint64 * 5)(_BUFFER_POINTER, start + _PARAMETERS_AT, _BUFFER_SIZE, start + _SIZE_AT, _END)
    word = memoryview(context).cast("B").cast("Q")
    return _Frame(memoryview(memory), ctypes.byref(memory), ctypes.byref(extra), word, ctypes.byref(context))
