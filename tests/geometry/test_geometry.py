"""The integer logic, at sizes that no test could allocate."""

import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from torch_fillops.geometry.fill import fill_layout, footprint
from torch_fillops.geometry.gather import gather_layout
from torch_fillops.geometry.integers import fast_divmod
from torch_fillops.geometry.modes import CONSTANT, REFLECT, REPLICATE, UNPADDED, parse_modes
from torch_fillops.geometry.pad import Border, pad_mapping, padded_dims
from torch_fillops.geometry.pad_backward import fan_in, read_once
from torch_fillops.geometry.ranges import intersect, union

from ..helpers import shapes, views
from ..pad.reference import MODES, source_elements


@pytest.mark.parametrize("bits", [32, 64])
@settings(max_examples=500)
@given(st.integers(0, 63), st.integers(-3, 3) | st.integers(0, 2**63), st.integers(0, 2**63))
@example(0, 0, 0)
def test_divisors_are_exact_up_to_the_largest_index(bits, power, distance, drawn):
    top = 2 ** (bits - 1)
    value, magic, shift = fast_divmod((2**power + distance - 1) % (top - 1) + 1, bits)
    assert -top <= magic < top
    last_multiple = (top - 1) // value * value  # The error grows with the index, and is worst just before a multiple.
    for n in (0, value - 1, value, drawn % top, last_multiple - 1, last_multiple, top - 1):
        total = (n * (magic % 2**bits) >> bits) + n
        assert total < 2**bits
        assert total >> shift == n // value


@settings(max_examples=300)
@given(views(shapes(max_elements=300).filter(all), overlap=True))
def test_a_footprint_covers_exactly_the_view(view):
    run, dims = footprint(view.shape, view.strides, 1)
    steps = [range(0, size * stride, stride) for size, stride in ((run, 1), *dims)]
    assert {view.offset + sum(element) for element in itertools.product(*steps)} == set(view.elements().tolist())


def test_a_permuted_dense_tensor_is_one_run():
    assert footprint((3, 1, 5, 4, 7), (4, 99, 12, 1, 0), 2) == (120, ())


@pytest.mark.parametrize(
    ("shape", "strides", "bits"), [((2**29,), (1,), 32), ((2**31,), (1,), 64), ((2, 3), (2**31, 1), 64)]
)
def test_the_largest_offset_decides_the_index_width(shape, strides, bits):
    assert fill_layout(footprint(shape, strides, 1), 0).index_bits == bits
    mapping = pad_mapping(shape, strides, [Border(1, 0, REPLICATE)] * len(shape))
    assert gather_layout(mapping.dims, 1, 0).index_bits == bits


def test_rounding_up_to_a_row_cannot_overflow():
    mapping = pad_mapping((4, 2**29 - 2**20), (2**29 - 2**20, 1), [Border(0, 0, UNPADDED), Border(1, 0, CONSTANT)])
    assert gather_layout(mapping.dims, 1, 0).index_bits == 64


@pytest.mark.parametrize(("channels", "start", "word"), [(64, 0, 16), (64, 4, 4), (64, 2, 2), (6, 0, 4), (3, 0, 2)])
def test_an_unpadded_inner_dim_moves_in_wide_words(channels, start, word):
    borders = [Border(0, 0, UNPADDED)] * 2 + [Border(1, 1, REFLECT)] * 2
    mapping = pad_mapping((2, channels, 5, 5), (25 * channels, 1, 5 * channels, channels), borders)
    assert gather_layout(mapping.dims, 2, start).word == word


@pytest.mark.parametrize("mode", MODES)
def test_border_bounds_hold_for_every_width(mode):
    for extent, lower, upper in itertools.product(range(1, 7), range(-7, 14), range(-7, 14)):
        elements = source_elements(extent, lower, upper, mode)
        if elements is None or not (elements >= 0).any():
            continue
        (offset,), (dim,) = padded_dims([extent], [1], [1], [Border(lower, upper, *parse_modes(mode))])
        positions = [[p for p, element in enumerate(elements) if element == offset + i] for i in range(dim.extent)]
        assert max(map(len, positions)) <= fan_in(dim)
        assert all(positions[i] in ([], [i + dim.lower]) for i in range(*read_once(dim)))


some_ranges = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)


@settings(max_examples=300)
@given(some_ranges, some_ranges)
def test_unions_hold_the_same_positions_and_meet_as_sets_do(first, second):
    def positions(ranges):
        return {position for begin, end in ranges for position in range(begin, end)}

    a, b = (union(np.array(ranges, np.int64).reshape(-1, 2)) for ranges in (first, second))
    assert positions(a) == positions(first)
    assert (np.diff(a.reshape(-1)) > 0).all()
    assert intersect(a, b) == bool(positions(first) & positions(second))
