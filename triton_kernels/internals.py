"""Every private torch and Triton name that the package uses, each with its reason.

``tests/test_internals.py`` fails when one of them moves or changes meaning.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad

__all__ = ["FunctionalTensorMode"]  # The mode in which torch.compile turns writes into pure functions.

_C: Any = torch._C
_Key = _C.DispatchKey

# Autograd kernels of our own: `register_autograd` refuses in-place operators, and drops tangents silently.
AFTER_AUTOGRAD = _C._after_autograd_keyset
AFTER_IN_PLACE = _C._after_ADInplaceOrView_keyset
below_autograd = _C._AutoDispatchBelowAutograd
below_in_place = _C._AutoDispatchBelowADInplaceOrView
any_requires_grad: Callable[..., bool] = _C._any_requires_grad
under_torch_func: Callable[[], bool] = _C._are_functorch_transforms_active
advance_versions: Callable[[Sequence[Tensor]], None] = _C._increment_version

# The public forms build a Stream object and initialise CUDA, which costs more than a launch. CPU builds have neither.
current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)


def _key_bits(*keys: Any) -> int:
    bits = 0
    for key in keys:
        bits |= _C.DispatchKeySet(key).raw_repr()
    return bits


# Any other dispatch key stands for something that must see the call: a mode, a subclass, a transform, a tracer.
_OTHER_KEYS = ~_key_bits(
    _Key.CPU,
    _Key.CUDA,
    _Key.AutogradCPU,
    _Key.AutogradCUDA,
    _Key.AutocastCPU,
    _Key.AutocastCUDA,
    _Key.ADInplaceOrView,
    _Key.BackendSelect,
)
_thread_keys = _C._dispatch_tls_local_include_set
_tensor_keys = _C._dispatch_keys
_function_mode_enabled = _C._is_torch_function_mode_enabled
_profiling = _C._autograd._profiler_enabled
_is_compiling = torch.compiler.is_compiling
_UNWRAPPED_TYPES = (Tensor, torch.nn.Parameter)


def only_backend_left(keyset: Any) -> bool:
    """Whether a redispatch with these keys could reach nothing but our own kernels."""
    return not keyset.raw_repr() & _OTHER_KEYS


def thread_is_plain() -> bool:
    """Whether no compiler, mode, transform, tracer or profiler is watching this thread's operators."""
    return not (
        _is_compiling()
        or _thread_keys().raw_repr() & _OTHER_KEYS
        or _function_mode_enabled()
        or _profiling()
        or forward_ad._current_level >= 0
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether the dispatcher would hand this tensor straight to our kernel.

    The trip through it costs as much host time as all of ``Tensor.fill_``, so the wrappers skip it in that case.
    """
    return (
        thread_is_plain()
        and type(tensor) in _UNWRAPPED_TYPES
        and not _tensor_keys(tensor).raw_repr() & _OTHER_KEYS
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents."""
    return forward_ad._current_level >= 0


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of. In inference mode only a traced tensor knows, under another name."""
    if torch.is_inference_mode_enabled():
        return getattr(tensor, "_inference_mode_base", None)
    return tensor._base


def autograd_forbids_write(view: Tensor) -> bool:
    """Whether autograd cannot record a write to this view. ``mark_dirty`` finds out only after the write."""
    return bool(_C._autograd._get_creation_meta(view) != _C._autograd.CreationMeta.DEFAULT)


def negated_view(tensor: Tensor) -> Tensor:
    """The counterpart of ``Tensor.conj`` for the negative bit."""
    return torch._neg_view(tensor)


def empty_quantized(shape: Sequence[int], like: Tensor) -> Tensor:
    """An uninitialised tensor with the scale and zero point of ``like``. ``new_empty`` loses them."""
    return torch._empty_affine_quantized(
        shape, scale=like.q_scale(), zero_point=like.q_zero_point(), dtype=like.dtype, device=like.device
    )


@contextlib.contextmanager
def quick_interpreter() -> Iterator[None]:
    """Skip the interpreter's overflow checks, which take most of its time and report nothing outside debug mode."""
    from triton.runtime.interpreter import interpreter_builder as builder

    options = builder.options
    builder.options = dataclasses.replace(options, sanitize_overflow=False)
    try:
        yield
    finally:
        builder.options = options


def direct_launcher(compiled: Any, programs: int) -> Callable[..., None] | None:
    """``launch(stream, *args)`` through Triton's C launcher, which saves the Python layers of ``compiled[grid]``.

    Its arguments change between releases, so this is None but for the release and backend where it has been run.
    """
    triton = sys.modules["triton"]
    if not triton.__version__.startswith("3.6.") or compiled.metadata.target.backend != "cuda":
        return None
    launcher = compiled.run
    if launcher.global_scratch_size or launcher.profile_scratch_size:
        return None
    c_launch, public, runtime = launcher.launch, compiled[programs, 1, 1], triton.knobs.runtime
    # Function, cooperative, PDL, two scratch buffers, kernel metadata, launch metadata, two hooks.
    fixed = (compiled.function, False, False, None, None, compiled.packed_metadata, None, None, None)

    def launch(stream: int, *args: Any) -> None:
        hook = runtime.launch_enter_hook
        if getattr(hook, "calls", hook):  # Triton's own profiler is listening.
            public(*args, stream=stream)
        else:
            c_launch(programs, 1, 1, stream, *fixed, *args)

    return launch
