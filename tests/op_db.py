"""A row or more for each operator, in the manner of torch's OpInfo. ``test_operators.py`` runs its checks on each.

A row names an overload, makes its arguments, and gives the same result from torch's own operators. The checks read all
else from the operator's declaration. An operator with no row fails a test.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from torch_fillops._library.dispatch import for_every_operator

from .helpers import DEVICE, channels_last, randn, tensor

DECLARED = {}
for_every_operator(lambda operator: DECLARED.setdefault(operator.name, operator))


class Row(NamedTuple):
    name: str
    """As in the schema, and then any words that tell this row from another."""
    args: Callable
    """It makes the positional arguments. Tensors that require grad here do so in ``opcheck``."""
    reference: Callable
    """It takes those arguments, and writes to the same ones. It may leave out the last results."""
    options: Callable = dict
    """It makes the keyword arguments, which the reference does not get."""
    launches: int = 1
    direct: bool = True
    """Whether the public function skips the dispatcher, where nothing needs it."""

    @property
    def operator(self):
        return DECLARED[self.name.split()[0]]


def leaf(*shape):
    return randn(shape).requires_grad_()


def last(*shape):
    return channels_last(randn(shape)).requires_grad_()


def positive(size):
    return randn(size).abs() + 0.5


def fill(*pairs):
    for view, value in pairs:
        view.copy_(torch.as_tensor(value, dtype=view.dtype))


def with_value(padded, value):
    """The zeros of a padded tensor that has no others become ``value``."""
    return torch.where(padded == 0, value, padded)


def gradient_of(function, grad, *shape):
    """That of a linear function."""
    return torch.func.vjp(function, grad.new_zeros(shape))[1](grad)[0]


def on_device():
    return {"device": DEVICE}


FILLS = [
    Row("fill_", lambda: (randn(4, 5)[1:, ::2], 1.5), lambda x, value: fill((x, value))),
    Row("fill_.Tensor", lambda: (randn(4, 5), tensor(2)), lambda x, value: fill((x, value)), direct=False),
    Row("zero_", lambda: (randn(4, 5).t(),), lambda x: fill((x, 0))),
    Row("full", lambda: ([2, 3], 7), lambda size, value: torch.full(size, value, device=DEVICE), on_device),
    Row("full.Tensor", lambda: ([2, 3], leaf()), lambda size, value: value.expand(size), on_device, direct=False),
    Row("fill_many_", lambda: ([randn(3), randn(2, 2)], 1), lambda xs, value: fill(*((x, value) for x in xs))),
    Row(
        "fill_many_.ScalarList",
        lambda: ([randn(3), tensor([1, 2])], [0.5, -1.0]),
        lambda *both: fill(*zip(*both, strict=True)),
    ),
    Row(
        "fill_many_.Tensor",
        lambda: ([randn(3), tensor([1, 2])], tensor(3)),
        lambda xs, value: fill(*((x, value) for x in xs)),
        direct=False,
    ),
    Row(
        "fill_many_.TensorList",
        lambda: ([randn(3), tensor([1, 2])], [tensor(3), tensor(4)]),
        lambda *both: fill(*zip(*both, strict=True)),
        direct=False,
    ),
    Row("clear_accumulators", lambda: ([randn(3), tensor([1, 2])], "prod"), lambda xs, _: fill(*((x, 1) for x in xs))),
    Row(
        "fill_regions_",
        lambda: (randn(4, 5).t(), tensor([[1, 7]]), 1.5),
        lambda x, *_: fill((x[0, 1:], 1.5), (x[1, :3], 1.5)),
    ),
    Row(
        "fill_regions_.Tensor",
        lambda: (randn(4, 5), tensor([[1, 7]]), tensor(2), 1),
        lambda x, *_: fill((x[:, 1:], 2)),
        direct=False,
    ),
    Row("zero_regions_", lambda: (randn(4, 5), tensor([[1, 2]], torch.int32), 0), lambda x, *_: fill((x[1], 0))),
    Row("fill_tails_", lambda: (randn(2, 5), tensor([1, -1])), lambda x, _: fill((x[0, 1:], 0))),
    Row(
        "fill_tails_.Tensor",
        lambda: (randn(2, 3, 4), tensor([1, 2]), tensor(2), 2),
        lambda x, *_: fill((x[0, :, 1:], 2), (x[1, :, 2:], 2)),
        direct=False,
    ),
    Row(
        "fill_blocks_", lambda: ([randn(3), randn(2, 2)], tensor([1, 2])), lambda xs, _: fill(*((x[1:], 0) for x in xs))
    ),
    Row(
        "fill_blocks_.Tensor",
        lambda: ([randn(3, 2)], tensor([1]), tensor(2), 1),
        lambda xs, *_: fill((xs[0][:, 1], 2)),
        direct=False,
    ),
    Row("_copy", lambda: (leaf(2, 3),), torch.clone, launches=0),
]

PADS = [
    Row(
        "pad",
        lambda: (last(2, 3, 4, 5), [1, 2, 1, -1], "reflect,circular"),
        lambda x, *_: F.pad(F.pad(x, (1, 2, 0, 0), "reflect"), (0, 0, 1, -1), "circular"),
    ),
    Row(
        "pad.Tensor",
        lambda: (leaf(3, 4), [1, 2], "constant", leaf(1)),
        lambda x, pad, _, value: with_value(F.pad(x, pad), value),
        direct=False,
    ),
    Row(
        "pad with a prefix",
        lambda: (leaf(2, 3, 4, 5), [1, 2, 1, 0], "reflect", None, last(2, 3, 2, 5), 2, torch.channels_last),
        lambda x, pad, mode, _, prefix, *rest: F.pad(torch.cat([prefix, x], 2), pad, mode),
    ),
    Row(
        "_pad_backward",
        lambda: (last(1, 3, 3, 4, 5), [1, 1], "replicate"),
        lambda grad, *_: gradient_of(lambda x: x[..., [0, 0, 1, 2, 2]], grad, 1, 3, 3, 4, 3),
    ),
    Row(
        "_pad_backward of a prefix",
        lambda: (leaf(2, 9, 3).mT, [1, 1], "wrap", 2, 3, True),
        lambda grad, *_: gradient_of(lambda x: F.pad(x, (1, 1), "circular"), grad, 2, 3, 7)[..., :3],
    ),
    Row(
        "pad_packed",
        lambda: (leaf(3, 5).t(), tensor([0, 2, 5]), 4, "left", 2),
        lambda x, *_: torch.stack([F.pad(part, (0, 0, 4 - len(part), 0), value=2) for part in (x[:2], x[2:])]),
    ),
    Row(
        "pad_packed.Tensor",
        lambda: (leaf(5), tensor([0, 2]), 4, "right", leaf(1)),
        lambda x, *rest: with_value(F.pad(x[None, :2], (0, 2)), rest[-1]),
        direct=False,
    ),
    Row(
        "_padding_sum",
        lambda: (leaf(2, 4, 3), tensor([0, 1, 4]), 4, "left"),
        lambda x, *_: x[0, :3].sum() + x[1, :1].sum(),
    ),
    Row(
        "unpad",
        lambda: (last(2, 3, 4, 5), tensor([0, 2, 5], torch.int32), 6),
        lambda x, *_: torch.cat([x[0, :2], x[1], x[0, :1] * 0]),
    ),
    Row(
        "pad_sequence",
        lambda: ([leaf(2, 3), randn(3, 4).t()], False, 1.5, "left", 3),
        lambda xs, *_: F.pad(pad_sequence(xs, False, 1.5, "left"), (0, 0, 0, 0, 2, 0), value=1.5),
    ),
    Row(
        "pad_sequence.Tensor",
        lambda: ([randn(2), leaf(3)], True, leaf()),
        lambda xs, _, value: with_value(pad_sequence(xs, True), value),
        direct=False,
    ),
]


def pad_into(out, x, pad, mode="constant", value=None):
    fill((out, F.pad(x, pad, mode) if value is None else with_value(F.pad(x, pad), value)))


def pad_out(x, pad, mode, value, *rest):
    pad_into(rest[-1], x, pad, mode, value)


PADS += [
    Row("pad.out", lambda: (randn(3, 4), [1, 2], "reflect", None, None, 2, None, randn(3, 9)[:, 2:]), pad_out),
    Row(
        "pad.Tensor_out",
        lambda: (randn(3, 4), [1, 2], "constant", randn(1), None, 2, None, randn(3, 7)),
        pad_out,
        direct=False,
    ),
    Row("_pad_into", lambda: (randn(3, 9)[:, 2:], randn(3, 4), [1, 2], "replicate"), pad_into),
    Row("_pad_into.Tensor", lambda: (randn(3, 7), randn(3, 4), [1, 2], "constant", randn(1)), pad_into),
]

EPILOGUE = ("silu", [1, 2], "reflect")
GROUPS = ("group", 2, False, 1e-5, *EPILOGUE, torch.float32)


def epilogue(y, prefix=None):
    y = F.silu(y) if prefix is None else torch.cat([prefix, F.silu(y)], 2)
    return F.pad(y, (1, 2, 0, 0)[: 2 * y.dim() - 4], "reflect")


def group_norm(x, weight=None, bias=None, eps=1e-5):
    return F.group_norm(x.contiguous(), 2, weight, x.new_zeros(x.shape[1]) if bias is None else bias, eps)


def strided_frames(x, _, weight, bias, eps, *rest):
    order = [0, 2, 1, 3]
    frames = [group_norm(frame[:, order], weight[order], bias[order], eps)[:, order] for frame in x.unbind(2)]
    return epilogue(torch.stack(frames, 2), rest[-1])


def group_gradients(grad, _, x, weight, *rest):
    return torch.func.vjp(lambda x, weight: epilogue(group_norm(x, weight)), x, weight)[1](grad)


def group_partials(x, _, groups):
    rows = x.reshape(len(x) * groups, -1)
    mean = rows.mean(1)
    return torch.stack([torch.full_like(mean, rows.shape[1]), mean, (rows - mean[:, None]).square().sum(1)])


def group_stats(x, *_):
    variance, mean = torch.var_mean(x.reshape(4, -1), 1, correction=0)
    return mean, (variance + 1e-5).rsqrt()


def fused_norm(x, weight, bias, prefix, added, modulation, *_):
    scales, shifts = modulation.chunk(2, 1)
    return torch.cat([prefix, F.silu(group_norm(x + added[:, None, None], weight, bias) * scales + shifts)], 2)


NORMS = [
    Row("norm_reshape", lambda: (last(2, 4, 3, 3), "group", 2), lambda x, *_: x.reshape(4, 2, 3, 3).transpose(0, 1)),
    Row("norm_unreshape", lambda: (leaf(4, 2, 3), "layer", [2, 4, 3]), lambda x, *_: x.transpose(0, 1)),
    Row("norm_stats", lambda: (last(2, 4, 3, 3), "group", 2), group_stats),
    Row("norm_partials", lambda: (last(2, 4, 3, 3), "group", 2), group_partials),
    Row(
        "whiten",
        lambda: (last(2, 4, 1, 3), leaf(2), leaf(2), "layer"),
        lambda x, mean, inv_std, _: (x - mean.view(2, 1, 1, 1)) * inv_std.view(2, 1, 1, 1),
    ),
    Row(
        "group_norm",
        lambda: (last(1, 4, 2, 3), 2, leaf(4), leaf(4), 0.1, True, True, *EPILOGUE, leaf(1, 4, 1, 3)),
        strided_frames,
        launches=2,
    ),
    Row(
        "instance_norm",
        lambda: (leaf(2, 4, 3), randn(4), positive(4), leaf(4)),
        lambda x, mean, var, weight: F.instance_norm(x, mean, var) * weight[:, None],
        direct=False,
    ),
    Row(
        "batch_norm",
        lambda: (leaf(2, 4, 3), randn(4), positive(4), leaf(4), leaf(4), True, 0.5, 0.1, *EPILOGUE),
        lambda *args: epilogue(F.batch_norm(*args[:8])),
    ),
    Row(
        "batch_norm in evaluation",
        lambda: (leaf(2, 4), randn(4), positive(4), None, leaf(4)),
        lambda x, mean, var, _, bias: F.batch_norm(x, mean, var) + bias,
    ),
    Row(
        "channel_norm",
        lambda: (last(2, 4, 3, 1), leaf(4), None, 0.1, True, "gelu"),
        lambda x, weight, *_: F.gelu(F.layer_norm(x.movedim(1, -1), (4,), weight, None, 0.1)).movedim(-1, 1),
    ),
    Row(
        "_norm",
        lambda: (last(2, 4, 3, 3).detach(), randn(4), *[None] * 5, *GROUPS, True),
        lambda x, weight, *_: epilogue(group_norm(x, weight)),
    ),
    Row(
        "_norm_backward",
        lambda: (randn(2, 4, 3, 6), None, last(2, 4, 3, 3).detach(), randn(4), *[None] * 5, *GROUPS, 0, True, True),
        group_gradients,
        launches=3,
    ),
    Row(
        "_fused_add", lambda: (last(2, 4, 3), leaf(4), leaf(2, 4, 3)), lambda x, bias, other: x + bias[:, None] + other
    ),
    Row(
        "_fused_norm",
        lambda: (
            last(1, 4, 2, 2),
            leaf(4),
            leaf(4),
            last(1, 4, 1, 2),
            leaf(4),
            last(1, 8, 2, 1),
            "group",
            2,
            1e-5,
            "silu",
            [],
            "constant",
            torch.float32,
        ),
        fused_norm,
    ),
]


def with_steps(name, overload, own, normalised, stats=None):
    """A row with every step. ``own`` makes the operator's own arguments, and ``stats`` what it has for those."""
    make = randn if "out" in overload else leaf

    def args():
        steps = ("leaky_relu", [1, 0], "reflect", None, *(stats(make) if stats else ()), make(2, 4), make(2, 4, 2))
        last = (None, make(4) if "Tensor" in overload else 0.25, *[randn(2, 8, 5)[:, 4:]] * ("out" in overload))
        return make(2, 4, 4), *own(make), *steps, make(4), make(2, 4, 4), *last

    def reference(x, *rest):
        *rest, out = rest if "out" in overload else (*rest, None)
        *rest, added, scale, shift, residual, _, slope = rest
        z = normalised(x + added[..., None], *rest) * scale.repeat_interleave(2, 2) + shift[:, None] + residual
        y = F.pad(torch.where(z > 0, z, z * (slope[:, None] if "Tensor" in overload else slope)), (1, 0), "reflect")
        return y if out is None else fill((out, y))

    return Row(f"{name}{'.' * bool(overload)}{overload} with steps", args, reference)


