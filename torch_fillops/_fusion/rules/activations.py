"""The activations that a chain can hold, where the model calls them by name."""

from collections.abc import Callable
from typing import Any

import torch

from ..stock import Unsure, result_form
from ..values.chains import activated
from ..values.gathers import reshaped
from .table import Described, Site, image, image_bytes, is_number, operand, rule, spellings, target_of, written

Choice = tuple[str, Any, bool]
"""The name of the activation, its number, and whether the call is in place."""


def _activation(*names: str) -> Callable[[Callable[..., Choice]], None]:
    """The decorated function takes the arguments after the input."""

    def register(choose: Callable[..., Choice]) -> None:
        @rule(spellings(*names, *(f"{name}_" for name in names)), starts=image_bytes)
        def apply(site: Site, func: Any, input: Any, *args: Any, **kwargs: Any) -> Described:
            try:
                act, number, in_place = choose(*args, **kwargs)
            except TypeError:
                raise Unsure("no rule takes these arguments") from None
            if not (number is None or is_number(number)):
                raise Unsure("its argument is no plain number")
            target = target_of(input) if in_place or func.__name__.endswith("_") else None
            value, form = image(site, input)
            probe = torch.ops.aten.relu6.default if act == "relu6" else torch.neg  # They differ for dims of size 1.
            form = form if target is not None else result_form(probe, form.shape, form)
            return written(Described(activated(value, act, number, form.dtype), form), target)

    return register


for _name in ("relu", "relu6", "silu", "hardswish", "mish", "tanh"):
    _activation(_name)(lambda inplace=False, *, _act=_name: (_act, None, inplace))


@_activation("leaky_relu")
def _leaky_relu(negative_slope: Any = 0.01, inplace: bool = False) -> Choice:
    return "leaky_relu", negative_slope, inplace


@_activation("elu")
def _elu(alpha: Any = 1.0, inplace: bool = False) -> Choice:
    if type(inplace) is not bool:  # The third argument of `F.elu_` is a scale.
        raise TypeError
    return "elu", alpha, inplace


@_activation("gelu")
def _gelu(*, approximate: str = "none") -> Choice:
    if approximate not in ("none", "tanh"):
        raise TypeError
    return "gelu" if approximate == "none" else "gelu_tanh", None, False


@_activation("hardtanh")
def _hardtanh(min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Choice:
    """It is what ``nn.ReLU6`` calls."""
    if not (is_number(min_val) and is_number(max_val) and (min_val, max_val) == (0, 6)):
        raise Unsure("no fused activation has these bounds")
    return "relu6", None, inplace


@rule(spellings("prelu"), starts=image_bytes)
def _prelu(site: Site, func: Any, input: Any, weight: Any) -> Described:
    (value, form), (slopes, of_slopes) = image(site, input), operand(site, weight)
    if of_slopes.shape not in ((), (1,), form.shape[1:2]):
        raise Unsure("it does not have one slope for each channel")
    form = result_form(torch.prelu, form.shape, form, of_slopes)
    return Described(activated(value, "leaky_relu", reshaped(slopes, slopes.shape or (1,)), form.dtype), form)
