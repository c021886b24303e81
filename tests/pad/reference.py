"""What a pad must give, from ``numpy.pad`` over the indices of each dim."""

import contextlib

import numpy as np
import torch
from hypothesis import strategies as st

import torch_fillops as fo
from torch_fillops.geometry import pad_backward

from ..helpers import ANY_GATHER, DEVICE, as_bytes, bytes_of, runs, shapes, tensor, views
from ..sources import patched

NUMPY_MODES = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
    "symmetric": "symmetric",
}
MODES = list(NUMPY_MODES)


def source_elements(extent, lower, upper, mode):
    """The element that each position reads, or -1. None if the pad is an error."""
    elements, cut_lower, cut_upper = np.arange(extent), max(-lower, 0), max(-upper, 0)
    if extent + lower + upper < 0:
        return None
    if mode in ("constant", "circular"):
        if cut_lower + cut_upper > extent:
            return None
        elements, cut_lower, cut_upper = elements[cut_lower : extent - cut_upper], 0, 0
    if extent + lower + upper == 0:
        return elements[:0]
    if mode != "constant" and not len(elements):
        return None
    options = {"constant_values": -1} if mode == "constant" else {}
    elements = np.pad(elements, (max(lower, 0), max(upper, 0)), NUMPY_MODES[mode], **options)
    return elements[cut_lower : len(elements) - cut_upper]


def source_indices(shape, pad, modes):
    """For each element of the result, its flat index in the input. ``numel`` stands for the value."""
    count = int(np.prod(shape))
    indices = np.arange(count).reshape(shape)
    for i, mode in enumerate(modes):
        dim = len(shape) - 1 - i
        with_value = np.pad(indices, [(0, int(d == dim)) for d in range(len(shape))], constant_values=count)
        indices = with_value.take(source_elements(shape[dim], pad[2 * i], pad[2 * i + 1], mode), dim)
    return torch.as_tensor(indices)


def reference_pad(x, pad, modes, value):
    """Differentiable in ``x`` and in the tensor ``value``."""
    return torch.cat([x.flatten(), value.reshape(1)])[source_indices(x.shape, pad, modes).to(x.device)]


def check_pad(x, pad, modes, kernel=ANY_GATHER, *, on_device=False, **options):
    value, joined = 77 if "constant" in modes else None, as_bytes(x)
    if "prefix" in options:
        joined = torch.cat([as_bytes(options["prefix"]), joined], options.get("prefix_dim", 2) % x.dim())
    elements = torch.cat([joined.reshape(-1, x.itemsize), bytes_of(77, x.dtype)[None]])
    expected = elements[source_indices(joined.shape[:-1], pad, modes)]
    with runs(*[kernel] * (expected.numel() > 0)):
        result = fo.pad(x, pad, modes, tensor(77).to(x.dtype) if value and on_device else value, **options)
    assert result.dtype == x.dtype
    assert torch.equal(as_bytes(result), expected)
    return result


def check_gradients(x, pad, modes, make_grad, **options):
    """Small integers sum exactly in fp32 in any order, so the result is the exact sum rounded once."""
    exact = torch.complex128 if x.is_complex() else torch.float64
    sources = [options["prefix"], x] if "prefix" in options else [x]
    inputs = [t.requires_grad_() for t in (*sources, torch.zeros((), dtype=exact, device=DEVICE))]
    result = fo.pad(x, pad, modes, inputs[-1] if "constant" in modes else None, **options)
    grad = make_grad(result.shape)
    actual = torch.autograd.grad(result, inputs, grad, materialize_grads=True)
    *parts, value = wide = [t.detach().cpu().to(exact).requires_grad_() for t in inputs]
    padded = reference_pad(torch.cat(parts, options.get("prefix_dim", 0)), pad, modes, value)
    for ours, expected in zip(actual, torch.autograd.grad(padded, wide, grad.cpu().to(exact)), strict=True):
        assert torch.equal(ours.cpu(), expected.to(ours.dtype))


def small_integers(shape, dtype):
    real, imaginary = torch.randint(-120, 121, (2, *shape), device=DEVICE)
    return (real + 1j * imaginary if dtype.is_complex else real).to(dtype)


@st.composite
def pads(draw, max_elements=2000):
    """A view, and valid widths and modes for some of its last dims."""
    view = draw(views(shapes(1, 5, max_elements)))
    pad, modes, elements = [], [], int(np.prod(view.shape))
    for extent in view.shape[::-1][: draw(st.integers(1, 3))]:
        mode = draw(st.sampled_from(MODES))
        widths = st.sampled_from([0, 1, 2, 8]) | st.integers(-extent - 1, min(2 * extent + 3, 20))
        lower, upper = draw(widths), draw(widths)
        grown = elements * (extent + lower + upper) // max(extent, 1)
        if source_elements(extent, lower, upper, mode) is None or grown > 4 * max_elements:
            lower, upper, grown = 0, 0, elements
        pad, modes, elements = [*pad, lower, upper], [*modes, mode], grown
    return view, pad, modes


def large_tiles(enabled=True):
    """Give a small gradient the tiles of one that has enough elements to fill the GPU."""
    return patched(pad_backward, _FEW_PROGRAMS=0) if enabled else contextlib.nullcontext()
