import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_fillops as fo

from ..helpers import BACKEND, DEVICE, ONE_OF_EACH_WIDTH, View, randn, recorded_launches, runs, shapes, tensor, views
from .reference import DEVICE_FORMS, FORMS, Target, given_as, positions

caches = st.tuples(views(shapes(min_rank=2, max_rank=4), overlap=True), st.sampled_from(ONE_OF_EACH_WIDTH))
CALLS = {
    "function": fo.fill_blocks_,
    "plan": lambda tensors, ids, value, dim: fo.BlockPlan(tensors, value, dim=dim).run(ids),
}


@given(st.lists(caches, min_size=1, max_size=3), st.integers(-2, 1), st.sampled_from(FORMS), st.booleans(), st.data())
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_blocks_of_any_views_are_one_launch(call, listed, dim, form, on_device, data):
    targets = [Target.of(*cache) for cache in listed]
    sizes = [target.view.shape[dim] for target in targets]
    highest = (max(sizes) if form in DEVICE_FORMS else min(sizes)) - 1
    ids = data.draw(st.lists(positions(form, highest), max_size=6)) if highest >= 0 else []
    with recorded_launches() as seen:
        call([target.x for target in targets], given_as(form, ids), tensor(77) if on_device else 77, dim=dim)
    for target in targets:
        target.expect_blocks(ids, 77, dim)
        target.check()
    launched = BACKEND != "torch" and bool(ids) and any(target.x.numel() for target in targets)
    assert sum(launch.kernel.__name__.startswith("fill_") for launch in seen) == launched


@pytest.mark.parametrize("count", [1, 3, 300])
def test_few_and_many_ids_for_large_and_tiny_blocks(count):
    targets = [
        Target.of(View((2, 400, 150), (60007, 150, 1), 1), torch.float16),
        Target.of(View((1, 400), (0, 1), 3), torch.uint8),
        Target.of(View((3, 5, 9000 // count), (9000, 27000, 1), 0), torch.float32),
    ]
    ids = [(7 * i + 2) % 400 for i in range(count)]
    with runs("fill_table_kernel"):
        fo.fill_blocks_([target.x for target in targets], tensor(ids), 5, dim=1)
    for target in targets:
        target.expect_blocks(ids, 5, 1)
        target.check()


@pytest.mark.parametrize("listed", [1, 2])
def test_ids_padded_at_their_end_and_in_between(listed):
    targets = [Target.of(View((9, 700), (701, 1), 1), torch.float32) for _ in range(listed)]
    ids = [-1] * 400
    ids[0], ids[5], ids[127], ids[300] = 8, 0, 3, 4
    fo.fill_blocks_([target.x for target in targets], tensor(ids, torch.int32), 5)
    for target in targets:
        target.expect_blocks(ids, 5, 0)
        target.check()


def test_it_returns_what_it_was_given():
    x = tensor([1, 2, 3])
    with runs("fill_entry_kernel"):
        assert fo.fill_blocks_(x, range(2)) is x
    assert (x.tolist(), fo.fill_blocks_(iter([x]), []), fo.fill_blocks_([], [5])) == ([0, 0, 3], [x], [])


def test_a_repeated_call_sees_new_ids_values_and_dims():
    a, b = (torch.zeros(2, 2, device=DEVICE) for _ in range(2))
    for ids, value, dim in [([0], 1, 0), ([1], 1, 0), ([1], 2, 0), ([1], 2, 1)]:
        fo.fill_blocks_([a, b], ids, value, dim=dim)
    assert a.tolist() == b.tolist() == [[1, 2], [2, 2]]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_ids_and_values_inside_the_tensors_are_read_before_the_fill(call):
    a, b = tensor([1, 0, 5]), tensor([7.0, 8.0, 9.0])
    call([a, b], a[:2], b[2], dim=0)
    assert (a.tolist(), b.tolist()) == ([9, 9, 5], [9, 9, 9])


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(
    ("others", "ids", "value", "dim", "error", "message"),
    [
        (lambda: [], [0, 3], 0, 0, IndexError, "at least 0 and below 3, got 3"),
        (lambda: [], [0, -1], 0, 0, IndexError, "got -1"),
        (lambda: [randn(2)], [0, 2], 0, 0, IndexError, "below 2"),
        (lambda: [randn(0)], [0], 0, 0, IndexError, "below 0"),
        (lambda: [randn(3)], [0], 0, 1, IndexError, "dim must be"),
        (lambda: [], [[0]], 0, 0, ValueError, "one dim"),
        (lambda: [], [0.0], 0, 0, TypeError, "ids takes integers"),
        (lambda: [randn(3)], torch.tensor([True]), 0, 0, TypeError, "int32 or int64"),
        (lambda: [], [0], 0, None, TypeError, "dim takes integers"),
        (lambda: [None], [0], 0, 0, TypeError, "must be a tensor"),
        (lambda: [randn(3).to_sparse()], [0], 0, 0, TypeError, "dense and strided"),
        (lambda: [randn(3).byte()], [0], 300, 0, RuntimeError, "value must fit"),
        (lambda: [2 * randn(3, requires_grad=True)], [0], 0, 0, RuntimeError, "must not require grad"),
    ],
)
def test_bad_input_writes_nothing(call, others, ids, value, dim, error, message):
    x = torch.ones(3, 2, device=DEVICE)
    with pytest.raises(error, match=message):
        call([x, *others()], ids, value, dim=dim)
    assert x.tolist() == [[1, 1]] * 3
