"""Which of its tensors a call may write to, or lay open to writes that the function protocol does not show."""

import enum
import os
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.subclasses import OPERATORS, writes_an_argument


class Writes(enum.Enum):
    NOTHING = enum.auto()
    """Unless it is given ``out`` or ``inplace``."""
    FIRST = enum.auto()
    ANY = enum.auto()
    """Any of its arguments."""
    EVERYTHING = enum.auto()
    """A backward pass runs hooks, and adds to gradients."""


_TORCH = torch.__path__[0] + os.sep
_TORCHS_OWN = {None, "torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch.nn.init"}
_GIVE_MEMORY = {
    "data_ptr",
    "untyped_storage",
    "storage",
    "numpy",
    "__array__",
    "__dlpack__",
    "__cuda_array_interface__",
}
_AUGMENT = {f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()}  # noqa: SIM905
_REBIND = {"__set__", "__setstate__", "module_load"}
_UPDATE_OTHERS = ("batch_norm", "instance_norm", "embedding", "fake_quant", "_foreach_", "_fused_", "_amp_")


def writes_of(func: Callable[..., Any]) -> Writes:
    if isinstance(func, OPERATORS):
        return Writes.ANY if writes_an_argument(func) or "norm" in str(func) else Writes.NOTHING
    name, module = getattr(func, "__name__", ""), getattr(func, "__module__", None)
    if name == "__get__":
        name = getattr(func.__self__, "__name__", "__cuda_array_interface__")  # type: ignore[attr-defined]
    if func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
        return Writes.EVERYTHING
    is_known = module in _TORCHS_OWN or str(module).startswith("torch._C")
    if not is_known or module == "torch.nn.init" or any(part in name for part in _UPDATE_OTHERS):
        return Writes.ANY
    return Writes.FIRST if name in _GIVE_MEMORY or name in _REBIND or names_a_write(name) else Writes.NOTHING


def names_a_write(name: str) -> bool:
    """Whether a function of this name works in place."""
    return name in _AUGMENT or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def written_by(writes: Writes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments that a call may write to, in any nesting."""
    if writes is Writes.ANY or (writes is Writes.FIRST and not args):
        return args, kwargs
    return kwargs.get("out"), args[:1] if writes is Writes.FIRST or kwargs.get("inplace") else None


def surely_written(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments whose elements an in-place operator or an ``out`` replaces, in any nesting."""
    is_in_place = kwargs.get("inplace") or names_a_write(getattr(func, "__name__", "").partition(".")[0])
    return kwargs.get("out"), args[:1] if is_in_place else None


def trains(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call of a batch norm, in either spelling, updates its running statistics."""
    return bool(kwargs.get("training", args[5] if len(args) > 5 else False))


def running_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Those of its arguments that may be these statistics."""
    return [arg for arg in (*args[1:5], *map(kwargs.get, ("running_mean", "running_var"))) if isinstance(arg, Tensor)]


def is_counter(tensor: Any) -> bool:
    """Whether it is one integer in memory of its own, as a batch norm's count is. No value can read that memory."""
    is_one = type(tensor) is Tensor and tensor.dtype is torch.int64 and not tensor.dim()
    return is_one and tensor.layout is torch.strided and len(tensor.untyped_storage()) == 8


def tensors_in(nest: Any, depth: int = 4) -> Iterator[Tensor]:
    """It looks only so deep, since a model's argument may contain itself."""
    if isinstance(nest, slice):
        nest = nest.start, nest.stop, nest.step
    for item in nest.values() if isinstance(nest, dict) else nest:
        if isinstance(item, Tensor):
            yield item
        elif depth and isinstance(item, (list, tuple, dict, slice)):
            yield from tensors_in(item, depth - 1)


def is_private_attribute(func: Callable[..., Any]) -> bool:
    """Whether it gets or sets one. Autograd's C++ does so in the middle of a call, while it holds the tensor."""
    return isinstance(func, types.MethodWrapperType) and getattr(func.__self__, "__name__", "").startswith("_")


def is_patch(func: Callable[..., Any]) -> bool:
    """Whether a user has put it in the place of one of the Python functions of ``torch.nn.functional``."""
    code = getattr(func, "__code__", None)
    is_foreign = not isinstance(func, types.BuiltinFunctionType) and not (code and code.co_filename.startswith(_TORCH))
    return is_foreign and any(func is other for other in vars(F).values())


def unpatched(frame: types.FrameType | None) -> Callable[..., Any]:
    """The function whose call reached a mode under the name of its patch. Calling the patch would apply it twice."""
    while frame and frame.f_globals is not vars(F):
        frame = frame.f_back
    assert frame is not None
    return types.FunctionType(frame.f_code, frame.f_globals)
