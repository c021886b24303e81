"""How a module is made to call ``calls.run``, while its class, its ``forward`` and its hooks stay as they are."""

import copy
import copyreg
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from .._compat.compiler import skip_in_dynamo
from .._compat.dispatcher import dynamo_is_waiting
from .._compat.modules import CALL, REPLICATE
from .calls import Choices, Settings, run
from .cuts.schedule import Cuts
from .scope import Exactness

METHODS = ("encode", "decode")
"""By custom, an autoencoder is called through these. One scope around them lets its caches stay deferred."""

PART = "_fillops_part"
"""The attribute that marks a module which an optimized parent calls."""

_REDUCE = "__reduce_ex__"


class _Bound:
    """A method that one module has of its own. It holds the module weakly, so that ``del`` still frees its memory."""

    __slots__ = ("module", "settings")

    def __init__(self, module: Module, settings: Settings) -> None:
        self.module: Any = weakref.ref(module)
        self.settings = settings

    def __deepcopy__(self, memo: Any) -> "_Bound":
        return type(self)(copy.deepcopy(self.module(), memo), Settings(self.settings.choices))


class _Call(_Bound):
    __slots__ = ("stock",)

    def __init__(self, module: Module, settings: Settings) -> None:
        super().__init__(module, settings)
        self.stock = getattr(type(module), CALL)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, method = self.module(), self.stock
        if is_dynamo_compiling() or dynamo_is_waiting():
            return method(module, *args, **kwargs)
        return run(self.settings, CALL, method, (module, *args), kwargs)


skip_in_dynamo(_Call.__call__)


class _Replicate(_Bound):
    __slots__ = ()

    def __call__(self) -> Module:
        replica = getattr(type(module := self.module()), REPLICATE)(module)
        _bind(replica, self.settings)
        return replica


class _Local:
    """A mesh belongs to its processes. So a copy of a module shares it, and a pickle has None in its place."""

    def __init__(self, mesh: Any) -> None:
        self.mesh = mesh

    def __deepcopy__(self, memo: Any) -> "_Local":
        return self

    def __reduce__(self) -> Any:
        return type(None), ()


class _Reduce(_Bound):
    """A pickle or a copy holds the stock module, and names only ``new_module``."""

    __slots__ = ()

    def __call__(self, protocol: int) -> Any:
        module = self.module()
        stock = object.__new__(kind := _stock_class(type(module)))
        vars(stock).update((name, member) for name, member in vars(module).items() if not isinstance(member, _Bound))
        build, *rest = stock.__reduce_ex__(max(protocol, 2))
        if build is not copyreg.__newobj__ or rest[0] != (kind,):  # type: ignore[attr-defined]
            return build, *rest
        exact, always, cuts = self.settings.choices
        low_memory, mesh = cuts or Cuts()
        return new_module, (kind, exact, always, low_memory, None if mesh is None else _Local(mesh)), *rest[1:]


def _bind(module: Module, settings: Settings) -> None:
    vars(module).update({CALL: _Call(module, settings), REPLICATE: _Replicate(module, settings)})
    vars(module)[_REDUCE] = _Reduce(module, settings)


def attach(module: Module, choices: Choices) -> None:
    _bind(module, Settings(choices))
    kind: Any = type(module)
    if choices.exact is not None and _methods_of(kind) and not is_parametrized(module):
        module.__class__ = _with_methods(kind)


def detach(module: Module) -> None:
    for name in (CALL, REPLICATE, _REDUCE):
        if isinstance(vars(module).get(name), _Bound):
            del vars(module)[name]
    if (stock := _stock_class(type(module))) is not type(module):
        module.__class__ = stock


def new_module(
    kind: Any, exact: Exactness, always: bool = False, low_memory: bool = False, local: _Local | None = None
) -> Module:
    """An empty optimized module. Pickles name this function."""
    cuts = Cuts(low_memory, local.mesh if local else None) if low_memory or local else None
    attach(module := object.__new__(kind), Choices(exact, always, cuts))
    return module


def _stock_class(kind: Any) -> Any:
    """A class that FSDP has put around ours stays. Our methods then find no settings, and call the stock ones."""
    return vars(kind).get("_fillops_stock", kind)


def _methods_of(kind: type) -> list[str]:
    found = [name for name in METHODS if isinstance(inspect.getattr_static(kind, name, None), types.FunctionType)]
    return [] if hasattr(kind, "_fillops_stock") else found


@functools.cache
def _with_methods(stock: Any) -> Any:
    """A bound method keeps its module alive, which only a method of the class can do without a cycle."""

    def entry(name: str) -> Callable[..., Any]:
        def method(self: Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or dynamo_is_waiting() or (call := self.__dict__.get(CALL)) is None:
                return getattr(stock, name)(self, *args, **kwargs)
            return run(call.settings, name, getattr(stock, name), (self, *args), kwargs)

        skip_in_dynamo(method)
        return functools.update_wrapper(method, getattr(stock, name), updated=())

    # Libraries pick modules by the names of their classes: to save, shard, place or trace them.
    members = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {name: entry(name) for name in _methods_of(stock)}
    return type(stock)(stock.__name__, (stock,), {**members, "_fillops_stock": stock})
