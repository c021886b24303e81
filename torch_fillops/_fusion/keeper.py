"""The deferred tensors of one scope, and when each must be computed: for a write, for a consumer, or at the end."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._compat.autograd import tangents_are_on
from .._compat.subclasses import saving_hook, storage_id, without_function_protocol, without_saving_hook
from .bridge import hand_over
from .context import Context
from .cuts.schedule import Schedule
from .deferred import Deferred, State, fill, make_plain, with_aliases
from .effects import tensors_in
from .saved import Saved


class Keeper:
    """The ``Owner`` of those tensors. One is *lent* if a consumer that no mode sees has made it compute itself."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        self.was_disturbed = False
        """Whether the model used a second stream or a compiler, either of which makes deferring slow."""
        self.bridges = True
        self.schedule: Schedule | None = None
        self.on_lending: Callable[[], None] = lambda: None
        """Called when a tensor is lent, so that a consumer may have taken its history."""
        self._tensors: list[weakref.ref[Deferred]] = []
        self._saved: Saved | None = None
        """None until a rule is applied while gradients are recorded."""
        self._has_lent = False
        self._had_tangents = tangents_are_on()
        """The ``forward`` of an ``autograd.Function`` turns them off."""
        self._lock, self._thread = threading.RLock(), threading.get_ident()

    def _alive(self) -> list[Deferred]:
        alive = [tensor for reference in self._tensors if type(tensor := reference()) is Deferred]
        self._tensors = list(map(weakref.ref, alive))
        return alive

    def _before_write(self, written: Any) -> None:
        """Compute all that would read these tensors. None stands for all tensors."""
        with without_function_protocol():
            is_written = self._shares_memory(written)

            def has_stale_node(tensor: Deferred) -> bool:
                """Whether its node would read the new elements."""
                state = tensor.state
                return bool(state.owner and state.origin and any(map(is_written, state.origin[1:])))

            if self._saved:
                for tensor in [*filter(has_stale_node, self._alive())]:  # Releasing one makes its aliases plain too.
                    self.release(tensor)
            self._compute_readers(is_written)

    def _shares_memory(self, tensors: Any) -> Callable[[Any], bool]:
        if tensors is None:
            return lambda tensor: True
        storages = set(map(storage_id, tensors_in(tensors)))
        storages = self._saved.with_moved(storages) if self._saved else storages
        return lambda tensor: storage_id(tensor) in storages

    def _compute_readers(self, is_written: Callable[[Any], bool]) -> None:
        def reads(state: State) -> bool:
            values = (state.value, state.aliases.value) if state.aliases else (state.value,)
            return any(is_written(leaf.tensor) for value in values for leaf in value.leaves() if leaf.memory.is_shown)

        if self.schedule and self.context.is_current():
            self.schedule.run_readers(is_written)
        for tensor in self._alive():
            if (state := tensor.state).owner is None or not reads(state):
                continue
            if state.aliases is None and self.context.is_current():
                state.value.read()
            if reads(state):
                self.fill(tensor)

    def protect(self, written: Any) -> None:
        """Let no node of this scope keep the memory of these tensors."""
        if self._saved and (tensors := [*tensors_in(written)]):
            with without_function_protocol():
                values = (tensor.state.value for tensor in self._alive() if tensor.state.owner)
                self._saved.protect(tensors, [leaf.tensor for value in values for leaf in value.leaves()])  # type: ignore[misc]

    def fill(self, tensor: Deferred, stays: bool = True) -> None:
        """Compute a tensor, from any thread and in any context. Unless it ``stays`` deferred, it is then made plain."""
        with self._lock:
            if tensor.state.owner is None:
                return
            if stays:
                self._lend(tensor)
            self.was_disturbed |= self.context.has_moved
            # C++ may call from below autograd, and TorchScript does not let the end of a checkpoint's run through.
            is_direct = self.context.is_current() and not (stays and self.context.records)
            with without_function_protocol() if is_direct else self.context.restored():
                fill(tensor, self._saved)
                if stays and threading.get_ident() == self._thread:  # Its consumer may write to it, unseen.
                    self._compute_readers(self._shares_memory([tensor]))

    def _lend(self, tensor: Deferred) -> None:
        """A consumer may have taken its node. Only an ``autograd.Function`` saves that through our own checkpoint."""
        self._has_lent = True
        self.on_lending()
        if self._saved:
            is_seen = tangents_are_on() is not self._had_tangents and saving_hook() is self.context.own_hook
            with contextlib.nullcontext() if is_seen else without_saving_hook():
                self._saved.add(tuple(hand_over(alias.state.history) for alias in with_aliases(tensor)))

    def _take_back(self, operands: list[Tensor]) -> bool:
        """Whether any is deferred, once those that were lent are plain. A checkpoint's second run makes them so."""
        for tensor in operands:
            if type(tensor) is Deferred and tensor.state.owner is None:
                self.release(tensor)
        return Deferred in map(type, operands)

    def release(self, tensor: Tensor) -> None:
        """Make a tensor and its aliases plain. Inside an ``autograd.Function`` they must stay as they came."""
        if type(tensor) is not Deferred:
            return
        state = tensor.state
        is_own = state.owner is self or any(tensor is own() for own in self._tensors)
        aliases, stays = with_aliases(tensor), not is_own or tangents_are_on() is not self._had_tangents
        if state.owner is not None:
            state.owner.fill(tensor, stays)
        if not stays:
            for alias in aliases:
                make_plain(alias)

    def settle_all(self) -> None:
        for tensor in self._alive():
            self.release(tensor)
