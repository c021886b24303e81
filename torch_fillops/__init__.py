"""Fill, zero, pad and normalise tensors at the speed of memory. Importing registers ``torch.ops.fillops``."""

from . import _dtensor, _stored  # noqa: F401 (Each installs itself.)
from . import errors as errors
from . import nn as nn
from ._core.backend import HAS_TRITON as _HAS_TRITON
from ._core.backend import backend
from ._fill.blocks import fill_blocks_
from ._fill.fill import fill_, full, zero_
from ._fill.many import clear_accumulators, fill_many_
from ._fill.plans import BlockPlan, FillPlan
from ._fill.regions import fill_regions_, fill_tails_, zero_regions_, zero_tiles_
from ._fill.zero_grad import zero_grad
from ._fusion.explain import explain
from ._fusion.optimize import Report, optimize, restore
from ._library.portable import decompositions
from ._norms.functions import batch_norm, channel_norm, epilogue, group_norm, instance_norm
from ._norms.partials import merge_partials, norm_partials
from ._norms.reshape import add_field_dim, drop_field_dim, norm_reshape, norm_unreshape, resolve_partials_dtype
from ._norms.stats import norm_stats, whiten
from ._pad.forms import pad_dim, pad_dims, pad_to
from ._pad.pad import pad
from ._pad.ragged import pad_packed, pad_sequence, unpad

if _HAS_TRITON:
    from . import language as language

__version__ = "0.1.0"

__all__ = [
    "BlockPlan",
    "FillPlan",
    "Report",
    "add_field_dim",
    "backend",
    "batch_norm",
    "channel_norm",
    "clear_accumulators",
    "decompositions",
    "drop_field_dim",
    "epilogue",
    "explain",
    "fill_",
    "fill_blocks_",
    "fill_many_",
    "fill_regions_",
    "fill_tails_",
    "full",
    "group_norm",
    "instance_norm",
    "merge_partials",
    "norm_partials",
    "norm_reshape",
    "norm_stats",
    "norm_unreshape",
    "optimize",
    "pad",
    "pad_dim",
    "pad_dims",
    "pad_packed",
    "pad_sequence",
    "pad_to",
    "resolve_partials_dtype",
    "restore",
    "unpad",
    "whiten",
    "zero_",
    "zero_grad",
    "zero_regions_",
    "zero_tiles_",
]
