"""``zero_grad``."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ._fill_many import fill_many_
from ._lists import ordinary_tables, recent_tables
from ._roles import has_dtensor
from .kernels.internals import advance_versions, any_requires_grad, parameters_of, thread_is_plain


def zero_grad(params: Module | torch.optim.Optimizer | Tensor | Iterable[Tensor]) -> None:
    """Zero the gradients of a module, an optimizer or parameters in one launch, and keep their buffers.

    It does what ``zero_grad(set_to_none=False)`` does. A repeated call reuses its table while the gradients stay put.

    >>> layer = torch.nn.Linear(2, 1)
    >>> layer(torch.ones(2)).backward()
    >>> zero_grad(layer)
    >>> layer.weight.grad
    tensor([[0., 0.]])
    """
    plain = thread_is_plain()
    parameters = _parameters(params, plain)
    try:
        grads = [p.grad for p in parameters if p is not None]
    except AttributeError:
        wrong = next(p for p in parameters if not isinstance(p, Tensor))
        raise TypeError(f"each of params must be a tensor, got {type(wrong).__name__}") from None
    grads = [grad for grad in grads if grad is not None]
    if plain and grads and _zero_ordinary(grads, id(parameters[0])):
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


def _zero_ordinary(grads: list[Tensor], owner: int) -> bool:
    """Launch without the dispatcher, if nothing needs it. The tables of the same owner's last calls are tried first."""
    recent = recent_tables(len(grads), owner)
    tables = recent.find(grads)
    if tables is None:
        if any_requires_grad(grads) or (tables := ordinary_tables(grads, 0)) is None:
            return False
        recent.add(grads, tables)
    tables.run()
    advance_versions(grads)
    return True


def _parameters(params: Any, plain: bool) -> list[Any]:
    if isinstance(params, Module):
        return parameters_of(params) if plain else list(params.parameters())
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
