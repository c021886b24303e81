"""Regions, blocks and tails by a Python loop over the numbers of a view's elements."""

import math
from typing import NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st

from ..helpers import DEVICE, View, as_bytes, bytes_of, noise

DEVICE_FORMS = ["int64", "int32", "strided"]
FORMS = ["list", "numpy", *DEVICE_FORMS]


class Target(NamedTuple):
    """A view of random bits between guard elements, and the bytes that its storage is expected to hold."""

    view: View
    storage: torch.Tensor
    expected: torch.Tensor

    @classmethod
    def of(cls, view, dtype):
        storage = noise([view.storage_size], dtype)
        return cls(view, storage, as_bytes(storage).clone())

    @property
    def x(self):
        return self.view.of(self.storage)

    def expect(self, elements, value):
        self.expected[elements.flatten()] = bytes_of(value, self.storage.dtype)

    def expect_regions(self, regions, value, dim):
        elements = self.view.elements() if dim is None else self.view.elements().view(self.view.shape).movedim(dim, 0)
        for begin, end in regions:
            self.expect(elements[max(begin, 0) : max(end, 0)], value)

    def expect_blocks(self, ids, value, dim):
        self.expect_regions([(i, i + 1) for i in ids], value, dim)

    def expect_tails(self, lengths, value, dim):
        for row, length in zip(self.view.elements().view(self.view.shape).movedim(dim, 1), lengths, strict=True):
            if length >= 0:
                self.expect(row[length:], value)

    def check(self):
        assert torch.equal(as_bytes(self.storage), self.expected)


def given_as(form, numbers, pairs=False):
    if form == "list":
        return numbers
    array = np.array(numbers, np.int64).reshape((-1, 2) if pairs else -1)
    if form == "numpy":
        return array
    if form == "strided":
        return torch.tensor(array.T, device=DEVICE).repeat_interleave(3, -1)[..., 1::3].movedim(-1, 0)
    return torch.tensor(array.clip(-(2**31), 2**31 - 1) if form == "int32" else array, dtype=getattr(torch, form)).to(
        DEVICE
    )


def positions(form, highest):
    """In range for a form that the host checks, and often outside it for one that the kernel clips."""
    if form not in DEVICE_FORMS:
        return st.integers(0, highest)
    return st.integers(-2, max(highest, 0) + 3) | st.sampled_from([-(2**63), -(2**32), 2**32, 2**62, 2**63 - 1])


def regions(form, limit):
    pairs = st.tuples(positions(form, limit), positions(form, limit))
    in_order = pairs.map(lambda pair: tuple(sorted(pair)))
    return st.lists(in_order | pairs if form in DEVICE_FORMS else in_order, max_size=6)


def limit_of(view, dim):
    return math.prod(view.shape) if dim is None else view.shape[dim]


def dims(view):
    return st.integers(-len(view.shape), len(view.shape) - 1) if view.shape else st.nothing()
