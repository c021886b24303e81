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
from torch.autograd import forward_ad, profiler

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

DIRECT_TRITON = "3.6."
"""The releases whose C launcher we have run on a GPU."""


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
_dispatch_modes = _C._len_torch_dispatch_stack
_function_mode_enabled = _C._is_torch_function_mode_enabled
_frames = _C._dynamo.eval_frame
_dynamo_callback = _frames.get_eval_frame_callback
_jit_tracing = _C._is_tracing
_is_compiling = torch.compiler.is_dynamo_compiling


def only_backend_left(keyset: Any) -> bool:
    """Whether a redispatch with these keys could reach nothing but our own kernels."""
    return not keyset.raw_repr() & _OTHER_KEYS


def thread_is_plain() -> bool:
    """Whether no compiler, mode, transform, tracer or profiler is watching this thread's operators."""
    return not (
        _is_compiling()
        or _dynamo_callback()
        or _dispatch_modes()
        or _function_mode_enabled()
        or under_torch_func()
        or _jit_tracing()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep Dynamo out of a function and all that it calls. It would trace them when a graph break runs an operator.

    ``torch.compiler.disable`` does the same, but imports Dynamo, which takes seconds, and slows every call.
    """
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents."""
    return forward_ad._current_level >= 0


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of. In inference mode only a traced tensor knows, under another name."""
    if torch.is_inference_mode_enabled():
        return getattr(tensor, "_inference_mode_base", None)
    return tensor._base


def is_hidden_view(traced: Tensor) -> bool:
    """Whether a tensor in functionalization that has no ``view_base`` is still a view with its own offset or dtype.

    ``x[3].detach()`` and ``x.view(dtype)`` are: autograd does not track them as views.
    """
    steps = _C._functionalization.get_view_meta_sequence(traced.elem)  # type: ignore[attr-defined]
    return any(not type(step).__name__.startswith(("detach", "alias")) for step in steps)


def share_storage(tensors: Sequence[Tensor]) -> bool:
    """Whether any two are aliases. It works on traced tensors, which have no addresses."""
    return len({tensor.untyped_storage()._cdata for tensor in tensors}) < len(tensors)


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


def direct_launcher(
    compiled: Any, programs: int, device: int, trailing: tuple[Any, ...], public: Callable[..., None]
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
    # The public forms of these two build objects, which costs as much as the launch.
    current_device, current_stream = _C._cuda_getDevice, _C._cuda_getCurrentRawStream
    several_devices = torch.cuda.device_count() > 1
    # Function, cooperative, PDL, two scratch buffers, kernel metadata, launch metadata, two hooks.
    fixed = (compiled.function, False, False, None, None, compiled.packed_metadata, None, None, None)

    def run(*leading: int) -> None:
        hook = runtime.launch_enter_hook  # Set while Triton's own profiler listens.
        if getattr(hook, "calls", hook) or (several_devices and current_device() != device):
            public(*leading)
        else:
            c_launch(programs, 1, 1, current_stream(device), *fixed, *leading, *trailing)

    return run
