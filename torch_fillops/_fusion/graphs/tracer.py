"""Adding to a graph the operators that the rules call on traced tensors."""

import contextlib
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from ..._compat.graphs import FakeTensor, faking
from ..._compat.sizes import computed
from ..stock import Form
from ..symbolic import Size, hashable
from ..traced import Traced
from .late_writes import LateWrites

EXAMPLE = "example_value"
"""The key under which Dynamo keeps a node's fake result."""

Lowering = Callable[..., Any]
"""It takes the tracer and the arguments of a call, and makes the calls that stand for it in a graph."""


class GraphTracer:
    """New nodes go to the graph's present point of insertion."""

    result: Form

    def __init__(self, graph: Graph, lowerings: dict[Any, Lowering]) -> None:
        self._graph, self._lowerings = graph, lowerings
        inputs = ((hashable(node.meta.get(EXAMPLE)), node) for node in graph.find_nodes(op="placeholder"))
        self._inputs = {size: node for size, node in inputs if type(size) is Size}
        self._example = next(each for node in graph.nodes if type(each := node.meta.get(EXAMPLE)) is FakeTensor)
        self._added: list[Node] = []
        self._sizes: dict[object, Node | int] = {}
        self.meta: dict[str, Any] = {}
        """What new nodes take over from the one that they stand for, such as its stack trace."""
        self.updates: dict[Node, Any] = {}
        """The running statistics that wait for their norm, by the node that stands for its table."""
        self.late = LateWrites(graph)

    def faking(self) -> contextlib.AbstractContextManager[None]:
        return faking(self._example)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        lowering = self._lowerings.get(func)
        return lowering(self, *args, **kwargs) if lowering else self.add(func, *args, **kwargs)

    def add(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """One node for this call, unless it only describes a tensor."""
        fakes, fake_options = map_aggregate((args, kwargs), _fake_of)
        with self.faking():
            example = func(*fakes, **fake_options)
        results = example if isinstance(example, (tuple, list)) else [example]
        if not any(isinstance(result, Tensor) for result in results):
            return hashable(example)
        name = getattr(func, "__name__", "")
        if example is fakes[0] and not name.endswith("_"):  # As a cast to its own dtype.
            return args[0]
        if name == "__get__":
            func, args = getattr, (*args, func.__self__.__name__)
        is_method = getattr(Tensor, name, None) is func
        kind, target = ("call_method", name) if is_method else ("call_function", func)
        node = self._node(kind, target, self.nodes_in(args), self.nodes_in(kwargs), example)
        if isinstance(example, Tensor):
            return Traced.of(node, example)
        return [
            Traced.of(self._node("call_function", operator.getitem, (node, at), {}, each), each)
            for at, each in enumerate(example)
        ]

    def _node(self, kind: str, target: Any, args: Any, kwargs: Any, example: Any) -> Node:
        node = self._graph.create_node(kind, target, tuple(args), dict(kwargs))
        node.meta.update(self.meta, **{EXAMPLE: example})
        self._added.append(node)
        return node

    def remove_unused(self) -> None:
        """Each would cost the compiler time. Only the methods that end in one underscore write."""
        for node in reversed(self._added):
            if not (node.users or re.search("[a-z]_$", str(node.target))):
                self._graph.erase_node(node)

    def nodes_in(self, nest: Any) -> Any:
        """The same, with nodes in place of its traced tensors and symbolic sizes."""
        return map_aggregate(nest, self._node_of)

    def _node_of(self, arg: Any) -> Any:
        if type(arg) is Traced:
            return arg.node
        if not isinstance(arg, torch.SymInt) or type(size := hashable(arg)) is not Size:
            return hashable(arg)
        if size.key not in self._sizes:
            self._sizes[size.key] = computed(
                size, self._inputs, lambda function, *args: self._graph.call_function(function, args)
            )
        return self._sizes[size.key]


def _fake_of(arg: Any) -> Any:
    return arg.fake if type(arg) is Traced else torch.SymInt(arg.node) if type(arg) is Size else arg
