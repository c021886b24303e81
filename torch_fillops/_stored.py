"""The private names that users' pickles hold. They stay loadable for good, wherever their objects now live.

New pickles use the same names, so moving one of these objects only changes its import here. ``tests/stored`` loads the
files of each release. Exported programs name operators instead, whose schemas ``tests/schemas.txt`` records.
"""

import sys
from types import ModuleType

from ._core.cache import Recent
from ._fill.plans import BlockPlan, FillPlan, _Step
from ._fusion.entries import new_module
from ._fusion.optimize import Report
from ._norms import fused  # noqa: F401 (It declares two operators that only exported programs name.)
from .kernels.common.records import Select

_RELEASED_IN = {
    "torch_fillops._plans": (FillPlan, BlockPlan, _Step),
    "torch_fillops._recent": (Recent,),
    "torch_fillops.kernels.records": (Select,),
    "torch_fillops._optimize": (Report,),
    "torch_fillops._models": (),
    "torch_fillops._models.classes": (new_module,),
}

for _name, _members in _RELEASED_IN.items():
    _module = sys.modules[_name] = ModuleType(_name)
    for _member in _members:
        _module.__file__ = sys.modules[_member.__module__].__file__  # So that `inspect` still finds the source.
        setattr(_module, _member.__name__, _member)
        _member.__module__ = _name
