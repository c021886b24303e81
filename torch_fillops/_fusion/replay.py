"""Remembering what a rule did, so that the next call of the same kind only does it.

A rule takes longer on the host than the operator that it stands for. But what it does depends only on its constant
arguments, on the layouts of its tensors, and on the structure of the pending values behind them. So a kind of call
that comes again is recorded as a Python function. That tests those three things, runs the same operators on tensors,
and leaves the same values behind as the rule would have. For a ReLU after a convolution it is, in outline:

    def replay(c, owner, args, kwargs):
        [x1] = args
        if type(x1) is not Deferred or x1.state.form != c[0]: return MISS
        x2 = x1.state.value
        if x2.tag is not c[1]: return MISS
        [x3, x4, *_] = x2.inputs
        x5 = new(Chain); x5.inputs = Inputs(x3, x4); x5.options = c[2]; x5.tag = c[3]
        return Described(x5, c[0])

A rule must therefore keep no state of its own, and must allocate and view tensors through torch's function protocol.
"""

import re
import textwrap
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._compat.subclasses import version_of, without_function_protocol
from .._compat.tensors import layout_guard
from .._core.cache import Table, cached
from .._core.gate import is_ordinary
from .deferred import Deferred
from .effects import Writes, writes_of
from .values.base import KEPT, SHOWN, Given, Memory, Value, arranged

Replay = Callable[[object, Any, Any], Any]

MISS, BY_RULE = object(), object()
"""What a replay returns for a call of another kind, and for a kind whose effects it cannot stand for."""

_CONSTANTS = frozenset({type(None), type(...), bool, int, str, slice, torch.dtype, torch.device, torch.memory_format})
_SEQUENCES = (tuple, list, torch.Size)
_VARY_IN_LAYOUT = (torch.convolution, torch.nn.functional.interpolate)
"""A flag may give these another backend, and so their results another layout."""
_KINDS_FOR_A_KEY = 24
_PATIENCE = 16
"""Recording takes as long as several calls by the rule. So it waits for the model's next call, or for so many more."""
_seen = Table[tuple[int, int]](8192)
_tags = Table[object](8192)
_replays = Table[tuple[Replay, ...]](8192)


class _Unrepeatable(Exception):
    pass


def replayed(owner: Any, context: str, func: Any, args: Any, kwargs: Any, apply: Callable[..., Any]) -> Any:
    """What ``apply(func, args, kwargs)`` gives. ``context`` names all else that this depends on."""
    first = args[0] if args else None
    if type(first) in _SEQUENCES and first:
        first = first[-1]
    if type(first) is Deferred and first.state.owner is owner:
        key = func, context, first.state.value.tag or _tag_of(first.state.value)
    elif isinstance(first, Value):
        key = func, context, first.tag or _tag_of(first)
    else:
        key = func, context, first.shape if type(first) is Tensor and not first.is_nested else None
    if (known := _replays.get(key)) is None:
        first_owner, count = _seen.get(key) or (owner.number, 0)
        if first_owner == owner.number and count < _PATIENCE:
            _seen.add(key, (first_owner, count + 1))
            return apply(func, args, kwargs)
        known = ()
    for replay in known:
        if (result := replay(owner, args, kwargs)) is not MISS:
            return apply(func, args, kwargs) if result is BY_RULE else result
    try:
        recorder = _Recorder(owner, args, kwargs)
    except _Unrepeatable:
        return apply(func, args, kwargs)
    result, replay = recorder.record(apply, func, args, kwargs)
    _replays.add(key, (*known[1 - _KINDS_FOR_A_KEY :], replay))
    return result


def _tag_of(value: Value) -> object:
    """One object for all values that differ only in their tensors and inputs."""
    description: Any
    if (tensor := value.tensor) is None and value.is_sealed:
        description = None
    elif tensor is None:
        own = repr([getattr(value, name) for name in type(value).__slots__])
        description = own, tuple(part is None for part in value.inputs)
    else:
        with without_function_protocol():
            description = tensor.stride(), tensor.requires_grad, value.memory is SHOWN
    key: Any = type(value), value.shape, value.dtype, description
    if (tag := _tags.get(key)) is None:
        _tags.add(key, tag := object())
    value.tag = tag
    return tag


