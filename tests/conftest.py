"""One suite for three backends: a GPU if there is one, else the interpreter, or plain PyTorch if TRITON_INTERPRET=0."""

import functools
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Before anything imports Triton.

from .helpers import BACKEND
from .interpreter import cache_operand_checks, cache_types, check_all_hints

if BACKEND == "interpreter":
    check_all_hints()
    cache_types()
    cache_operand_checks()

# A cached graph would hide a change to our fakes or functionalization.
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
# The tensors are tiny and the workers already fill the cores, so threads and vectorised C++ only cost time.
os.environ |= {"TORCHINDUCTOR_VEC_ISA_OK": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
torch.set_num_threads(1)
gc.set_threshold(50_000)  # Dynamo and the interpreter make millions of short-lived objects.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FILLOPS_EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

QUICK = ("tests/test_operators.py", "tests/test_signatures.py", "tests/stored/", "tests/geometry/")


def pytest_report_header():
    return f"torch {torch.__version__}, backend: {BACKEND}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "fresh_compiler" in item.fixturenames:
            item.add_marker("graphs")
        if item.nodeid.startswith(QUICK) and not item.get_closest_marker("graphs"):
            item.add_marker("quick")
    gc.freeze()  # All that the imports made stays, so no later collection need walk it.


def pytest_runtest_setup(item):
    if BACKEND != "triton" and (item.get_closest_marker("gpu") or item.get_closest_marker("huge")):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("huge") and torch.cuda.get_device_properties().total_memory < 48 * 2**30:
        pytest.skip("needs 48 GiB of GPU memory")
    if BACKEND == "torch" and item.get_closest_marker("kernels"):
        pytest.skip("needs the Triton kernels")
    if "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ and item.get_closest_marker("allocator"):
        pytest.skip("needs the caching allocator")
    torch.manual_seed(0)
    item.runtest = functools.partial(_in_a_large_frame, item.runtest)


def _in_a_large_frame(run):
    """Python maps a block of frames and unmaps it again whenever the stack's depth crosses the end of one.

    Dynamo and the interpreter do so millions of times. A large frame gets a large block, with room for all theirs.
    """
    run()


_in_a_large_frame.__code__ = _in_a_large_frame.__code__.replace(co_stacksize=2**17)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def front_doors(monkeypatch):
    """``torch.ops`` takes no shortcut once forward mode has been compiled, which an earlier test may have done."""
    monkeypatch.setattr("torch_fillops._compat.autograd._forward_mode_was_compiled", False)
