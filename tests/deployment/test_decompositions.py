"""``decompositions()``: each operator from torch's own, and programs that then run without this package."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.export.passes import move_to_device_pass
from torch.utils._python_dispatch import TorchDispatchMode

import torch_fillops as fo

from ..helpers import DEVICE, ROOT, channels_last, randn, run_python, tensor
from ..op_calls import Sample, assert_results
from ..op_db import FAMILIES, ROWS
from ..test_operators import Family
from .models import MODELS, assert_as_eager, dynamic_plane, names_ours, with_inputs

pytestmark = pytest.mark.usefixtures("full_precision")

OPERATORS = torch.ops.fillops

RUN_PACKAGE = """
import sys, torch
package, (x, expected) = torch._inductor.aoti_load_package(sys.argv[1]), torch.load(sys.argv[2])
torch.testing.assert_close(torch.utils._pytree.tree_leaves(package(x)), expected, rtol=2e-3, atol=2e-3)
print("torch_fillops" in sys.modules)
"""


class OnlyTorch(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.namespace != "fillops"
        return func(*args, **(kwargs or {}))


def decomposed(op, *args, **options):
    with OnlyTorch():
        return fo.decompositions()[op](*args, **options)


def test_the_table_has_every_registered_overload():
    schemas = (schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("fillops::"))
    registered = {(schema.name, schema.overload_name) for schema in schemas}
    assert {(op._schema.name, op._schema.overload_name) for op in fo.decompositions()} == registered


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_a_decomposition_gives_the_operators_results_and_layouts(row):
    sample = Sample(row)
    found = sample._results(lambda *args: decomposed(row.operator.op, *args, **sample.options), sample.tensors)
    assert_results(found, sample.torchs(*sample.tensors))
    for result, expected in zip(found, sample.ours(*sample.tensors), strict=True):
        torch.testing.assert_close(result, expected)
        assert all(a == b for n, a, b in zip(result.shape, result.stride(), expected.stride(), strict=True) if n > 1)


@given(data=st.data(), shape=st.lists(st.integers(1, 4), min_size=3, max_size=4), has_prefix=st.booleans())
def test_any_pad_and_its_gradient(data, shape, has_prefix):
    widths = data.draw(st.lists(st.integers(-2, 9), min_size=4, max_size=4))
    names = st.sampled_from(["constant", "reflect", "replicate", "circular", "symmetric"])
    modes = [data.draw(names), data.draw(names)]
    value = data.draw(st.sampled_from([None, 1.5, tensor(2.5)])) if "constant" in modes else None
    x = data.draw(st.sampled_from([channels_last, torch.clone]))(randn(*shape))
    op, prefix = (
        (OPERATORS.pad.Tensor if torch.is_tensor(value) else OPERATORS.pad.default),
        x.flip(2) if has_prefix else None,
    )
    try:
        expected = op(x, widths, ",".join(modes), value, prefix)
    except ValueError:  # It crops too much.
        return
    assert torch.equal(decomposed(op, x, widths, ",".join(modes), value, prefix), expected)
    for of_prefix in {False, has_prefix}:
        args = torch.randn_like(expected), widths, ",".join(modes), 2, shape[2] * has_prefix, of_prefix
        torch.testing.assert_close(decomposed(OPERATORS._pad_backward.default, *args), OPERATORS._pad_backward(*args))


@given(numbers=st.lists(st.integers(-3, 14), min_size=4, max_size=4), dtype=st.sampled_from([torch.int32, torch.int64]))
def test_indices_are_clipped_as_the_kernels_clip_them(numbers, dtype):
    indices, x = tensor(numbers, dtype), randn(4, 3)
    for op, args in [
        (OPERATORS.fill_regions_.default, lambda y: (y, indices.view(2, 2), 7, None)),
        (OPERATORS.fill_regions_.default, lambda y: (y, indices.view(2, 2), 7, 0)),
        (OPERATORS.fill_tails_.default, lambda y: (y, indices, 7)),
        (OPERATORS.fill_blocks_.default, lambda y: ([y], indices, 7, -1)),
    ]:
        decomposed(op, *args(found := x.clone()))
        op(*args(expected := x.clone()))
        assert torch.equal(found, expected)
    for side in ("left", "right"):
        offsets = indices.sort().values
        for op, args in [
            (OPERATORS.pad_packed.default, (randn(9, 2), offsets, 3, side, 1.5)),
            (OPERATORS.unpad.default, (randn(3, 4, 2), offsets, 9, side)),
            (OPERATORS._padding_sum.default, (randn(3, 4, 2), offsets, 9, side)),
        ]:
            torch.testing.assert_close(decomposed(op, *args), op(*args))


@pytest.mark.graphs
@pytest.mark.parametrize("family", FAMILIES)
def test_a_program_of_every_operator_is_left_with_none(family):
    model = Family(family)
    program = torch.export.export(model, (model.inputs(),)).run_decompositions(fo.decompositions())
    assert not names_ours(program)
    for sample, tensors, found in zip(model.samples, inputs := model.inputs(), program.module()(inputs), strict=True):
        assert_results(found, sample.torchs(*tensors))


@pytest.mark.graphs
@pytest.mark.parametrize("stage", ["", "_decomposed"])
@pytest.mark.parametrize("name", ["fills", "pads", "norms", "decoder"])
def test_so_is_a_stored_program(name, stage):
    folder = ROOT / "tests/stored/format_1"
    program = move_to_device_pass(torch.export.load(folder / f"{name}{stage}.pt2"), DEVICE)
    inputs, expected = torch.load(folder / f"{name}_results.pt", map_location=DEVICE, weights_only=False)
    assert names_ours(program)
    program = program.run_decompositions(fo.decompositions())
    assert not names_ours(program)
    with torch.no_grad():
        torch.testing.assert_close(program.module()(*inputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.graphs
@pytest.mark.parametrize("name", MODELS)
def test_a_decomposed_program_runs_at_a_new_size(name):
    model, example, x = with_inputs(name)
    program = torch.export.export(model, (example,), dynamic_shapes=dynamic_plane())
    program = program.run_decompositions(fo.decompositions())
    assert not names_ours(program)
    assert_as_eager(program.module()(x), model, x)


@pytest.mark.graphs
@pytest.mark.parametrize("name", ["modules", "functions"])
def test_an_aotinductor_package_runs_without_this_package(name, tmp_path):
    model, example, x = with_inputs(name)
    program = torch.export.export(model, (example,), dynamic_shapes=dynamic_plane())
    package = torch._inductor.aoti_compile_and_package(
        program.run_decompositions(fo.decompositions()), package_path=str(tmp_path / "model.pt2")
    )
    with torch.no_grad():
        torch.save((x, torch.utils._pytree.tree_leaves(model(x))), tmp_path / "data.pt")
    assert run_python("-c", RUN_PACKAGE, package, tmp_path / "data.pt", interpret="0").split()[-1] == "False"
