"""The small writes of batch norms in training, which a graph makes together and as late as it can.

Each norm has three, and Inductor would launch a kernel for every one. That is a fifth of the launches of a ResNet.
"""

from collections import defaultdict
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..._compat.graphs import copy_each
from ..._compat.subclasses import storage_id
from ..traced import Traced


class LateWrites:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._storages = graph, set[int]()
        self._pairs: defaultdict[tuple[torch.device, torch.dtype], list[tuple[Node, Node]]] = defaultdict(list)

    def add(self, target: Tensor, source: Tensor) -> None:
        """A copy between traced tensors of one shape. Nothing may write to the source."""
        old, new = cast(Traced, target), cast(Traced, source.to(target.dtype))
        self.make({storage := storage_id(old.fake)})
        self._storages.add(storage)
        self._pairs[target.device, target.dtype].append((old.node, new.node))

    def make(self, storages: set[int] | None) -> None:
        """All of them, if any is to one of these storages. None stands for all."""
        if storages is None or not storages.isdisjoint(self._storages):
            for pairs in self._pairs.values():
                lists: Any = tuple(map(list, zip(*pairs, strict=True)))
                self._graph.call_function(copy_each, lists)
            self._pairs.clear()
            self._storages.clear()
