"""The checks that every operator needs, on each row of ``op_db``. ``dtensor/test_dtensor.py`` has one more."""

import io
import warnings
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torch_fillops as fo
from torch_fillops._library.declaration import Composite, Linear, Role

from .helpers import BACKEND, DISPATCHED, python_calls, recorded_launches, runs
from .op_calls import Sample, assert_results
from .op_db import DECLARED, FAMILIES, ROWS


def rows_where(condition):
    return pytest.mark.parametrize("row", [row for row in ROWS if condition(row)], ids=lambda row: row.name)


def is_public(row):
    return not row.name.startswith("_")


def refuses_gradients(row):
    derivative = row.operator.declaration.derivative
    is_list = row.operator.in_place and isinstance(row.args()[0], list) and len(row.args()[0]) > 1
    return (
        is_list or Role.OUT in row.operator.roles or (isinstance(derivative, Linear) and derivative.gradients is None)
    )


every_row, public_rows = rows_where(lambda row: True), rows_where(is_public)
rows_with_tensors = rows_where(lambda row: Sample(row).tensors)
in_place_rows = rows_where(lambda row: row.operator.in_place)


def test_every_operator_has_a_row():
    """The twins of in-place operators are reached through those, when ``opcheck`` and the graphs write to views."""
    registered = {schema.name for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("fillops::")}
    assert registered == {f"fillops::{name.partition('.')[0]}" for name in DECLARED}
    assert {row.operator.name for row in ROWS} == {name for name in DECLARED if not name.startswith("_on_bases_")}


@every_row
def test_the_result_is_torchs(row):
    sample = Sample(row)
    with recorded_launches() as seen:
        actual = sample.ours(*sample.tensors)
    assert len(seen) == row.launches * (BACKEND != "torch")
    assert_results(actual, sample.torchs(*sample.tensors))


@every_row
def test_opcheck(row):
    assert set(torch.library.opcheck(row.operator.op, row.args(), row.options()).values()) == {"SUCCESS"}


@rows_where(lambda row: Sample(row).tensors and not refuses_gradients(row))
def test_gradients_and_tangents(row):
    sample = Sample(row)
    wanted = [
        t.is_floating_point() and role is not Role.STATE for t, role in zip(sample.tensors, sample.roles, strict=True)
    ]
    tensors = [tensor.requires_grad_(is_wanted) for tensor, is_wanted in zip(sample.tensors, wanted, strict=True)]
    sample.options |= {"dtype": torch.float64} if "device" in sample.options else {}
    kept = [at for at, result in enumerate(sample.torchs(*tensors)) if result.requires_grad]

    def ours(*tensors):
        results = sample.ours(*tensors)
        return tuple(results[at] for at in kept)

    assert kept
    assert torch.autograd.gradcheck(ours, tensors, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ours, tensors, fast_mode=True, check_undefined_grad=False)


@rows_where(refuses_gradients)
def test_an_operator_without_gradients_refuses_them(row):
    sample = Sample(row)
    sample.tensors[0].requires_grad_()
    with runs(), pytest.raises(RuntimeError, match="must not require grad"):
        sample.ours(*sample.tensors)


@rows_with_tensors
@pytest.mark.parametrize("values_too", [False, True], ids=["data", "data and values"])
def test_vmap(row, values_too):
    sample, other = Sample(row), Sample(row)
    shared = {Role.INDICES} if values_too or sample.roles == [Role.VALUE] else {Role.INDICES, Role.VALUE}
    dims = tuple(None if role in shared else 0 for role in sample.roles)
    triples = list(zip(sample.tensors, other.tensors, dims, strict=True))
    actual = torch.vmap(sample.ours, dims)(*(a if dim is None else torch.stack([a, b]) for a, b, dim in triples))
    assert_results([result[0] for result in actual], sample.torchs(*sample.tensors))
    assert_results([result[1] for result in actual], sample.torchs(*(a if dim is None else b for a, b, dim in triples)))


class Family(torch.nn.Module):
    """All the rows of a family in one graph, since starting a compiler takes longer than any of them."""

    def __init__(self, name):
        super().__init__()
        self.samples = [Sample(row) for row in FAMILIES[name]]

    def forward(self, tensors):
        return [sample.ours(*own) for sample, own in zip(self.samples, tensors, strict=True)]

    def inputs(self):
        return [Sample(sample.row).tensors for sample in self.samples]

    def check(self, traced):
        inputs = self.inputs()
        with recorded_launches() as seen:
            found = traced(inputs)
        assert seen or BACKEND == "torch"
        for sample, tensors, actual in zip(self.samples, inputs, found, strict=True):
            assert_results(actual, sample.torchs(*tensors))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("family", FAMILIES)
def test_compiled(family):
    model = Family(family)
    model.check(torch.compile(model, fullgraph=True))


