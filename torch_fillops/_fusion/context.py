"""The state of a thread that changes what an operator does. All tensors that are deferred together share one."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from .._compat.dispatcher import is_intercepted
from .._compat.subclasses import any_autocast, saving_hook, unintercepted, without_saving_hook
from .._compat.tensors import stream_readers

_is_grad_enabled, _is_inference = torch.is_grad_enabled, torch.is_inference_mode_enabled


class Context:
    """The state of the thread that makes it."""

    def __init__(self, device: torch.device, own_hook: object) -> None:
        """``own_hook`` is the hook for saved tensors under which the scope began, if any."""
        self.device, self.records, self._inference = device, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._autocast = _autocast_dtype(device)
        self._stream_of = functools.partial(stream_readers()[1], device.index) if device.type == "cuda" else int
        self._stream, self._is_intercepted = self._stream_of(), is_intercepted()
        self._own_stream: Any = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.own_hook, self._hook = own_hook, saving_hook()
        self.allows_deferring = not self._is_intercepted and (not self.records or self._hook is own_hook)
        """A checkpoint that began inside the scope will run its part again without it."""
        self.name = f"{device} {self.records} {self._inference} {self._autocast}"
        """The same for all contexts in which rules do the same."""

    def is_current(self) -> bool:
        return (
            _is_grad_enabled() is self.records
            and _is_inference() is self._inference
            and is_intercepted() is self._is_intercepted
            and self._stream_of() == self._stream
            and (not self.records or saving_hook() is self._hook)
            and (_autocast_dtype(self.device) if any_autocast() else None) is self._autocast
        )

    @property
    def has_moved(self) -> bool:
        """Whether the calling thread is on another stream."""
        return self._stream_of() != self._stream

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Run a block in this context, whatever the thread has entered since."""
        with contextlib.ExitStack() as stack:
            if self.has_moved:
                stack.callback(_wait_for, self._own_stream)
                stack.enter_context(torch.cuda.stream(self._own_stream))
            stack.enter_context(unintercepted())
            stack.enter_context(torch.inference_mode(self._inference))  # This also comes back from below autograd.
            stack.enter_context(torch.set_grad_enabled(self.records))
            stack.enter_context(torch.autocast(self.device.type, self._autocast, self._autocast is not None))
            stack.enter_context(without_saving_hook())  # The two runs of a checkpoint may come here at different times.
            yield


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _wait_for(stream: torch.cuda.Stream) -> None:
    """The model's other streams waited for this one before the late work was put on it, so the host waits instead."""
    if torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(stream.device).wait_stream(stream)
    else:
        stream.synchronize()
