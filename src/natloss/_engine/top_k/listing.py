"""Reads the rows of a `TopK`, of NumPy or torch, and finds what is wrong with them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from natloss._kernels.arrays import namespace
from natloss._kernels.protocol import SUM_TOLERANCE, UNLIMITED_CLASSES, AnyArray, Array


class Listing(NamedTuple):
    """The listed classes of some rows, in rising order, with -1 for each empty slot."""

    classes: AnyArray
    #: The log-probability of each, and last of any other class.
    logits: AnyArray
    is_bad: AnyArray


def read(packed: AnyArray, classes: int) -> Listing:
    """Read a matrix of the kind "top_k", whose partner has so many classes."""
    xp, k = namespace(packed), packed.shape[1] // 2
    order = xp.arange(len(packed), device=packed.device)[:, None], packed[:, k : 2 * k].argsort(1)
    logs, given = packed[:, :k][order], packed[:, k : 2 * k][order]
    is_listed = (given >= 0) & (given < classes)
    is_bad = (~is_listed & (given != -1)).any(1)
    is_bad = is_bad | ((given[:, 1:] == given[:, :-1]) & is_listed[:, 1:]).any(1)
    # What rounding leaves beside a list of all classes belongs to none.
    rest = xp.where(is_listed.sum(1) == classes, -math.inf, rest_of(packed))
    logits = xp.concatenate([xp.where(is_listed, logs, -math.inf), rest[:, None]], axis=1)
    is_bad = is_bad | (abs(xp.exp(logits).sum(1) - 1) > SUM_TOLERANCE)
    listed = xp.where(is_listed, given, -1)
    return Listing(listed.astype(np.int64) if xp is np else listed.long(), logits, is_bad)


def rest_of(packed: AnyArray) -> AnyArray:
    """Each row's rest, or if none was given, the logarithm of what its listed classes leave."""
    xp, k = namespace(packed), packed.shape[-1] // 2
    if packed.shape[-1] > 2 * k:
        return packed[..., -1]
    logs = xp.where(packed[..., k:] == -1, -math.inf, packed[..., :k])
    is_top = xp.arange(k, device=packed.device) == logs.argmax(-1)[..., None]
    left = -xp.expm1(xp.amax(logs, axis=-1)) - xp.where(is_top, 0, xp.exp(logs)).sum(-1)
    return xp.log(xp.where(left < 0, 0, left))


def explain(row: Array, classes: int, place: str, other: Array | None) -> str | None:
    """Word the error for a row that breaks a rule. `other` is that of a `TopK` before it."""
    k, listing = len(row) // 2, read(row[None], classes)
    given = np.sort(row[k : 2 * k]).astype(np.int64)
    if len(outside := given[(given < -1) | (given >= classes)]):
        span = "a class number" if classes == UNLIMITED_CLASSES else f"in 0..{classes - 1}"
        return f"index {outside[0]} in {place} is not {span}. Mark an empty slot with -1."
    if len(twice := given[1:][(np.diff(given) == 0) & (given[1:] >= 0)]):
        return f"{place} lists class {twice[0]} twice. Mark an empty slot with -1."
    if listing.is_bad[0]:
        return (
            f"the probabilities in {place} sum to {np.exp(listing.logits).sum():.6g}. Pass the "
            "log-probabilities of the whole distribution, or make the TopK with top_k."
        )
    if other is not None and len(alone := np.setxor1d(given, other[k : 2 * k].astype(np.int64))):
        return (
            f"class {alone[-1]} is listed by only one TopK, in {place}. Two of them must list the "
            "same classes: pass one side whole."
        )
    return None