@pytest.mark.graphs
@pytest.mark.parametrize("family", FAMILIES)
def test_exported(family):
    model = Family(family)
    program = torch.export.export(model, (model.inputs(),))
    assert {sample.operator.op for sample in model.samples} <= {node.target for node in program.graph.nodes}
    for stored in (program, program.run_decompositions()):
        torch.export.save(stored, file := io.BytesIO())
        model.check(torch.export.load(io.BytesIO(file.getvalue())).module())


@in_place_rows
def test_a_write_advances_the_version_and_spares_an_inference_tensor(row):
    sample = Sample(row)
    for write in [lambda args: sample.operator.op(*args), sample.public][: 1 + is_public(row)]:
        version = sample.tensors[0]._version
        write(sample.args(sample.tensors))
        assert sample.tensors[0]._version == version + 1
        with torch.inference_mode():
            frozen = sample.tensors[0].clone()
        with runs(), pytest.raises(RuntimeError, match="inference tensor"):
            write(sample.args([frozen, *sample.tensors[1:]]))


def with_host_indices(sample):
    """The arguments as a function of the other tensors. Zeros and ones are in range for every row."""
    lists = [
        t.clamp(0, 1).tolist() if role is Role.INDICES else None
        for t, role in zip(sample.tensors, sample.roles, strict=True)
    ]
    return lambda tensors: sample.args(
        [t if listed is None else listed for t, listed in zip(tensors, lists, strict=True)]
    )


def name_below_autograd(row):
    if Role.OUT in row.operator.roles:
        return "_pad_into" if row.name.startswith("pad") else "_norm_into"
    return "_norm.default" if isinstance(row.operator.declaration.derivative, Composite) else str(row.operator.op)[8:]


@public_rows
@pytest.mark.parametrize(
    ("base", "hook"), [(TorchDispatchMode, "__torch_dispatch__"), (TorchFunctionMode, "__torch_function__")]
)
def test_modes_see_the_operator(row, base, hook):
    seen, sample = [], Sample(row)
    args = with_host_indices(sample)(sample.tensors)

    def record(self, func, types, args=(), kwargs=None):
        seen.append(str(func))
        return func(*args, **(kwargs or {}))

    with type("Recorder", (base,), {hook: record})():
        sample.public(args)
    expected = str(row.operator.op) if base is TorchFunctionMode else f"fillops.{name_below_autograd(row)}"
    assert expected in seen or expected in {name.rpartition(".")[0] for name in seen}


@public_rows
def test_the_profiler_and_tracers_see_the_operator(row):
    sample = Sample(row)
    args = with_host_indices(sample)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        sample.public(args(sample.tensors))
    assert f"fillops::{row.operator.name.partition('.')[0]}" in {event.name for event in profile.events()}
    assert (
        f"fillops.{name_below_autograd(row)}"
        in make_fx(lambda tensors: sample.public(args(tensors)))(sample.tensors).code
    )


@public_rows
def test_fake_tensors_launch_nothing(row):
    sample = Sample(row)
    args = with_host_indices(sample)
    with runs(), FakeTensorMode() as mode:
        assert sample.public(args(map(mode.from_tensor, sample.tensors))) is not None


@pytest.mark.kernels
@rows_where(lambda row: is_public(row) and row.direct)
def test_plain_calls_skip_the_dispatcher(row):
    sample = Sample(row)
    args = sample.args(
        [torch.nn.Parameter(tensor, tensor.is_floating_point()) for tensor in sample.tensors[:1]] + sample.tensors[1:]
    )
    with torch.no_grad(), recorded_launches() as seen, python_calls(*DISPATCHED) as dispatched:
        sample.public(args)
    assert (len(seen), dispatched) == (row.launches, [])


@pytest.mark.kernels
@pytest.mark.usefixtures("front_doors")
@every_row
def test_a_repeated_call_of_the_operator_skips_the_dispatcher(row):
    first, sample = Sample(row), Sample(row)
    first.ours(*first.tensors)
    with recorded_launches() as seen, python_calls(*DISPATCHED) as dispatched:
        actual = sample.ours(*sample.tensors)
    assert len(seen) == row.launches
    assert_results(actual, sample.torchs(*sample.tensors))
    assert not dispatched or "List" in row.operator.name  # Only the dispatcher takes a list of values.
    assert not row.operator.in_place or actual[0]._version == 1


@pytest.mark.usefixtures("fresh_compiler")
@public_rows
def test_dynamo_stays_out_of_a_call_that_it_runs_eagerly(row):
    sample, name, graphs = Sample(row), row.operator.name.partition(".")[0], []
    args, eager = with_host_indices(sample)(sample.tensors), torch.compiler.disable(getattr(fo, name), recursive=False)
    with mock.patch.object(fo, name, eager), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Dynamo")
        torch.compile(sample.public, backend=lambda graph, inputs: graphs.append(graph.code) or graph)(args)
    assert not any("data_ptr" in code or "empty_strided" in code for code in graphs)
