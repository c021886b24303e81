"""From a norm's function to its launches, in little host time.

Checking and describing five tensors in Python takes longer than the launch. So a call that has run once leaves a guard,
which tells in one C++ call that the next has the same layouts.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._arguments import check_tensor
from ._backend import CACHE_SIZE, is_ordinary
from ._library import define_composite
from ._norm_call import Norm, Operands, Running, check_reaches
from ._norm_forward import Plan, prepare
from ._norm_operators import can_run_directly, directly, run_recorded, through_operator
from .kernels import internals
from .kernels.records import VECTOR_BYTES

Call = tuple[Operands, Norm, Running | None]


class _Shortcut(NamedTuple):
    guard: Callable[[list[Tensor]], bool]
    arrange: Callable[[list[Any]], tuple[Any, ...]]
    """From the tensors that are present and a None, to the operands and the running statistics."""
    norm: Norm
    plan: Plan


@functools.lru_cache(CACHE_SIZE)
def _slot(*key: Any) -> list[_Shortcut]:
    """Room for the last shortcut of calls that look alike."""
    return []


class NormOperator:
    """A public norm's operator, and the way past the dispatcher for its function.

    ``interpret`` takes the operator's arguments, with their defaults, and says what they ask for.
    """

    def __init__(self, schema: str, interpret: Callable[..., Call]) -> None:
        self.interpret = interpret
        self.op = define_composite(schema, lambda *args: through_operator(*interpret(*args)))
        parameters = list(enumerate(internals.parameters_in_schema(self.op)))
        self.names = {at: p.name for at, p in parameters if "Tensor" in str(p.type)}
        self.momentum_at = next((at for at, p in parameters if p.name == "momentum"), None)
        self.tensors = operator.itemgetter(*self.names)
        self.options = operator.itemgetter(*(at for at, _ in parameters if at not in (*self.names, self.momentum_at)))

    def __call__(self, *args: Any) -> Tensor:
        """All the operator's arguments, hashable apart from the tensors."""
        input = args[0]
        if not (internals.thread_is_plain() and is_ordinary(input, True)):
            return self._dispatch(args)
        tensors = self.tensors(args)
        likeness = (input.shape, input.stride(), input.dtype, input.requires_grad, torch.is_grad_enabled())
        slot = _slot(self, self.options(args), *map(type, tensors), *likeness)
        present: list[Any] = [tensor for tensor in tensors if tensor is not None]
        for guard, arrange, norm, plan in slot:
            if guard(present) and (addresses := _aligned_addresses(present)):
                arranged, addresses = arrange([*present, None]), arrange([*addresses, 0])
                check_reaches(arranged, plan.reaches)
                momentum, running = (0, None) if arranged[-1] is None else (args[self.momentum_at or 0], arranged[-2:])
                run = functools.partial(plan.run, input.get_device(), addresses, momentum)
                return run_recorded(arranged[:-2], norm, running, run)
        if not can_run_directly(*present):
            return self._dispatch(args)
        call = self.interpret(*args)
        result = directly(*call)
        slot[:] = _shortcuts(present, *call)
        return result

    def _dispatch(self, args: tuple[Any, ...]) -> Tensor:
        for at, name in self.names.items():  # The dispatcher's own errors are hard to read.
            if at == 0 or args[at] is not None:
                check_tensor(args[at], name)
        return self.op(*args)


def _aligned_addresses(tensors: list[Tensor]) -> Any:
    """None unless all are aligned. Other calls are rare, and each alignment has a plan of its own."""
    addresses = list(map(Tensor.data_ptr, tensors))
    return None if functools.reduce(operator.or_, addresses) % VECTOR_BYTES else addresses


def _shortcuts(present: list[Tensor], operands: Operands, norm: Norm, running: Running | None) -> list[_Shortcut]:
    """One, if a plan does all the work on the caller's own tensors."""
    places = {id(tensor): place for place, tensor in enumerate([*present, None])}
    order = [places.get(id(tensor), -1) for tensor in (*operands, *(running or (None, None))[:2])]
    if -1 in order or (running and norm.kind != "batch") or not _aligned_addresses(present):
        return []
    plan, _ = prepare(operands, norm, running)
    return [_Shortcut(internals.layout_guard(present), operator.itemgetter(*order), norm, plan)] if plan else []
