"""A rule gives the modules of one class a new ``forward``, and says when they cannot have it."""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.nn import Module

from .._compat.modules import computes_as, is_observed

RULES: dict[str, "Rule"] = {}
"""By the qualified name of the class, so that no library has to be imported to look for its modules."""


@dataclass(frozen=True, eq=False)
class Rule:
    forward: Callable[..., Any]
    """It returns ``NotImplemented`` to leave a call to the class's own."""
    does: str
    """For the report."""
    known: Sequence[str] = ()
    """The fingerprints of the versions of ``methods`` that it was written for. Without any, it takes every version."""
    methods: Sequence[str] = ("forward",)
    parts: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The children that it does not call, with the classes or rules that each may have. ``None`` allows none."""
    keeps_bits: bool = False
    """Whether it can. ``forward`` then takes the keyword ``exact``."""
    concerns: Callable[[Any], bool] = lambda module: True
    """Whether there is anything to gain."""
    refuses: Callable[[Any], str | None] = lambda module: None
    """Why it does not suit this module's settings."""
    base: type[Module] | None = None
    """A class of ours that the module also becomes, with these ``attributes``."""
    attributes: Mapping[str, Any] = field(default_factory=dict)


class Applied(NamedTuple):
    """What a rewritten class holds as ``_fillops``."""

    rule: Rule
    stock: type[Module]


def rule(*classes: str, **options: Any) -> Callable[[Callable[..., Any]], Rule]:
    """Register the decorated function as the ``forward`` of the classes with these qualified names."""

    def register(forward: Callable[..., Any]) -> Rule:
        RULES.update(dict.fromkeys(classes, made := Rule(forward, **options)))
        return made

    return register


def applied_to(module: Any) -> Applied | None:
    return getattr(type(module), "_fillops", None)


def find_rule(kind: type) -> tuple[Rule, type] | None:
    """The rule of the nearest class that has one, and that class."""
    named = ((f"{base.__module__}.{base.__qualname__}", base) for base in kind.__mro__)
    return next(((RULES[name], base) for name, base in named if name in RULES), None)


def class_obstacle(kind: type, found: Rule, origin: type) -> str | None:
    """Why a class cannot take the rule that was written for ``origin``."""
    for name in found.methods:
        if getattr(kind, name, None) is not getattr(origin, name, None):
            return f"it is a subclass with its own {name}"
    methods = tuple(getattr(origin, name, None) for name in found.methods)
    library = origin.__module__.partition(".")[0]
    if any(not getattr(method, "__module__", "").startswith(library) for method in methods):
        return f"{origin.__name__} has been patched"
    if found.known and fingerprint(*methods) not in found.known:
        return f"this version of {library} has a {origin.__name__} that is not one of those we know"
    return None


def obstacle(module: Any, found: Rule) -> str | None:
    """Why a module cannot take its rule now. Each call asks, since hooks and adapters may come at any time."""
    for name, kinds in found.parts.items():
        part = module
        for step in name.split("."):
            part = getattr(part, step, None)
        if part is None:
            if None not in kinds:
                return f"it has no {name}"
        elif not any(is_kind(part, kind) for kind in kinds):
            return f"its {name} is a {type(part).__name__} that cannot be fused"
        elif is_observed(part):
            return f"its {name} has hooks"
        elif (applied := applied_to(part)) is not None and (reason := obstacle(part, applied.rule)):
            return f"in its {name}, {reason}"
    return found.refuses(module)


def is_kind(part: Any, kind: Any) -> bool:
    """``kind`` is a rule, a class of torch's, or None."""
    if isinstance(kind, Rule):
        applied = applied_to(part)
        return applied is not None and applied.rule is kind
    return kind is not None and computes_as(part, kind)


@functools.cache
def fingerprint(*methods: Any) -> str | None:
    """A digest of what these functions do. Layout, comments, docstrings and annotations do not count."""
    try:
        trees = [ast.parse(textwrap.dedent(inspect.getsource(method))) for method in methods]
    except (OSError, TypeError, SyntaxError):
        return None
    return hashlib.sha256(repr(_outline(trees)).encode()).hexdigest()[:12]


def _outline(node: Any) -> Any:
    """The same in every version of Python, unlike ``ast.dump``."""
    if isinstance(node, list):
        return [_outline(n) for n in node if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))]
    if isinstance(node, ast.JoinedStr):
        return "message"
    if isinstance(node, ast.AST):
        fields = ((name, value) for name, value in ast.iter_fields(node) if name not in ("annotation", "returns"))
        return [type(node).__name__, *((name, _outline(value)) for name, value in fields if value not in (None, []))]
    return node
