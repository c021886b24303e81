"""Which rows a convolution, a gather and a sharded pad read, against torch and NumPy."""

import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from torch_fillops.geometry.modes import MODES
from torch_fillops.geometry.pad import Border
from torch_fillops.geometry.rows import Window, convolution_reads, strips_of, transposed_reads
from torch_fillops.geometry.shards import padded_shards

from ..pad.reference import NUMPY_MODES, source_elements

many = settings(max_examples=5 * settings().max_examples)


@many
@given(*(st.integers(1, most) for most in (12, 5, 4, 3)), st.integers(0, 6), st.booleans(), st.data())
def test_a_convolution_of_the_rows_that_it_reads_gives_the_wanted_ones(
    size, taps, stride, gap, zeros, transposed, data
):
    x, weight = torch.randn(1, 1, size).double(), torch.randn(1, 1, taps).double()
    window, extra = Window(size, gap * (taps - 1), stride, zeros), data.draw(st.integers(0, max(stride, gap) - 1))

    def convolve(x, padding):
        if transposed:
            return F.conv_transpose1d(x, weight, None, stride, padding, extra, 1, gap)[0, 0]
        return F.conv1d(x, weight, None, stride, padding, gap)[0, 0]

    assume((size - 1) * stride + window.reach + extra >= 2 * zeros if transposed else size + 2 * zeros > window.reach)
    whole = convolve(x, zeros)
    start = data.draw(st.integers(0, len(whole) - 1))
    rows = range(start, data.draw(st.integers(start + 1, len(whole))))
    read, padding, skipped = transposed_reads(window, extra, rows) if transposed else convolution_reads(window, rows)
    assert 0 <= read.start < read.stop <= size
    torch.testing.assert_close(convolve(x[..., read], padding).narrow(0, skipped, len(rows)), whole[rows])


@given(st.integers(0, 9), st.integers(1, 99), st.integers(1, 9))
def test_strips_cover_their_rows_once(first, size, count):
    strips = strips_of(range(first, first + size), count)
    assert [row for strip in strips for row in strip] == [*range(first, first + size)]
    assert all(strips)
    assert len(strips) <= count


@many
@given(
    st.integers(0, 9), st.integers(0, 3), *[st.integers(-4, 20)] * 2, st.sampled_from([*NUMPY_MODES]), st.integers(1, 5)
)
def test_the_shards_of_a_pad_are_chunks_of_the_whole(size, prefix, lower, upper, mode, count):
    assume((expected := source_elements(prefix + size, lower, upper, mode)) is not None)
    shards = padded_shards(size, prefix, Border(lower, upper, MODES[mode]), count)
    found = [[*[-1] * each.lower, *each.before, *each.kept, *each.after, *[-1] * each.upper] for each in shards]
    chunks = [chunk.tolist() for chunk in torch.tensor(expected).chunk(count)]
    assert found == chunks + [[]] * (count - len(chunks))
    held = [*torch.arange(prefix, prefix + size).chunk(count), *[()] * count]
    assert all(row in own for each, own in zip(shards, held, strict=False) for row in each.kept)
