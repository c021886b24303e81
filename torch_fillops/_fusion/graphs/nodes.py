"""What a node of Dynamo's graph does: what it calls, what it writes, and whether a rule begins there."""

import inspect
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ..._compat.autograd import is_transformed
from ..._compat.graphs import FakeTensor, depends_on_data, is_of_transform, only_calls_its_graph
from ..._compat.subclasses import storage_id
from ..._core.backend import uses_kernels
from .. import sizes
from ..effects import Writes, tensors_in, trains, writes_of, written_by
from ..rules import RULES
from ..rules.table import NEVER, Rule, Work, input_bytes
from ..stock import Form
from ..symbolic import expected, expected_layout, hashable
from .tracer import EXAMPLE

_RUNNING_AT = {F.batch_norm: 1, torch.batch_norm: 3, F.instance_norm: 1, torch.instance_norm: 3}
"""Where the running statistics are among the arguments."""
_CHANGING_FORM = {"as_strided_", "detach_", "resize_", "resize_as_", "set_", "squeeze_", "swapaxes_", "swapdims_"}
_CHANGING_FORM |= {"t_", "transpose_", "unsqueeze_", "requires_grad_"}


def example_of(arg: Any) -> Any:
    return arg.meta.get(EXAMPLE) if isinstance(arg, Node) else arg


def form_of(example: Tensor) -> Form:
    return Form(hashable(example.shape), hashable(example.stride()), example.dtype, example.device)


def is_ordinary(example: object) -> bool:
    """Whether it stands for a dense tensor of known sizes."""
    if type(example) is not FakeTensor or example.layout is not torch.strided:
        return False
    return not (is_transformed(example) or example.is_neg() or depends_on_data(example))


def storages_in(nest: Any) -> set[int]:
    """Those that stock's tensors would have, for any nest of nodes."""
    return set(map(storage_id, tensors_in([map_arg(nest, example_of)])))


def call_of(node: Node) -> tuple[Any, tuple[Any, ...]]:
    """The function as a mode would see it, and its arguments."""
    target, args = node.target, node.args
    if node.op == "call_method":
        return getattr(Tensor, str(target), None), args
    if node.op != "call_function":
        return None, args
    if target is getattr and isinstance(example_of(args[0]), Tensor):
        return getattr(getattr(Tensor, str(args[1]), None), "__get__", target), args[:1]
    if getattr(operator, name := getattr(target, "__name__", ""), None) is target:
        if isinstance(example_of(args[0]), Tensor):
            return getattr(Tensor, f"__{name.rstrip('_')}__", target), args
        if len(args) == 2 and isinstance(example_of(args[1]), Tensor) and hasattr(Tensor, f"__r{name}__"):
            return getattr(Tensor, f"__r{name}__"), args[::-1]
    return target, args


def written(node: Node) -> set[int]:
    """The storages that it may write. A call that gives nothing may do anything to its tensors, as a hook does."""
    func, args = call_of(node)
    kwargs = dict(node.kwargs)
    if not node.op.startswith("call_") or func is operator.getitem:
        return set()
    if at := _RUNNING_AT.get(func):
        running = *args[at : at + 2], kwargs.get("running_mean"), kwargs.get("running_var")
        by_default = func is F.instance_norm and len(args) < 6
        return storages_in(running) if kwargs.get("use_input_stats", by_default or trains(args, kwargs)) else set()
    if func is None or example_of(node) is None:
        return storages_in((args, kwargs))
    if isinstance(func, types.FunctionType) and func.__module__ == F.__name__:  # A mode gets `inplace` by its name.
        kwargs |= zip(inspect.signature(func).parameters, args, strict=False)
    return storages_in(written_by(writes_of(func), args, kwargs))


def is_count(node: Node) -> bool:
    """Whether it only adds a constant to an input that is one integer, as a batch norm does to count its batches."""
    func, args = call_of(node)
    if func is not Tensor.add_ or node.users or node.kwargs or type(args[-1]) is not int or len(args) != 2:
        return False
    counter = example_of(args[0])
    return args[0].op == "placeholder" and is_ordinary(counter) and (counter.dim(), counter.dtype) == (0, torch.int64)


def is_beyond_rules(node: Node) -> bool:
    """Whether Dynamo's examples, or what autograd sees, may differ from what the graph shows."""
    func, _ = call_of(node)
    if func is None or not hasattr(func, "__name__"):
        return False
    return is_of_transform(func) or func.__name__ in _CHANGING_FORM or writes_of(func) is Writes.EVERYTHING


def inner_graphs(module: GraphModule) -> Iterator[GraphModule]:
    """Those of its checkpoints and nested regions."""
    for node in module.graph.find_nodes(op="get_attr"):
        inner = operator.attrgetter(node.target)(module)
        if isinstance(inner, GraphModule) and all(only_calls_its_graph(user.target) for user in node.users):
            yield inner


def rule_of(node: Node) -> Rule | None:
    func, _ = call_of(node)
    return None if func is None else RULES.get(func)


def starting(module: GraphModule) -> dict[Node, float]:
    """The nodes at which a rule takes plain tensors, with the bytes at stake.

    Steps that transformers have too count only on their way to a convolution. Elsewhere Inductor fuses more of them.
    """
    found, on_the_way = {}, set[Node]()
    for node in reversed(module.graph.nodes):
        if (rule := rule_of(node)) is None:
            continue
        if rule.work is Work.CONVOLUTION or (rule.work is not Work.KEPT and not on_the_way.isdisjoint(node.users)):
            on_the_way.add(node)
        if rule.starts and (node in on_the_way or rule.starts is input_bytes or rule.work is Work.KEPT):
            args = call_of(node)[1]
            first = next(tensors_in([map_arg(args, example_of)]), None)
            if first is not None and uses_kernels(first):
                nbytes = rule.starts(map_arg(args, _expected_of))
                if nbytes >= (0 if rule.work is Work.CONVOLUTION else sizes.LEAST_BYTES) and nbytes != NEVER:
                    found[node] = nbytes
    return found


def _expected_of(node: Node) -> Any:
    if not is_ordinary(example := example_of(node)):
        return None if isinstance(example, Tensor) else expected(example)
    return torch.empty_strided(*expected_layout(example), dtype=example.dtype, device="meta")
