"""Check every hint that a kernel gives the compiler against the numbers that it really computes.

The interpreter only notes ``tl.multiple_of``, ``tl.max_contiguous`` and ``tl.max_constancy``, so a false one would show
on a GPU alone, and only under the releases of Triton that act on it. Masked elements count too.
"""

import numpy as np


def _runs(numbers, dim, length):
    """The numbers along ``dim``, cut into runs of ``length`` along a new last dim."""
    along = np.moveaxis(numbers, dim, -1)
    assert along.shape[-1] % length == 0, f"a hint of runs of {length} on a dim of {along.shape[-1]}"
    return along.reshape(*along.shape[:-1], -1, length)


def check_hint(handle, name, values):
    """A multiple is claimed for the first number of each contiguous run, so state ``max_contiguous`` first."""
    runs_so_far = handle.attr.get("tt.contiguity", [1] * len(values))
    for dim, value in enumerate(values):
        if value == 1:
            continue
        if name == "tt.divisibility":
            holds = not (_runs(handle.data, dim, runs_so_far[dim])[..., 0] % value).any()
        else:
            step = max(handle.get_element_ty().primitive_bitwidth // 8, 1) if handle.dtype.is_ptr() else 1
            runs = _runs(handle.data.astype(np.int64), dim, value)
            holds = (np.diff(runs) == {"tt.contiguity": step, "tt.constancy": 0}[name]).all()
        assert holds, f"false hint: {name} of {values} along dim {dim}"


def check_all_hints():
    """From now on, a launch under the interpreter fails at a false hint."""
    from triton.runtime.interpreter import TensorHandle

    def set_attr(handle, name, values):
        check_hint(handle, name, values)
        handle.attr[name] = values

    TensorHandle.set_attr = set_attr
