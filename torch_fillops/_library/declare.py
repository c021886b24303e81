"""The one way to add an operator to ``torch.ops.fillops``."""

from .._compat.dispatcher import OpOverload
from .declaration import Declaration
from .dispatch import register
from .in_place import add_twin


def declare(schema: str, declaration: Declaration) -> OpOverload:
    """Register an operator, and return it. A declaration that does not fit its schema raises ``TypeError``.

    An in-place operator also gets the private twin that ``in_place.py`` describes.
    """
    operator = register(schema, declaration)
    if operator.in_place:
        add_twin(operator)
    return operator.op
