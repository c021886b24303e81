"""Every norm as one call, and the same from torch's own functions."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import settings
from hypothesis import strategies as st

import torch_fillops as fo
from torch_fillops.geometry import norm_tiles

from ..helpers import DEVICE
from ..sources import patched

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
KINDS = ["group", "strided", "frame", "instance", "batch", "eval", "rms", "layer"]
ACTIVATIONS = {
    None: lambda z: z,
    **{name: getattr(F, name) for name in ("relu", "relu6", "silu", "gelu", "mish", "tanh")},
    # On a GPU, torch's own multiplies by a sixth that it has rounded to fp32.
    "hardswish": lambda z: z * F.relu6(z + 3) / 6 if z.dtype == torch.float64 else F.hardswish(z),
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "leaky_relu": lambda z, a=0.01: torch.where(z > 0, z, a * z) if torch.is_tensor(a) else F.leaky_relu(z, a),
    "elu": lambda z, a=1.0: torch.where(z > 0, z, a * F.elu(z)) if torch.is_tensor(a) else F.elu(z, a),
    "snake": lambda z, a=1.0: z + torch.sin(a * z) ** 2 / (a + 1e-9),
}
WITH_ARG = ["leaky_relu", "elu", "snake"]
MODES = ["constant", "reflect", "replicate", "circular", "symmetric"]
EPS = 1e-3
fewer_examples = settings(max_examples=max(settings().max_examples // 4, 1))  # Each takes several launches.


def running(x):
    """Fixed statistics that every dtype holds exactly."""
    steps = torch.arange(x.shape[1], device=x.device) % 7
    dtype = torch.promote_types(x.dtype, torch.float32)
    return (steps / 4 - 1).to(dtype), (steps / 2 + 0.5).to(dtype)


class Call(NamedTuple):
    kind: str
    groups: int = 2
    act: str | None = None
    pad: tuple | None = None
    mode: str | tuple = "constant"

    def ours(self, x, weight=None, bias=None, prefix=None, mean=None, inv_std=None, **steps):
        steps |= dict(act=self.act, pad=self.pad, pad_mode=self.mode, prefix=prefix)
        steps |= {} if mean is None else {"stats": (mean, inv_std)}
        if self.kind in ("group", "strided", "frame"):
            options = dict(strided=self.kind == "strided", per_frame=self.kind == "frame")
            return fo.group_norm(x, self.groups, weight, bias, EPS, **options, **steps)
        if self.kind == "instance":
            return fo.instance_norm(x, None, None, weight, bias, eps=EPS, **steps)
        if self.kind == "batch":
            return fo.batch_norm(x, None, None, weight, bias, True, eps=EPS, **steps)
        if self.kind == "eval":
            return fo.batch_norm(x, *running(x), weight, bias, eps=EPS, **steps)
        if self.kind == "none":
            return fo.epilogue(x, **steps)
        return fo.channel_norm(x, weight, bias, EPS, center=self.kind == "layer", **steps)

    def torchs(self, x, weight=None, bias=None, prefix=None, mean=None, inv_std=None, **steps):
        y = x + enlarged(steps["input_bias"], x) if "input_bias" in steps else x
        if mean is None:
            y = self._normalised(y.contiguous(), weight, bias)
        else:
            y = (y - self._by_channel(mean, x)) * self._by_channel(inv_std, x)
            y = y * (1 if weight is None else enlarged(weight, x)) + (0 if bias is None else enlarged(bias, x))
        for name, step in (("scale", torch.mul), ("shift", torch.add), ("residual", torch.add)):
            y = step(y, enlarged(steps[name], x)) if name in steps else y
        args = [enlarged(arg, x) if torch.is_tensor(arg) else arg for name, arg in steps.items() if name == "act_arg"]
        y = ACTIVATIONS[self.act](y, *args)
        y = y if prefix is None else torch.cat([prefix, y], 2)
        modes = [self.mode] * len(self.pad or ()) if isinstance(self.mode, str) else self.mode
        for number in range(len(self.pad or ()) // 2):
            y = _pad_dim(y, y.dim() - 1 - number, self.pad[2 * number : 2 * number + 2], modes[number])
        return y

    def _by_channel(self, statistic, x):
        """A statistic of each group, as one of each channel."""
        frames = x.shape[2] if self.kind == "frame" else 1
        table = statistic.reshape(x.shape[0], frames, -1).transpose(1, 2)
        table = table.repeat(1, x.shape[1] // table.shape[1], 1) if self.kind == "strided" else table
        return enlarged(table if self.kind == "frame" else table[..., 0], x)

    def _normalised(self, x, weight, bias):
        if self.kind == "none":
            return x
        if self.kind not in ("rms", "layer") and (weight is None) != (bias is None):
            # torch's backward pass needs both: that of group norm everywhere, and that of batch norm on a GPU.
            weight = torch.ones_like(bias) if weight is None else weight
            bias = torch.zeros_like(weight) if bias is None else bias
        if self.kind == "group":
            return torch.group_norm(x, self.groups, weight, bias, EPS)
        if self.kind == "strided":
            order = torch.arange(x.shape[1], device=x.device).reshape(-1, self.groups).t().flatten()
            affine = (None if vector is None else vector[order] for vector in (weight, bias))
            return torch.group_norm(x[:, order].contiguous(), self.groups, *affine, EPS)[:, order.argsort()]
        if self.kind == "frame":
            frames = [torch.group_norm(frame.contiguous(), self.groups, weight, bias, EPS) for frame in x.unbind(2)]
            return torch.stack(frames, 2)
        if self.kind == "instance":
            return F.instance_norm(x, None, None, weight, bias, eps=EPS)
        if self.kind == "batch":
            return F.batch_norm(x, None, None, weight, bias, True, eps=EPS)
        if self.kind == "eval":
            statistics = (vector.to(x.dtype) for vector in running(x))
            return F.batch_norm(x, *statistics, weight, bias, eps=EPS)
        last = x.movedim(1, -1).contiguous()
        if self.kind == "layer":
            return F.layer_norm(last, last.shape[-1:], weight, bias, EPS).movedim(-1, 1)
        y = F.rms_norm(last, last.shape[-1:], weight, EPS)
        return (y if bias is None else y + bias).movedim(-1, 1)


def enlarged(operand, x):
    """An operand of the steps, as one that broadcasts to ``x``."""
    operand = operand.reshape(1, -1) if operand.dim() < 2 else operand
    operand = operand.reshape(*operand.shape, *[1] * (x.dim() - operand.dim()))
    for dim, size in enumerate(operand.shape):
        operand = operand if size in (1, x.shape[dim]) else operand.repeat_interleave(x.shape[dim] // size, dim)
    return operand


def _pad_dim(y, dim, widths, mode):
    """``fo.pad`` has its own tests against NumPy. Here it only numbers the elements, with 0 for the constant."""
    elements = fo.pad(torch.arange(1, y.shape[dim] + 1, device=y.device), widths, mode)
    return torch.cat([y.new_zeros(*y.shape[:dim], 1, *y.shape[dim + 1 :]), y], dim).index_select(dim, elements)


def normal(shape, dtype, mean=0.5):
    return (torch.randn(shape, dtype=torch.float64, device=DEVICE) + mean).to(dtype)


def with_gradients(function, tensors, grad):
    """The result, and a gradient for each tensor that is not None."""
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in tensors]
    result = function(*leaves)
    wanted = [leaf for leaf in leaves if leaf is not None]
    return result.detach(), *torch.autograd.grad(result, wanted, grad.to(result.dtype), materialize_grads=True)


def exact(function, tensors, grad):
    """In float64, with plain strides: torch's batch norm misreads a gradient whose unit dims look channels-last."""
    *tensors, grad = (
        t if t is None else t.double().clone(memory_format=torch.contiguous_format) for t in (*tensors, grad)
    )
    return with_gradients(function, tensors, grad)


