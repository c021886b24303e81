"""A guard against copies that Inductor would remove, and then make again from the wrong place.

Inductor replaces ``x[2:4].clone()`` by ``x[2:4]``. If a custom operator then writes to that, Inductor copies it after
all, but from the offset that the clone had, and so reads ``x[0:2]``. ``fillops._copy`` is a copy that it cannot remove.
"""

from collections.abc import Iterator

from torch import Tensor
from torch.fx import Node

from .._compat.compiler import FunctionalTensorMode, traced_node
from ..geometry.integers import reach
from .declaration import Batching, Declaration, Linear, Role
from .dispatch import register

# The operators that Inductor removes where they change nothing, and the argument that then stands in for each.
_REMOVABLE = {
    **dict.fromkeys(("clone", "_to_copy", "convert_element_type", "device_put", "_unsafe_view", "cat", "repeat"), 0),
    **dict.fromkeys(("constant_pad_nd", "ceil", "floor", "round", "trunc"), 0),
    **dict.fromkeys(("copy", "slice_scatter"), 1),
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}


def keep_copy(base: Tensor, mode: FunctionalTensorMode) -> None:
    """Before a write in functionalization, make ``base`` a copy of our own if Inductor could turn it into a view."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Slow to import; loaded by any tracer.

    nodes = [node for node in [traced_node(base)] if node is not None]
    while nodes:
        node = nodes.pop()
        value = node.meta.get("val")
        if node.op != "call_function" or not isinstance(value, Tensor):
            continue
        if statically_known_true(value.numel() != base.numel()):
            continue
        has_gaps = statically_known_true(reach(value.shape, value.stride()) > value.numel())
        if value.dtype == base.dtype and not has_gaps and not statically_known_true(value.storage_offset() == 0):
            with mode:
                base.copy_(OPAQUE_COPY(base))
            return
        nodes += _stand_ins(node)


def _stand_ins(node: Node) -> Iterator[Node]:
    """The arguments that Inductor may put in the place of a node."""
    name = getattr(node.target, "__name__", "").partition(".")[0]
    if name in _NEUTRAL:
        operands = node.args[:2]
        yield from (a for a, b in (operands, operands[::-1]) if isinstance(a, Node) and _may_be(b, _NEUTRAL[name]))
    elif name in _REMOVABLE or getattr(node.target, "is_view", False):
        source = node.args[_REMOVABLE.get(name, 0)]
        yield from (
            item for item in (source if isinstance(source, (list, tuple)) else [source]) if isinstance(item, Node)
        )


def _may_be(operand: object, number: int) -> bool:
    """Whether it is that number, or a tensor made from no other, such as ``zeros``."""
    if not isinstance(operand, Node):
        return operand == number
    inputs = (node.meta.get("val") for node in operand.all_input_nodes)
    return operand.op == "call_function" and not any(isinstance(value, (Tensor, tuple, list)) for value in inputs)


def _clone(input: Tensor) -> Tensor:
    return input.clone()


OPAQUE_COPY = register(
    "_copy(Tensor input) -> Tensor",
    Declaration(
        roles={"input": Role.DATA},
        kernel=_clone,
        fake=_clone,
        decomposition=_clone,
        derivative=Linear(lambda grad, input: [grad], Batching(0)),
    ),
).op
