"""Fill, zero, pad and reshape tensors at the speed of memory. Importing registers ``torch.ops.fillops``."""

from ._backend import backend
from ._fill import fill_, full, zero_
from ._fill_many import clear_accumulators, fill_many_
from ._norm_reshape import add_field_dim, drop_field_dim, norm_reshape, norm_unreshape, resolve_partials_dtype
from ._pad import pad, pad_dim, pad_dims

__version__ = "0.1.0"

__all__ = [
    "add_field_dim",
    "backend",
    "clear_accumulators",
    "drop_field_dim",
    "fill_",
    "fill_many_",
    "full",
    "norm_reshape",
    "norm_unreshape",
    "pad",
    "pad_dim",
    "pad_dims",
    "resolve_partials_dtype",
    "zero_",
]
