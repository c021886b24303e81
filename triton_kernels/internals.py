"""Every private torch and Triton name that the package uses, each with its reason.

``tests/test_internals.py`` fails when one of them moves or changes meaning.
"""

import contextlib
import dataclasses
import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad, profiler

__all__ = ["FunctionalTensorMode"]  # The mode in which torch.compile turns writes into pure functions.

Function = TypeVar("Function", bound=Callable[..., Any])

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

# The bases of torch's 1d, 2d and 3d norms. They load older state dicts, and tools look for them with `isinstance`.
BatchNormBase = torch.nn.modules.batchnorm._BatchNorm
InstanceNormBase = torch.nn.modules.instancenorm._InstanceNorm
LazyModule = torch.nn.modules.lazy.LazyModuleMixin

# What a subclass or a patch may replace to change what these modules compute.
CONVOLUTION_METHODS = ("forward", "_conv_forward")
INSTANCE_NORM_METHODS = ("forward", "_apply_instance_norm")

TORCH_FUNC_KEY = "FuncTorchDynamicLayerFrontMode"
"""Where ``torch.func`` meets an operator, before it wraps the tensors that a transformed function has captured."""

SUBCLASS_KEY = "PythonTLSSnapshot"
"""The first key of a call that has a tensor subclass or a mode, above autograd and in inference mode too.

``register_sharding`` would import ``DTensor``, which takes seconds, and cannot give a rank values of its own.
"""

VMAP_KEY = "FuncTorchBatchedDecomposition"
"""Where ``vmap`` looks for a form of an operator that calls others. ``register_vmap`` takes only a rule."""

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


def outside_graphs(function: Function) -> Function:
    """``torch.compiler.disable`` for a method: a compiled caller breaks its graph there, and runs it eagerly."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    hide_from_dynamo(function)
    return function


def parameters_of(module: torch.nn.Module) -> list[Tensor | None]:
    """``module.parameters()`` in a fraction of the time, but unordered, with repeats, and None for an unset one."""
    kind, base = type(module), torch.nn.Module
    if kind.parameters is not base.parameters or kind.named_parameters is not base.named_parameters:
        return list(module.parameters())
    parameters: list[Tensor | None] = []
    modules: list[Any] = [module]
    parents = set()  # Modules may refer to each other in a ring.
    for member in modules:
        if member is not None:
            state = member.__dict__  # Each attribute of a module costs a search for `__getattr__`.
            if own := state["_parameters"]:
                parameters += own.values()
            if (children := state["_modules"]) and id(member) not in parents:
                parents.add(id(member))
                modules += children.values()
    return parameters


def is_observed(module: Any) -> bool:
    """Whether calling a module runs anything but the ``forward`` of its class."""
    shared = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
        or "forward" in module.__dict__
        or has_own_convolution(module)
    )


def has_own_convolution(module: Any) -> bool:
    """Recipes for seamless images set this method on each convolution."""
    return "_conv_forward" in module.__dict__


def computes_as(module: Any, kind: Any) -> bool:
    """Whether a module has the class of torch's ``kind``, or a subclass that leaves its work alone."""
    own = type(module)
    return own is kind or (
        isinstance(module, kind)
        and all(getattr(own, name, None) is getattr(kind, name, None) for name in CONVOLUTION_METHODS)
    )


def widths_of(conv: Any) -> Sequence[int]:
    """The padding of a convolution, as ``pad`` takes it."""
    return conv._reversed_padding_repeated_twice


def inductor_refuses(tensor: Tensor) -> bool:
    """Whether Inductor generates no code for this tensor's dtype on its device."""
    from torch._inductor.lowering import unsupported_output_tensor  # Slow to import; only a compiler asks.

    return unsupported_output_tensor(tensor)


_forward_mode_was_compiled = False


def may_be_in_forward_mode() -> bool:
    """Whether tensors may carry tangents.

    A graph from Dynamo enters forward mode without telling Python, which knows only while Dynamo traces it.
    """
    global _forward_mode_was_compiled
    if forward_ad._current_level < 0:
        return _forward_mode_was_compiled or under_torch_func()
    _forward_mode_was_compiled |= _dispatch_modes() > 0  # Dynamo runs each operator in a fake mode.
    return True


def called_by_inductor() -> bool:
    """Whether code that Inductor generated is on the stack. It reuses a result, and leaves the tangent stale."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(
        frame.f_globals.get("__name__", "").startswith("torch._inductor.runtime.compile_tasks.") for frame in frames
    )


def tangents_are_on() -> bool:
    """Whether operators compute tangents now. They do not inside an ``autograd.Function``."""
    return _C._is_fwd_grad_enabled()


set_tangents = forward_ad._set_fwd_grad_enabled


def apply_at_this_level(function: type[torch.autograd.Function], *args: Any) -> Any:
    """``function.apply`` for an autograd kernel. ``torch.func`` runs one for each of its levels, as it does torch's.

    The public ``apply`` would start over from the top level, and Dynamo refuses to trace one that has a ``jvp``.
    """
    if not under_torch_func():
        return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]
    with enable_single_level_autograd_function():
        return _single_level(function).apply(*args)


@functools.cache
def _single_level(function: type[torch.autograd.Function]) -> Any:
    """Its methods on the base class that ``torch.func`` leaves alone. From torch 2.14, it takes over all others."""
    methods = {name: vars(function)[name] for name in ("forward", "backward", "jvp") if name in vars(function)}
    return type(function.__name__, (torch.autograd.function._SingleLevelFunction,), methods)


def parameters_in_schema(op: Any) -> list[Any]:
    """An operator's parameters, with their names, types and defaults."""
    return op._schema.arguments


