"""``pad_dims``, ``pad_dim`` and ``pad_to``: other ways to state the widths of ``pad``."""

from collections.abc import Sequence
from typing import SupportsIndex

from torch import Tensor

from .._core.arguments import Value, as_int, as_ints, check_tensor, dim_from_front, is_several
from ..geometry.integers import guard_or_false
from ..geometry.pad import is_left
from .pad import Modes, mode_names, pad

Ints = SupportsIndex | Sequence[SupportsIndex]


def pad_dims(
    input: Tensor,
    lower: Sequence[SupportsIndex],
    upper: Sequence[SupportsIndex],
    mode: Modes = "constant",
    value: Value | None = None,
) -> Tensor:
    """``pad`` with one ``lower`` and one ``upper`` width for every dim, dim 0 first. So is a list of modes.

    >>> pad_dims(torch.tensor([[1, 2]]), (1, 0), (0, 1))
    tensor([[0, 0, 0],
            [1, 2, 0]])
    """
    check_tensor(input)
    lows, highs = as_ints(lower, "lower"), as_ints(upper, "upper")
    if len(lows) != input.dim() or len(highs) != input.dim():
        raise ValueError(
            f"lower and upper must each have a width for all {input.dim()} dims, got {len(lows)} and {len(highs)}"
        )
    widths = [width for dim in reversed(range(input.dim())) for width in (lows[dim], highs[dim])]
    return pad(input, widths, mode_names(mode)[::-1], value)


def pad_dim(
    input: Tensor,
    lower: SupportsIndex,
    upper: SupportsIndex,
    dim: SupportsIndex,
    mode: Modes = "constant",
    value: Value | None = None,
) -> Tensor:
    """``pad`` along ``dim`` alone, by ``lower`` elements before and ``upper`` after.

    >>> pad_dim(torch.tensor([[1, 2], [3, 4]]), 1, 0, dim=0, mode="replicate")
    tensor([[1, 2],
            [1, 2],
            [3, 4]])
    """
    check_tensor(input)
    later, names = input.dim() - 1 - dim_from_front(dim, input.dim()), mode_names(mode)
    if len(names) != 1:
        raise ValueError(f"mode must be one name, got {len(names)}")
    return pad(input, [0, 0] * later + [as_int(lower, "lower"), as_int(upper, "upper")], names, value)


def pad_to(
    input: Tensor,
    size: Ints | None = None,
    *,
    multiple: Ints | None = None,
    dim: Ints = -1,
    side: str = "right",
    mode: Modes = "constant",
    value: Value | None = None,
) -> Tensor:
    """``pad`` one ``side`` of ``dim``, up to ``size`` or to the next ``multiple``. Give exactly one of the two.

    ``dim`` may list several dims. ``size``, ``multiple`` and ``mode`` are then one for all, or one for each.

    >>> pad_to(torch.tensor([[1, 2, 3]]), multiple=(2, 4), dim=(0, 1), side="left")
    tensor([[0, 0, 0, 0],
            [0, 1, 2, 3]])
    """
    check_tensor(input)
    if (size is None) == (multiple is None):
        raise ValueError(f"give exactly one of size and multiple, got size={size} and multiple={multiple}")
    left, name = is_left(side), "multiple" if size is None else "size"
    dims = [dim_from_front(d, input.dim()) for d in _as_list(dim, "dim", 1)]
    goals, names = _as_list(multiple if size is None else size, name, len(dims)), mode_names(mode)
    if len(set(dims)) != len(dims):
        raise ValueError(f"dim must not repeat a dim, got {dim}")
    for what, count in ((name, len(goals)), ("mode", len(dims) if len(names) == 1 else len(names))):
        if count != len(dims):
            raise ValueError(f"{what} must be one for all, or one for each of the {len(dims)} dims, got {count}")

    padded = input.dim() - min([*dims, input.dim()])
    widths, modes = [0] * (2 * padded), names[:1] * max(padded, 1)
    for number, (d, goal) in enumerate(zip(dims, goals, strict=True)):
        if size is None and guard_or_false(goal < 1):
            raise ValueError(f"multiple must be at least 1, got {goal}")
        if size is not None and guard_or_false(goal < input.shape[d]):
            raise ValueError(f"size must be at least the {input.shape[d]} elements of dim {d}, got {goal}")
        place = input.dim() - 1 - d
        widths[2 * place + (0 if left else 1)] = -input.shape[d] % goal if size is None else goal - input.shape[d]
        modes[place] = names[number % len(names)]
    return pad(input, widths, modes if len(names) > 1 else mode, value)


def _as_list(numbers: Ints | None, name: str, count: int) -> Sequence[int]:
    """A sequence as it is, and one number ``count`` times."""
    if is_several(numbers):
        return as_ints(numbers, name)
    return [as_int(numbers, name)] * count  # type: ignore[arg-type]
