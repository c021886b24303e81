"""``torch.onnx.export``, run in onnxruntime at a size that the export has not seen."""

import pytest
import torch

import torch_fillops as fo

from ..fusion.models import Program
from ..helpers import randn
from ..op_db import FAMILIES
from ..test_operators import Family
from .models import MODELS, OfModules, assert_as_eager, dynamic_plane, with_inputs

onnxruntime = pytest.importorskip("onnxruntime")

pytestmark = [
    pytest.mark.graphs,
    pytest.mark.filterwarnings("ignore::FutureWarning"),
    pytest.mark.usefixtures("full_precision"),
]


def in_onnxruntime(exported, *inputs):
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), providers=["CPUExecutionProvider"])
    feed = {given.name: x.cpu().numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return [*map(torch.from_numpy, session.run(None, feed))]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_runs_at_a_new_height_and_width(name):
    model, example, x = with_inputs(name)
    exported = torch.onnx.export(model, (example,), dynamic_shapes=dynamic_plane(), verbose=False)
    assert_as_eager(in_onnxruntime(exported, x), model, x)


def test_a_program_that_names_our_operators_is_exported_too():
    model, example, x = with_inputs("functions")
    program = torch.export.export(model, (example,), dynamic_shapes=dynamic_plane())
    assert_as_eager(in_onnxruntime(torch.onnx.export(program, verbose=False), x), model, x)


def test_a_functionalized_write_is_exported_unless_it_is_to_a_view():
    def functionalized(part):
        model = Program(lambda x: (y := x + 1, fo.fill_tails_(part(y), x[:, 0].long() * 0 + 1))[0]).eval()
        return torch.export.export(model, (randn(2, 3),)).run_decompositions({})

    exported = torch.onnx.export(functionalized(lambda y: y), verbose=False)
    assert in_onnxruntime(exported, torch.ones(2, 3))[0].tolist() == [[2, 0, 0]] * 2
    with pytest.raises(torch.onnx.OnnxExporterError, match="the program from before that call"):
        torch.onnx.export(functionalized(lambda y: y[:, 1:]), verbose=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_operator(family):
    model = Family(family).eval()
    for sample in model.samples:  # onnxruntime lacks many kernels in float64.
        sample.leaves = [torch.float32 if leaf is torch.float64 else leaf for leaf in sample.leaves]
    inputs = [[x.float() if x.is_floating_point() else x for x in tensors] for tensors in model.inputs()]
    exported = torch.onnx.export(model, (inputs,), verbose=False)
    found = in_onnxruntime(exported, *(x for tensors in inputs for x in tensors))
    expected = [result.cpu() for results in model(inputs) for result in results]
    assert len(found) == len(expected)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no tracer")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_older_exporter_is_refused_with_the_way_round(tmp_path):
    with pytest.raises(NotImplementedError, match="pass dynamo=True"):
        torch.onnx.export(OfModules().eval(), (randn(2, 4, 6, 6).cpu(),), tmp_path / "model.onnx", dynamo=False)
