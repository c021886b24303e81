"""The one test of whether a call may launch its kernels without going through torch's dispatcher.

A trip through the dispatcher costs as much host time as all of ``Tensor.fill_``. So a function calls its operator only
where something has to see the call: autograd, a subclass, a mode, a compiler, a transform or a profiler. A call that
skips the dispatcher still makes every check, and advances the version of what it writes.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._compat.dispatcher import thread_is_plain
from .arguments import NUMBER_TYPES
from .backend import ON_GPU, uses_kernels

_PARAMETER, _STRIDED = torch.nn.Parameter, torch.strided


def skips_dispatcher(
    tensors: Iterable[object], value: object = 0, with_gradient: bool = False, dispatched: bool = False
) -> bool:
    """Whether nothing needs to see a call with these tensors and this fill value.

    The value must be a Python number. The tensors must be *ordinary*: dense ones for the kernels, with no subclass, no
    lazy flag and no gradient to record. A caller that records the gradient itself can take them ``with_gradient``. A
    call that has been ``dispatched`` has been seen by all that watches the thread, so only its operands count.
    """
    if not (dispatched or thread_is_plain()) or type(value) not in NUMBER_TYPES:
        return False
    for tensor in tensors:
        if (
            (type(tensor) is not Tensor and type(tensor) is not _PARAMETER)
            or not (tensor.is_cuda if ON_GPU else uses_kernels(tensor))
            or tensor.layout is not _STRIDED
            or tensor.is_nested
            or tensor.is_quantized
            or tensor.is_conj()
            or tensor.is_neg()
            or (not with_gradient and tensor.requires_grad and torch.is_grad_enabled())
        ):
            return False
    return True
