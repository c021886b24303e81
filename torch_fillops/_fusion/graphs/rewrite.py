"""Running the rules over a captured graph. Each node that a rule takes gives way to the nodes that the rule adds.

Dynamo's examples say what stock's tensors are like, and which of them share memory.
"""

import contextlib
import operator
import weakref
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ..._compat.graphs import SWITCHES, depends_on_data, log_usage, with_grad_mode_for_inference_mode
from ..._compat.subclasses import storage_id
from ..._core.backend import uses_kernels
from ..._library.elided import OPAQUE_COPY
from .. import sizes
from ..cuts.schedule import Schedule
from ..deferred import Aliases, Deferred, deferred
from ..effects import tensors_in
from ..rules.table import Described, Rule, Work, applied, operand
from ..stock import Unsure, blank
from ..symbolic import hashable, identical
from ..traced import TRACER, Traced
from ..values.base import Computed, Value
from .lowerings import LOWERINGS
from .nodes import (
    call_of,
    example_of,
    form_of,
    inner_graphs,
    is_beyond_rules,
    is_count,
    is_ordinary,
    rule_of,
    starting,
    storages_in,
    written,
)
from .tracer import EXAMPLE, GraphTracer

_QUESTIONS = {Tensor.size, Tensor.stride, Tensor.numel, Tensor.storage_offset, Tensor.shape.__get__}  # type: ignore[attr-defined]
_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


def may_gain(module: GraphModule) -> bool:
    """Whether it has a tensor that is large enough for a rule to begin."""
    if any(map(is_beyond_rules, module.graph.nodes)):
        return False
    return max(starting(module).values(), default=-1) >= sizes.LEAST_BYTES or any(map(may_gain, inner_graphs(module)))


def rewrite(module: GraphModule) -> int:
    """Change the graph in place. It then gives the same tensors, with the same strides and aliases.

    The result is the number of convolutions that the rules took.
    """
    with_grad_mode_for_inference_mode(module.graph)
    rewriter = _Rewriter(module)
    with contextlib.ExitStack() as stack:  # The graph may leave grad mode and autocast as it has set them.
        stack.callback(TRACER.reset, TRACER.set(rewriter.tracer))
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        rewriter.run()
    module.recompile()
    return rewriter.convolutions


