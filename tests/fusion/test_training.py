"""Training loops give stock's losses and gradients, with the tools that people train with."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import hvp, jacobian
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from ..helpers import DEVICE, recorded_launches
from .models import TOLERANCE, doubles, in_checkpoint, optimized

pytestmark = pytest.mark.kernels


class Net(nn.Module):
    """A residual block, a batch norm, a pad and an upsampling."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4)
        self.inner = nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")
        self.batch_norm, self.head = nn.BatchNorm2d(4), nn.Conv2d(4, 2, 3, padding=1)

    def forward(self, x):
        x = self.stem(x)
        x = F.elu(self.batch_norm(self.inner(F.silu(self.norm(x)))) + x, inplace=True)
        return F.avg_pool2d(self.head(F.interpolate(x, scale_factor=2)), 2)


def loss_of(model, x):
    return (model(x) - x).square().mean()


def accumulation(model, x):
    for part in x.split(1):
        loss_of(model, part).backward()


def one_loss_of_two_calls(model, x):
    loss_of(model, model(x)).backward()


def retained_graph(model, x):
    result = model(x)
    result.sin().sum().backward(retain_graph=True)
    result.cos().sum().backward()


def gradient_penalty(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    (slope.norm() - 1).square().backward()


def hessian_product(model, x):
    return hvp(functools.partial(loss_of, model), x, x.cos())


def batched_gradients(model, x):
    return jacobian(lambda x: model(x).sum((0, 2, 3)), x, vectorize=True)


def inner_step(model, x):
    """As in meta-learning."""
    parameters = dict(model.named_parameters())
    gradients = torch.autograd.grad(loss_of(model, x), [*parameters.values()], create_graph=True)
    adapted = {name: old - gradient / 10 for (name, old), gradient in zip(parameters.items(), gradients, strict=True)}
    loss_of(lambda x: torch.func.functional_call(model, adapted, x), x).backward()


def frozen_model(model, x):
    loss_of(model.requires_grad_(False), x.requires_grad_()).backward()


def only_biases(model, x):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith("bias"))
    loss_of(model, x).backward()


def chosen_inputs(model, x):
    loss_of(model, x).backward(inputs=[model.inner.bias, model.norm.weight])


def step_in_backward(model, x):
    def step(parameter):
        with torch.no_grad():
            parameter -= parameter.grad / 10

    hooks = [parameter.register_post_accumulate_grad_hook(step) for parameter in model.parameters()]
    loss_of(model, x).backward()
    for hook in hooks:
        hook.remove()


def batch_statistics(model, x):
    accumulation(model.train(), x)


def backward_hooks(model, x):
    seen = []
    with model.norm.register_full_backward_hook(lambda module, *gradients: seen.append(gradients)):
        loss_of(model, x).backward()
    return seen


def anomaly_detection(model, x):
    with torch.autograd.set_detect_anomaly(True):
        loss_of(model, x).backward()


def saved_on_the_cpu(model, x):
    with torch.autograd.graph.save_on_cpu():
        loss = loss_of(model, x)
    loss.backward()


def penalty_through_a_checkpoint(model, x):
    gradient_penalty(in_checkpoint(model), x)


def selective_checkpoint(model, x):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if "convolution" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    loss_of(model, checkpoint(model, x, use_reentrant=False, context_fn=contexts)).backward()


def history(model, step, x):
    """All that three steps leave behind: by the rules, while they are recorded, and from their replays."""
    found, optimizer = [], torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        result = step(model, input := x.clone())
        found.append((result, input.grad, [parameter.grad for parameter in model.parameters()]))
        optimizer.step()
    return found, model.state_dict()


def check_training(step, change=lambda model: None):
    x, stock = doubles(2, 2, 3, 4), Net().to(DEVICE).double().eval()
    for model in (stock, ours := optimized(stock)):
        torch.manual_seed(1)
        change(model)
    expected = history(stock, step, x)
    with recorded_launches() as launches:
        actual = history(ours, step, x)
    assert launches
    torch.testing.assert_close(actual, expected, rtol=100 * TOLERANCE, atol=100 * TOLERANCE)


@pytest.mark.parametrize(
    "step",
    [
        accumulation,
        one_loss_of_two_calls,
        retained_graph,
        gradient_penalty,
        hessian_product,
        batched_gradients,
        inner_step,
        frozen_model,
        only_biases,
        chosen_inputs,
        step_in_backward,
        batch_statistics,
        backward_hooks,
        anomaly_detection,
        saved_on_the_cpu,
        penalty_through_a_checkpoint,
        selective_checkpoint,
    ],
)
def test_a_kind_of_step(step):
    check_training(step)


@pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")
@pytest.mark.parametrize("step", [one_loss_of_two_calls, gradient_penalty])
@pytest.mark.parametrize("holder", [parametrizations, nn.utils], ids=["parametrization", "hook"])
@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_normalised_weights(name, holder, step):
    def change(model):
        for convolution in (model.stem, model.inner, model.head):
            getattr(holder, name)(convolution).train()

    check_training(step, change)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_scaler_is_as_accurate_as_stock(dtype):
    def gradients(model, x):
        model.zero_grad()
        with torch.autocast(DEVICE, dtype):  # It leaves float64 alone.
            loss = loss_of(model, x)
        (scaler := torch.amp.GradScaler(DEVICE, 1024)).scale(loss).backward()
        scaler.unscale_(torch.optim.SGD(model.parameters()))
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    stock, x = Net().to(DEVICE).eval(), doubles(2, 2, 6, 6).float()
    ours, exact = optimized(stock), gradients(copy.deepcopy(stock).double(), x.double())
    with recorded_launches() as launches:
        errors = [(gradients(ours, x) - exact).norm() for _ in range(3)]
    assert launches
    assert max(errors) < 1.5 * (gradients(stock, x) - exact).norm()
