"""The private names of Dynamo, functionalization and Inductor."""

import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses import functional_tensor

FunctionalTensorMode = functional_tensor.FunctionalTensorMode
"""The mode in which ``torch.compile`` turns writes into pure functions."""

_C: Any = torch._C

_frames = _C._dynamo.eval_frame

Function = TypeVar("Function", bound=Callable[..., Any])


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep Dynamo out of a function and all that it calls. It would trace them when a graph break runs an operator.

    ``torch.compiler.disable`` does the same, but imports Dynamo, which takes seconds, and slows every call.
    """
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))


def skip_in_dynamo(function: Callable[..., Any]) -> None:
    """Make Dynamo pass over this function alone, as it does ``Module.__call__``, and compile the next that it calls."""
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
    _frames.set_code_exec_strategy(function.__code__, strategy)


def before_compiling(callback: Callable[[object], None]) -> None:
    """Have Dynamo call this before it looks at a frame, if it has been imported. ``torch.compiler.reset`` undoes it."""
    handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    if handler is not None and callback not in handler.start_callbacks:
        handler.register_start_callback(callback)


def outside_graphs(function: Function) -> Function:
    """``torch.compiler.disable`` for a method: a compiled caller breaks its graph there, and runs it eagerly."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    hide_from_dynamo(function)
    return function


def inductor_refuses(tensor: Tensor) -> bool:
    """Whether Inductor generates no code for this tensor's dtype on its device."""
    from torch._inductor.lowering import unsupported_output_tensor  # Slow to import; only a compiler asks.

    return unsupported_output_tensor(tensor)


def called_by_inductor() -> bool:
    """Whether code that Inductor generated is on the stack. It reuses a result, and leaves the tangent stale."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(
        frame.f_globals.get("__name__", "").startswith("torch._inductor.runtime.compile_tasks.") for frame in frames
    )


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
