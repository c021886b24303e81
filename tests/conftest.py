"""One suite for three backends: a GPU if there is one, else the interpreter, or plain PyTorch if TRITON_INTERPRET=0."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Before anything imports Triton.

from .helpers import BACKEND
from .hints import check_all_hints

if BACKEND == "interpreter":
    check_all_hints()

# A cached graph would hide a change to our fakes or functionalization.
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FILLOPS_EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_report_header():
    return f"torch {torch.__version__}, backend: {BACKEND}"


def pytest_runtest_setup(item):
    if BACKEND != "triton" and (item.get_closest_marker("gpu") or item.get_closest_marker("huge")):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("huge") and torch.cuda.get_device_properties().total_memory < 48 * 2**30:
        pytest.skip("needs 48 GiB of GPU memory")
    if BACKEND == "torch" and item.get_closest_marker("kernels"):
        pytest.skip("needs the Triton kernels")
    torch.manual_seed(0)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
