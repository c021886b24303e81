"""The private names with which a backend reads Dynamo's graph and hands it to Inductor. They are slow to import."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import TracingContext
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._subclasses import fake_tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

_C: Any = torch._C

FakeTensor = fake_tensor.FakeTensor

SWITCHES = {
    _C._set_grad_enabled,
    torch.amp.autocast_mode._enter_autocast,
    torch.amp.autocast_mode._exit_autocast,
    torch.set_autocast_enabled,
    torch.set_autocast_dtype,
}
"""The nodes that change grad mode or autocast."""

copy_each = torch._foreach_copy_
"""Inductor puts many such copies in one kernel, with the pointwise steps that give their sources."""

log_usage = _C._log_api_usage_once
"""A node that gives nothing, and changes nothing either."""

_OF_TRANSFORMS = (
    "torch._C._functorch",
    "torch._functorch.vmap",
    "torch._functorch.predispatch",
    "torch.autograd.forward_ad",
)
_CALLING_ONCE = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "invoke_subgraph", "wrap")

_constants: set[str] = set()


def with_grad_mode_for_inference_mode(graph: Graph) -> None:
    """AOTAutograd keeps no more of inference mode than that, and fails at any view of an input that is taken in it."""
    is_enabled, before = torch.is_grad_enabled(), {}
    for node in graph.nodes:
        if node.target is torch.autograd.grad_mode._enter_inference_mode:
            before[node], node.target, node.args = is_enabled, _C._set_grad_enabled, (not node.args[0],)
        elif node.target is torch.autograd.grad_mode._exit_inference_mode:
            node.target, node.args = _C._set_grad_enabled, (before[node.args[0]],)
        if node.target is _C._set_grad_enabled:
            is_enabled = node.args[0]


def is_of_transform(target: object) -> bool:
    """Whether a node enters ``torch.func`` or forward mode."""
    return getattr(target, "__module__", None) in _OF_TRANSFORMS or "_dual" in getattr(target, "__name__", "")


def only_calls_its_graph(target: object) -> bool:
    """As the operator of a checkpoint or of a nested region does, in the present grad mode."""
    return isinstance(target, torch._ops.HigherOrderOperator) and target.name() in _CALLING_ONCE


def depends_on_data(example: Any) -> bool:
    """Whether a number, or a size of a tensor, is unknown until the graph runs."""
    return bool(free_unbacked_symbols(example))


@contextlib.contextmanager
def faking(example: Any) -> Iterator[None]:
    """Run operators as Dynamo did to get this example. A backend's own fake mode is another."""
    with example.fake_mode, enable_python_dispatcher():
        yield


def assumes_dynamic() -> bool:
    """As with ``dynamic=True``. Otherwise Dynamo makes a number symbolic only once it has seen it change."""
    return not dynamo_config.assume_static_by_default


def float_inputs(module: GraphModule) -> Iterator[tuple[str, str, float]]:
    """For each Python float that is an input of the graph: where it comes from, its symbol, and its value."""
    frame = getattr(TracingContext.get_traced_code()[0], "co_qualname", "")  # type: ignore[index]
    for node in module.graph.find_nodes(op="call_method", target="item"):
        number, source = node.meta.get("example_value"), node.all_input_nodes[0]
        if source.op == "placeholder" and isinstance(number, torch.SymFloat) and not depends_on_data(number):
            yield f"{frame} {source.target}", str(number.node._expr), number.node.hint


def trace_again_with_constants(symbols: Sequence[str]) -> None:
    """Leave the backend, unless Dynamo has tried that. It calls it anew, with these floats as guarded constants."""
    if symbols := [symbol for symbol in symbols if not TensorifyState.should_specialize(symbol)]:
        _constants.update(symbols)
        TensorifyState.force_specializations.update(symbols)
        raise TensorifyScalarRestartAnalysis


def forget_constants() -> None:
    """Dynamo would otherwise fix the floats of those symbols in all later graphs."""
    TensorifyState.force_specializations.difference_update(_constants)
    _constants.clear()


def inductor(mode: str | None, options: Mapping[str, Any] | None) -> Any:
    """The backend that ``torch.compile`` would use. Its ``config`` holds the checked options."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def call_as_in_eager(node: Node) -> None:
    """Have Inductor call torch's kernels for this node and its gradients, and not lower them."""
    node.meta["custom"] = {**node.meta.get("custom", {}), "fallback_to_eager": True}


def mend_order_of_strides() -> None:
    """Inductor 2.13 compares two symbolic strides by their remainder too, and fails on many that have channels last.

    Only strides that depend on data need that. The change stays, since a backward pass compiles when it first runs.
    """
    from torch._inductor import ir, virtualized  # Slow to import.

    layout: Any = ir.Layout
    if not torch.__version__.startswith("2.13.") or (stock := layout._stride_expr_ge_or_false).__module__ == __name__:
        return

    def is_at_least(left: Any, right: Any) -> bool:
        if depends_on_data([left, right]):
            return stock(left, right)
        return virtualized.V.graph.sizevars.guard_or_false(sympy.Ge(left, right))

    layout._stride_expr_ge_or_false = staticmethod(is_at_least)


def with_cache_key(config: dict[str, Any], name: str, text: str) -> None:
    """Make this text a part of the keys of Inductor's and AOTAutograd's caches."""
    option = "unsafe_marked_cacheable_functions"
    config[option] = {**config.get(option, getattr(torch._inductor.config, option)), name: text}


class _Reader(CustomGraphPass):
    """A pass that changes nothing, so the caches need not tell one from another."""

    def __init__(self, read: Callable[[Graph], None]) -> None:
        self._read = read

    def __call__(self, graph: Graph) -> None:
        self._read(graph)

    def uuid(self) -> str:
        return "torch_fillops"


def with_reader(config: dict[str, Any], read: Callable[[Graph], None]) -> None:
    """Show it each graph of torch's operators, with its backward pass, unless the user has a pass in that place."""
    if not getattr(torch._inductor.config, option := "joint_custom_post_pass"):
        config.setdefault(option, _Reader(read))


def settle_triton_cache() -> None:
    """Move Triton's cache now, as Inductor does at its first kernel. A later process would else look in vain."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir  # Slow to import.

    if torch.cuda.is_initialized():
        os.environ["TRITON_CACHE_DIR"] = triton_cache_dir(torch.cuda.current_device())


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees  # Only a reset needs it.

    reset_cudagraph_trees()


Compiled = Callable[..., Any]