def is_transformed(tensor: Tensor) -> bool:
    """Whether ``torch.func`` has wrapped it."""
    return _C._functorch.is_functorch_wrapped_tensor(tensor)


def has_plain_keys(tensor: Tensor) -> bool:
    """Whether it is as plain as its type says. Autograd may pass batched gradients, or zeros with no memory."""
    return only_backend_left(_C._dispatch_keys(tensor))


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


def traced_node(traced: Tensor) -> Any:
    """The graph node that holds the present value of a tensor in functionalization, or None if no graph is recorded."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot  # Loaded by any tracer.

    if (mode := get_proxy_mode()) is None:
        return None
    slot = get_proxy_slot(traced.from_functional(), mode.tracer, None)  # type: ignore[attr-defined]
    return None if slot is None else slot.proxy.node


def share_storage(tensors: Sequence[Tensor]) -> bool:
    """Whether any two are aliases. It works on traced tensors, which have no addresses."""
    return len({tensor.untyped_storage()._cdata for tensor in tensors}) < len(tensors)


def autograd_forbids_write(view: Tensor) -> bool:
    """Whether autograd cannot record a write to this view. ``mark_dirty`` finds out only after the write."""
    return bool(_C._autograd._get_creation_meta(view) != _C._autograd.CreationMeta.DEFAULT)


def negated_view(tensor: Tensor) -> Tensor:
    """The counterpart of ``Tensor.conj`` for the negative bit."""
    return torch._neg_view(tensor)


def empty_on_gpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: int) -> Tensor:
    """``torch.empty_strided`` as Inductor calls it: in less host time, and not filled in deterministic mode."""
    if device == _C._cuda_getDevice():
        return _C._dynamo.guards._empty_strided_cuda(tuple(shape), strides, dtype)  # It refuses a torch.Size.
    with torch.cuda.device(device):
        return empty_on_gpu(shape, strides, dtype, device)


def empty_quantized(shape: Sequence[int], like: Tensor) -> Tensor:
    """An uninitialised tensor with the scale and zero point of ``like``. ``new_empty`` loses them."""
    return torch._empty_affine_quantized(
        shape, scale=like.q_scale(), zero_point=like.q_zero_point(), dtype=like.dtype, device=like.device
    )


@contextlib.contextmanager
def quick_interpreter() -> Iterator[None]:
    """Skip what takes most of the interpreter's time, and mend its masks.

    Its overflow checks report nothing outside debug mode. And it patches ``triton.language`` anew at every call of a
    helper, where once for each module will do. It also broadcasts a comparison of scalars in the type of those scalars,
    which Triton 3.9 then refuses as a mask.
    """
    from triton.runtime import interpreter

    builder, patch, patched = interpreter.interpreter_builder, interpreter._patch_lang, set()

    def patch_once(function: Any) -> Any:
        if function.__module__ not in patched:
            patched.add(function.__module__)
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

    It decides speed alone. ``tests/test_ahead_of_time.py`` checks it against the installed release.
    """
    return 0 if triton_version.startswith("3.6.") else 1


def stream_readers() -> tuple[Callable[[], int], Callable[[int], int]]:
    """The current GPU, and the handle of a GPU's current stream. The public forms cost as much as a launch."""
    return _C._cuda_getDevice, _C._cuda_getCurrentRawStream


def layout_guard(tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """A test, in one C++ call, that a list of this length has these types, flags, dtypes, devices, sizes and strides.

    It holds no tensor. It also fails where the thread has since entered or left autocast or inference mode.
    """
    firsts: dict[int, int] = {}
    origins = [firsts.setdefault(id(tensor), place) for place, tensor in enumerate(tensors)]
    # torch's guard fails on a tensor that comes twice, so repeats are compared with their origins instead.
    is_first = [origin == place for place, origin in enumerate(origins)]
    repeats = [(place, origin) for place, origin in enumerate(origins) if origin != place]
    distinct = itertools.compress(tensors, is_first)
    check = _C._dynamo.guards.TensorGuards(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    if not repeats:
        return lambda given: check(*given)
    return lambda given: check(*itertools.compress(given, is_first)) and all(given[a] is given[b] for a, b in repeats)


def address_guard(tensors: Sequence[Tensor]) -> Callable[[list[Tensor]], bool]:
    """A test that a list of this length has these addresses. GPU builds of torch make it in one C++ call."""
    addresses, places = list(map(Tensor.data_ptr, tensors)), list(range(len(tensors)))
    if in_one_call := getattr(_C, "_tensors_data_ptrs_at_indices_equal", None):
        return lambda given: in_one_call(given, addresses, places)
    return lambda given: list(map(Tensor.data_ptr, given)) == addresses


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
