"""The state of a thread that changes what an operator does. All tensors that are deferred together share one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .._compat.subclasses import hooks_saved_tensors, is_intercepted, unintercepted
from .._compat.tensors import stream_readers

State = tuple[bool, bool, object, int, bool]
"""Grad mode, inference mode, autocast's dtype or False, the stream, and whether operators may be deferred."""


class Context(NamedTuple):
    device: torch.device
    read: Callable[[], State]
    """It gives the state of the calling thread."""
    state: State
    stream: torch.cuda.Stream | None
    name: str
    """The same for all contexts in which rules do the same."""

    @property
    def records(self) -> bool:
        return self.state[0]

    @property
    def allows_deferring(self) -> bool:
        return self.state[4]

    @property
    def has_moved(self) -> bool:
        """Whether the calling thread is on another stream."""
        return self.read()[3] != self.state[3]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Run a block in this context, whatever the thread has entered since."""
        grad, inference, autocast, *_ = self.state
        with contextlib.ExitStack() as stack:
            if self.stream is not None and self.has_moved:
                stack.callback(_wait_for, self.stream)
                stack.enter_context(torch.cuda.stream(self.stream))
            stack.enter_context(unintercepted())
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(grad))
            stack.enter_context(torch.autocast(self.device.type, autocast or None, bool(autocast)))  # type: ignore[arg-type]
            if hooks_saved_tensors():  # A checkpoint must not count what was asked for before it began.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
            yield


def current_context(device: torch.device) -> Context:
    kind, index, is_gpu = device.type, device.index, device.type == "cuda"
    stream_of = stream_readers()[1] if is_gpu else lambda index: 0

    def read() -> State:
        grad = torch.is_grad_enabled()
        return (
            grad,
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            stream_of(index),
            # A checkpoint's second run starts in the middle of the model, and must save the tensors that the first did.
            not (is_intercepted() or (grad and hooks_saved_tensors())),
        )

    state = read()
    return Context(device, read, state, torch.cuda.current_stream(device) if is_gpu else None, f"{device}{state[:3]}")


def _wait_for(stream: torch.cuda.Stream) -> None:
    """The model's other streams waited for this one before the late work was put on it, so the host waits instead."""
    if torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(stream.device).wait_stream(stream)
    else:
        stream.synchronize()
