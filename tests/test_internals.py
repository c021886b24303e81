"""The private names of torch and Triton still mean what we rely on, and the short cuts built on them are safe."""

import functools
import warnings
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import torch_fillops as fo
from torch_fillops.kernels import internals

from .helpers import BACKEND, DEVICE, randn, recorded_launches, runs

CALLS = {
    "fill_": lambda x: fo.fill_(x, 1),
    "zero_": fo.zero_,
    "full": lambda x: fo.full((2,), 1, device=DEVICE),
    "fill_many_": lambda x: fo.fill_many_([x]),
    "clear_accumulators": lambda x: fo.clear_accumulators([x]),
    "fill_regions_": lambda x: fo.fill_regions_(x, [(1, 2)], 1),
    "zero_regions_": lambda x: fo.zero_regions_(x, [(1, 2)]),
    "fill_tails_": lambda x: fo.fill_tails_(x, [1, 2]),
    "fill_blocks_": lambda x: fo.fill_blocks_([x, x[:1]], [0]),
    "pad": lambda x: fo.pad(x, (1, 1)),
    "norm_reshape": lambda x: fo.norm_reshape(x, "batch"),
    "norm_unreshape": lambda x: fo.norm_unreshape(x, "batch", (2, 3)),
}
every_call = pytest.mark.parametrize("name", CALLS)


@every_call
@pytest.mark.parametrize(
    ("base", "hook"), [(TorchDispatchMode, "__torch_dispatch__"), (TorchFunctionMode, "__torch_function__")]
)
def test_modes_see_the_operator(name, base, hook):
    seen, x = [], randn(2, 3)

    def record(self, func, types, args=(), kwargs=None):
        seen.append(str(func))
        return func(*args, **(kwargs or {}))

    with type("Recorder", (base,), {hook: record})():
        CALLS[name](x)
    assert f"fillops.{name}.default" in seen


@every_call
def test_the_profiler_and_tracers_see_the_operator(name):
    x = randn(2, 3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        CALLS[name](x)
    assert f"fillops::{name}" in {event.name for event in profile.events()}
    assert f"fillops.{name}" in make_fx(lambda x: CALLS[name](x))(x).code


@pytest.mark.filterwarnings("ignore:.*jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no tracer")
def test_the_jit_tracer_sees_the_operator():
    assert "fillops::pad" in str(torch.jit.trace(CALLS["pad"], randn(2, 3)).graph)


@every_call
def test_fake_tensors_launch_nothing(name):
    with runs(), FakeTensorMode():
        assert CALLS[name](torch.empty(2, 3, device=DEVICE)) is not None


def test_a_subclass_sees_the_operator():
    pair = fo.pad(TwoTensor(torch.ones(2, device=DEVICE), torch.zeros(2, device=DEVICE)), (1, 0), value=5)
    assert (pair.a.tolist(), pair.b.tolist()) == ([5, 1, 1], [5, 0, 0])


@pytest.mark.kernels
@every_call
def test_plain_calls_skip_the_dispatcher(name, monkeypatch):
    x = torch.nn.Parameter(randn(2, 3))
    monkeypatch.setattr(torch._ops.OpOverload, "__call__", lambda *args, **kwargs: pytest.fail("dispatched"))
    with torch.no_grad(), recorded_launches() as seen:
        CALLS[name](x)
    assert len(seen) == 1


def test_only_plain_tensors_leave_nothing_to_redispatch():
    x = randn(2, dtype=torch.complex64)
    assert internals.only_backend_left(torch._C._dispatch_keys(x))
    for other in (x.conj(), x.to("meta"), x.to_sparse(), TwoTensor(x, x)):
        assert not internals.only_backend_left(torch._C._dispatch_keys(other))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("select", "operator"),
    [
        (lambda x: x, "fillops.zero_"),
        (lambda x: x[3], "fillops._on_bases_zero_"),
        (lambda x: x.detach()[3], "fillops._on_bases_zero_"),
        (lambda x: x[3].detach(), "fillops.full"),
    ],
    ids=["base", "view", "view of alias", "hidden view"],
)
def test_the_compiler_is_never_shown_a_written_view(select, operator, mode):
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, inputs: graphs.append(graph.code) or graph)
    with mode():
        torch.compile(lambda x: fo.zero_(select(x)).sum(), backend=backend, fullgraph=True)(randn(5, 4))
    assert operator in graphs[0]


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("make", "copies"),
    [
        (lambda x: x[2:].clone(), 1),
        (lambda x: x[:2].clone(), 0),
        (lambda x: x[2:] + 1, 0),
        (lambda x: x[:, 2:].clone(), 0),
    ],
    ids=["offset", "no offset", "arithmetic", "gaps"],
)
def test_only_a_copy_that_could_be_removed_is_made_opaque(make, copies):
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, inputs: graphs.append(graph.code) or graph)
    torch.compile(lambda x: fo.zero_(fo.zero_(make(x))[0]).sum(), backend=backend, fullgraph=True)(randn(5, 4))
    assert graphs[0].count("fillops._copy.default") == copies


