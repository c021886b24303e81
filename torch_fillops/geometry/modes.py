"""The table of pad modes. Everything that depends on a mode reads one of its fields, never its name."""

from dataclasses import dataclass

from ..errors import ArgumentError
from ..kernels.common.records import Rule


@dataclass(frozen=True, eq=False)
class PadMode:
    name: str
    rule: Rule
    """How a position finds its element. The kernels know only this."""
    mirrors: bool = False
    """For a periodic mode: whether every second repeat of the input runs backwards."""
    repeats_edge: bool = False
    """For a mode that mirrors: whether the element at the mirror comes twice."""

    @property
    def keeps_order(self) -> bool:
        """Whether a run of elements can count as one, or one as a run."""
        return self.rule is not Rule.CLAMP and not self.mirrors

    @property
    def rereads(self) -> bool:
        """Whether its borders read the input, so that the gradient has sums to make."""
        return self.rule in (Rule.CLAMP, Rule.PERIODIC)


UNPADDED = PadMode("unpadded", Rule.KEEP)
CONSTANT = PadMode("constant", Rule.CONSTANT)
REPLICATE = PadMode("replicate", Rule.CLAMP)
CIRCULAR = PadMode("circular", Rule.PERIODIC)
REFLECT = PadMode("reflect", Rule.PERIODIC, mirrors=True)
SYMMETRIC = PadMode("symmetric", Rule.PERIODIC, mirrors=True, repeats_edge=True)

MODES = {
    "constant": CONSTANT,
    "reflect": REFLECT,
    "replicate": REPLICATE,
    "edge": REPLICATE,
    "circular": CIRCULAR,
    "wrap": CIRCULAR,
    "symmetric": SYMMETRIC,
}


def parse_modes(mode: str) -> list[PadMode]:
    """The modes that a comma-separated ``mode`` names."""
    names = [name.strip() for name in mode.split(",")] if mode else []
    for name in names:
        if name not in MODES:
            raise ArgumentError(f"mode must be one of {', '.join(MODES)}, got {name!r}")
    return [MODES[name] for name in names]
