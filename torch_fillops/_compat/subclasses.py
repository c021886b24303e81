"""The private names that let a tensor exist before its elements do, and then turn into a plain one."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import _StopRecomputationError

_C: Any = torch._C
Subclass = TypeVar("Subclass", bound=Tensor)

without_function_protocol = _C.DisableTorchFunction

tree_map_only = _pytree.tree_map_only

any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled

without_dispatch_modes = _disable_current_modes

without_innermost_mode = torch.overrides._pop_mode_temporarily

DEVICE_QUERY = torch.ops.prim.device.default

reshape_alias = torch.ops.aten._reshape_alias.default
"""``as_strided`` for a view that is a reshape. Its backward pass is one too, where that of ``as_strided`` copies."""

_wrapper: Any = Tensor._make_wrapper_subclass
_STRIDED = torch.strided
_reinterpret = _C._dynamo.guards._reinterpret_tensor
_saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks


def hollow(
    kind: type[Subclass], shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Subclass:
    """A tensor with no memory. C++ code that asks for its device, as all does first, calls ``__torch_dispatch__``."""
    # After the strides: offset, format, dtype, layout, device, pinned, requires_grad, policy. Keywords take longer.
    return _wrapper(kind, shape, strides, None, None, dtype, _STRIDED, device, False, False, None, True)


def unbacked(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A plain tensor with no memory, for functions that read nothing but its description."""
    return _reinterpret(torch.empty(0, dtype=dtype, device=device), tuple(shape), tuple(strides), 0)


def exchange(first: Tensor, second: Tensor) -> bool:
    """Swap all but the attributes of two Python objects. ``torch.utils.swap_tensors`` refuses any that is in use.

    It fails if C++ holds either weakly, as a profiler that records shapes holds the inputs of each operator.
    """
    try:
        _C._swap_tensor_impl(first, second)
    except RuntimeError:
        return False
    first.__class__, second.__class__ = second.__class__, first.__class__
    return True


def lend_storage(borrower: Tensor, lender: Tensor) -> None:
    """Give a ``hollow`` tensor the memory and the layout of another."""
    torch._functionalize_unsafe_set(borrower, lender)
    if offset := lender.storage_offset():  # That leaves the offset as it was.
        with _C._DisableTorchDispatch(), _C._AutoDispatchBelowADInplaceOrView():
            torch.as_strided_(borrower, lender.shape, lender.stride(), offset)


def storage_id(tensor: Tensor) -> int:
    """The same for all aliases of a tensor, and 0 if it has no storage."""
    return _C._storage_address(tensor) if _C._has_storage(tensor) else 0


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def has_function_modes() -> bool:
    """Whether any mode but that of a default device expects to see the calls of torch's functions."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return any(type(mode) is not DeviceContext for mode in modes)


def is_innermost(mode: object) -> bool:
    return (count := _C._len_torch_function_stack()) > 0 and _C._get_function_stack_at(count - 1) is mode


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Leave every mode for a while, and let one that is entered meanwhile see all calls."""
    with contextlib.ExitStack() as stack:
        for _ in range(_C._len_torch_function_stack()):
            stack.enter_context(without_innermost_mode())
        stack.enter_context(_C._EnableTorchFunction())
        yield


def saving_hook() -> object:
    """The function that packs the tensors which autograd saves, as in a checkpoint, or None."""
    return (hooks := _saved_tensor_hooks(False)) and hooks[0]


def is_of_checkpoint(hook: object) -> bool:
    """Whether this ``saving_hook`` is that of either run of a checkpoint."""
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"


def is_of_second_run(hook: object) -> bool:
    """Whether it is that of the run in the backward pass, which is there only for the tensors that it saves."""
    return is_of_checkpoint(hook) and getattr(hook, "__qualname__", "").startswith("_recomputation_hook.")


def ends_second_run(error: BaseException) -> bool:
    """Whether a checkpoint raised it to leave that run, once the last tensor was saved."""
    return isinstance(error, _StopRecomputationError)


def without_saving_hook() -> contextlib.AbstractContextManager[None]:
    """Hide the tensors that a block saves from the hook in force, if there is one."""
    if saving_hook() is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


@contextlib.contextmanager
def unintercepted() -> Iterator[None]:
    """Run operators as if no mode, no transform and no operator had been entered."""
    tracks_views = _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False)
    with tracks_views, without_function_protocol(), _disable_current_modes(), _C._DisableFuncTorch():
        yield


def writes_an_argument(op: Any) -> bool:
    """For an overload in ``torch.ops``, or the packet of them."""
    overloads = [op] if isinstance(op, torch._ops.OpOverload) else [getattr(op, name) for name in op.overloads()]
    return any(overload._schema.is_mutable for overload in overloads)


OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def convolution_format(input: Tensor, weight: Tensor, *options: Any) -> torch.memory_format:
    """The layout that ``torch.convolution(input, weight, None, *options)`` would give, for 2-d and 3-d ones."""
    backend = _C._select_conv_backend(input, weight, None, *options, None)
    return _C._conv_determine_backend_memory_format(input, weight, backend)


def convolves_in_tf32() -> bool:
    """The older flag, ``allow_tf32``, raises once a program has used the newer ones."""
    precision = _C._get_fp32_precision_getter("cuda", "conv")
    return precision == "tf32"
