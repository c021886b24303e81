"""Regions, tiles and tails."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_fillops as fo
from torch_fillops._core import indices

from ..helpers import (
    ALL_DTYPES,
    BACKEND,
    DEVICE,
    ONE_OF_EACH_WIDTH,
    View,
    assert_same_bits,
    randn,
    recorded_launches,
    runs,
    shapes,
    tensor,
    views,
)
from ..sources import patched
from .reference import FORMS, Target, dims, given_as, limit_of, positions, regions

ops = torch.ops.fillops
widths, forms = st.sampled_from(ONE_OF_EACH_WIDTH), st.sampled_from(FORMS)


def only_entries(seen):
    return len(seen) <= 1 and all(launch.kernel.__name__ == "fill_entry_kernel" for launch in seen)


@given(views(shapes(max_rank=4), overlap=True), widths, forms, st.booleans(), st.data())
@pytest.mark.parametrize("along_a_dim", [False, True])
def test_regions_of_any_view(along_a_dim, view, dtype, form, on_device, data):
    dim = data.draw(dims(view)) if along_a_dim else None
    pairs, target = data.draw(regions(form, limit_of(view, dim))), Target.of(view, dtype)
    target.expect_regions(pairs, 77, dim)
    with recorded_launches() as seen:
        fo.fill_regions_(target.x, given_as(form, pairs, True), tensor(77, dtype) if on_device else 77, dim=dim)
    target.check()
    assert only_entries(seen)


@given(views(shapes(min_rank=2, max_rank=4), overlap=True), widths, forms, st.data())
def test_tails_of_any_view(view, dtype, form, data):
    dim = data.draw(dims(view).filter(lambda dim: dim % len(view.shape)))
    some = data.draw(st.lists(positions(form, view.shape[dim]), min_size=1, max_size=7))
    lengths, target = [some[b % len(some)] for b in range(view.shape[0])], Target.of(view, dtype)
    target.expect_tails(lengths, 77, dim)
    with recorded_launches() as seen:
        fo.fill_tails_(target.x, given_as(form, lengths), 77, dim=dim)
    target.check()
    assert only_entries(seen)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH, ids=str)
def test_every_length_at_every_offset(dtype):
    pairs = [(96 * i + i // 71, 96 * i + i // 71 + i % 71) for i in range(17 * 71)]
    target = Target.of(View((96 * len(pairs),), (1,), 16), dtype)
    target.expect_regions(pairs, 3, None)
    with runs("fill_entry_kernel"):
        fo.fill_regions_(target.x, pairs, 3)
    target.check()


@pytest.mark.parametrize("form", ["numpy", "int32"])
@pytest.mark.parametrize(
    ("view", "dim"),
    [(View((90000,), (1,), 3), None), (View((30, 3000), (3011, 1), 5), None), (View((2, 45000), (45003, 1), 1), 1)],
    ids=["dense", "rows", "copies"],
)
def test_one_huge_region_among_many_tiny_ones(view, dim, form):
    limit, generator = limit_of(view, dim), np.random.default_rng(0)
    begins = generator.integers(0, limit // 2, 4300)
    pairs = np.stack([begins, begins + generator.integers(0, 4, len(begins))], axis=1)
    pairs[2000] = limit // 2 + 9, limit - 1
    target = Target.of(view, torch.float16)
    target.expect_regions(pairs.tolist(), 0, dim)
    with runs(*["fill_weigh_regions_kernel"] * (form == "int32"), "fill_entry_kernel"):
        fo.zero_regions_(target.x, given_as(form, pairs, True), dim=dim)
    target.check()


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("form", ["list", "int64"])
@pytest.mark.parametrize(
    "view",
    [
        View((700, 400), (1, 701), 3),
        View((5, 64, 30, 30), (57600, 1, 1920, 64), 0),
        View((9, 300, 100), (0, 2, 600), 1),
    ],
    ids=["transposed", "channels-last", "expanded and stepped"],
)
def test_row_major_regions_of_a_large_permuted_view(view, form, planned):
    pairs = [
        (5, 9),
        (399, 1801),
        (2700, 4500),
        (9000, 9001),
        (57000, 59999),
        (limit_of(view, None) - 950, limit_of(view, None)),
    ]
    target, plan = Target.of(view, torch.float16), fo.FillPlan()
    target.expect_regions(pairs, 3, None)
    plan.add(target.x, 3, regions=given_as(form, pairs, True))
    with runs(*["fill_table_kernel"] if planned else ["fill_entry_kernel"] * 3):
        plan.run() if planned else fo.fill_regions_(target.x, given_as(form, pairs, True), 3)
    target.check()


@pytest.mark.skipif(BACKEND != "interpreter", reason="counts the work of each program under the interpreter")
@pytest.mark.parametrize(("form", "tiny"), [("numpy", 4200), ("int64", 4200), ("int64", 130)])
def test_no_program_takes_a_huge_region_alone(form, tiny, monkeypatch):
    from triton.runtime.interpreter import interpreter_builder as builder

    stored, store = {}, builder.create_masked_store

    def counting(pointers, value, mask, *options):
        program = builder.grid_idx
        stored[program] = stored.get(program, 0) + int(mask.data.sum()) * value.data.itemsize
        return store(pointers, value, mask, *options)

    monkeypatch.setattr(builder, "create_masked_store", counting)
    x = torch.ones(2**19, dtype=torch.uint8)
    fo.zero_regions_(x, given_as(form, [(2 * i, 2 * i + 1) for i in range(tiny)] + [(2**14, 2**19)], True))
    assert x.sum() == 2**14 - tiny
    assert 0 < max(stored.values()) <= 2**19 // 4


def test_tails_of_many_rows():
    lengths = [(7 * b) % 12 - 1 for b in range(300)]
    target = Target.of(View((300, 3, 9), (40, 11, 1), 1), torch.float32)
    target.expect_tails(lengths, -math.inf, 2)
    with runs("fill_entry_kernel"):
        fo.fill_tails_(target.x, tensor(lengths), -math.inf, dim=-1)
    target.check()


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype(dtype):
    target = Target.of(View((3, 40), (41, 1), 1), dtype)
    target.expect_regions([(30, 50)], 2, None)
    target.expect_tails([40, 39, 1], 1, 1)
    with runs("fill_entry_kernel", "fill_entry_kernel"):
        fo.fill_tails_(fo.fill_regions_(target.x, [(30, 50)], 2), [40, 39, 1], 1)
    target.check()


def test_values_keep_their_bits():
    for dtype, value in [
        (torch.int64, 2**63 - 1),
        (torch.float64, 0.1),
        (torch.float32, -0.0),
        (torch.cdouble, 1 + 2j),
    ]:
        x = fo.fill_regions_(torch.ones(3, dtype=dtype, device=DEVICE), [(1, 3)], value)
        assert_same_bits(x, tensor([1, value, value], dtype))


def test_conjugated_negated_and_scalar_views():
    z, scalar = torch.zeros(3, dtype=torch.complex64, device=DEVICE), tensor(1.0)
    fo.fill_regions_(z.conj(), [(0, 1)], 1 + 2j)
    fo.fill_regions_(z.conj().imag, torch._neg_view(tensor([[-2, -3]])), 3)
    assert (z.tolist(), fo.zero_regions_(scalar, [(0, 1)]).item()) == ([1 - 2j, 0, -3j], 0)


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_quantized_tensors_take_the_zero_point():
    x = torch.quantize_per_tensor(torch.ones(2, 2, device=DEVICE), 0.5, 10, torch.quint8)
    fo.fill_tails_(fo.zero_regions_(x, [(0, 1)]), [2, 1], 3)
    assert x.int_repr().tolist() == [[10, 12], [12, 16]]


def test_indices_inside_the_tensor_are_read_before_the_fill():
    x = torch.ones(20000, dtype=torch.int64, device=DEVICE)
    x[:2] = tensor([0, 19999])
    assert fo.zero_regions_(x, x[:2].view(1, 2)).nonzero().tolist() == [[19999]]


def test_nothing_to_fill_launches_nothing():
    x = tensor([1.0, 2.0])
    with runs():
        for none in ([], (), [(1, 1)], np.empty((0, 2), int), tensor([], torch.int64).view(0, 2)):
            fo.zero_regions_(x, none)
        fo.zero_regions_(x[:0], tensor([[0, 5]]))
        fo.fill_tails_(x.view(2, 1)[:0], [])
        fo.zero_tiles_(x, [[(0, 2)]], [])
    assert x.tolist() == [1, 2]


def test_any_sequence_of_integers_is_taken():
    for pairs in (
        zip([1], [3], strict=True),
        {(1, 3)},
        [[np.int8(1), np.uint64(3)]],
        np.uint8([[1, 3]]),
        [tensor([1, 3]).cpu()],
    ):
        assert fo.zero_regions_(tensor([1, 1, 1, 1]), pairs).tolist() == [1, 0, 0, 1]


MAPPING = [[(0, 1), (4, 5)], [], [(1, 3)], [(5, 6)]]


@pytest.mark.parametrize(
    "mapping",
    [MAPPING, dict(enumerate(MAPPING)), [given_as("int64", pairs, True) for pairs in MAPPING]],
    ids=["list", "dict", "tensors"],
)
@pytest.mark.parametrize(
    ("tiles", "left"), [(None, [3]), (0, [1, 2, 3, 5]), (np.int64(2), [0, 3, 4, 5]), ((3, 1, 0), [1, 2, 3])]
)
def test_tiles_zero_what_they_own(mapping, tiles, left):
    x = torch.ones(2, 3, device=DEVICE)
    with runs("fill_entry_kernel"):
        assert fo.zero_tiles_(x, mapping, tiles) is x
    assert x.flatten().nonzero().flatten().tolist() == left


def freed(x):
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fo.zero_regions_(x, [(0, 1), (-1, 2)]), IndexError, r"between 0 and 6, got \(-1, 2\)"),
        (lambda x: fo.zero_regions_(x, [(0, 1), (2, 7)]), IndexError, "between 0 and 6"),
        (lambda x: fo.zero_regions_(x, [(0, 2**70)]), IndexError, "between 0 and 6"),
        (lambda x: fo.zero_regions_(x, np.uint64([(0, 2**64 - 1)])), IndexError, "between 0 and 6"),
        (lambda x: fo.zero_regions_(x, [(0, 4)], dim=1), IndexError, "between 0 and 3"),
        (lambda x: fo.zero_regions_(x, [(0, 1), (3, 2)]), ValueError, "end before they begin"),
        (lambda x: fo.zero_regions_(x, [0, 1]), ValueError, "pairs"),
        (lambda x: fo.zero_regions_(x, [(0, 1), (1, 2, 3)]), ValueError, "pairs"),
        (lambda x: fo.zero_regions_(x, tensor([0, 1])), ValueError, "pairs"),
        (lambda x: fo.zero_regions_(x, [(0, 1.0)]), TypeError, "integers"),
        (lambda x: fo.zero_regions_(x, tensor([[0.0, 1.0]])), TypeError, "int32 or int64"),
        (lambda x: fo.zero_regions_(x, 3), TypeError, "regions must be a sequence"),
        (lambda x: fo.zero_regions_(x, tensor([[0, 1]]).to("meta")), ValueError, "regions must be on"),
        (lambda x: fo.zero_regions_(x, freed(tensor([[0, 1]]))), RuntimeError, "storage"),
        (lambda x: fo.zero_regions_(freed(randn(3)), [(0, 1)]), RuntimeError, "storage"),
        (lambda x: fo.zero_regions_(x, [(0, 1)], dim=2), IndexError, "dim must be"),
        (lambda x: fo.zero_regions_(x.to_sparse(), [(0, 1)]), TypeError, "dense and strided"),
        (lambda x: fo.zero_regions_([x], [(0, 1)]), TypeError, "input must be a tensor"),
        (lambda x: fo.fill_regions_(x, [], 1j), RuntimeError, "value must fit"),
        (lambda x: fo.fill_regions_(x, [(0, 1)], randn(2)), RuntimeError, "one element"),
        (lambda x: ops.zero_regions_(x, tensor([0, 1])), ValueError, "pairs"),
        (lambda x: ops.fill_tails_(x, tensor([0, 1]), 0, 0), ValueError, "dim 0"),
        (lambda x: fo.zero_tiles_(x, MAPPING, [0, 4]), IndexError, "4 tiles of mapping, got 4"),
        (lambda x: fo.zero_tiles_(x, MAPPING, -1), IndexError, "4 tiles of mapping"),
        (lambda x: fo.zero_tiles_(x, {2: [(0, 1)]}, 0), IndexError, "tiles of mapping"),
        (lambda x: fo.zero_tiles_(x, [[(0, 1)], [(5, 9)]]), IndexError, "between 0 and 6"),
        (lambda x: fo.zero_tiles_(x, MAPPING, 0.5), TypeError, "tiles takes integers"),
        (lambda x: fo.zero_tiles_(x, None), TypeError, "mapping must be"),
        (lambda x: fo.fill_tails_(x, [0, -1]), IndexError, "lengths must lie between 0 and 3, got -1"),
        (lambda x: fo.fill_tails_(x, [0, 4]), IndexError, "lengths must lie"),
        (lambda x: fo.fill_tails_(x, [0]), ValueError, "each of the 2 rows"),
        (lambda x: fo.fill_tails_(x, tensor([0, 0, 0])), ValueError, "each of the 2 rows"),
        (lambda x: fo.fill_tails_(x, [True, False]), TypeError, "integers"),
        (lambda x: fo.fill_tails_(x, [0, 0], dim=-2), ValueError, "dim 0"),
        (lambda x: fo.fill_tails_(x[0], [0, 0, 0]), IndexError, "dim must be"),
    ],
)
def test_bad_input_writes_nothing(call, error, message):
    x = torch.ones(2, 3, device=DEVICE)
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == [[1] * 3] * 2


@pytest.mark.parametrize(
    "many",
    [lambda: range(10**18), lambda: range(3, -(2**70), -1), itertools.count],
    ids=["range", "falling", "endless"],
)
@pytest.mark.parametrize(
    "call",
    [
        lambda x, many: fo.fill_blocks_(x, many),
        lambda x, many: fo.fill_blocks_([x, x], many),
        lambda x, many: fo.BlockPlan(x).run(many),
        lambda x, many: fo.fill_tails_(x, many),
        lambda x, many: fo.zero_regions_(x, ((0, end) for end in many)),
        lambda x, many: fo.zero_tiles_(x, [[(0, 1)]] * 4, many),
        lambda x, many: fo.pad_packed(x, many, 4),
    ],
    ids=["blocks", "list", "plan", "tails", "regions", "tiles", "offsets"],
)
def test_a_vast_sequence_of_indices_is_refused_without_being_listed(call, many):
    x = torch.ones(4, 2, device=DEVICE)
    with pytest.raises(IndexError, match="got"):
        call(x, many())
    assert x.all()


def test_an_iterator_may_be_longer_than_what_is_checked_at_once():
    with patched(indices, _CHUNK=2):
        assert fo.fill_blocks_(tensor([1] * 6), iter([5, 0, 2, 3])).tolist() == [0, 1, 0, 0, 1, 0]
        with pytest.raises(ValueError, match="each of the 2 rows"):
            fo.fill_tails_(randn(2, 3), itertools.repeat(0))
