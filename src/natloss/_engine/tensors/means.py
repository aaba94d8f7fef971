"""Means in torch's operators, for the calls whose mean no one pass of a back end can finish."""

from __future__ import annotations

import math

from torch import Tensor, where


def denominator(weight: Tensor, share: Tensor) -> Tensor:
    """Σ weight·share over the rows, where a row's share is its Σ p·class_weight."""
    shares = weight * share
    return where(shares.isnan(), 0, shares).sum()  # a NaN would reach the other rows' gradients


def divide(total: Tensor, count: Tensor) -> Tensor:
    """A sum over its denominator. With nothing counted it is NaN, and has a gradient of 0."""
    return where(count == 0, math.nan, total / where(count == 0, 1, count))
