"""``explain``: what one call fuses, and what it leaves to torch."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from .._compat.subclasses import storage_id, without_function_protocol
from .._core.backend import uses_kernels
from . import sizes
from .calls import thread
from .context import Context
from .cuts.ranks import GATHERS, Ranks
from .cuts.schedule import Schedule
from .effects import Writes, tensors_in, writes_of
from .payoff import Trial, is_arithmetic
from .rules import RULES
from .scope import Exactness, Scope
from .values.base import PASSES

_SHOWN = 12


class Unfused(NamedTuple):
    """The calls of one of torch's operators that one module made."""

    operator: str
    module: str
    reason: str
    bytes: int
    """What they read and wrote."""
    calls: int


@dataclass(repr=False)
class Explanation:
    """What ``explain`` found. Printing it gives the counts, and the operators that moved the most bytes."""

    result: Any = None
    fused: Counter[str] = field(default_factory=Counter)
    """The number of fused passes of each kind, and of the convolutions that were shrunk in each way."""
    unfused: list[Unfused] = field(default_factory=list)
    """The operators that moved a large tensor through torch, most bytes first, but no convolution or product.

    With a mesh, it also has every operator for which a tensor was gathered.
    """
    sent: Counter[str] = field(default_factory=Counter)
    """With a mesh, the bytes that this rank sent to others, for each purpose."""
    collectives: Counter[str] = field(default_factory=Counter)

    def __repr__(self) -> str:
        lines = ["Fused:" if self.fused else "Nothing was fused."]
        lines += [f"  {count:4} x {kind}" for kind, count in self.fused.most_common()]
        lines.append("Left to torch:" if self.unfused else "No large pass was left to torch.")
        for operator, module, reason, nbytes, calls in self.unfused[:_SHOWN]:
            lines.append(f"  {nbytes / 1e6:9.1f} MB  {calls} x {operator} in {module or 'the model'}: {reason}")
        if len(self.unfused) > _SHOWN:
            lines.append(f"  and {len(self.unfused) - _SHOWN} more")
        lines += ["Sent to other ranks:"] * bool(self.sent)
        for purpose, nbytes in self.sent.most_common():
            lines.append(f"  {nbytes / 1e6:9.1f} MB  {self.collectives[purpose]} x {purpose}")
        return "\n".join(lines)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Call ``function`` once, and report what the optimized modules in that call fused, and what they left to torch.

    >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Softmax(1))
    >>> _ = optimize(model)
    >>> explain(model, torch.randn(1, 3, 5, 5)).result.shape
    torch.Size([1, 4, 3, 3])
    """
    observer, report = _Observer(getattr(function, "__self__", function)), Explanation()
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, thread, "observer", thread.observer)
        thread.observer = observer
        stack.callback(PASSES.reset, PASSES.set(report.fused))
        stack.enter_context(register_module_forward_pre_hook(observer.enter))
        stack.enter_context(register_module_forward_hook(observer.leave, always_call=True))
        with observer:
            report.result = function(*args, **kwargs)
    for ranks in observer.ranks:
        report.sent.update(ranks.sent)
        report.collectives.update(ranks.collectives)
    found = (Unfused(*key, nbytes, observer.calls[key]) for key, nbytes in observer.nbytes.most_common())
    report.unfused = list(found)
    return report


class _Observer(TorchFunctionMode):
    """It lies below any scope, and so sees the calls that really reach torch."""

    def __init__(self, root: object) -> None:
        super().__init__()
        self.nbytes: Counter[tuple[str, str, str]] = Counter()
        self.calls: Counter[tuple[str, str, str]] = Counter()
        self.declined: str | None = None
        """Why the scope has left the present call to torch."""
        self.ranks: list[Ranks] = []
        """Those of each scope that has a mesh."""
        self._gathered = 0
        self._names: dict[Module, str] = {}
        self._running: list[Module] = []
        self._thread = threading.get_ident()
        if isinstance(root, Module):
            self._name(root, "")

    def scope(self, context: Context, exact: Exactness, least_bytes: int) -> Scope:
        return _Explained(context, exact, least_bytes, self)

    def _name(self, root: Module, prefix: str) -> None:
        for name, module in root.named_modules(prefix=prefix):
            self._names.setdefault(module, name)

    def enter(self, module: Module, args: Any) -> None:
        if threading.get_ident() == self._thread:
            if module not in self._names:
                self._name(module, type(module).__name__)
            self._running.append(module)

    def leave(self, module: Module, args: Any, result: Any) -> None:
        if threading.get_ident() == self._thread and self._running:
            self._running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (torch.compiler.is_dynamo_compiling() or is_arithmetic(func) or _is_ours(func) or self._has_gathered()):
            with without_function_protocol():
                self._note(func, [*tensors_in((args, kwargs or {}))], [*tensors_in([result])], kwargs or {})
        return result

    def _has_gathered(self) -> int:
        """The bytes that have been sent for gathers since ``note_gathers`` last ran."""
        return sum(ranks.sent[GATHERS] for ranks in self.ranks) - self._gathered

    def note_gathers(self, func: Any) -> None:
        """Those since its last call were for this function. With none, they were for the results of the model."""
        nbytes = self._has_gathered()
        self._gathered += nbytes
        if nbytes and func is not None:
            self._add(
                getattr(func, "__name__", str(func)), "it has no rule for bands, so its input was gathered", nbytes
            )

    def _add(self, name: str, reason: str, nbytes: int) -> None:
        self.nbytes[key := (name, self._names[self._running[-1]] if self._running else "", reason)] += nbytes
        self.calls[key] += 1

    def _note(self, func: Any, inputs: list[Tensor], results: list[Tensor], kwargs: dict[str, Any]) -> None:
        name, storages = getattr(func, "__name__", str(func)), set(map(storage_id, inputs))
        writes = writes_of(func) is Writes.FIRST or kwargs.get("inplace") or "out" in kwargs
        if (
            name.startswith("new_")
            or name.endswith("_like")
            or not any(writes or storage_id(result) not in storages for result in results)
        ):
            return
        sizes_ = [tensor.numel() * tensor.itemsize for tensor in (*inputs, *results) if not tensor.is_meta]
        if inputs and max(sizes_, default=-1) >= sizes.LEAST_BYTES:
            self._add(name, self._reason(func, results[0]), sum(sizes_))

    def _reason(self, func: Any, result: Tensor) -> str:
        if not uses_kernels(result):
            return f"no kernel runs on {result.device}"
        if not isinstance(scope := thread.scope, Scope):
            return thread.reason or "it runs outside the optimized modules"
        if (rule := RULES.get(func)) is None:
            return "it has no fused form"
        if scope.exact and not rule.is_exact:
            return "exact=True, and its result would round differently"
        return self.declined or "there is no step to fuse it with"


def _is_ours(func: Any) -> bool:
    return "fillops" in f"{func} {getattr(func, '__module__', '')}"


class _Explained(Trial):
    replays = False

    def __init__(self, context: Context, exact: Exactness, least_bytes: int, observer: _Observer) -> None:
        super().__init__(context, exact, least_bytes)
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._observer.declined = None
        result = super().__torch_function__(func, types, args, kwargs)
        self._observer.note_gathers(func)
        return result

    def follow(self, schedule: Schedule) -> None:
        super().follow(schedule)
        self._observer.ranks += filter(None, [schedule.ranks])

    def run(self, call: Callable[[], Any]) -> Any:
        result = super().run(call)
        self._observer.note_gathers(None)
        return result

    def decline(self, reason: str) -> Any:
        self._observer.declined = reason
        return NotImplemented
