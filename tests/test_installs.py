"""Installs and processes that are not the usual ones."""

import shutil

import pytest

from .helpers import BACKEND, DEVICE, ROOT, run_python

pytestmark = pytest.mark.kernels  # Each starts a process of its own, so once is enough.

REPORT = f"""
import warnings, torch
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    import torch_fillops as fo
    x = torch.ones(2, 2, device="{DEVICE}")
    print(fo.pad(x, (1, 0)).tolist(), fo.fill_(x, 3).tolist(), fo.group_norm(x, 1).tolist(), fo.backend(x))
print(*(warning.message for warning in seen if "torch_fillops" in str(warning.message)), sep="\\n")
"""
RESULTS = "[[0.0, 1.0, 1.0], [0.0, 1.0, 1.0]] [[3.0, 3.0], [3.0, 3.0]] [[0.0, 0.0], [0.0, 0.0]]"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("__version__ = '3.3.1'", "Triton 3.3.1 is too old"),
        ("", "finds something other than Triton"),
        ("raise OSError('no libtriton')", "no libtriton"),
    ],
    ids=["old", "stray", "broken"],
)
def test_a_triton_that_cannot_serve_gives_the_fallback_and_one_warning(tmp_path, source, reason):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton/__init__.py").write_text(source)
    results, warning = run_python("-c", REPORT, interpret="1", first=[tmp_path]).splitlines()
    assert results == f"{RESULTS} torch"
    assert reason in warning


@pytest.mark.gpu
def test_a_gpu_without_a_c_compiler_gives_the_fallback_and_one_warning(tmp_path):
    missing = {"CC": str(tmp_path / "cc"), "TRITON_CACHE_DIR": str(tmp_path)}
    results, warning = run_python("-c", REPORT, **missing).splitlines()
    assert results == f"{RESULTS} torch"
    assert "C compiler" in warning


def test_a_clone_without_symlinks_runs(tmp_path):
    for folder in ("torch_fillops", "triton_kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=shutil.ignore_patterns("kernels"))
    (tmp_path / "torch_fillops/kernels").write_text("../triton_kernels")  # As git leaves it.
    program = f"{REPORT}print(fo.kernels.common.__file__)"
    results, _, source = run_python("-c", program, interpret=str(int(DEVICE == "cpu")), cwd=tmp_path).splitlines()
    assert (results, source) == (f"{RESULTS} {BACKEND}", str(tmp_path / "triton_kernels/common/__init__.py"))


def test_no_requirement_can_replace_the_triton_that_torch_brings():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = {"": project["dependencies"], **project["optional-dependencies"]}
    assert [extra for extra, names in wanted.items() if "triton" in " ".join(names)] == ["interpreter"]


def test_a_plan_runs_in_a_thread_after_the_main_one_has_returned():
    program = f"""
import threading, torch, torch_fillops as fo

def work():
    threading.main_thread().join()
    plan, x = fo.FillPlan(), torch.ones(2, device="{DEVICE}")
    plan.add(x, 7)
    plan.run()
    print(x.tolist())

threading.Thread(target=work).start()
"""
    assert run_python("-c", program, interpret=str(int(DEVICE == "cpu"))) == "[7.0, 7.0]\n"
