"""The tensors of a backward pass, as its planner knows them and as its kernels read and write them."""

from collections.abc import Sequence
from typing import NamedTuple

from ..geometry import norm_steps as steps
from ..geometry.integers import suggested_order
from ..geometry.modes import CONSTANT
from ..geometry.norm import Matrices
from ..geometry.norm_sums import is_eager, rereads_of
from ..geometry.norm_views import ABSENT, TensorLayout, run_of, view_of
from ..geometry.pad import Border, Source, cropped_shape, source_borders
from ..kernels.common.records import Constant
from ..kernels.norm.backward_records import Flow, Slot
from ..kernels.norm.records import View
from .backward_plan import BackwardPlan
from .launches import Arithmetic


class Pass(NamedTuple):
    plan: BackwardPlan
    """It has no launches yet."""
    matrices: Matrices
    sources: steps.StepLayouts
    gradients: dict[Slot, TensorLayout]
    """Those that are wanted. Those of the steps have the rank of the input."""
    grad: TensorLayout
    borders: Sequence[Border]
    prefix_size: int
    has_statistics: bool
    """Whether the kernels read any. A channel norm's own kernel does not."""
    own: bool
    """Whether the statistics are the input's own."""
    center: bool
    bits: int
    arithmetic: Arithmetic

    @property
    def order(self) -> tuple[int, ...]:
        return suggested_order(self.sources.input.shape, self.sources.input.strides)

    @property
    def modulation(self) -> dict[Slot, TensorLayout]:
        """The gradients that are wanted of a scale and a shift which are no lines."""
        pairs = zip((Slot.SCALE, Slot.SHIFT), self.sources.modulation(self.matrices), strict=True)
        return {slot: self.gradients[slot] for slot, tensor in pairs if tensor and slot in self.gradients}

    @property
    def lines(self) -> list[Slot]:
        """The slots of the lines whose gradients are wanted."""
        return [slot for slot in self.gradients if Slot.INPUT < slot < Slot.RESIDUAL and slot not in self.modulation]

    def flow(self, run: int = 0) -> Flow:
        """It has no gradients of the modulation yet, and no sums. ``run`` is as for ``steps_of``, or the input's."""
        matrices, bits = self.matrices, self.bits
        input = view_of(self.sources.input, matrices, bits)
        inner_dim, run = input.inner_dim.value, run or run_of(input, matrices)
        crop = [
            Border(-low, -high, CONSTANT) for low, high, _ in around_input(self.grad, self.borders, self.prefix_size)
        ]
        own = view_of(self.grad, matrices, bits, crop, inner_dim=inner_dim)
        grad, rereads = rereads_of(self.grad, own, matrices, self.borders, self.prefix_size, bits)
        written = map(self.gradients.get, (Slot.INPUT, Slot.RESIDUAL))
        of_input, of_residual = (view_of(t, matrices, bits, inner_dim=inner_dim) if t else ABSENT for t in written)
        return Flow(
            steps=steps.steps_of(self.sources, matrices, bits, inner_dim, run, self.has_statistics),
            grad=grad,
            rereads=rereads,
            is_eager=Constant(int(is_eager(rereads))),
            bordered=Constant(0),
            input=of_input,
            scale=ABSENT,
            shift=ABSENT,
            residual=of_residual,
            sums=Constant(0),
            own=Constant(int(self.own)),
        )

    def over_result(self, flow: Flow) -> Flow:
        """The flow for sums over the rows of the result, which reads the input as the forward pass does.

        The sums are linear in the gradient, so each of an element's terms can count where it lies.
        """
        matrices, bits, before = self.matrices, self.bits, self.prefix_size or None
        inner_dim, run = flow.steps.input.inner_dim.value, run_of(flow.steps.input, matrices)
        shown = steps.steps_of(self.sources, matrices, bits, inner_dim, run, self.has_statistics, self.borders, before)
        bordered = bool(before) or any(mode is CONSTANT and max(widths) > 0 for *widths, mode in self.borders)
        flow = flow._replace(steps=shown, grad=view_of(self.grad, matrices, bits, inner_dim=inner_dim), input=ABSENT)
        return flow._replace(rereads=(), is_eager=Constant(0), bordered=Constant(int(bordered)))

    def realigned(self, flow: Flow, leader: TensorLayout) -> Flow:
        """The flow for chunks that are cut at aligned addresses of ``leader``."""
        matrices, gradient = self.matrices, self.gradients.get
        return flow._replace(
            steps=steps.realigned_steps(flow.steps, self.sources, leader, matrices),
            grad=steps.realigned(flow.grad, self.grad, leader, matrices),
            input=steps.realigned(flow.input, gradient(Slot.INPUT), leader, matrices),
            residual=steps.realigned(flow.residual, gradient(Slot.RESIDUAL), leader, matrices),
        )


def around_input(grad: TensorLayout, borders: Sequence[Border], prefix_size: int) -> list[Border]:
    """The widths between the input and the ends of the result."""
    return source_borders(cropped_shape(grad.shape, borders), borders, Source(2, prefix_size, is_prefix=False))


def read_by(flow: Flow) -> list[View]:
    """The views that have the input's size, and so shape a tile."""
    return [flow.steps.input, flow.grad, *[flow.steps.residual] * bool(flow.steps.residual.rows)]


def loaded_by(flow: Flow) -> list[View]:
    """Those and the modulation."""
    return read_by(flow) + [view for view in (flow.steps.scale, flow.steps.shift) if view.rows]


def summing(flow: Flow, slots: Sequence[Slot]) -> Flow:
    return flow._replace(sums=Constant(sum(1 << slot for slot in slots)))
