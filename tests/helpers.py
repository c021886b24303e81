"""Tensors, views and comparisons that the tests share."""

import contextlib
import dataclasses
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from hypothesis import strategies as st

import torch_fillops as fo
from torch_fillops._core.cache import clear_caches

ROOT = Path(__file__).parent.parent
DEVICE = "cuda" if torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1" else "cpu"
BACKEND = fo.backend(torch.empty(0, device=DEVICE))

ONE_OF_EACH_WIDTH = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
FLOAT8 = [getattr(torch, name) for name in dir(torch) if name.startswith("float8_")]
ALL_DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64),
    *(torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64, *FLOAT8),
    *(torch.complex32, torch.complex64, torch.complex128),
]


def tensor(data, dtype=None, **options):
    return torch.tensor(data, dtype=dtype, device=DEVICE, **options)


def randn(*shape, **options):
    return torch.randn(*shape, device=DEVICE, **options)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def noise(shape, dtype, device=DEVICE):
    """Random bits, so NaN payloads too."""
    raw = torch.randint(2 if dtype == torch.bool else 256, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8)
    return raw.to(device).view(dtype).reshape(shape) if raw.numel() else torch.empty(shape, dtype=dtype, device=device)


def as_bytes(x):
    """A CPU tensor of shape ``[*x.shape, itemsize]``."""
    x = x.detach().resolve_conj().resolve_neg()
    return x.unsqueeze(-1).view(torch.uint8).cpu()


def bytes_of(value, dtype):
    return as_bytes(torch.empty(2, dtype=dtype).fill_(value))[0]


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(as_bytes(actual), as_bytes(expected))


_recordings = []


def _record_launches():
    """Make every launch tell ``recorded_launches`` of itself. Routes keep their launchers, so this must come first."""
    from torch_fillops.kernels.common.launch import Launch

    bind = Launch.__missing__

    def bind_recorded(launch, device):
        run, variant = bind(dataclasses.replace(launch), device), launch.variant

        def recorded(*leading):
            for seen in _recordings:
                seen.append(variant)
            run(*leading)

        launch[device] = recorded
        return recorded

    Launch.__missing__ = bind_recorded


if BACKEND != "torch":
    _record_launches()


@contextlib.contextmanager
def recorded_launches():
    """The ``Variant`` of each kernel launch made inside the block."""
    _recordings.append(seen := [])
    try:
        yield seen
    finally:
        _recordings.pop()


@contextlib.contextmanager
def without_kernels():
    """Each ``Launch`` that the block makes, of which none is compiled or run. Caches are emptied around it."""
    from torch_fillops.kernels.common.launch import Launch

    seen = []
    clear_caches()
    try:
        with mock.patch.object(Launch, "__missing__", lambda launch, device: lambda *_: seen.append(launch)):
            yield seen
    finally:
        clear_caches()


@contextlib.contextmanager
def python_calls(*names):
    """A list that gets the name of each of these Python functions whenever the block calls it, in backward too."""
    seen = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name in names:
            seen.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield seen
    finally:
        sys.setprofile(None)


DISPATCHED = ("autograd_kernel", "backend_kernel", "composite_kernel", "in_place_kernel")
"""For ``python_calls``: the dispatcher calls at least one of these."""


@contextlib.contextmanager
def runs(*kernels):
    """Assert that the block launches exactly these kernels, unless the backend is plain PyTorch. Names are prefixes."""
    with recorded_launches() as seen:
        yield
    if BACKEND != "torch":
        names = [launch.kernel.__name__ for launch in seen]
        assert len(names) == len(kernels), names
        assert all(map(str.startswith, names, kernels)), names


class watched(torch.overrides.TorchFunctionMode):
    """Inside this block every call takes the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


ANY_GATHER = ("pad_gather", "pad_transpose", "fill_kernel")


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class View(NamedTuple):
    shape: tuple
    strides: tuple
    offset: int

    @property
    def storage_size(self):
        """With guard elements after the last."""
        return self.offset + sum(max(n - 1, 0) * s for n, s in zip(self.shape, self.strides, strict=True)) + 20

    def of(self, storage):
        return storage.as_strided(self.shape, self.strides, self.offset)

    def elements(self):
        return self.of(torch.arange(self.storage_size)).flatten()


@st.composite
def views(draw, shapes, *, overlap=False, expanded=True):
    """Permuted, sliced, stepped and expanded views at any offset. With ``overlap``, sometimes any strides at all."""
    shape = tuple(draw(shapes))
    strides, covered = [0] * len(shape), 1
    for dim in draw(st.just(range(len(shape))[::-1]) | st.permutations(range(len(shape)))):
        step = draw(st.sampled_from([1, 1, 1, 1, 1, 2, 0 if expanded else 3]))
        strides[dim] = covered * step
        covered *= max(shape[dim] * step, 1) + draw(st.sampled_from([0, 0, 0, 1, 8]))
    if overlap and draw(st.integers(0, 4)) == 0:
        strides = [draw(st.integers(0, 24)) for _ in shape]
    return View(shape, tuple(strides), draw(st.sampled_from([0, 16]) | st.integers(0, 40)))


def any_view(data, shape, dtype, elements=noise):
    """A tensor of this shape in a drawn layout, over a storage from ``elements(shape, dtype)``."""
    view = data.draw(views(st.just(shape)))
    return view.of(elements([view.storage_size], dtype))


def shapes(min_rank=0, max_rank=5, max_elements=3000):
    sizes = st.integers(1, 6) | st.sampled_from([0, 2, 3, 4, 8, 16, 17, 32, 67, 150, 300])
    drawn = st.integers(min_rank, max_rank).flatmap(lambda rank: st.lists(sizes, min_size=rank, max_size=rank))
    return drawn.filter(lambda shape: math.prod(max(n, 1) for n in shape) <= max_elements)


def run_python(*args, interpret=None, cwd=ROOT, first=(), **variables):
    """The output of a new Python process, whose TRITON_INTERPRET is ``interpret`` or unset.

    It looks for modules in the folders ``first``, and then in the checkout.
    """
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    env["PYTHONPATH"] = os.pathsep.join([*map(str, first), str(ROOT), *filter(None, [env.get("PYTHONPATH")])])
    if interpret is not None:
        env["TRITON_INTERPRET"] = interpret
    done = subprocess.run([sys.executable, *map(str, args)], env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
