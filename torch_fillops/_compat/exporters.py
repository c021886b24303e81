"""The private names of ``torch.export``'s decompositions and of TorchScript's tracer."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .compiler import FunctionalTensorMode

_C: Any = torch._C

is_jit_tracing: Callable[[], bool] = getattr(_C, "_is_tracing", bool)
"""Always false from torch 2.16, which has no TorchScript."""


@contextlib.contextmanager
def outside_jit_trace() -> Iterator[None]:
    """Sizes are then integers again, and no call is recorded."""
    state = _C._get_tracing_state()
    _C._set_tracing_state(None)
    try:
        yield
    finally:
        _C._set_tracing_state(state)


def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_functionalizing() -> bool:
    """As ``run_decompositions`` is, and the first trace of ``torch.export`` is not."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FUNCTIONAL) is not None


def table_in_use() -> Mapping[Any, Callable[..., Any]]:
    """The decompositions with which a graph is being recorded. torch applies none to an operator that writes."""
    if (mode := _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY)) is None:
        return {}
    before_2_13 = getattr(sys.modules[type(mode).__module__], "CURRENT_DECOMPOSITION_TABLE", {})
    return getattr(mode, "decomposition_table", before_2_13)


def open_wrapped_writes(is_wanted: Callable[[Any], bool]) -> None:
    """Let a decomposition reach these operators in a program that was functionalized before.

    There each stands inside ``auto_functionalized``, which torch records again as a whole.
    """
    from torch._higher_order_ops import auto_functionalize as wrappers  # Slow to import.

    table = wrappers.auto_functionalized_v2.python_key_table
    if (stock := table[FunctionalTensorMode]).__module__ == __name__:
        return

    def opened(mode: Any, op: Any, /, **kwargs: Any) -> Any:
        if not is_wanted(op):
            return stock(mode, op, **kwargs)
        with mode:  # torch's own copies are views by their strides, to which no write can be traced.
            kwargs["_all_bases"] = [base.clone() for base in kwargs["_all_bases"]]
            return wrappers.auto_functionalized_v2_dense(op, (), **kwargs)

    table[FunctionalTensorMode] = opened


def overload_for(packet: Any, args: Any, options: Any) -> Any:
    return getattr(packet, _C._jit_resolve_packet(packet._qualified_op_name, *args, **options))