@pytest.mark.usefixtures("fresh_compiler")
@every_call
def test_dynamo_stays_out_of_a_call_that_it_runs_eagerly(name):
    public, graphs = getattr(fo, name), []
    with mock.patch.object(fo, name, torch.compiler.disable(public, recursive=False)), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Dynamo")
        call = CALLS[name] if CALLS[name] is not public else lambda x: getattr(fo, name)(x)
        torch.compile(call, backend=lambda graph, inputs: graphs.append(graph.code) or graph)(randn(2, 3))
    assert not any("data_ptr" in code or "empty_strided" in code for code in graphs)


def test_a_layout_guard_tells_apart_all_that_a_table_depends_on():
    x = randn(2, 2, dtype=torch.complex64)
    with torch.inference_mode():
        frozen = x.clone()
    others = [x.t(), x[:1], x[None], x.view(torch.int64), x.conj(), torch._neg_view(x), x.to("meta"), x.to_sparse()]
    others += [x.clone().requires_grad_(), torch.nn.Parameter(x, requires_grad=False), frozen]
    same, twice = internals.layout_guard([x]), internals.layout_guard([x, x])
    assert same([x.clone()])
    assert twice([x, x])
    assert not any(same([other]) or twice([x, other]) for other in others)


def test_an_address_guard_sees_each_tensor():
    x, empty = randn(4), randn(4)[2:2]
    same = internals.address_guard([x, empty, x[1:]])
    assert same([x[:1], empty, x[1:]])
    assert not same([x, empty, x[2:]])


def test_stored_programs_can_rebuild_their_views():
    """The encoding is in exported programs: x[1, 1:3] of a 3 x 4 base, as int32."""
    x = torch.ones(3, 4, device=DEVICE)
    torch.ops.fillops._on_bases_zero_([x], [4, 1, 0, 1, 20, 2, 1], "int32")
    assert x.tolist() == [[1] * 4, [1, 0, 0, 1], [1] * 4]
    with pytest.raises(RuntimeError, match="strides"):
        torch.ops.fillops._on_bases_zero_([x.t()], [4, 1, 0, 1, 20, 2, 1], "int32")


@pytest.mark.skipif(BACKEND != "interpreter", reason="needs the interpreter")
def test_the_interpreter_keeps_its_options():
    from triton.runtime.interpreter import interpreter_builder

    with internals.quick_interpreter():
        assert not interpreter_builder.options.sanitize_overflow
    assert interpreter_builder.options.sanitize_overflow


@pytest.mark.skipif(BACKEND != "interpreter", reason="needs the interpreter")
def test_the_interpreter_patches_the_language_once_for_each_module(monkeypatch):
    from triton.runtime import interpreter

    patch, modules = interpreter._patch_lang, []
    monkeypatch.setattr(
        interpreter, "_patch_lang", lambda function: modules.append(function.__module__) or patch(function)
    )
    assert fo.channel_norm(torch.ones(2, 3), eps=0).tolist() == [[1] * 3] * 2
    assert 1 < len(modules) == len(set(modules))


@pytest.mark.gpu
def test_the_public_launcher_runs_every_kernel(monkeypatch):
    """It serves the Triton releases and backends where the direct one has not run."""
    from torch_fillops.kernels.launch import Launch

    def everything():
        x = torch.arange(12000.0, device=DEVICE).half().view(2, 10, 600).requires_grad_()
        y = fo.pad(x, (1, 1), "reflect")
        results = [y, *torch.autograd.grad(y.sum(), x), fo.pad(x.mT, (1, 1)), fo.full((9,), 2, device=DEVICE)]
        regions = torch.arange(9000, device=DEVICE).view(-1, 2)
        results.append(fo.zero_regions_(torch.ones(9000, device=DEVICE), regions))
        results += [fo.pad(x[..., :9], (1, 1)), fo.pad_packed(x[0], [0, 3, 7], 5)]
        for norm in (lambda x: fo.group_norm(x, 2), fo.channel_norm, lambda x: fo.group_norm(x.repeat(1, 1, 400), 1)):
            results += [y := norm(x), *torch.autograd.grad(y.square().sum(), x)]
        return results + fo.fill_many_([torch.ones(3, device=DEVICE)])

    def public(launch, device):
        run = launch._compiled_for(device)
        return run if launch.programs is None else functools.partial(run, launch.programs)

    with recorded_launches() as seen:
        direct = everything()
    monkeypatch.setattr(internals, "DIRECT_TRITON", "no release")
    monkeypatch.setattr(Launch, "__getitem__", public)
    assert all(map(torch.equal, direct, everything()))
    assert len({launch.kernel for launch in seen}) == 19


@pytest.mark.gpu
def test_tritons_launch_hook_sees_our_kernels():
    from triton import knobs

    names = []
    hook = lambda metadata: names.append(metadata.get()["name"])  # noqa: E731
    knobs.runtime.launch_enter_hook.add(hook)
    try:
        fo.zero_(randn(3))
    finally:
        knobs.runtime.launch_enter_hook.remove(hook)
    assert names == ["fill_kernel"]
