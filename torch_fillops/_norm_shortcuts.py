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
from ._norm_call import Norm, Operands, Running
from ._norm_forward import Plan, prepare
from ._norm_operators import can_run_directly, directly, run_recorded, through_operator
from .geometry.integers import reach
from .kernels import internals
from .kernels.records import VECTOR_BYTES

Call = tuple[Operands, Norm, Running | None]
_KEPT = 4


class _Shortcut(NamedTuple):
    guard: Callable[[list[Tensor]], bool]
    arrange: Callable[[list[Any]], tuple[Any, ...]]
    """From the tensors that are present and a None, to the operands and the running statistics."""
    spans: list[int]
    """The bytes from the first cell of each tensor to the end of its last."""
    norm: Norm
    plan: Plan


@functools.lru_cache(CACHE_SIZE)
def _slot(*key: Any) -> list[_Shortcut]:
    """Room for the last shortcuts of calls that look alike."""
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
        self.momentum_at = next((at for at, p in parameters if p.name == "momentum"), 0)
        self.tensors = operator.itemgetter(*self.names)
        self.options = operator.itemgetter(*(at for at, _ in parameters if at not in (*self.names, self.momentum_at)))

    def __call__(self, *args: Any) -> Tensor:
        """All the operator's arguments, hashable apart from the tensors."""
        input = args[0]
        if not (internals.thread_is_plain() and is_ordinary(input, True)):
            return self._dispatch(args)
        tensors, records = self.tensors(args), torch.is_grad_enabled()
        present: list[Any] = [tensor for tensor in tensors if tensor is not None]
        slot = _slot(self, self.options(args), *map(type, tensors), input.shape, input.stride(), input.dtype, records)
        for guard, arrange, spans, norm, plan in slot:
            if guard(present) and (addresses := _checked_addresses(present, spans)):
                addresses, device = arrange(addresses), input.get_device()
                running = args[1:3] if addresses[-1] else None
                momentum = args[self.momentum_at] if running else 0
                if records and internals.any_requires_grad(present):
                    run = functools.partial(plan.run, device, addresses, momentum)
                    return run_recorded(arrange([*present, None])[:-2], norm, running, run)
                result = plan.run(device, addresses, momentum, False)[0]
                if running:
                    internals.advance_versions(running)
                return result
        if not can_run_directly(*present):
            return self._dispatch(args)
        call = self.interpret(*args)
        result = directly(*call)
        if shortcuts := _shortcuts(present, *call):
            slot[:] = [*shortcuts, *slot[: _KEPT - 1]]
        return result

    def _dispatch(self, args: tuple[Any, ...]) -> Tensor:
        for at, name in self.names.items():  # The dispatcher's own errors are hard to read.
            if at == 0 or args[at] is not None:
                check_tensor(args[at], name)
        return self.op(*args)


def _checked_addresses(tensors: list[Tensor], spans: list[int]) -> Any:
    """The addresses and a 0. None if a storage is too small, or a tensor is not aligned and so has another plan."""
    addresses = []
    for tensor, span in zip(tensors, spans):  # noqa: B905 (The keyword takes time.)
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
        if address % VECTOR_BYTES or not address or address + span > storage.data_ptr() + storage.nbytes():
            return None
        addresses.append(address)
    addresses.append(0)
    return addresses


def _shortcuts(present: list[Tensor], operands: Operands, norm: Norm, running: Running | None) -> list[_Shortcut]:
    """One, if a plan does all the work on the caller's own tensors."""
    places = {id(tensor): place for place, tensor in enumerate([*present, None])}
    order = [places.get(id(tensor), -1) for tensor in (*operands, *(running or (None, None))[:2])]
    spans = [reach(tensor.shape, tensor.stride()) * tensor.itemsize for tensor in present]
    if -1 in order or (running and norm.kind != "batch") or not _checked_addresses(present, spans):
        return []
    plan, _ = prepare(operands, norm, running)
    return [_Shortcut(internals.layout_guard(present), operator.itemgetter(*order), spans, norm, plan)] if plan else []
