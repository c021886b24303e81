"""All that the ranks of a mesh send one another. Each makes the same calls here, in the same order."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from ...errors import ArgumentError
from ...geometry.rows import bands_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

GATHERS, MIXING = "gathers", "steps that mix rows"
"""The purpose of a gather for the model's code, and of one for a job."""


class Ranks:
    """The ranks of one call of a model. Tensors travel as bytes, since not every backend takes every dtype."""

    def __init__(self, mesh: "DeviceMesh") -> None:
        self._group, self.rank, self.count = mesh.get_group(), mesh.get_local_rank(), mesh.size()
        self.sent: Counter[str] = Counter()
        """The bytes that this rank has sent to others, for each purpose."""
        self.collectives: Counter[str] = Counter()
        self.reader = GATHERS
        """The purpose of any gather that is made now."""

    def bands(self, size: int) -> list[range]:
        return bands_of(size, self.count)

    def check_alike(self, call: str) -> None:
        """Raise on every rank, unless all describe their call in the same words."""
        dist.all_gather_object(calls := [""] * self.count, call, self._group)
        self.collectives["shapes"] += 1
        if len(set(calls)) > 1:
            each = "; ".join(f"rank {rank} got {call}" for rank, call in enumerate(calls))
            raise ArgumentError(f"every rank of the mesh must make the same call with the same whole input, but {each}")

    def all_gather(self, tensor: Tensor, purpose: str) -> Tensor:
        """A stack of every rank's contiguous tensor."""
        stack = tensor.new_empty((self.count, *tensor.shape))
        dist.all_gather([*_bytes(stack).chunk(self.count)], _bytes(tensor), self._group)
        self._count(purpose, tensor.nbytes * (self.count - 1))
        return stack

    def exchange(self, sent: Sequence[Sequence[Tensor]], received: Sequence[Sequence[Tensor]], like: Tensor) -> None:
        """Send each rank its tensors, and fill those that come from it. All have the dtype and device of ``like``."""
        outgoing, incoming = (
            like.new_empty(sum(piece.numel() for pieces in each for piece in pieces)) for each in (sent, received)
        )
        for piece, place in _places(sent, outgoing):
            place.copy_(piece)
        to_each, from_each = ([sum(piece.nbytes for piece in pieces) for pieces in each] for each in (sent, received))
        dist.all_to_all_single(_bytes(incoming), _bytes(outgoing), from_each, to_each, self._group)
        for piece, place in _places(received, incoming):
            piece.copy_(place)
        self._count("borders", outgoing.nbytes)

    def _count(self, purpose: str, nbytes: int) -> None:
        self.sent[purpose] += nbytes
        self.collectives[purpose] += 1


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _places(pieces_by_rank: Sequence[Sequence[Tensor]], buffer: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each piece with its channels last, and its part of the buffer."""
    pieces = [piece.movedim(1, -1) for pieces in pieces_by_rank for piece in pieces]
    places = buffer.split([piece.numel() for piece in pieces]) if pieces else ()
    return [(piece, place.view(piece.shape)) for piece, place in zip(pieces, places, strict=True)]
