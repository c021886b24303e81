"""How far a model's result, or its gradients, lie from a reference."""

import torch
from torch import Tensor, nn

from .model_cases import ModelCase


def outcome(case: ModelCase, model: nn.Module, x: Tensor) -> list[Tensor]:
    """The result of a call, and then all gradients as one vector if there are any. The error is that of the last.

    They go to the CPU, since each would keep a large block of the GPU's memory from the other cases.
    """
    result = case.call(model, x)
    gradients = [each.grad.flatten() for each in (x, *model.parameters()) if each.grad is not None]
    return [result.cpu(), torch.cat(gradients).cpu()] if gradients else [result.cpu()]


def relative_error(result: Tensor, reference: Tensor) -> float:
    """The L2 distance over the length of the reference, to four digits."""
    return float(f"{(result - reference).norm(dtype=torch.float64) / reference.norm(dtype=torch.float64):.4g}")
