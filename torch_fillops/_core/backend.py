"""Which path a tensor takes: the Triton kernels on a GPU, the same kernels under the interpreter, or plain PyTorch."""

import importlib.util
import threading
import warnings
from typing import Literal

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from .arguments import check_tensor

_LEAST_TRITON = "3.6.dev0"


def _fault_of_triton() -> str | None:
    """Why the ``triton`` that Python finds cannot run our kernels, if so."""
    try:
        import triton
    except Exception as error:  # A broken install can raise anything.
        return f"Triton cannot be imported ({error!r})"
    if not hasattr(triton, "__version__"):
        return f"`import triton` finds something other than Triton: {triton!r}"
    if TorchVersion(triton.__version__) < _LEAST_TRITON:
        return f"Triton {triton.__version__} is too old: the kernels need 3.6 or later"
    return None


def _give_up(fault: str) -> None:
    global _fault
    _fault = fault
    warnings.warn(f"torch_fillops runs in plain PyTorch, which is slower, because {fault}", stacklevel=2)


_fault: str | None = None
if importlib.util.find_spec("triton") is None:
    _fault = "Triton is not installed"
elif found := _fault_of_triton():
    _give_up(found)

HAS_TRITON = _fault is None

if HAS_TRITON:
    from ..kernels.common import internals
    from ..kernels.common.launch import INTERPRETING
else:
    INTERPRETING = False

_gpu_runs_kernels: bool | None = None if HAS_TRITON and not INTERPRETING else False
"""None until the first GPU tensor comes, since finding out starts CUDA."""
_first_use = threading.Lock()


def uses_kernels(tensor: Tensor) -> bool:
    if not tensor.is_cuda:
        return INTERPRETING and tensor.is_cpu
    return _start_driver() if _gpu_runs_kernels is None else _gpu_runs_kernels


def _start_driver() -> bool:
    """Triton builds its driver with a C compiler and Python's headers, which a machine may lack."""
    global _gpu_runs_kernels
    with _first_use:
        if _gpu_runs_kernels is None:
            try:
                internals.gpu_backend()
            except Exception as error:  # Those of a missing compiler, header and library have no narrower base.
                _gpu_runs_kernels = False
                _give_up(f"Triton cannot start its GPU driver, which takes a C compiler and Python's headers ({error})")
            else:
                _gpu_runs_kernels = True
    return _gpu_runs_kernels


def launcher(tensor: Tensor) -> str:
    """What starts the kernels for this tensor, and why if that is not the fastest."""
    if not uses_kernels(tensor):
        return f"none, because {_fault or 'the kernels do not run on this device'}"
    if INTERPRETING:
        return "Triton's interpreter, which is for tests"
    reason = internals.why_not_direct(internals.gpu_backend())
    return "direct, through NVIDIA's driver" if reason is None else f"Triton's own, which is slower, because {reason}"


def autocasts(tensor: Tensor) -> bool:
    """Whether autocast is on for its device. In torch 2.11, Dynamo cannot trace the question of which have it."""
    device = "cuda" if tensor.is_cuda else tensor.device.type
    return (device in ("cuda", "cpu") or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device)


def backend(input: Tensor) -> Literal["triton", "interpreter", "torch"]:
    """What runs the operations on ``input``.

    ``"triton"`` for a GPU tensor, and ``"interpreter"`` for a CPU tensor if ``TRITON_INTERPRET=1`` was set before
    Triton was imported. Everything else takes the fallback in plain PyTorch, ``"torch"``.

    >>> backend(torch.empty(3, device="meta"))
    'torch'
    """
    check_tensor(input)
    if not uses_kernels(input):
        return "torch"
    return "interpreter" if INTERPRETING else "triton"
