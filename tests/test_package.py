"""The package as a user meets it."""

import doctest
import importlib.util
import os
import re

import pytest
import torch

import torch_fillops as fo

from .helpers import BACKEND, DEVICE, ROOT, run_python

INTERPRET = "1" if BACKEND == "interpreter" else "0"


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
    assert (expected if importlib.util.find_spec("triton") else "torch") == BACKEND


@pytest.mark.kernels
def test_the_demo_picks_its_backend_and_passes(tmp_path):
    output = run_python("-m", "torch_fillops", cwd=tmp_path)
    assert f"backend: {'triton' if torch.cuda.is_available() else 'interpreter'}" in output
    assert f"launcher: {'direct' if torch.cuda.is_available() else 'Triton'}" in output
    assert (output.count(" ok"), output.count(" us, torch")) == (7, 5 * torch.cuda.is_available())


def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    from torch_fillops.__main__ import main

    monkeypatch.setenv("TRITON_INTERPRET", INTERPRET)
    monkeypatch.setattr(fo, "clear_accumulators", lambda tensors: tensors)
    assert main() == 1
    assert capsys.readouterr().out.count("WRONG") == 2


def test_it_works_without_triton():
    program = "import sys, runpy; sys.modules['triton'] = None; runpy.run_module('torch_fillops', run_name='__main__')"
    assert "backend: torch" in (output := run_python("-c", program))
    assert "launcher: none, because Triton is not installed" in output


def test_importing_loads_no_compiler_and_owns_no_other_name():
    program = "import sys, torch; before = set(sys.modules); import torch_fillops; print(*set(sys.modules) - before)"
    assert not {
        "triton_kernels",
        "torch._dynamo",
        "torch._inductor",
        "sympy",
        "diffusers",
        "torch.distributed.tensor",
    } & set(run_python("-c", program).split())


@pytest.mark.parametrize(
    ("name", "checks"),
    [
        ("optimize_vae", 1),
        ("train_autoencoder", 1),
        pytest.param("compiled_block", 2, marks=pytest.mark.graphs),
        ("paged_kv_cache", 3),
        pytest.param("split_k_matmul", 2, marks=pytest.mark.kernels),
    ],
)
def test_the_examples(name, checks):
    assert run_python(f"examples/{name}.py", interpret=INTERPRET).count(f"matches torch (backend: {BACKEND})") == checks


def test_the_example_for_torchrun():
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    output = run_python(*torchrun, "examples/decode_on_ranks.py", interpret=INTERPRET)
    assert f"matches torch (backend: {BACKEND})" in output
    assert ("x borders" in output) == (BACKEND != "torch")
