"""What ``torch.compile(model, backend="fillops")`` calls with each graph."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from torch.fx import GraphModule

from ..._compat.graphs import (
    Compiled,
    assumes_dynamic,
    float_inputs,
    forget_constants,
    inductor,
    mend_order_of_strides,
    reset_cuda_graphs,
    settle_triton_cache,
    trace_again_with_constants,
    with_cache_key,
    with_reader,
)
from ..._core.cache import Table
from .ahead import compile_ahead
from .rewrite import may_gain, rewrite

_first_values = Table[float]()
"""Of the Python floats that graphs have taken as inputs, by where each comes from."""


class Backend:
    """It applies the rules of ``optimize`` to a graph, and has Inductor compile what they leave."""

    __name__ = "fillops"

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Compiled:
        compiler = inductor(mode, options)
        with_cache_key(compiler.config, "torch_fillops", import_module("torch_fillops").__version__)
        settle_triton_cache()
        with_reader(compiler.config, compile_ahead)
        if may_gain(module):
            _fix_floats(module)
            mend_order_of_strides()
            if rewrite(module):  # Each convolution has the layout that is fastest for its kind already.
                compiler.config.setdefault("layout_optimization", False)
        compiled = compiler(module, inputs)
        forget_constants()
        return compiled

    def reset(self) -> None:
        """``torch.compiler.reset`` calls this."""
        _first_values.clear()
        reset_cuda_graphs()


def _fix_floats(module: GraphModule) -> None:
    """``dynamic=True`` makes an input of every float, even an eps. Each stays a constant until it is seen to change."""
    if assumes_dynamic():
        floats = [*float_inputs(module)]
        for source, _, value in floats:
            if source not in _first_values:
                _first_values.add(source, value)
        trace_again_with_constants(
            [symbol for source, symbol, value in floats if _first_values.get(source, value) == value]
        )


backend = Backend()
