"""From a norm's function to its launches, in little host time.

Checking and describing five tensors in Python takes longer than the launch. So a call that has run once leaves a guard,
which tells in one C++ call that the next has the same layouts.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.autograd import advance_versions, any_requires_grad
from .._compat.dispatcher import parameters_in_schema
from .._compat.tensors import layout_guard
from .._core.arguments import check_tensor
from .._core.cache import Recent, cached
from .._core.gate import skips_dispatcher
from .._library.declaration import Composite, Declaration, Role
from .._library.declare import declare
from ..geometry.integers import check_int64, reach
from ..kernels.common.records import VECTOR_BYTES
from .call import Norm, NormCall
from .forward import Plan, prepare, tensors_of
from .operators import directly, run_recorded, through_operator


class _Shortcut(NamedTuple):
    arrange: Callable[[Sequence[int]], Sequence[int]]
    """From the addresses of the tensors that are present, and a 0, to those that the plan takes."""
    operands: Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]]
    """From those tensors, and a None, to the ``Operands``."""
    updated: Callable[[Sequence[Tensor]], Sequence[Tensor]] | None
    """From those tensors to the running statistics, if the call updates them."""
    spans: list[int]
    """The bytes from the first element of each tensor to the end of its last."""
    norm: Norm
    plan: Plan


@cached()
def _shortcuts(*key: Hashable) -> Recent[_Shortcut]:
    """The last shortcuts of calls that look alike."""
    return Recent()


class NormOperator:
    """A public norm: it declares the operator, and calling it takes the way past the dispatcher where it can.

    ``parse`` takes the operator's arguments, with their defaults, and says what they ask for.
    """

    def __init__(self, schema: str, roles: Mapping[str, Role], parse: Callable[..., NormCall]) -> None:
        self.parse = parse
        self.op = declare(
            schema, Declaration(roles=roles, parse=parse, kernel=through_operator, derivative=Composite())
        )
        names = [parameter.name for parameter in parameters_in_schema(schema)]
        self.names = {at: name for at, name in enumerate(names) if name in roles}
        self.pad_at, self.momentum_at = names.index("pad"), names.index("momentum") if "momentum" in names else 0
        self.tensors = operator.itemgetter(*self.names)
        self.options = operator.itemgetter(
            *(at for at in range(len(names)) if at not in (*self.names, self.momentum_at))
        )

    def __call__(self, *args: Any) -> Tensor:
        """It takes all the operator's arguments, which must be hashable apart from the tensors."""
        input = args[0]
        if not skips_dispatcher((input,), 0, True):
            return self._dispatch(args)
        tensors, records = self.tensors(args), torch.is_grad_enabled()
        present = [tensor for tensor in tensors if tensor is not None]
        recent = _shortcuts(
            self, self.options(args), *map(type, tensors), input.shape, input.stride(), input.dtype, records
        )
        if (shortcut := recent.find(present)) and (addresses := _checked_addresses(present, shortcut.spans)):
            arrange, operands, running, _, norm, plan = shortcut
            updated, momentum = (running(present), args[self.momentum_at]) if running else ((), 0)
            if records and any_requires_grad(present):
                run = functools.partial(plan.run, input.get_device(), arrange(addresses), momentum)
                return run_recorded(operands([*present, None]), norm, updated, run)
            result = plan.run(input.get_device(), arrange(addresses), momentum, False)[0]
            if running:
                advance_versions(updated)
            return result
        if not skips_dispatcher(present, with_gradient=True):
            return self._dispatch(args)
        result = directly(call := self.parse(*args))
        if shortcut := _shortcut_for(present, call):
            recent.add(layout_guard(present), shortcut)
        return result

    def _dispatch(self, args: tuple[Any, ...]) -> Tensor:
        for at, name in self.names.items():  # The dispatcher's own errors are hard to read.
            if at == 0 or args[at] is not None:
                check_tensor(args[at], name)
        check_int64(args[self.pad_at] or (), "pad")
        return self.op(*args)


def _checked_addresses(tensors: list[Tensor], spans: list[int]) -> list[int] | None:
    """The addresses and a 0. None if a storage is too small, or a tensor is not aligned and so has another plan."""
    addresses = []
    for tensor, span in zip(tensors, spans):  # noqa: B905 (The keyword takes time.)
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
        if address % VECTOR_BYTES or not address or address + span > storage.data_ptr() + storage.nbytes():
            return None
        addresses.append(address)
    addresses.append(0)
    return addresses


def _shortcut_for(present: list[Tensor], call: NormCall) -> _Shortcut | None:
    """There is one if a plan does all the work on the caller's own tensors."""
    operands, norm, running = call
    places, tensors = (
        {id(tensor): place for place, tensor in enumerate([*present, None])},
        tensors_of(operands, running),
    )
    spans = [reach(tensor.shape, tensor.stride()) * tensor.itemsize for tensor in present]
    is_own = all(id(tensor) in places for tensor in tensors)
    if not is_own or (running and norm.kind != "batch") or not _checked_addresses(present, spans):
        return None

    def getter(wanted: Sequence[Tensor | None]) -> Callable[..., Any]:
        return operator.itemgetter(*(places[id(tensor)] for tensor in wanted))

    plan, _ = prepare(tensors, norm)
    updated = getter([running.mean, running.var]) if running else None
    return _Shortcut(getter(tensors), getter(operands), updated, spans, norm, plan) if plan else None
