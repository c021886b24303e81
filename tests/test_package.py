"""The package as a user meets it."""

import doctest
import os
import re

import pytest
import torch

import torch_fillops as fo

from .helpers import BACKEND, DEVICE, ROOT, run_python

INTERPRET = "1" if BACKEND == "interpreter" else "0"

# Programs and exported models depend on these. A schema may only gain trailing arguments that have defaults.
SCHEMAS = """
fill_(Tensor(a!) input, Scalar value) -> ()
fill_.Tensor(Tensor(a!) input, Tensor value) -> ()
zero_(Tensor(a!) input) -> ()
full(SymInt[] size, Scalar fill_value, *, ScalarType? dtype=None, Device? device=None) -> Tensor
full.Tensor(SymInt[] size, Tensor fill_value, *, ScalarType? dtype=None, Device? device=None) -> Tensor
fill_many_(Tensor(a!)[] tensors, Scalar values=0) -> ()
fill_many_.ScalarList(Tensor(a!)[] tensors, Scalar[] values) -> ()
fill_many_.Tensor(Tensor(a!)[] tensors, Tensor values) -> ()
fill_many_.TensorList(Tensor(a!)[] tensors, Tensor[] values) -> ()
clear_accumulators(Tensor(a!)[] tensors, str reduction="sum") -> ()
fill_regions_(Tensor(a!) input, Tensor regions, Scalar value, int? dim=None) -> ()
fill_regions_.Tensor(Tensor(a!) input, Tensor regions, Tensor value, int? dim=None) -> ()
zero_regions_(Tensor(a!) input, Tensor regions, int? dim=None) -> ()
fill_tails_(Tensor(a!) input, Tensor lengths, Scalar value=0, int dim=1) -> ()
fill_tails_.Tensor(Tensor(a!) input, Tensor lengths, Tensor value, int dim=1) -> ()
fill_blocks_(Tensor(a!)[] tensors, Tensor ids, Scalar value=0, int dim=0) -> ()
fill_blocks_.Tensor(Tensor(a!)[] tensors, Tensor ids, Tensor value, int dim=0) -> ()
pad(Tensor input, SymInt[] pad, str mode="constant", Scalar? value=None) -> Tensor
pad.Tensor(Tensor input, SymInt[] pad, str mode="constant", Tensor? value=None) -> Tensor
pad(Tensor input, SymInt[] pad, str mode="constant", Scalar? value=None, Tensor? prefix=None, int prefix_dim=2, \
MemoryFormat? memory_format=None) -> Tensor
pad.Tensor(Tensor input, SymInt[] pad, str mode="constant", Tensor? value=None, Tensor? prefix=None, int prefix_dim=2, \
MemoryFormat? memory_format=None) -> Tensor
_pad_backward(Tensor grad, SymInt[] pad, str mode, int prefix_dim=0, SymInt prefix_size=0, bool for_prefix=False) \
-> Tensor
pad_packed(Tensor values, Tensor offsets, SymInt max_len, str side="right", Scalar value=0) -> Tensor
pad_packed.Tensor(Tensor values, Tensor offsets, SymInt max_len, str side="right", Tensor? value=None) -> Tensor
unpad(Tensor input, Tensor offsets, SymInt total, str side="right") -> Tensor
pad_sequence(Tensor[] sequences, bool batch_first=False, Scalar padding_value=0, str padding_side="right", \
SymInt multiple=1) -> Tensor
pad_sequence.Tensor(Tensor[] sequences, bool batch_first=False, Tensor? padding_value=None, \
str padding_side="right", SymInt multiple=1) -> Tensor
norm_reshape(Tensor input, str kind, SymInt? num_groups=None, *, bool strided=False) -> Tensor
norm_unreshape(Tensor input, str kind, SymInt[] shape, SymInt? num_groups=None, *, bool strided=False) -> Tensor
norm_stats(Tensor input, str kind, SymInt? num_groups=None, *, float eps=1e-05, bool strided=False, bool \
unbiased=False, ScalarType? partials_dtype=None) -> (Tensor, Tensor)
whiten(Tensor input, Tensor mean, Tensor inv_std, str kind, SymInt? num_groups=None, *, bool strided=False) -> \
Tensor
group_norm(Tensor input, SymInt num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, bool \
strided=False, bool per_frame=False, str? act=None, SymInt[]? pad=None, str pad_mode="constant", Tensor? \
prefix=None) -> Tensor
instance_norm(Tensor input, Tensor(a!)? running_mean=None, Tensor(b!)? running_var=None, Tensor? weight=None, \
Tensor? bias=None, bool use_input_stats=True, float momentum=0.1, float eps=1e-05, str? act=None, SymInt[]? \
pad=None, str pad_mode="constant", Tensor? prefix=None) -> Tensor
batch_norm(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight=None, Tensor? bias=None, \
bool training=False, float momentum=0.1, float eps=1e-05, str? act=None, SymInt[]? pad=None, str \
pad_mode="constant", Tensor? prefix=None) -> Tensor
channel_norm(Tensor input, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, bool center=False, str? \
act=None, SymInt[]? pad=None, str pad_mode="constant", Tensor? prefix=None) -> Tensor
_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? prefix, Tensor? mean, Tensor? spread, Tensor? shift, str \
kind, SymInt? num_groups, bool strided, float? eps, str? act, SymInt[] pad, str pad_mode, ScalarType dtype, bool \
keep) -> (Tensor, Tensor)
_norm_backward(Tensor grad, Tensor? table, Tensor input, Tensor? weight, Tensor? bias, Tensor? prefix, Tensor? mean, \
Tensor? spread, Tensor? shift, str kind, SymInt? num_groups, bool strided, float? eps, str? act, SymInt[] pad, str \
pad_mode, ScalarType dtype, SymInt prefix_size, bool for_input, bool for_others) -> (Tensor, Tensor, Tensor)
_copy(Tensor input) -> Tensor
_on_bases_fill_(Tensor(a!)[] bases, SymInt[] places, str kinds, Scalar value) -> ()
"""


