"""Compiling the kernels of our operators while Inductor compiles the rest of their graph.

The launches are a forecast, from the layouts that the graph expects. One that is missed compiles at its first run.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from ..._compat.graphs import depends_on_data
from ..._compat.subclasses import unintercepted
from ..._core.backend import HAS_TRITON, uses_kernels
from ..._library.declaration import Kernel
from ..._library.portable import OPERATORS
from ...geometry.integers import reach
from ..convolutions.depthwise import launch_for
from ..symbolic import expected, expected_layout
from .operators import DEPTHWISE

if HAS_TRITON:
    from ...kernels.common.launch import Launch


def compile_ahead(graph: Graph) -> None:
    """Start on each kernel in the graph's order, and return at once."""
    for node in graph.nodes:
        if (plan := _planner(node)) is None or not all(map(_is_known, node.all_input_nodes)):
            continue
        args, options = map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
        if uses_kernels(args[0]):
            with unintercepted():
                found = plan(*map_aggregate(args, _as_expected), **map_aggregate(options, _as_expected))
            for launch in _launches_in(found):
                launch.compile_ahead(args[0].device.index)


def _planner(node: Node) -> Kernel | None:
    if node.target is DEPTHWISE:
        return lambda x, filters, *sizes: launch_for(x.shape, filters.shape, *map(tuple, sizes), x.dtype)
    if (operator := OPERATORS.get(node.target)) is None or operator.declaration.plan is None:  # type: ignore[call-overload]
        return None
    plan = operator.on_arguments(operator.declaration.plan)
    return lambda *args, **options: plan(*operator.bound(args, options)[0])


def _is_known(node: Node) -> bool:
    return "val" in node.meta and not depends_on_data(node.meta["val"])


def _as_expected(example: Any) -> Any:
    """A number, or a meta tensor that begins as far into its storage."""
    if not isinstance(example, Tensor):
        return example.node.hint if isinstance(example, torch.types.py_sym_types) else example
    shape, strides = expected_layout(example)
    offset = expected(example.storage_offset())
    storage = torch.empty(offset + reach(shape, strides), dtype=example.dtype, device="meta")
    return storage.as_strided(shape, strides, offset)


def _launches_in(plan: object) -> Iterator["Launch"]:
    if isinstance(plan, Launch):
        yield plan
    elif isinstance(plan, tuple):
        for part in plan:
            yield from _launches_in(part)
