"""Index maps against NumPy's views of an array of indices."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_fillops.geometry import index_maps as maps

SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4)


def indices(index_map):
    """The element of the source that each element of the result shows."""
    found = np.array(index_map.offset)
    for factors in index_map.dims:
        for size, stride in reversed(factors):
            found = found[..., None] + stride * np.arange(size)
    return found.reshape(index_map.shape)


@st.composite
def any_map(draw, shape):
    kind, count = draw(st.sampled_from(["reshape", "view", "repeat"])), math.prod(shape)
    if kind == "reshape":
        first = draw(st.sampled_from([size for size in range(1, count + 1) if count % size == 0]))
        return maps.identity((first, count // first))
    if kind == "repeat":
        return maps.repeated(shape, *([draw(st.integers(1, 2)) for _ in shape] for _ in range(2)))
    cuts = tuple(slice(draw(st.integers(0, size - 1)), None, draw(st.integers(1, 2))) for size in shape)
    view = np.arange(count).reshape(shape)[cuts].transpose(draw(st.permutations(range(len(shape)))))
    return maps.strided(view.shape, [stride // view.itemsize for stride in view.strides], int(view.flat[0]))


@settings(max_examples=10 * settings().max_examples)
@given(st.data(), SHAPES)
def test_composed_maps_read_what_they_read_one_after_the_other(data, shape):
    both = data.draw(any_map(shape))
    expected = indices(both)
    for _ in range(3):
        outer = data.draw(any_map(both.shape))
        if (both := maps.composed(outer, both)) is None:
            break
        assert np.array_equal(indices(both), expected := expected.flatten()[indices(outer)])
        assert both.distinct == len(np.unique(expected))


def test_a_pixel_shuffle_is_one_map_and_a_cut_through_a_factor_is_none():
    parts = maps.IndexMap(tuple(maps.identity((2, 2, 3)).dims[dim] for dim in (0, 2, 1)))
    shuffle = maps.composed(maps.identity((2, 6)), parts)
    assert indices(shuffle).tolist() == [[0, 3, 1, 4, 2, 5], [6, 9, 7, 10, 8, 11]]
    assert maps.composed(maps.strided((2, 5), (6, 1), 1), shuffle) is None


@given(st.data(), SHAPES)
def test_repeats_are_those_of_numpy_and_can_be_undone(data, shape):
    each, expected = [data.draw(st.integers(1, 3)) for _ in shape], np.arange(math.prod(shape)).reshape(shape)
    repeated = maps.repeated(shape, each, [1] * len(shape))
    for dim, count in enumerate(each):
        expected = expected.repeat(count, dim)
    assert np.array_equal(indices(repeated), expected)
    assert maps.repeats_of(repeated) == tuple(each)
    assert maps.unrepeated(repeated, each) == maps.identity(shape)


@settings(max_examples=10 * settings().max_examples)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 3), st.integers(1, 2)), min_size=2, max_size=3))
def test_concatenated_slices(cuts):
    parts = [maps.strided((2, size), (12, step), start) for start, size, step in cuts]
    if (joined := maps.concatenated(parts, 1)) is not None:
        assert np.array_equal(indices(joined), np.concatenate(list(map(indices, parts)), 1))


def test_chunks_of_unequal_sizes_join_again():
    assert maps.concatenated([maps.strided((3, 2), (2, 1)), maps.strided((1, 2), (2, 1), 6)], 0) == maps.identity(
        (4, 2)
    )
