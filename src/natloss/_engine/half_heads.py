"""Heads on a GPU whose features and weight have one half-precision type.

All three products take half-precision factors, as the matrix units need, and sum in float32.
"""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from natloss._engine.heads import Layer
from natloss._engine.rows import Index
from natloss._kernels.gpu import products
from natloss._kernels.protocol import Operand

# A float16 block's part of the weight gradient is scaled back this many elements at a time.
_SCALED_AT_ONCE = 2**25


def layer_type(operand: Operand) -> type[Layer]:
    assert operand.head is not None
    if not products.suit(operand.array, operand.head.weight):
        return Layer
    return _BFloat16Layer if operand.array.dtype == torch.bfloat16 else _Float16Layer


class _HalfLayer(Layer):
    def forward(self, features: Tensor) -> Tensor:
        self._features = features
        logits: Tensor = self._logits[: len(features)]
        if self._bias is not None:
            logits[...] = self._bias
        products.multiply(features, self._head.weight.T, logits, add=self._bias is not None)
        if self._head.round_logits and logits.dtype == torch.float32:
            self._algebra.round_as_product(logits, features, self._head.weight)
        return logits

    def _new_block(self, rows: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return products.empty_block(rows, len(self._head.weight), dtype, self._head.weight.device)

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        out = a.new_empty((len(a), b.shape[1]), dtype=torch.float32)
        products.multiply(a, b, out, add=False)
        return out


class _BFloat16Layer(_HalfLayer):
    """It has float32's range, so the row kernel writes the gradient in it directly."""

    def room_for_gradient(self, *, may_overwrite: bool) -> Tensor:
        logits: Tensor = self._logits
        if may_overwrite and logits.dtype == torch.bfloat16:
            return logits
        return super()._new_block(len(logits), torch.bfloat16)

    def backward(self, index: Index, gradient: Tensor) -> None:
        if self._features_gradient is not None:
            self._features_gradient.add(index, self._product(gradient, self._head.weight))
        if self._weight_gradient is not None:
            products.multiply(gradient.T, self._features, self._weight_gradient, add=True)
        if self._bias_gradient is not None:
            self._bias_gradient += gradient.sum(0, dtype=torch.float32)

    def _new_block(self, rows: int, dtype: torch.dtype = torch.float32) -> Tensor:
        bias = self._head.bias
        # A wider bias has to be added before the logits are rounded.
        is_rounded = self._head.round_logits and (bias is None or bias.dtype == torch.bfloat16)
        return super()._new_block(rows, torch.bfloat16 if is_rounded else dtype)


class _Float16Layer(_HalfLayer):
    """A mean's gradient would underflow in it, and no loss scale is known in the forward pass.

    So the gradient is written in float32, and each block is scaled to fit.
    """

    @cached_property
    def _narrowed(self) -> Tensor:
        return self._new_block(len(self._logits), torch.float16)

    def backward(self, index: Index, gradient: Tensor) -> None:
        narrowed, weight = self._narrowed[: len(gradient)], self._head.weight
        unit = products.narrow(gradient, narrowed)
        if self._features_gradient is not None:
            self._features_gradient.add(index, self._product(narrowed, weight).mul_(unit))
        if self._weight_gradient is not None:
            step = max(_SCALED_AT_ONCE // max(weight.shape[1], 1), 1)
            for start in range(0, len(weight), step):
                part = self._product(narrowed[:, start : start + step].T, self._features)
                self._weight_gradient[start : start + step].addcmul_(part, unit)
        if self._bias_gradient is not None:
            self._bias_gradient += gradient.sum(0)
