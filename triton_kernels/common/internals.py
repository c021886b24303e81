"""Every private Triton name that the package uses, each with its reason.

``tests/kernels/test_internals.py`` fails when one of them moves or changes meaning.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import triton

DIRECT_TRITON = ("3.6.", "3.7.", "3.8.", "3.9.")
"""The releases whose kernels we have launched through the driver. Another may lay out their parameters differently."""


@contextlib.contextmanager
def quick_interpreter() -> Iterator[None]:
    """Skip what takes most of the interpreter's time, and mend its masks.

    Its overflow checks report nothing outside debug mode. And it patches ``triton.language`` anew at every call of a
    helper, where once for our kernels and once for each of its own modules will do. It also broadcasts a comparison of
    scalars in the type of those scalars, which Triton 3.9 then refuses as a mask. And Triton 3.6 takes a loop's
    bounds from arrays in a way that NumPy 2.4 refuses.
    """
    from triton.runtime import interpreter

    builder, patch, patched = interpreter.interpreter_builder, interpreter._patch_lang, set()

    def patch_once(function: Any) -> Any:
        owner = function.__module__ if function.__module__.startswith("triton.") else "our kernels"
        if owner not in patched:
            patched.add(owner)
            scope = patch(function)
            triton.language.tensor.__index__ = lambda scalar: scalar.handle.data.item()
            return scope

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


def current_target() -> Any:
    """The ``GPUTarget`` of this thread's GPU. The first call builds Triton's driver."""
    return triton.runtime.driver.active.get_current_target()


def gpu_backend() -> str:
    """The name of Triton's backend for the current GPU."""
    return current_target().backend


def why_not_direct(backend: str) -> str | None:
    """Why kernels for this backend of Triton's take its public launcher, or None if they go straight to the driver."""
    if backend != "cuda":
        return f"the direct one is for NVIDIA's driver, and Triton's backend is {backend}"
    if not triton.__version__.startswith(DIRECT_TRITON):
        return f"the direct one has not been tested with Triton {triton.__version__}"
    return None


def is_simple(compiled: Any) -> bool:
    """Whether a kernel needs no scratch memory. None of ours does, unless one of Triton's tools has instrumented it."""
    return not (compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size)


def load_function(compiled: Any, device: int) -> int:
    """Load a kernel, and give its handle. Triton 3.6's public way would also build a launcher for it with ``gcc``."""
    load = triton.runtime.driver.active.utils.load_binary
    return load(compiled.name, compiled.kernel, compiled.metadata.shared, device)[1]
