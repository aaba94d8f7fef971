"""Heads whose features and weight have one half-precision type, which the device multiplies.

All three products take half-precision factors, as the matrix units need, and sum in float32.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from natloss._engine.linear import cpu_products
from natloss._engine.linear.layers import Layer
from natloss._engine.rows import Index
from natloss._kernels import arrays
from natloss._kernels.gpu import products
from natloss._kernels.portable import algebra as portable_algebra
from natloss._kernels.protocol import Algebra, AnyArray, Head

# A float16 block's part of the weight gradient is scaled back this many elements at a time.
_SCALED_AT_ONCE = 2**25
# Products of twice this many rows still take only as long as reading the weight and its gradient.
_FEW_ROWS = 64


def layer_type(features: AnyArray, weight: AnyArray) -> type[Layer]:
    """The layer that suits a head's types and device. NumPy's arrays stand for CPU tensors."""
    if not isinstance(features, Tensor):
        return _CpuLayer if cpu_products.suits_bfloat16(features, weight) else Layer
    if not products.suit(features, weight):
        return Layer
    return _BFloat16Layer if features.dtype == torch.bfloat16 else _Float16Layer


class _HalfLayer(Layer):
    """The weight's gradient is not cleared first: the first product sets it, and later ones add."""

    _has_weight_gradient = False

    def forward(self, features: Tensor) -> Tensor:
        self._features = features
        logits: Tensor = self._logits[: len(features)]
        if self._bias is not None:
            logits[...] = self._bias
        self._multiply(features, self._head.weight.T, logits, add=self._bias is not None)
        if self._head.round_logits and logits.dtype == torch.float32:
            self._algebra.round_as_product(logits, features, self._head.weight)
        return logits

    def finish(self) -> None:
        if not self._has_weight_gradient:  # no row counted
            for _, part in self._weight_gradient_parts():
                part.zero_()

    def _new_weight_gradient(self, in_halves: bool) -> dict[str, Tensor]:
        """Room for it. In halves, the upper rows' memory can later hold all of it when cast."""
        weight = self._head.weight
        classes, width = weight.shape
        upper = min(products.aligned(-(-classes // 2)), classes) if in_halves else classes
        sizes = {"weight": upper} | ({"weight_lower": classes - upper} if upper < classes else {})
        return {
            name: weight.new_empty((n, width), dtype=torch.float32) for name, n in sizes.items()
        }

    def _weight_gradient_parts(self) -> Iterator[tuple[slice, Tensor]]:
        """Each tensor that holds the weight's gradient, after the classes that it is for."""
        if (upper := self.gradients.get("weight")) is not None:
            yield slice(len(upper)), upper
            if (lower := self.gradients.get("weight_lower")) is not None:
                yield slice(len(upper), None), lower

    def _new_block(self, rows: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return products.empty_block(rows, len(self._head.weight), dtype, self._head.weight.device)

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        out = a.new_empty((len(a), b.shape[1]), dtype=torch.float32)
        self._multiply(a, b, out, add=False)
        return out

    def _multiply(self, a: Tensor, b: Tensor, out: Tensor, *, add: bool) -> None:
        products.multiply(a, b, out, add=add)


class _BFloat16Layer(_HalfLayer):
    """A layer in bfloat16, which has float32's range, so the row kernel writes the gradient in it.

    Adding to the weight's gradient costs a pass over it. So float32 logits come in half-size
    blocks, and the gradients of two blocks, which take the memory of one, share their products.
    """

    #: The index and the features of each block whose gradient has yet to be passed on.
    _waiting: tuple[tuple[Index, Tensor], ...] = ()

    @staticmethod
    def block_rows(head: Head, most_rows: int) -> int:
        rows = 1 << (most_rows.bit_length() - 1)  # fills the tiles of a product
        return rows if _has_bfloat16_logits(head) else max(rows // 2, 1)

    def reserve_gradient(self, *, may_overwrite: bool) -> None:
        self._gradient, is_narrow = self._logits, _has_bfloat16_logits(self._head)
        if not (may_overwrite and is_narrow):
            rows = len(self._logits) * (1 if is_narrow else 2)
            self._gradient = super()._new_block(rows, torch.bfloat16)

    def room_for_gradient(self, rows: int) -> AnyArray:
        return self._for_loop(self._gradient[self._waiting_rows : self._waiting_rows + rows])

    def backward(self, index: Index, gradient: Tensor) -> None:
        self._waiting += ((index, self._features),)
        if self._waiting_rows + len(self._logits) > len(self._gradient):
            self._pass_on()

    def finish(self) -> None:
        if self._waiting:
            self._pass_on()
        super().finish()

    @property
    def _waiting_rows(self) -> int:
        return sum(len(features) for _, features in self._waiting)

    def _pass_on(self) -> None:
        """Make the two backward products of the blocks that wait for them."""
        gradient = self._gradient[: self._waiting_rows]
        indices, blocks = zip(*self._waiting, strict=True)
        if self._features_gradient is not None:
            by_block = self._product(gradient, self._head.weight).split([*map(len, blocks)])
            for index, rows in zip(indices, by_block, strict=True):
                self._features_gradient.add(index, self._for_loop(rows))
        features = torch.cat(blocks)
        for classes, part in self._weight_gradient_parts():
            self._multiply(gradient[:, classes].T, features, part, add=self._has_weight_gradient)
        if "bias" in self.gradients:
            self.gradients["bias"] += gradient.sum(0, dtype=torch.float32)
        self._waiting, self._has_weight_gradient = (), True

    def _new_block(self, rows: int, dtype: torch.dtype = torch.float32) -> Tensor:
        is_narrow = _has_bfloat16_logits(self._head)
        return super()._new_block(rows, torch.bfloat16 if is_narrow else dtype)

    def _for_loop(self, tensor: Tensor) -> AnyArray:
        """One of the layer's tensors, as the sort of array that the loop works on."""
        return tensor


class _CpuLayer(_BFloat16Layer):
    """The same on the CPU, where the loop and the row kernels work on NumPy's views of tensors."""

    def __init__(self, algebra: Algebra, head: Head, *others: Any) -> None:
        weight, bias = (None if part is None else arrays.from_numpy(part) for part in head[:2])
        super().__init__(portable_algebra, Head(weight, bias, head.round_logits), *others)

    def forward(self, features: AnyArray) -> AnyArray:
        return self._for_loop(super().forward(arrays.from_numpy(features)))

    def _multiply(self, a: Tensor, b: Tensor, out: Tensor, *, add: bool) -> None:
        cpu_products.multiply_bfloat16(a, b, out, add=add)

    def _for_loop(self, tensor: Tensor) -> AnyArray:
        return arrays.writable(arrays.view_of(tensor))


def _has_bfloat16_logits(head: Head) -> bool:
    # A wider bias has to be added before the logits are rounded.
    return head.round_logits and (head.bias is None or arrays.type_of(head.bias) == "bfloat16")


class _Float16Layer(_HalfLayer):
    """A layer in float16, where a mean's gradient would underflow before a loss scale reached it.

    So the gradient is written in float32, and each block is scaled to fit. In a block of few rows,
    what that rounding loses joins the products as further rows, so only their results are rounded.
    """

    @cached_property
    def _narrowed(self) -> Tensor:
        rows = len(self._logits)
        return self._new_block(max(rows, 2 * min(rows, _FEW_ROWS)), torch.float16)

    def backward(self, index: Index, gradient: Tensor) -> None:
        weight, terms = self._head.weight, 2 if len(gradient) <= _FEW_ROWS else 1
        narrowed = self._narrowed[: terms * len(gradient)]
        unit = products.narrow(gradient, narrowed)
        if self._features_gradient is not None:
            by_term = self._product(narrowed, weight).unflatten(0, (terms, len(gradient)))
            self._features_gradient.add(index, by_term.sum(0).mul_(unit))
        features = self._features.repeat(terms, 1)
        step = products.aligned(_SCALED_AT_ONCE // max(weight.shape[1], 1) or 1)
        for classes, part in self._weight_gradient_parts():
            pieces = zip(narrowed[:, classes].split(step, 1), part.split(step), strict=True)
            for columns, total in pieces:
                if self._has_weight_gradient:
                    total.addcmul_(self._product(columns.T, features), unit)
                else:
                    torch.mul(self._product(columns.T, features), unit, out=total)
        if "bias" in self.gradients:
            self.gradients["bias"] += gradient.sum(0)
        self._has_weight_gradient = True
