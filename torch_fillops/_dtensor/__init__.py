"""The operators on ``DTensor``. Importing this gives every operator a kernel that looks for one among its arguments.

The rules themselves are imported by the first call that has a ``DTensor``, since torch's module is slow to load.
"""

import torch

from .._compat.dispatcher import SUBCLASS_KEY, KeySet
from .._core.arguments import has_dtensor
from .._library.declaration import Operator
from .._library.dispatch import for_every_operator, implement


def _catch_dtensors(operator: Operator) -> None:
    others = torch.library.get_kernel(operator.op, SUBCLASS_KEY)

    def catch(keyset: KeySet, *args: object, **options: object) -> object:
        if not has_dtensor(args):
            return others.call_boxed(keyset, *args, **options)
        from .dispatch import run

        return run(operator, args, options)

    implement(operator, SUBCLASS_KEY, catch, with_keyset=True)


for_every_operator(_catch_dtensors)