class _Script:
    """The lines of a function, with a variable for each tensor, value and memory, and a constant for all else.

    It holds none of those three, so each is freed when it would be anyway.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._constants: list[object] = []
        self._names: dict[int, tuple[Callable[[], object], str]] = {}
        self._count = 0

    def variable(self) -> str:
        self._count += 1
        return f"x{self._count}"

    def name(self, thing: Any, variable: str | None = None) -> str:
        variable = variable or self.variable()
        self._names[id(thing)] = weakref.ref(thing), variable
        return variable

    def name_of(self, thing: Any) -> str | None:
        reference, variable = self._names.get(id(thing), (None, None))
        return variable if reference is not None and reference() is thing else None

    def write(self, line: str, *things: Any) -> None:
        """Each ``{}`` of the line stands for one of the things."""
        self.lines.append(line.format(*map(self.text, things)))

    def text(self, thing: Any) -> str:
        """An expression for it, after any lines that this needs."""
        if variable := self.name_of(thing):
            return variable
        if isinstance(thing, Tensor):
            raise _Unrepeatable
        if isinstance(thing, Value):
            return self._built(thing)
        if type(thing) is Memory and thing is not SHOWN:
            self.write(f"{self.name(thing)} = {{}}()", Memory)
            return self.text(thing)
        if type(thing) is list:
            return f"[{', '.join(map(self.text, thing))}]"
        if isinstance(thing, tuple) and any(isinstance(item, (Tensor, Value)) for item in thing):
            items = f"({', '.join(map(self.text, thing))},)"
            return items if type(thing) is tuple else f"{self.text(tuple.__new__)}({self.text(type(thing))}, {items})"
        if thing is None:
            return "None"
        self._constants.append(thing)
        return f"c[{len(self._constants) - 1}]"

    def _built(self, value: Value) -> str:
        if value.is_sealed:
            raise _Unrepeatable
        names = ["shape", "dtype", "inputs", "tensor", *(type(value).__slots__ if value.tensor is None else ["memory"])]
        fields = {name: self.text(getattr(value, name)) for name in names} | {"tag": self.text(_tag_of(value))}
        if type(value) is Given:
            fields["version"] = "None" if value.version is None else f"{self.text(version_of)}({fields['tensor']})"
        self.write(f"{(variable := self.name(value))} = {{}}({{}})", object.__new__, type(value))
        self.lines += [f"{variable}.{name} = {text}" for name, text in fields.items()]
        return variable

    def function(self) -> Replay:
        """Each variable is deleted after its last use, so that a replay needs no more memory than its rule."""
        last = {name: at for at, line in enumerate(self.lines) for name in re.findall(r"\bx\d+\b", line)}
        final = max((at for at, line in enumerate(self.lines) if re.match(r"x\d+ = c\[\d+\]\(x", line)), default=0)
        for name, at in last.items():
            self.lines[at] += f"\ndel {name}" * (at < final)
        return types.MethodType(_compiled("\n".join(self.lines)), tuple(self._constants))


@cached()
def _compiled(body: str) -> Callable[..., Any]:
    """Calls that differ only in their sizes share this code."""
    namespace: dict[str, Any] = {"MISS": MISS, "tag_of": _tag_of}
    exec(f"def replay(c, owner, args, kwargs):\n{textwrap.indent(body, ' ')}", namespace)
    return namespace["replay"]


class _Recorder(TorchFunctionMode):
    """It writes the tests of a call's arguments, and then all that the rule does with them."""

    def __init__(self, owner: object, args: Any, kwargs: dict[str, Any]) -> None:
        super().__init__()
        self._script, self._owner, self._is_whole = _Script(), owner, True
        self._old = weakref.WeakSet[Value]()
        plain: list[Tensor] = []
        self._unless(f"len(args) != {len(args)} or {'tuple(kwargs) != {}' if kwargs else 'kwargs'}", tuple(kwargs))
        self._test_all("args", args, plain)
        self._test_all("kwargs.values()", list(kwargs.values()), plain)
        if plain:
            self._unless(f"not {{}}({', '.join(map(self._script.text, plain))})", layout_guard(plain))
        self._tests = len(self._script.lines)
        for value in self._old:
            if type(value) is Given and value.version is not None:
                self._script.write("{}.read()", value)  # It raises after a write that no scope has seen.

    def _unless(self, condition: str, *things: Any) -> None:
        self._script.write(f"if {condition}: return MISS", *things)

    def _unpacked(self, source: str, count: int) -> list[str]:
        variables = [self._script.variable() for _ in range(count)]
        self._script.lines += [f"[{', '.join(variables)}] = {source}"] * bool(count)
        return variables

    def _is_new(self, variable: str, thing: Any) -> bool:
        """Give it this name, or test that the variable is the one that it has already."""
        if known := self._script.name_of(thing):
            self._unless(f"{variable} is not {known}")
            return False
        return bool(self._script.name(thing, variable))

    def _test_all(self, source: str, args: Sequence[Any], plain: list[Tensor]) -> None:
        for variable, arg in zip(self._unpacked(source, len(args)), args, strict=True):
            kind = type(arg)
            if kind in _CONSTANTS or kind is float:  # Python takes True for 1, and -0.0 for 0.0.
                differs = f"str({variable}) != {str(arg)!r}" if kind is float and not arg else f"{variable} != {{1}}"
                self._unless(f"type({variable}) is not {{0}} or {differs}", kind, arg)
            elif kind in _SEQUENCES:
                self._unless(f"type({variable}) is not {{}} or len({variable}) != {len(arg)}", kind)
                self._test_all(variable, arg, plain)
            elif isinstance(arg, Value):
                self._test_value(variable, arg)
            elif not (kind is Deferred or is_ordinary(arg)):
                raise _Unrepeatable
            elif self._is_new(variable, arg):
                if kind is Deferred:
                    self._test_deferred(variable, arg)
                else:
                    plain.append(arg)

    def _test_deferred(self, variable: str, tensor: Deferred) -> None:
        if (state := tensor.state).owner is not self._owner:
            raise _Unrepeatable
        own, value = self._script.variable(), self._script.variable()
        self._unless(f"type({variable}) is not {{}} or {variable}.state.owner is not owner", Deferred)
        self._script.lines.append(f"{own} = {variable}.state; {value} = {own}.value")
        self._unless(f"{own}.form != {{}} or {own}.aliases is {'not ' * (state.aliases is None)}None", state.form)
        self._test_value(value, state.value)

    def _test_value(self, variable: str, value: Value) -> None:
        if not self._is_new(variable, value):
            return
        self._old.add(value)
        self._unless(f"({variable}.tag or tag_of({variable})) is not {{}}", _tag_of(value))
        for name in ("tensor", "memory") if value.tensor is not None else ():
            if (member := getattr(value, name)) is not SHOWN:
                self._script.lines.append(f"{(own := self._script.variable())} = {variable}.{name}")
                self._is_new(own, member)
        inputs = () if value.is_sealed else value.inputs
        for own, part in zip(self._unpacked(f"{variable}.inputs", len(inputs)), inputs, strict=True):
            if part is not None:
                self._test_value(own, part)

    def record(self, apply: Callable[..., Any], *call: Any) -> tuple[Any, Replay]:
        token = KEPT.set(self._kept)
        try:
            with self:
                result = apply(*call)
        finally:
            KEPT.reset(token)
        self._write("return {}", result)
        if not self._is_whole:
            del self._script.lines[self._tests :]
            self._script.write("return {}", BY_RULE)
        return result, self._script.function()

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            is_idle = args and result is args[0] and writes_of(func) is Writes.NOTHING and "out" not in kwargs
            if not is_idle:
                places = ", ".join([*["{}"] * len(args), *(f"{name}={{}}" for name in kwargs)])
                self._write(f"{(variable := self._script.variable())} = {{}}({places})", func, *args, *kwargs.values())
                self._script.name(result, variable)
                if func in _VARY_IN_LAYOUT:
                    self._write("{0} = {1}({0}, {2})", result, arranged, result.stride())
        return result

    def _kept(self, value: Value) -> None:
        if value.is_sealed:
            self._is_whole = False
        elif value in self._old:
            self._write("{}.keep({}, {}).tag = {}", value, value.tensor, value.memory, _tag_of(value))

    def _write(self, line: str, *things: Any) -> None:
        try:
            self._script.write(line, *things)
        except _Unrepeatable:
            self._is_whole = False
