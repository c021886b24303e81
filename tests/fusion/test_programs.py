"""Random programs give what they give in stock torch: elements, strides, aliases, errors and gradients."""

import concurrent.futures
import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from torch_fillops._fusion.payoff import Trial

from ..helpers import DEVICE
from .consumers import Doubled, in_extension, negated
from .models import TOLERANCE, assert_as_stock, in_checkpoint, program, under_a_hook, with_sizes

pytestmark = pytest.mark.kernels

_MOST_ELEMENTS = 4000
SIZES = [
    dict(LEAST_COPY_BYTES=0),
    dict(LEAST_COPY_BYTES=2**20),
    dict(LEAST_BYTES=400, LEAST_CHANNELS=3, LEAST_CHECKPOINTED_BYTES=700, LEAST_COPY_BYTES=1500, LEAST_POSITIONS=10),
    dict(LEAST_RECOMPUTED_BYTES=2**20),
]
"""With the third, some tensors of a program are too small to be fused, as on a GPU."""
SHAPES = [(2, 3, 6), (1, 2, 4, 4), (2, 4, 3, 2), (1, 3, 1, 4, 3), (2, 2, 3, 2, 2), (1, 1, 1, 1)]
STEPS = []
OTHER_THREAD = concurrent.futures.ThreadPoolExecutor(1)


def step(weight):
    return lambda function: STEPS.extend([function] * weight) or function


class Run:
    """One run of a program. Its choices come from a seed and from shapes alone, so every run makes the same ones."""

    steps = STEPS

    def __init__(self, seed, dtype, mode, overwrites, wrap):
        self.mode, self.overwrites, self.wrap = mode, overwrites, wrap
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.pick, self.dtype, self.requires_grad = self.random.choice, dtype, mode not in ("inference", "exact")
        self.pool, self.kept, self.leaves, self.errors = [], [], [], []

    def new(self, *shape, positive=False):
        tensor = torch.randn(shape, generator=self.generator, dtype=torch.float64)
        tensor = (tensor.abs() + 0.5 if positive else tensor).to(DEVICE, self.dtype)
        if len(shape) > 2 and self.random.random() < 0.2:
            tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        is_frozen = len(shape) > 2 and self.pool and self.random.random() < 0.15
        self.leaves.append(tensor.requires_grad_(self.requires_grad and not positive and not is_frozen))
        return tensor

    def maybe(self, *shape):
        """For a norm that has a bias and no weight, torch's second gradient raises or is wrong."""
        return self.new(*shape) if self.random.random() < 0.75 or self.mode == "penalty" else None

    def maybe_weight(self, size):
        """On a GPU, torch's first gradient raises too."""
        return self.new(size) if self.requires_grad and DEVICE == "cuda" else self.maybe(size)

    def like(self, x):
        """Another tensor of the program with this shape, or one that broadcasts to it."""
        same = [other for other in self.pool if other.shape == x.shape]
        shapes = [x.shape, (1, x.shape[1], *[1] * (x.dim() - 2)), (*x.shape[:2], *[1] * (x.dim() - 2)), x.shape[-1:]]
        shapes += [(), [self.pick([1, size]) for size in x.shape]]
        return self.pick(same) if self.random.random() < 0.45 else self.new(*self.pick(shapes))

    def go(self, x, count):
        self.pool.append(x)
        del x
        for at in range(count):
            place = len(self.pool) - 1 if self.random.random() < 0.8 else self.random.randrange(len(self.pool))
            try:
                result = self.pick(self.steps)(self, self.pool[place])
            except (RuntimeError, ValueError, IndexError) as error:
                self.errors.append((at, type(error)))
                continue
            if result is not None and 3 <= result.dim() <= 5 and 0 < result.numel() <= _MOST_ELEMENTS:
                if self.random.random() < 0.7:
                    del self.pool[place]
                self.pool.append(result)
            del result
        return self.pool + self.kept


