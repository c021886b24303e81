"""The statistics of a ``DTensor``. Where one covers several shards, their ranks exchange only partials."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from .._norms import partials, stats
from ..geometry.norm import CHANNEL_KINDS, NO_NORM, Matrices, parse_matrices
from . import shards


def kept(input: DTensor, dims: set[int]) -> list[Placement]:
    """Parameters and statistics follow the shards of dims 0 and 1, which they can do only for a plain ``Shard``."""
    return [
        p if (dim := shards.dim_of(p)) in dims and (dim not in (0, 1) or type(p) is Shard) else Replicate()
        for p in input.placements
    ]


class Sharded(NamedTuple):
    """An input in the placements in which its ranks will work, and how its elements share statistics."""

    input: DTensor
    kind: str
    matrices: Matrices

    @property
    def mesh(self) -> DeviceMesh:
        return self.input.device_mesh

    @property
    def spanned(self) -> list[bool]:
        """For each dim of the mesh, whether a statistic covers several of its ranks."""
        apart = {None, *self.matrices.samples, *([1] if self.kind in ("batch", "instance", NO_NORM) else [])}
        return [shards.dim_of(placement) not in apart for placement in self.input.placements]

    @property
    def placements(self) -> list[Placement]:
        """Those of the input that its statistics follow."""
        return [Replicate() if spans else p for spans, p in zip(self.spanned, self.input.placements, strict=True)]

    @property
    def splits_groups(self) -> bool:
        is_split = any(shards.dim_of(placement) == 1 for placement in self.input.placements)
        return is_split and self.kind in ("group", "frame", "layer")

    @property
    def _channels(self) -> range:
        return range(*next(iter(shards.owned(self.input, 1)), (0, 0)))

    def merged(self, x: Tensor, dtype: torch.dtype, is_shared: bool) -> Tensor:
        """The partials of all statistics that this rank's shard ``x`` has a part in, over all their ranks.

        Unless the result ``is_shared`` by those, each rank makes its own use of it, and their gradients add up.
        """
        own, spanned = self._own_partials(x, dtype), self.spanned
        placements = [Shard(0) if spans else Replicate() for spans in spanned]
        parts = DTensor.from_local(own[None], self.mesh, placements)
        stack = shards.local(parts, self.mesh, [Replicate()] * self.mesh.ndim, () if is_shared else spanned)
        return partials.combined(stack.double())

    def _own_partials(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        kind, matrices = self.kind, self.matrices
        groups = None if kind in ("batch", "instance") else matrices.groups
        if kind in CHANNEL_KINDS:
            return partials.partials_of(x, parse_matrices(x.shape, kind, None, False), dtype)
        x, kind = (x.movedim(2, 1).flatten(0, 1), "group") if kind == "frame" else (x, kind)
        if not self.splits_groups:
            return partials.norm_partials(x, kind, groups, strided=matrices.strided, partials_dtype=dtype)
        # Each channel is a part of its group, and the channels of other ranks are empty parts.
        each, channels = partials.norm_partials(x, "instance", partials_dtype=dtype), self._channels
        each = F.pad(each.view(3, *x.shape[:2]), (channels.start, matrices.shape[1] - channels.stop))
        sizes = matrices.groups, matrices.members
        members = (
            each.unflatten(2, sizes[::-1]).movedim(2, 0) if matrices.strided else each.unflatten(2, sizes).movedim(3, 0)
        )
        return partials.combined(members.flatten(2).double()).to(dtype)

    def by_channel(self, vector: Tensor) -> Tensor:
        """Statistics of whole groups as those of this rank's channels. A rank without any keeps one."""
        channels, matrices = self._channels or range(1), self.matrices
        index = torch.arange(channels.start, channels.stop, device=vector.device)
        groups = index % matrices.groups if matrices.strided else index // matrices.members
        return vector.view(-1, matrices.groups).index_select(1, groups).flatten()

    def local(self, vector: Tensor, summed: Sequence[bool]) -> Tensor:
        """This rank's part of statistics that are given."""
        if (flat := self._flat_placements()) is not None:
            return shards.local(vector, self.mesh, flat, summed)
        matrices = self.matrices
        grid = shards.whole(vector).reshape(matrices.shape[0], matrices.size(matrices.samples[:-1]) * matrices.groups)
        return shards.local(grid, self.mesh, shards.moved(self.placements, {0: 0, 1: 1}), summed).flatten()

    def joined(self, vector: Tensor, x: Tensor) -> DTensor:
        """All the statistics, from those of this rank. They are gathered only if no placement describes them."""
        mesh, flat, (batch, *_), groups = self.mesh, self._flat_placements(), self.matrices.shape, self.matrices.groups
        if flat is not None or mesh.get_coordinate() is None:
            return shards.joined(vector, mesh, flat or [Replicate()] * mesh.ndim, [self.matrices.total], (0,))
        own = vector.view(x.shape[0], x.shape[1] if self.kind == "instance" else groups)
        grid = shards.joined(own, mesh, self.placements, (batch, groups), (1, 0))
        return shards.distributed(grid.full_tensor().flatten(), mesh)

    def _flat_placements(self) -> list[Placement] | None:
        """Those of the vector of statistics, if its chunks are the statistics of each rank's shard."""
        if self.kind == "batch":
            return shards.moved(self.placements, {1: 0})
        ranks = [1, 1]
        for count, placement in zip(self.mesh.shape, self.placements, strict=True):
            if (dim := shards.dim_of(placement)) in (0, 1):
                ranks[dim] *= count
        batch = self.matrices.shape[0]
        if ranks[1] == 1 and (self.matrices.total == batch or batch % ranks[0] == 0):
            return shards.moved(self.placements, {0: 0})
        return None


def norm_stats(input: DTensor, kind: str, num_groups: int | None, **options: Any) -> tuple[Tensor, ...]:
    def conclude(merged: Tensor) -> Sequence[Tensor]:
        return partials.concluded(merged, options["eps"], options["unbiased"])

    return _vectors(stats.check_stats, stats.norm_stats, conclude, 2, input, kind, num_groups, options)


def norm_partials(input: DTensor, kind: str, num_groups: int | None, **options: Any) -> Tensor:
    rows = _vectors(partials.check_partials, partials.norm_partials, torch.unbind, 3, input, kind, num_groups, options)
    return torch.stack(rows)


def _vectors(
    check: Callable[..., tuple[Matrices, torch.dtype]],
    measure: Callable[..., Any],
    conclude: Callable[[Tensor], Sequence[Tensor]],
    count: int,
    input: DTensor,
    kind: str,
    num_groups: int | None,
    options: dict[str, Any],
) -> tuple[Tensor, ...]:
    """The ``count`` vectors that ``measure`` gives for a whole tensor, and ``conclude`` for its partials."""
    matrices, dtype = check(input, kind, num_groups, options["strided"], options["partials_dtype"])
    mesh, placements = input.device_mesh, kept(input, set(range(input.dim())))
    sharded = Sharded(shards.placed(input, mesh, placements), kind, matrices)
    x = shards.local(sharded.input, mesh, placements)
    if mesh.get_coordinate() is None:
        found: Sequence[Tensor] = [x] * count
    elif any(sharded.spanned):
        found = conclude(sharded.merged(x, torch.promote_types(dtype, torch.float32), is_shared=True))
    else:
        found = measure(x, kind, None if kind == "instance" else num_groups, **options)
    return tuple(sharded.joined(vector.to(dtype), x) for vector in found)