@pytest.mark.parametrize("schema", SCHEMAS.strip().splitlines(), ids=lambda schema: schema.partition("(")[0])
def test_schemas_stay_compatible(schema):
    released = torch._C.parse_schema(f"fillops::{schema}")
    packet = getattr(torch.ops.fillops, released.name.removeprefix("fillops::"))
    assert getattr(packet, released.overload_name or "default")._schema.is_backward_compatible_with(released)


@pytest.mark.parametrize("name", fo.__all__)
def test_docstring_examples(name):
    (examples,) = doctest.DocTestFinder(recurse=False).find(getattr(fo, name), globs={"torch": torch, **vars(fo)})
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted > 0
    assert failed == 0


def test_the_examples_in_the_docs_run():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    blocks = [
        block for page in pages for block in re.findall(r"```pycon\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    ]
    examples = doctest.DocTestParser().get_doctest("\n".join(blocks), {}, "docs", None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted > 0
    assert failed == 0


def test_the_backend_is_the_one_that_the_environment_asks_for():
    expected = "interpreter" if os.environ.get("TRITON_INTERPRET") == "1" else "triton" if DEVICE == "cuda" else "torch"
    assert expected == BACKEND


def test_the_demo_picks_its_backend_and_passes(tmp_path):
    output = run_python("-m", "torch_fillops", cwd=tmp_path)
    assert f"backend: {'triton' if torch.cuda.is_available() else 'interpreter'}" in output
    assert (output.count(" ok"), output.count(" us, torch")) == (6, 5 * torch.cuda.is_available())


def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    from torch_fillops.__main__ import main

    monkeypatch.setenv("TRITON_INTERPRET", INTERPRET)
    monkeypatch.setattr(fo, "clear_accumulators", lambda tensors: tensors)
    assert main() == 1
    assert capsys.readouterr().out.count("WRONG") == 2


def test_it_works_without_triton():
    program = "import sys, runpy; sys.modules['triton'] = None; runpy.run_module('torch_fillops', run_name='__main__')"
    assert "backend: torch" in run_python("-c", program)


def test_importing_loads_no_compiler_and_owns_no_other_name():
    program = "import sys, torch; before = set(sys.modules); import torch_fillops; print(*set(sys.modules) - before)"
    assert not {"triton_kernels", "torch._dynamo", "torch._inductor", "sympy"} & set(run_python("-c", program).split())


@pytest.mark.parametrize(
    ("name", "checks"),
    [("compiled_block", 2), ("paged_kv_cache", 3), pytest.param("split_k_matmul", 2, marks=pytest.mark.kernels)],
)
def test_the_examples(name, checks):
    assert run_python(f"examples/{name}.py", interpret=INTERPRET).count(f"matches torch (backend: {BACKEND})") == checks
