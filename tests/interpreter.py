"""What every test adds to Triton's interpreter: a check of the compiler hints, and caches that make it quicker.

The interpreter only notes ``tl.multiple_of``, ``tl.max_contiguous`` and ``tl.max_constancy``, so a false one would show
on a GPU alone, and only under the releases of Triton that act on it. Here each is checked against the numbers that the
kernel really computes. Masked elements count too.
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


def cache_types():
    """Much of the interpreter's time goes into building the same few types again. No result depends on this."""
    import triton.language as tl
    from triton.runtime import interpreter

    new_block, new_tensor, numpy_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, dtypes = {}, {}, {}

    def init_block(block, element_ty, shape):
        key = element_ty.name, *(getattr(size, "value", size) for size in getattr(shape, "values", shape))
        if key not in blocks:
            new_block(block, element_ty, shape)
            blocks[key] = dict(vars(block))
        vars(block).update(blocks[key])

    def init_tensor(tensor, handle, type):
        if type.name not in tensors:
            new_tensor(tensor, None, type)
            tensors[type.name] = dict(vars(tensor))
        vars(tensor).update(tensors[type.name], handle=handle)

    def cached_numpy_dtype(dtype):
        if dtype.name not in dtypes:
            dtypes[dtype.name] = numpy_dtype(dtype)
        return dtypes[dtype.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = init_block, init_tensor, cached_numpy_dtype


def cache_operand_checks():
    """Promote and broadcast the operands of a binary operation once for each pair of types.

    Later operands only get the types that the first ones got, and NumPy broadcasts their elements in the operation.
    """
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle, interpreter_semantic

    check, known = interpreter_semantic.binary_op_type_checking_impl, {}

    def kind(operand):
        return operand.type.name if type(operand) is tl.tensor else (type(operand), operand)

    def like(first, operand):
        if type(operand) is not tl.tensor:
            return first
        if operand.dtype.name != first.dtype.name:
            operand = interpreter_semantic.cast(operand, first.dtype)
        if operand.type.name == first.type.name:
            return operand
        return tl.tensor(TensorHandle(operand.handle.data, first.handle.dtype), first.type)

    def cached_check(lhs, rhs, *flags, **options):
        key = kind(lhs), kind(rhs), flags, *options.items()
        if (firsts := known.get(key)) is None:
            return known.setdefault(key, check(lhs, rhs, *flags, **options))
        return like(firsts[0], lhs), like(firsts[1], rhs)

    interpreter_semantic.binary_op_type_checking_impl = cached_check
