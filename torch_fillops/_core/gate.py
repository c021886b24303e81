"""The test of whether a call may launch its kernels without going through torch's dispatcher.

A trip through the dispatcher costs as much host time as all of ``Tensor.fill_``. So a call takes it only where
something has to see the call: autograd, a subclass, a mode, a compiler, a transform or a profiler. A call that skips
it still makes every check, and advances the version of what it writes. ``routes.py`` remembers the answer.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._compat.dispatcher import has_plain_keys, thread_is_plain
from .arguments import NUMBER_TYPES
from .backend import uses_kernels

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


def is_ordinary(tensor: Any) -> bool:
    """Whether it is a dense tensor for the kernels, with no subclass, no wrapper and no lazy flag."""
    return type(tensor) in PLAIN_TYPES and uses_kernels(tensor) and has_plain_keys(tensor)


def skips_dispatcher(tensors: Iterable[Any], value: object = 0, dispatched: bool = False) -> bool:
    """Whether nothing needs to see a call with these tensors and this fill value.

    The value must be a Python number, and the tensors ordinary, with no gradient to record. A call that has been
    ``dispatched`` has been seen by all that watches the thread, so only its operands count.
    """
    if not (dispatched or thread_is_plain()) or type(value) not in NUMBER_TYPES:
        return False
    for tensor in tensors:  # noqa: SIM110 (A generator takes longer.)
        if not is_ordinary(tensor) or (tensor.requires_grad and torch.is_grad_enabled()):
            return False
    return True