@step(6)
def convolve(run, x):
    rank, pick = x.dim() - 2, run.pick
    groups = pick([1, 1, 1, x.shape[1]])
    kernel, filters = pick([[1] * rank, [3] * rank, [pick([1, 2, 3]) for _ in range(rank)]]), groups * pick([1, 2, 4])
    options = dict(stride=pick([1, 1, 1, 2]), padding=pick([0, 1, 1]), dilation=pick([1, 1, 1, 2]), groups=groups)
    scale = math.prod(kernel) * x.shape[1] / groups
    if pick(range(5)) == 0:
        weight = run.new(x.shape[1], filters // groups, *kernel) / scale**0.5
        return getattr(F, f"conv_transpose{rank}d")(x, weight, run.maybe(filters), **options)
    options["padding"] = pick([options["padding"]] * 5 + ["same", "valid", (0, 1, 1)[-rank:]])
    weight = run.new(filters, x.shape[1] // groups, *kernel) / scale**0.5
    return getattr(F, f"conv{rank}d")(x, weight, run.maybe(filters), **options)


@step(4)
def normalise(run, x):
    size, last, pick = x.shape[1], x.movedim(1, -1), run.pick
    # With channels last on a CPU, torch's backward pass is wrong for an instance norm of one sample, and crashes for a
    # group norm whose input needs no gradient.
    batch = torch.cat([x, x]) if run.requires_grad and len(x) == 1 else x
    safe = x.contiguous() if run.requires_grad and not x.requires_grad else x
    return pick(
        [
            lambda: F.group_norm(safe, pick([1, 2, size]), run.new(size), run.maybe(size), 0.1),
            lambda: F.instance_norm(batch, weight=run.maybe_weight(size), bias=run.maybe(size), eps=0.1),
            lambda: F.batch_norm(
                x, *(run.new(size, positive=True) for _ in "mv"), run.maybe_weight(size), run.maybe(size)
            ),
            lambda: F.batch_norm(x, None, None, run.new(size), run.new(size), training=True, eps=0.1),
            lambda: F.batch_norm(x, *(run.new(size, positive=True) for _ in "mv"), *run.new(2, size), True, 0.3, 0.1),
            lambda: F.layer_norm(last, (size,), run.maybe(size), run.maybe(size), 0.1).movedim(-1, 1),
            lambda: F.rms_norm(last, (size,), run.maybe(size), 0.1).movedim(-1, 1),
            lambda: F.normalize(x + 3, dim=pick([1, 1, -1, 0])) * pick([size**0.5, 2]),
            lambda: x * torch.rsqrt(x.pow(2).mean(pick([1, -1, 0]), keepdim=True) + 0.1),
            lambda: x / ((x * x).mean(1, True) + 0.1).sqrt(),
            lambda: (x - (mean := x.mean(1, True))) / torch.sqrt((x - mean).square().mean(pick([1, 2]), True) + 0.1),
        ]
    )()


@step(4)
def activate(run, x):
    name = run.pick(["relu", "relu6", "silu", "hardswish", "mish", "leaky_relu", "elu"])
    return run.pick(
        [
            lambda: getattr(F, name)(x),
            lambda: getattr(F, name)(x),
            lambda: F.gelu(x, approximate=run.pick(["none", "tanh"])),
            lambda: F.leaky_relu(x, 0.3),
            lambda: F.prelu(x, run.new(run.pick([1, x.shape[1]]))),
            lambda: F.hardtanh(x, 0.0, run.pick([1.0, 6.0])),
            lambda: x * torch.sigmoid(run.pick([x, run.like(x)])),
            lambda: x.tanh().clamp(min=-0.5),
            lambda: F.dropout(x, 0.5, training=False),
            lambda: torch.manual_seed(1) and run.pick([F.dropout, F.dropout2d, torch.feature_dropout])(x, 0.5, True),
            lambda: x.softmax(1),
        ]
    )()


@step(6)
def combine(run, x):
    other = run.pick([run.like(x)] * 4 + [run.pick([0, 1, 1.0, 0.5, -2, True])])
    return run.pick(
        [lambda: x + other, lambda: other + x, lambda: x * other, lambda: other * x] * 2
        + [lambda: x - other, lambda: x / 2, lambda: x.add(other, alpha=2)]
    )()


@step(3)
def pad(run, x):
    widths = [run.pick([0, 1, 1, 1, 2]) for _ in range(2 * (x.dim() - 2))]
    widths = run.pick([widths, [1] * len(widths), [0] * (len(widths) - 2) + [2, 0], [-1, 1], [*widths, 1, 0]])
    mode = run.pick(["constant", "constant", "replicate", "reflect", "circular"])
    if mode == "circular" and widths[0] < 0 and x.shape[-1] == 1:
        return None  # torch wraps around elements that it never wrote.
    return F.pad(x, widths, mode, run.pick([None, None, 0.0, 1.5]) if mode == "constant" else None)


@step(3)
def join(run, x):
    dim, pick = run.pick([1, 2, 2, 0, -1]), run.pick
    first, last = x.narrow(dim, 0, 1), x.narrow(dim, -1, 1)
    parts = pick([[x, pick(run.pool)], [first, first, x], [first, x, last], [run.new(*first.shape), x], [last, x], [x]])
    parts = pick([parts] * 4 + [x.chunk(2, dim)[:: pick([1, -1])], [F.group_norm(part, 1) for part in x.split(1)]])
    return torch.cat(parts, dim) if pick(range(6)) else torch.stack(parts, dim)


@step(3)
def enlarge(run, x):
    pick, counts = run.pick, [run.pick([1, 1, 2]) for _ in x.shape]
    return pick(
        [
            lambda: F.interpolate(x, scale_factor=pick([2, 2.0, 1.5, 3]), mode=pick(["nearest", "nearest-exact"])),
            lambda: F.interpolate(x, size=[size * count for size, count in zip(x.shape[2:], counts, strict=False)]),
            lambda: F.interpolate(x, scale_factor=2, mode="bilinear"),
            lambda: x.repeat(counts),
            lambda: x.repeat_interleave(pick([2, 4]), pick([1, 2])),
            lambda: F.pixel_shuffle(x, 2),
            lambda: F.pixel_unshuffle(x, 2),
            lambda: pick([F.max_pool2d, F.avg_pool2d])(x, 2),
            lambda: F.linear(x, run.new(2, x.shape[-1]), run.maybe(2)),
        ]
    )()


@step(6)
def view(run, x):
    pick, dim = run.pick, run.random.randrange(x.dim())
    order = run.random.sample(range(x.dim()), x.dim())
    return pick(
        [
            lambda: x.permute(order),
            lambda: x.transpose(1, 2),
            lambda: x.movedim(1, -1),
            lambda: x.flatten(dim - 1, dim),
            lambda: x.unflatten(dim, (2, -1)),
            lambda: x.view(*x.shape[:2], -1),
            lambda: x.reshape([x.shape[at] for at in order]),
            lambda: x[(slice(None),) * dim + (pick([slice(1, None), slice(None, None, 2), slice(-1, None), 0, None]),)],
            lambda: x[..., [0]],
            lambda: pick(x.chunk(2, dim)),
            lambda: x.squeeze(dim),
            lambda: x.unsqueeze(2).expand(-1, -1, 2, *x.shape[2:]),
            lambda: x.contiguous(),
            lambda: x.contiguous(memory_format=torch.channels_last),
            lambda: x.clone(),
            lambda: x[:, :, -1:].clone(),
            lambda: x.detach(),
        ]
    )()


@step(3)
def write(run, x):
    """To the tensor itself if the run ``overwrites``, and otherwise to a new one."""
    x, other = x if run.overwrites else x * 2, run.like(x)
    if other.numel() == x.numel():
        other = other.clone()  # torch refuses some overlaps, and gives no defined result for others.
    if 0 in x.stride():
        return None
    writes = [lambda: x.add_(other), lambda: F.relu(x, True), lambda: x.__iadd__(other), lambda: x.mul_(0.5)]
    writes += [lambda: x[:, :1].zero_(), lambda: x.__setitem__((..., 0), 1.0)]
    if not run.requires_grad:
        writes += [lambda: x.mul_(other), lambda: x.tanh_()]
        writes += [lambda: torch.neg(x.clone(), out=x), lambda: run.pick(run.leaves).data.mul_(2)]
    return run.pick(writes)()


@step(3)
def write_after_reading(run, x):
    """Stock saves none of these steps' inputs, but a step that is fused with one may."""
    x = run.pick([x, x.sin()])
    steps = [lambda: F.pad(x, (1, 1)), x.clone, lambda: x[:1].clone(), lambda: x + run.like(x), lambda: x * 2]
    result = run.pick([convolve, normalise, activate])(run, run.pick(steps)())
    if run.pick([True, False]):
        result = result.cos()
    write(run, x)
    return result


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x / 4

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] / 2


class StraightThrough(torch.autograd.Function):
    """It never reads the tensor that gets its gradient."""

    @staticmethod
    def forward(ctx, x, shown):
        return shown.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


@step(3)
def read_unseen(run, x):
    """No mode sees these calls. The first five take a tensor's history before it is computed."""
    return run.pick(
        [
            lambda: Square.apply(x),
            lambda: StraightThrough.apply(x, run.new(*x.shape)),
            lambda: Doubled.apply(x if run.overwrites and x.is_contiguous() and not x.is_leaf else x * 2),
            lambda: negated(x),
            lambda: in_extension(run.pick([torch.cos, torch.neg, lambda x: x * x]), x),
            lambda: OTHER_THREAD.submit(torch.neg, x).result() if not (run.overwrites and x.requires_grad) else None,
            lambda: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)).clone(),
        ]
    )()