def assert_near(actual, expected, dtype=None, roundings=1):
    """Within so many roundings to ``dtype`` of a float64 result, plus the noise of sums in at least fp32."""
    assert actual.shape == expected.shape
    scale = max(float(expected.abs().max()), 1) if expected.numel() else 1
    dtype = dtype or actual.dtype
    noise = 1e-11 if dtype == torch.float64 else 3e-5
    rounding = torch.finfo(dtype).eps * roundings
    atol = scale * (noise + (rounding if roundings > 1 else 0))
    torch.testing.assert_close(actual.double(), expected, rtol=rounding, atol=atol)


def in_chunks(merged_once=False):
    """Make small inputs take the kernels of large ones, in several chunks."""
    sum_tile, with_edges = norm_tiles.sum_tile, norm_tiles.with_edges

    def short_tile(views, rows, columns, **options):
        tile = sum_tile(views, rows, columns, **options)
        return tile._replace(rows=min(tile.rows, 8 if rows > 16 else 4 if rows >= 4 else 2), pieces=2)

    def with_two_rows(tile, rows):  # Triton cannot compile a hint on a tile of one element, which no real plan has.
        tile = with_edges(tile, rows)
        return tile._replace(rows=max(tile.rows, 2))

    return patched(
        norm_tiles,
        whole_tile=lambda *_: None,
        _SMALL_ELEMENTS=0 if merged_once else 2**22,
        sum_tile=short_tile,
        with_edges=with_two_rows,
        LEAST_SPAN=1,
        MOST_CHANNELS=0,
        LEAST_CUT_ROWS=4,
    )


@st.composite
def activations(draw, min_rank=2):
    """A shape, and a number of groups that divides its channels."""
    groups, members = draw(st.sampled_from([1, 2, 3, 4])), draw(st.sampled_from([1, 2, 3, 4, 8, 10]))
    field = draw(st.lists(st.sampled_from([1, 2, 3, 4, 5, 8]), min_size=min_rank - 2, max_size=3))
    return (draw(st.integers(1, 3)), groups * members, *field), groups


@st.composite
def epilogues(draw, shape):
    """Widths, modes and the size of any prefix."""
    frames = draw(st.sampled_from([None, None, 0, 1, 2])) if len(shape) > 2 else None
    extents = [size + (frames or 0) * (dim == 2) for dim, size in enumerate(shape)][::-1]
    padded = draw(st.sampled_from([0, len(shape) - 2, len(shape) - 2]) | st.integers(0, len(shape)))
    widths = []
    for extent in extents[:padded]:
        width = st.integers(-((extent - 1) // 2), 3) if draw(st.integers(0, 3)) == 0 else st.integers(0, 2)
        widths += [draw(width), draw(width)]
    modes = draw(st.sampled_from(MODES) | st.tuples(*[st.sampled_from(MODES)] * padded)) if padded else "constant"
    return tuple(widths), modes, frames
