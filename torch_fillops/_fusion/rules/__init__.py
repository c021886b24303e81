"""The rules: for each of torch's operators, in each of its spellings, the value that stands for its result."""

from . import activations, arithmetic, attention, convolutions, copies, fills, joins, norms, passing, views
from .table import RULES

__all__ = [
    "RULES",
    "activations",
    "arithmetic",
    "attention",
    "convolutions",
    "copies",
    "fills",
    "joins",
    "norms",
    "passing",
    "views",
]
