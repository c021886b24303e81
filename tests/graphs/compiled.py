"""Functions under the backend, and the graphs that it hands to Inductor."""

import contextlib
from collections import Counter
from unittest import mock

import torch

from torch_fillops._fusion.graphs import backend as backend_module
from torch_fillops._fusion.graphs.backend import backend


class Compiler:
    """It stands in for Inductor, and keeps each graph. Without ``generates``, it runs the graph as it is."""

    def __init__(self, generates):
        self.graphs, self._generates, self._inductor = [], generates, backend_module.inductor

    def __call__(self, mode, options):
        inductor = self._inductor(mode, options)

        def compile_graph(module, inputs):
            names = Counter(str(getattr(n.target, "__name__", n.target)).partition(".")[0] for n in module.graph.nodes)
            compiled = inductor(module, inputs) if self._generates else module
            self.graphs.append(names)
            return compiled

        self.config = compile_graph.config = inductor.config
        return compile_graph

    @property
    def calls(self):
        """How often each function comes in all graphs, by its name."""
        return sum(self.graphs, Counter())


@contextlib.contextmanager
def compiling(generates=True):
    torch.compiler.reset()
    with mock.patch.object(backend_module, "inductor", compiler := Compiler(generates)):
        yield compiler


def compiled(function, **options):
    return torch.compile(function, backend=backend, **options)