def given_stats(x, *rest):
    mean, inv_std = rest[-1]
    return (x - mean.view(2, 4, 1)) * inv_std.view(2, 4, 1)


STEPS = [
    with_steps(name, overload, *rest)
    for name, *rest in [
        (
            "group_norm",
            lambda make: (2, make(4), None, 1e-5, False, False),
            lambda x, _, w, *r: group_norm(x, w),
            lambda _: [None],
        ),
        ("instance_norm", lambda _: (*[None] * 4, True, 0.1, 0.1), given_stats, lambda make: [[make(8), make(8)]]),
        (
            "batch_norm",
            lambda _: (randn(4), positive(4), None, None, False, 0.1, 0.1),
            lambda x, m, v, *_: F.batch_norm(x, m, v, eps=0.1),
        ),
        ("channel_norm", lambda _: (None, None, 0.1, False), lambda x, *_: F.rms_norm(x.mT, (4,), eps=0.1).mT),
        ("epilogue", lambda _: (), lambda x, *_: x),
    ]
    for overload in ("", "Tensor", "out", "Tensor_out")
]
STEPS += [
    Row(
        "_norm_into",
        lambda: (randn(2, 8, 3, 6)[:, 4:], last(2, 4, 3, 3).detach(), randn(4), *[None] * 10, *GROUPS, None),
        lambda out, x, weight, *_: fill((out, epilogue(group_norm(x, weight)))),
    ),
    Row(
        "_steps_backward",
        lambda: (randn(2, 4, 3, 6), None, last(2, 4, 3, 3).detach(), randn(4), *[None] * 10, *GROUPS, None, 0, 0b11),
        group_gradients,
        launches=3,
    ),
]

FAMILIES = {"fills": FILLS, "pads": PADS, "norms": NORMS, "steps": STEPS}
ROWS = [*FILLS, *PADS, *NORMS, *STEPS]