@step(2)
def change_context(run, x):
    other, weight = run.like(x), run.new(x.shape[1])

    def block(x):
        return Square.apply(F.silu(x * weight.view(-1, *[1] * (x.dim() - 2)) + other))

    if run.overwrites or run.pick([True, False]):  # A checkpoint would run its block on what was written since.
        with torch.no_grad():
            return block(x)
    inner = run.pick([block, run.wrap(block)])
    return checkpoint(*run.pick([(inner, x), (lambda: inner(x),)]), use_reentrant=False)


@step(1)
def scale_gradient(run, x):
    """A hook is registered before the tensor is used. Some of torch's results are views, which lose it in a write."""
    steps = [activate, combine, pad, lambda run, x: x.clone()]
    steps += [convolve, normalise, join, enlarge, view] * (not run.overwrites)
    if (result := run.pick(steps)(run, x)) is None:
        return None
    if result.requires_grad and result is not x:
        result.register_hook(lambda grad: None if grad is None else grad / 2)
    return result


@step(1)
def keep(run, x):
    """As a hook or a cache does."""
    run.kept.append(x)


def aliases_of(tensors):
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return list(map(storages.index, storages))


def outcome(wrap, seed, shape, count, mode, overwrites):
    def function(x):
        """A checkpoint's second run makes the same choices and leaves anew."""
        each = run if not run.pool else started()[0]
        return each.go(convolve_first(each, x), count)

    def started():
        run = Run(seed, torch.float64, mode, overwrites, wrap)
        return run, run.new(*shape)

    (run, x), model = started(), wrap(function)
    with torch.set_grad_enabled(run.requires_grad):
        results = {"checkpoint": in_checkpoint(model), "hook": under_a_hook(model)}.get(mode, model)(x)
    leaves, gradients = [leaf for leaf in run.leaves if leaf.requires_grad], []
    if losses := [result.sin().sum() for result in results if result.requires_grad]:
        gradients = torch.autograd.grad(sum(losses), leaves, create_graph=mode == "penalty", materialize_grads=True)
    if losses := [gradient.sin().sum() for gradient in gradients if gradient.grad_fn]:
        gradients = torch.autograd.grad(sum(losses), leaves, materialize_grads=True)
    return results + run.leaves, [gradient.contiguous().flatten() for gradient in gradients], run.errors


