"""A module is rewritten by changing its class to a subclass. Its parameters, hooks and place in the model stay."""

import functools
from collections.abc import Callable
from typing import Any

from torch.nn import Module
from torch.nn.utils import parametrize

from .rules import Applied, Rule, applied_to, class_obstacle, find_rule, obstacle


def rewrite(module: Module, rule: Rule, exact: bool) -> None:
    kind: Any = type(module)
    if parametrize.is_parametrized(module):  # torch needs its own class to stay outermost.
        module.__class__ = _rebased(kind, lambda stock: _subclass(stock, rule, exact))
    else:
        module.__class__ = _subclass(kind, rule, exact)


def unwrite(module: Module) -> None:
    module.__class__ = _stock_class(type(module))


def new_module(kind: Any, exact: bool) -> Module:
    """An empty rewritten module, or a stock one if the rule no longer fits its class. Pickles name this function."""
    found = find_rule(kind)
    if found is not None and class_obstacle(kind, *found) is None:
        kind = _subclass(kind, found[0], exact)
    return object.__new__(kind)


def _stock_class(kind: Any) -> Any:
    """Parametrizations and FSDP may have put a class of their own around ours."""
    if "_fillops" in vars(kind):
        return kind._fillops.stock
    return _rebased(kind, _stock_class) if hasattr(kind, "_fillops") else kind


def _rebased(kind: type, change: Callable[[Any], Any]) -> Any:
    return type(kind.__name__, tuple(map(change, kind.__bases__)), dict(vars(kind)))


@functools.cache
def _subclass(stock: Any, rule: Rule, exact: bool) -> Any:
    options = {"exact": exact} if rule.keeps_bits else {}

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # An offloading hook keeps the method that it wrapped, and so can call this one after `restore`.
        if applied_to(self) is not None and obstacle(self, rule) is None:
            result = rule.forward(self, *args, **kwargs, **options)
            if result is not NotImplemented:
                return result
        return stock.forward(self, *args, **kwargs)

    forward.__code__ = forward.__code__.replace()  # Dynamo allows each code object only a few graphs.
    functools.update_wrapper(forward, stock.forward)

    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not subclass:
            return stock.__reduce_ex__(self, protocol)
        return new_module, (stock, exact), self.__getstate__()

    members = {**rule.attributes, "_fillops": Applied(rule, stock), "forward": forward, "__reduce_ex__": reduce}
    # Libraries pick modules by the names of their classes: to initialise, shard, place or trace them.
    members |= {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    if rule.base is not None:
        members |= {name: getattr(stock, name) for name in ("__init__", "reset_parameters")}
    subclass = type(stock.__name__, (stock,) if rule.base is None else (rule.base, stock), members)
    return subclass
