"""A declaration that does not fit its schema fails before anything is registered."""

import re

import pytest
import torch

from torch_fillops._library.declaration import Composite, Declaration, Linear, Nonlinear, Role
from torch_fillops._library.declare import declare

from ..helpers import ROOT, run_python

DATA, WRITTEN, VALUE, INDICES, STATE, OUT = Role
LINEAR = Linear(None, None)


@pytest.mark.parametrize(
    ("parameters", "roles", "derivative", "message"),
    [
        ("Tensor input, Tensor scale", dict(input=DATA), LINEAR, "states no role for scale"),
        ("Tensor input, Tensor?[] others", dict(input=DATA), Composite(), "states no role for others"),
        ("Tensor input, Scalar? value", dict(input=DATA), LINEAR, "states no role for value"),
        ("Tensor input, int dim", dict(input=DATA, dim=DATA), LINEAR, "gives a role to dim"),
        ("Tensor input, *, Tensor out", dict(input=DATA, out=DATA), LINEAR, "has out as a keyword"),
        ("Tensor(a!) input", dict(input=DATA), LINEAR, "disagree on whether input is written"),
        ("Tensor input", dict(input=WRITTEN), LINEAR, "disagree on whether input is written"),
        ("Tensor input, Tensor(a!) out", dict(input=DATA, out=WRITTEN), LINEAR, "only to the first argument"),
        ("Tensor input, Tensor(a!) out", dict(input=DATA, out=OUT), LINEAR, "disagree on whether out is written"),
        ("Tensor(a!) input", dict(input=WRITTEN), Nonlinear(torch.neg), "of a Linear operator"),
        ("Tensor a, Tensor b", dict(a=INDICES, b=INDICES), LINEAR, "one tensor of indices"),
        ("Tensor input", dict(input=DATA), LINEAR, "lacks a fake"),
    ],
)
def test_a_fault_is_named(parameters, roles, derivative, message):
    with pytest.raises(TypeError, match=f"fillops::faulty .*{message}"):
        declare(f"faulty({parameters}) -> ()", Declaration(roles=roles, kernel=torch.neg, derivative=derivative))
    assert not hasattr(torch.ops.fillops, "faulty")


@pytest.mark.graphs
def test_the_guide_to_adding_an_operator_works():
    """In a new process, since an operator cannot be removed again."""
    code, row = re.findall(r"```python\n(.*?)```", (ROOT / "docs/development.md").read_text("utf-8"), re.DOTALL)
    checks = f"""
import torch_fillops
from tests import test_operators as tests
from tests.op_db import Row, leaf
torch_fillops.flip_rows, row = flip_rows, {row}
for check in (tests.test_the_result_is_torchs, tests.test_opcheck, tests.test_gradients_and_tangents):
    check(row)
tests.test_vmap(row, False)
tests.test_the_profiler_and_tracers_see_the_operator(row)
print("checked")
"""
    assert run_python("-c", code + checks).split() == ["checked"]