class _Rewriter:
    """The ``Site`` of the rules, and the ``Owner`` of their deferred tensors."""

    schedule: Schedule | None = None

    bridges = False
    device: torch.device

    def __init__(self, module: GraphModule) -> None:
        self.tracer, self.convolutions = GraphTracer(module.graph, LOWERINGS), 0
        self._module, self._starting, self._inner = module, starting(module), set(inner_graphs(module))
        self._places = {node: at for at, node in enumerate(module.graph.nodes)}
        self._writes = {node: written(node) for node in self._places}
        self._last_writes = {storage: at for node, at in self._places.items() for storage in self._writes[node]}
        self._at, self._results = 0, storages_in(module.graph.output_node().args)
        self._returned: dict[int, Traced] = {}
        """The tensors of which the graph returns a copy, by their storages."""
        self._deferred: dict[Node, Any] = {}
        """What each node that a rule has taken stands for: a deferred tensor, or a tuple of them."""
        self._views: set[Node] = set()
        self._twins: dict[Node, Node] = {}
        self._traced: dict[Node, Traced] = {}
        self._taken: list[Node] = []
        self._compacts: list[weakref.ref[Value]] = []
        self._switched: dict[Node, Any] = {}

    def fill(self, tensor: Deferred, stays: bool = True) -> None:
        raise AssertionError("a rule has handed a deferred tensor to torch")

    def run(self) -> None:
        graph = self._module.graph
        for node, at in self._places.items():
            self._at = at
            if node.op != "placeholder":
                self.tracer.meta = {key: node.meta[key] for key in _INHERITED if key in node.meta}
                with graph.inserting_before(node):
                    self._visit(node)
        for node in reversed(self._taken):
            graph.erase_node(node)
        self.tracer.remove_unused()

    def _visit(self, node: Node) -> None:
        func, args = call_of(node)
        if node.op == "output" or _changes_context(node):
            self._settle()
            if func in SWITCHES:
                self._switched[node] = func(*map_arg(args, lambda entered: self._switched[entered]), **node.kwargs)
            return
        self._update_statistics(storages_in(node.all_input_nodes))
        if self._take(node, func, args):
            self._taken.append(node)
            return
        self._release(self._writes[node])
        for source in node.all_input_nodes:
            node.replace_input_with(source, self._twin(source))
            if (
                source.op == "get_attr"
                and (inner := operator.attrgetter(str(source.target))(self._module)) in self._inner
            ):
                self._inner.remove(inner)
                self.convolutions += rewrite(inner) if may_gain(inner) else 0

    def _take(self, node: Node, func: Any, args: Any) -> bool:
        """Whether the node is no longer needed."""
        has_deferred = not self._deferred.keys().isdisjoint(node.all_input_nodes)
        if has_deferred and func is operator.getitem and type(args[1]) is int and args[0] in self._deferred:
            self._deferred[node] = self._deferred[args[0]][args[1]]
            self._views.add(node)
            return True
        if has_deferred and func in _QUESTIONS:
            answer = func(*map_arg(args, example_of), **map_arg(node.kwargs, example_of))
            self._replace(node, self.tracer.nodes_in(answer))
            return True
        if is_count(node):
            counter = Traced.of(args[0], example_of(args[0]))
            self.tracer.late.add(counter, counter + args[1])
            return True
        if (rule := rule_of(node)) is None or not (has_deferred or node in self._starting):
            return False
        try:
            self._apply(rule, node, func, args)
        except Unsure:
            return False
        if rule.work is Work.CONVOLUTION:  # It has computed what these read, which they would keep in memory.
            self.convolutions += 1
            while self._compacts:
                if (value := self._compacts.pop()()) is not None:
                    value.read()
        return True

    def _apply(self, rule: Rule, node: Node, func: Any, args: Any) -> None:
        example = example_of(node)
        examples = [*tensors_in([example])]
        if not (examples and all(is_ordinary(each) and each.is_floating_point() for each in examples)):
            raise Unsure("it gives no dense floating-point tensor")
        self.device, self.tracer.result = examples[0].device, form_of(examples[0])
        if not uses_kernels(examples[0]):
            raise Unsure("no kernel runs there")
        if example is examples[0] and 0 in self.tracer.result.shape:
            if example.requires_grad or self._writes[node] or rule.work is Work.NONE:
                raise Unsure("its result is empty")
            return self._replace_by(node, blank(self.tracer.result))
        given, options = _as_given(map_arg((args, node.kwargs), lambda source: self._argument(source, node)))
        result = applied(self, func, given, options)
        is_alias = bool(args) and not storages_in(node).isdisjoint(storages_in(args[:1]))
        if type(result) is list:
            return self._defer(node, [each.value for each in result], args[0])
        if type(result) is Described and result.target is not None:
            result.target.state.value = result.value
            return self._replace(node, args[0])
        if type(result) is Described:
            return self._defer(node, result.value, args[0] if is_alias else None)
        if given and result is given[0]:
            return self._replace(node, args[0]) if is_alias else self._defer(node, operand(self, result)[0], None)
        if identical(form_of(result), self.tracer.result) and not self._is_written_later(node):
            return self._replace_by(node, result)
        return self._defer(node, Computed(result), None)

    def _argument(self, source: Node, node: Node) -> Any:
        if source in self._deferred:
            return self._deferred[source]
        example = example_of(source)
        if isinstance(example, (torch.SymInt, torch.Size)) and not depends_on_data(example):
            return hashable(example)
        if not is_ordinary(example):
            raise Unsure("an operand is unknown until the graph runs")
        if not self._is_written_later(source) or storages_in(source) <= self._writes[node]:
            return self._traced.setdefault(source, Traced.of(source, example))
        # Values never change, and autograd may save them. The compiler removes such a copy where it can.
        return Traced.of(source, example).clone()

    def _is_written_later(self, node: Node) -> bool:
        return any(self._last_writes.get(storage, -1) > self._at for storage in storages_in(node))

    def _defer(self, node: Node, values: Any, base: Node | None) -> None:
        def tensor_of(value: Value, example: Tensor) -> Deferred:
            if value.holds_more:
                self._compacts.append(weakref.ref(value))
            tensor = deferred(value, form_of(example), self, None)
            return _shared(tensor) if base else tensor

        example = example_of(node)
        self._deferred[node] = (
            (*map(tensor_of, values, example),) if type(values) is list else tensor_of(values, example)
        )
        if base:
            self._views.add(node)
            if base in self._deferred:
                _shared(self._deferred[base])

    def _replace(self, node: Node, argument: Any) -> None:
        for user in [*node.users]:
            user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda each: argument if each is node else each)

    def _replace_by(self, node: Node, tensor: Any) -> None:
        tensor.node.meta[EXAMPLE] = example_of(node)
        self._replace(node, tensor.node)

    def _twin(self, node: Node) -> Node:
        """The node that gives stock's tensor. A view is taken of the twin of its base, so that both share memory."""
        if node not in self._deferred:
            return node
        if node not in self._twins:
            if node in self._views:
                self._twins[node] = self._module.graph.node_copy(node, self._twin)
            else:
                self._twins[node] = self._copy_of(node).node
                self._twins[node].meta[EXAMPLE] = example_of(node)
        return self._twins[node]

    def _copy_of(self, node: Node) -> Any:
        """A new tensor in stock's layout. The compiler fuses the copy with its readers, or removes it."""
        state = _shared(self._deferred[node]).state
        form, tensor = state.form, cast(Traced, state.value.read(state.form.strides))
        is_contiguous = identical(form, form.contiguous(form.shape))
        copy = tensor.clone(memory_format=torch.contiguous_format) if is_contiguous else blank(form).copy_(tensor)
        if storages_in(node) <= self._results:  # It would remove two copies of one tensor, and return that twice.
            if (storage := storage_id(tensor.fake)) in self._returned:
                return OPAQUE_COPY(copy)
            self._returned[storage] = tensor
        return copy

    def _release(self, storages: set[int] | None) -> None:
        """Make plain all that is still to be used of these storages. None stands for all."""
        if storages is not None and not storages:
            return
        nodes = [node for node in self._deferred if storages is None or not storages.isdisjoint(storages_in(node))]
        used = [node for node in nodes if any(self._places.get(user, -1) >= self._at for user in node.users)]
        for node, twin in [(node, self._twin(node)) for node in used]:
            node.replace_all_uses_with(twin)
        for node in nodes:
            del self._deferred[node]

    def _update_statistics(self, storages: set[int] | None) -> None:
        """Make the updates that are still to come, before these storages are read or written."""
        for table, update in [*self.tracer.updates.items()]:
            if storages is None or not storages.isdisjoint(storages_in([each.node for each in update.running[:2]])):
                self.tracer.updates.pop(table).apply(self.tracer)
        self.tracer.late.make(storages)

    def _settle(self) -> None:
        self._release(None)
        self._update_statistics(None)
        self._compacts.clear()
        self._traced.clear()


def _changes_context(node: Node) -> bool:
    """A call that takes no tensor and gives nothing is there for its effect, as on grad mode or the stream."""
    examples = [example_of(source) for source in node.all_input_nodes]
    is_of_values = any(
        isinstance(each, (Tensor, tuple, list, *torch.types.py_sym_types)) for each in (*examples, example_of(node))
    )
    return node.op.startswith("call_") and not is_of_values and node.target is not log_usage


def _as_given(nest: Any) -> Any:
    """A graph holds lists and dicts in types of its own."""
    if isinstance(nest, dict):
        return {name: _as_given(item) for name, item in nest.items()}
    if isinstance(nest, (list, tuple)) and type(nest) is not torch.Size:
        return (list if isinstance(nest, list) else tuple)(map(_as_given, nest))
    return nest


def _shared(tensor: Deferred) -> Deferred:
    """No rule writes to it from now on, since other tensors have its memory."""
    tensor.state.aliases = Aliases(tensor.state.value, tensor.state.form)
    return tensor
