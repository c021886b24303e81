"""Every private Triton name that the package uses, each with its reason.

``tests/kernels/test_internals.py`` fails when one of them moves or changes meaning.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._compat.tensors import stream_readers

DIRECT_TRITON = "3.6."
"""The releases whose C launcher we have run on a GPU."""


@contextlib.contextmanager
def quick_interpreter() -> Iterator[None]:
    """Skip what takes most of the interpreter's time, and mend its masks.

    Its overflow checks report nothing outside debug mode. And it patches ``triton.language`` anew at every call of a
    helper, where once for our kernels and once for each of its own modules will do. It also broadcasts a comparison of
    scalars in the type of those scalars, which Triton 3.9 then refuses as a mask.
    """
    from triton.runtime import interpreter

    builder, patch, patched = interpreter.interpreter_builder, interpreter._patch_lang, set()

    def patch_once(function: Any) -> Any:
        owner = function.__module__ if function.__module__.startswith("triton.") else "our kernels"
        if owner not in patched:
            patched.add(owner)
            return patch(function)

    def splat(block: Any, scalar: Any) -> Any:
        if scalar.data.dtype.kind == "b":
            scalar = interpreter.TensorHandle(scalar.data, builder.get_int1_ty())
        return type(builder).create_splat(builder, block, scalar)

    options, builder.create_splat = builder.options, splat
    builder.options, interpreter._patch_lang = dataclasses.replace(options, sanitize_overflow=False), patch_once
    try:
        yield
    finally:
        builder.options, interpreter._patch_lang = options, patch
        del builder.create_splat


def default_thread_dim(triton_version: str) -> int:
    """The dim of a matrix along which Triton lays its threads when an access has no adjacent elements.

    It decides speed alone. ``tests/kernels/test_ahead_of_time.py`` checks it against the installed release.
    """
    return 0 if triton_version.startswith("3.6.") else 1


def _plain_tuples(field: Any) -> Any:
    """The C launcher reads the items of a named tuple through a method call each."""
    return tuple(map(_plain_tuples, field)) if isinstance(field, tuple) else field


def direct_launcher(
    compiled: Any, device: int, trailing: tuple[Any, ...], public: Callable[..., None]
) -> Callable[..., None]:
    """``public``, but through Triton's C launcher where it can be, which saves the Python layers of ``compiled[grid]``.

    The C launcher's arguments change between releases, so only the release and backend where it has run use it.
    """
    triton = sys.modules["triton"]
    if not triton.__version__.startswith(DIRECT_TRITON) or compiled.metadata.target.backend != "cuda":
        return public
    if compiled.run.global_scratch_size or compiled.run.profile_scratch_size:
        return public
    c_launch, runtime = compiled.run.launch, triton.knobs.runtime
    current_device, current_stream = stream_readers()
    trailing = _plain_tuples(trailing)
    several_devices = torch.cuda.device_count() > 1
    # Function, cooperative, PDL, two scratch buffers, kernel metadata, launch metadata, two hooks.
    fixed = (compiled.function, False, False, None, None, compiled.packed_metadata, None, None, None)

    def run(programs: int, *leading: int) -> None:
        hook = runtime.launch_enter_hook  # Set while Triton's own profiler listens.
        if getattr(hook, "calls", hook) or (several_devices and current_device() != device):
            public(programs, *leading)
        else:
            c_launch(programs, 1, 1, current_stream(device), *fixed, *leading, *trailing)

    return run
