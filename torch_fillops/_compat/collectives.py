"""The collectives that a compiler can trace. Only code that has met a ``DTensor`` imports this."""

from typing import Any

from torch import Tensor
from torch.distributed import _functional_collectives


def all_to_all(data: Tensor, received: list[int], sent: list[int], group: Any) -> Tensor:
    result = _functional_collectives.all_to_all_single(data, received, sent, group)
    return result.wait() if isinstance(result, _functional_collectives.AsyncCollectiveTensor) else result
