"""Ways to call a row of ``op_db`` as a pure function of its tensors, so that one check serves every operator."""

import torch
from torch.utils import _pytree as pytree

import torch_fillops as fo
from torch_fillops._library.declaration import Role

from .helpers import DEVICE


class Sample:
    """The arguments of a row. ``tensors`` are detached, in float64 unless they hold integers, and have ``roles``."""

    def __init__(self, row, device=DEVICE):
        self.row, self.operator, args = row, row.operator, row.args()
        self.leaves, self.spec = pytree.tree_flatten(args)
        self.leaves = [torch.float64 if leaf is torch.float32 else leaf for leaf in self.leaves]
        self.places = [at for at, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]
        roles = [role for arg, role in zip(args, self.operator.roles, strict=False) for _ in pytree.tree_leaves(arg)]
        self.roles = [roles[at] for at in self.places]
        given = [self.leaves[at].detach().to(device) for at in self.places]
        self.tensors = [tensor.double() if tensor.is_floating_point() else tensor for tensor in given]
        self.options = {name: device if name == "device" else value for name, value in row.options().items()}
        self.leaves = [None if at in self.places else leaf for at, leaf in enumerate(self.leaves)]

    def args(self, tensors):
        given = dict(zip(self.places, tensors, strict=True))
        return pytree.tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(self.leaves)], self.spec)

    def ours(self, *tensors):
        return self._results(lambda *args: self.operator.op(*args, **self.options), tensors)

    def torchs(self, *tensors):
        return self._results(self.row.reference, tensors)

    def public(self, args):
        """The function of the same name has the parameters of the operator."""
        names = [parameter.name for parameter in self.operator.parameters]
        function = getattr(fo, self.operator.name.partition(".")[0])
        return function(**dict(zip(names, args, strict=False)), **self.options)

    def _results(self, function, tensors):
        """A copy of each tensor that may be written, as the call leaves it, and then what it returns."""
        written = [role in (Role.WRITTEN, Role.STATE, Role.OUT) for role in self.roles]
        tensors = [
            tensor.clone() if is_written else tensor for tensor, is_written in zip(tensors, written, strict=True)
        ]
        returned = function(*self.args(tensors))
        returned = [] if returned is None else [returned] if isinstance(returned, torch.Tensor) else returned
        return (*(tensor for tensor, is_written in zip(tensors, written, strict=True) if is_written), *returned)


def assert_results(actual, expected):
    """``full`` gives the default dtype, and a reference may leave out the last results."""
    assert len(actual) >= len(expected) > 0
    torch.testing.assert_close(
        list(actual[: len(expected)]), list(expected), check_dtype=False, check_device=False, rtol=1e-6, atol=1e-6
    )
