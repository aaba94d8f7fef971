"""Makes Triton's interpreter as inexact as a GPU may be, and stricter about addresses.

The interpreter works in NumPy: its `exp2` and division are correctly rounded, and it reads any
address. It keeps the subnormal float32s that NVIDIA's `exp2`, `abs`, `floor` and `log` flush to 0.
It also truncates to bfloat16, where a GPU rounds.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

_TINY = np.finfo(np.float32).smallest_normal


class Memory:
    """Counts loads. Once told a launch's tensors, it refuses any address outside them."""

    def __init__(self):
        self.spans, self.loaded = None, 0

    def allow(self, tensors):
        self.spans = []
        for tensor in tensors:
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            last = sum((size - 1) * step for size, step in steps) * tensor.itemsize
            self.spans.append((tensor.data_ptr(), tensor.data_ptr() + last))

    def check(self, pointers, mask):
        touched = pointers.data[mask.data]
        if touched.size and self.spans is not None:
            low, high = int(touched.min()), int(touched.max())
            assert any(first <= low and high <= last for first, last in self.spans), "out of bounds"
        return touched.size


def install(patch):
    """`patch` sets an attribute, as `setattr` does."""
    memory, builder = Memory(), InterpreterBuilder
    load, store, cast = builder.create_masked_load, builder.create_masked_store, builder.cast_impl

    def checked_load(self, pointers, mask, *rest):
        memory.loaded += memory.check(pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, values, mask, *rest):
        memory.check(pointers, mask)
        return store(self, pointers, values, mask, *rest)

    def rounding_cast(self, source, target):
        if source.dtype.scalar == tl.bfloat16:
            source = TensorHandle((source.data.astype("u4") << 16).view("f4"), tl.float32)
        if target.scalar == tl.bfloat16:
            rounded = torch.from_numpy(source.data.astype("f4")).bfloat16().view(torch.uint16)
            return TensorHandle(rounded.numpy(), tl.bfloat16)
        return cast(self, source, target)

    def exp2(self, x):
        power = _perturbed(np.exp2(x.data.astype("f8")), x.data.dtype, is_exact=x.data == 0)
        return TensorHandle(np.where(power < _TINY, 0, power), x.dtype.scalar)

    def fused_multiply_add(self, a, b, c):
        exact = a.data.astype("f8") * b.data + c.data
        return TensorHandle(exact.astype(c.data.dtype), c.dtype.scalar)

    def divide(self, a, b):
        quotient = a.data.astype("f8") / b.data
        return TensorHandle(_perturbed(quotient, a.data.dtype, b.data == 1), a.dtype.scalar)

    patch(builder, "create_masked_load", checked_load)
    patch(builder, "create_masked_store", checked_store)
    patch(builder, "cast_impl", rounding_cast)
    # Triton 3.7's interpreter rounds the product, and lets NaN win.
    patch(builder, "create_fma", fused_multiply_add)
    patch(builder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax))
    patch(builder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin))
    patch(builder, "create_exp2", exp2)
    patch(builder, "create_fdiv", divide)
    for name in ("create_fabs", "create_floor", "create_log"):
        patch(builder, name, _flushing(getattr(builder, name)))
    _speed_up(patch)
    return memory


def _flushing(operation):
    def flushed(self, x):
        if x.data.dtype == np.float32:
            x = TensorHandle(np.where(abs(x.data) < _TINY, 0, x.data), tl.float32)
        return operation(self, x)

    return flushed


def _perturbed(true, dtype, is_exact):
    """A float32 moves by up to 2 units in the last place, which its own bits choose."""
    rounded = true.astype(dtype)
    if dtype != np.float32:
        return rounded
    bits = rounded.view(np.int32)
    moved = (bits + (bits % 5 - 2)).view(np.float32)
    is_normal = np.isfinite(rounded) & np.isfinite(moved) & (abs(rounded) >= 2 * _TINY)
    return np.where(is_normal & ~is_exact, moved, rounded)


def _speed_up(patch):
    """Most of the interpreter's time goes on patching `tl` again for each call within a kernel."""
    patch_language = interpreter._patch_lang

    def patch_both(function):
        scopes = patch_language(function), patch_language(tl.standard.zeros.fn)
        if scopes[0] is not None:  # Triton 3.4 never undoes them
            scopes[0]._changes += scopes[1]._changes
        return scopes[0]

    patch(interpreter, "_patch_lang", patch_both)
    patch(InterpretedFunction, "__call__", lambda f, *a, **k: f.rewrite()(*a, **k))
