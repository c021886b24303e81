"""What the compiler is shown of a write to a view."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import torch_fillops as fo

from ..helpers import DEVICE, randn


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("select", "operator"),
    [
        (lambda x: x, "fillops.zero_"),
        (lambda x: x[3], "fillops._on_bases_zero_"),
        (lambda x: x.detach()[3], "fillops._on_bases_zero_"),
        (lambda x: x[3].detach(), "fillops.full"),
    ],
    ids=["base", "view", "view of alias", "hidden view"],
)
def test_the_compiler_is_never_shown_a_written_view(select, operator, mode):
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, inputs: graphs.append(graph.code) or graph)
    with mode():
        torch.compile(lambda x: fo.zero_(select(x)).sum(), backend=backend, fullgraph=True)(randn(5, 4))
    assert operator in graphs[0]


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("make", "copies"),
    [
        (lambda x: x[2:].clone(), 1),
        (lambda x: x[:2].clone(), 0),
        (lambda x: x[2:] + 1, 0),
        (lambda x: x[:, 2:].clone(), 0),
    ],
    ids=["offset", "no offset", "arithmetic", "gaps"],
)
def test_only_a_copy_that_could_be_removed_is_made_opaque(make, copies):
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, inputs: graphs.append(graph.code) or graph)
    torch.compile(lambda x: fo.zero_(fo.zero_(make(x))[0]).sum(), backend=backend, fullgraph=True)(randn(5, 4))
    assert graphs[0].count("fillops._copy.default") == copies


def test_stored_programs_can_rebuild_their_views():
    """The encoding is in exported programs: x[1, 1:3] of a 3 x 4 base, as int32."""
    x = torch.ones(3, 4, device=DEVICE)
    torch.ops.fillops._on_bases_zero_([x], [4, 1, 0, 1, 20, 2, 1], "int32")
    assert x.tolist() == [[1] * 4, [1, 0, 0, 1], [1] * 4]
    with pytest.raises(RuntimeError, match="strides"):
        torch.ops.fillops._on_bases_zero_([x.t()], [4, 1, 0, 1, 20, 2, 1], "int32")