def may_overwrite(seed, shape, count, mode):
    """While gradients are recorded, stock refuses many writes that we need not."""
    mode = mode if mode == "penalty" else "gradients"
    try:
        runs = [outcome(lambda function: function, seed, shape, count, mode, each) for each in (True, False)]
    except RuntimeError:
        return False
    return runs[0][2] == runs[1][2]


def convolve_first(run, x):
    weight = run.new(4, x.shape[1], *[1] * (x.dim() - 2))
    return getattr(F, f"conv{x.dim() - 2}d")(x, weight, run.new(4))


@pytest.fixture
def repeatable(monkeypatch):
    """Otherwise cuDNN does not promise the same bits from two runs of a transposed convolution."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.mark.usefixtures("repeatable")
@pytest.mark.parametrize("mode", ["inference", "gradients", "penalty", "checkpoint", "hook", "exact"])
@settings(max_examples=settings().max_examples)
@given(
    seed=st.integers(0, 2**32),
    shape=st.sampled_from(SHAPES),
    count=st.integers(3, 12),
    sizes=st.sampled_from(SIZES),
)
def test_a_random_program_gives_what_stock_gives(mode, seed, shape, count, sizes):
    check_program(mode, seed, shape, count, sizes, exact=mode == "exact")


def check_program(mode, seed, shape, count, sizes, **options):
    choices = seed, shape, count, mode, mode in ("inference", "exact") or may_overwrite(seed, shape, count, mode)
    expected, gradients, errors = outcome(lambda function: function, *choices)
    # By the rules, while they are recorded, and from their replays.
    with with_sizes(**sizes), mock.patch.object(Trial, "margin", return_value=1):
        outcomes = [outcome(lambda f: program(f, **options), *choices) for _ in range(3)]
    for found in outcomes:
        assert found[2] == errors
        assert_as_stock(found[0], expected, 0 if mode == "exact" else 10 * TOLERANCE)
        assert_as_stock(found[1], gradients, max(100 * TOLERANCE, 1e-6))
        assert aliases_of(found[0]) == aliases_of(expected)
        for ours, stock in zip(found[0], expected, strict=True):
            assert ours.requires_grad == stock.requires_grad
            assert stock._is_view() or not (ours._is_view() and ours.requires_grad)
