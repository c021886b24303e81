"""The dispatcher's private names: schemas, keys, and what may be watching a call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from .autograd import under_torch_func
from .exporters import is_jit_tracing

_C: Any = torch._C
_Key = _C.DispatchKey

OpOverload = torch._ops.OpOverload
KeySet = torch._C.DispatchKeySet

# Autograd kernels of our own: `register_autograd` refuses in-place operators, and drops tangents silently.
AFTER_AUTOGRAD = _C._after_autograd_keyset

AFTER_IN_PLACE = _C._after_ADInplaceOrView_keyset

below_autograd = _C._AutoDispatchBelowAutograd

below_in_place = _C._AutoDispatchBelowADInplaceOrView

TORCH_FUNC_KEY = "FuncTorchDynamicLayerFrontMode"
"""Where ``torch.func`` meets an operator, before it wraps the tensors that a transformed function has captured."""

SUBCLASS_KEY = "PythonTLSSnapshot"
"""The first key of a call that has a tensor subclass or a mode, above autograd and in inference mode too.

``register_sharding`` would import ``DTensor``, which takes seconds, and cannot give a rank values of its own.
"""

VMAP_KEY = "FuncTorchBatchedDecomposition"
"""Where ``vmap`` looks for a form of an operator that calls others. ``register_vmap`` takes only a rule."""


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
    *filter(None, [_C._parse_dispatch_key("Named")]),  # Up to torch 2.12. Our results have no names.
)

_dispatch_modes = _C._len_torch_dispatch_stack

_function_mode_enabled = _C._is_torch_function_mode_enabled
_is_compiling = torch.compiler.is_dynamo_compiling

dynamo_is_waiting: Callable[[], object] = _C._dynamo.eval_frame.get_eval_frame_callback
"""True inside a compiled function, where Dynamo would compile the next Python function that is called."""


def only_backend_left(keyset: KeySet) -> bool:
    """Whether a redispatch with these keys could reach nothing but our own kernels."""
    return not keyset.raw_repr() & _OTHER_KEYS


def has_plain_keys(tensor: Tensor) -> bool:
    """Whether the tensor is as plain as its type says. Autograd may pass batched gradients, or zeros with no memory."""
    return only_backend_left(_C._dispatch_keys(tensor))


def thread_keys_are_plain() -> bool:
    """Whether this thread adds no key of its own to every call, as functionalization does."""
    return only_backend_left(_C._dispatch_tls_local_include_set())


def autograd_is_excluded() -> bool:
    """As in inference mode, or below an autograd kernel."""
    return _C._dispatch_tls_is_dispatch_key_excluded(_Key.AutogradFunctionality)


def is_watched() -> bool:
    """Whether a mode, the profiler or forward mode watches this thread's operators.

    Transforms and tracers are not asked for. They add dispatch keys to the thread, which a ``layout_guard`` sees.
    """
    return (
        _dispatch_modes() > 0
        or _function_mode_enabled()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


def is_intercepted() -> bool:
    """Whether a dispatch mode, a transform, forward mode or a tracer gives operators another meaning."""
    return _dispatch_modes() > 0 or under_torch_func() or forward_ad._current_level >= 0 or is_jit_tracing()


def thread_is_plain() -> bool:
    """Whether no compiler, mode, transform, tracer or profiler is watching this thread's operators."""
    return not (_is_compiling() or dynamo_is_waiting() or is_watched() or under_torch_func() or is_jit_tracing())


def put_in_front(op: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Make an overload, or the packet of all overloads, call ``wrap(dispatcher)`` in place of the dispatcher.

    torch 2.14 replaces the same attribute for its own Python dispatch. The hash of ``op`` changes with it.
    """
    op._op = functools.wraps(op._op)(wrap(op._op))
    if not isinstance(op, OpOverload):  # TorchScript knows a packet by this function.
        torch.jit._builtins._register_builtin(op._op, op._qualified_op_name)


class SchemaParameter(NamedTuple):
    name: str
    type: str
    """As torch prints it, without any ``Optional``: ``Tensor``, ``int``, ``List[int]``, ``number`` and so on."""
    is_optional: bool
    holds_tensors: bool
    holds_scalars: bool
    is_written: bool
    is_keyword_only: bool
    has_default: bool
    default: object


def parameters_in_schema(schema: str) -> list[SchemaParameter]:
    """It registers nothing, so a declaration can be checked first."""
    return [
        SchemaParameter(
            name=parameter.name,
            type=str(parameter.real_type.getElementType() if _is_optional(parameter) else parameter.real_type),
            is_optional=_is_optional(parameter),
            holds_tensors="Tensor" in str(parameter.type),
            holds_scalars="number" in str(parameter.type),
            is_written=parameter.is_write,
            is_keyword_only=parameter.kwarg_only,
            has_default=parameter.has_default_value(),
            default=parameter.default_value,
        )
        for parameter in _C.parse_schema(schema).arguments
    ]


def _is_optional(parameter: Any) -> bool:
    return isinstance(parameter.real_type, _C.OptionalType)
