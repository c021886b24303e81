"""``zero_grad``."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from .._compat.autograd import advance_versions, any_requires_grad
from .._compat.modules import parameters_of
from .._core.arguments import has_dtensor
from .._core.cache import memory_guard
from .._core.gate import skips_dispatcher
from .lists import ordinary_tables, recent_tables
from .many import fill_many_

Parameters = Module | torch.optim.Optimizer | Tensor | Iterable[Tensor]


def zero_grad(params: Parameters) -> None:
    """Zero the gradients of a module, an optimizer or parameters in one launch, and keep their buffers.

    It does what ``zero_grad(set_to_none=False)`` does. A repeated call reuses its table while the gradients stay put.

    >>> layer = torch.nn.Linear(2, 1)
    >>> layer(torch.ones(2)).backward()
    >>> zero_grad(layer)
    >>> layer.weight.grad
    tensor([[0., 0.]])
    """
    direct = skips_dispatcher(())
    parameters = _parameters(params, direct)
    try:
        found = [p.grad for p in parameters if p is not None]
    except AttributeError:
        wrong = next(p for p in parameters if not isinstance(p, Tensor))
        raise TypeError(f"each of params must be a tensor, got {type(wrong).__name__}") from None
    grads = [grad for grad in found if grad is not None]
    if direct and grads and _zero_directly(grads, id(parameters[0])):
        return
    for grad in grads:
        if grad.requires_grad and grad.grad_fn is not None:  # After `backward(create_graph=True)`.
            grad.detach_()
        elif grad.requires_grad:
            grad.requires_grad_(False)
    fill_many_([grad for grad in grads if _is_dense(grad)])
    for grad in grads:
        if not _is_dense(grad):
            grad.zero_()


def _zero_directly(grads: list[Tensor], owner: int) -> bool:
    """Launch without the dispatcher, and return True, if all are ordinary. The owner's last tables are tried first."""
    recent = recent_tables(len(grads), owner, torch.is_inference_mode_enabled())
    tables = recent.find(grads)
    if tables is None:
        if any_requires_grad(grads) or (tables := ordinary_tables(grads, 0)) is None:
            return False
        recent.add(memory_guard(grads), tables)
    tables.run()
    advance_versions(grads)
    return True


def _parameters(params: Parameters, direct: bool) -> Sequence[Tensor | None]:
    if isinstance(params, Module):
        return parameters_of(params) if direct else list(params.parameters())
    if isinstance(params, Tensor):
        return [params]
    if hasattr(params, "param_groups"):  # Wrappers of optimizers need not inherit from one.
        return [parameter for group in params.param_groups for parameter in group["params"]]
    if not isinstance(params, Iterable):
        raise TypeError(f"params must be a module, an optimizer or tensors, got {type(params).__name__}")
    return list(params)


def _is_dense(grad: Tensor) -> bool:
    """Sparse gradients and those of a subclass that we do not know are best left to zero themselves."""
    is_subclass = type(grad) is not Tensor and not (torch.compiler.is_compiling() or has_dtensor([grad]))
    return grad.layout == torch.strided and not (grad.is_nested or is_subclass)
