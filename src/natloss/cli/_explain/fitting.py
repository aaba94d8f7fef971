"""Fits one distribution by gradient descent on its logits."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

import natloss as nl
from natloss._kernels.protocol import Array

#: How many steps take the gradient as it is.
PLAIN_STEPS = 500
# A scaled step moves a logit by about 1, and the logarithms of floats span less than 750.
_MOST_STEPS = PLAIN_STEPS + 1000
_TOLERANCE = 1e-9
_MOST_FOLLOWED = 8


class Descent(NamedTuple):
    """A run of gradient descent. Row 0 of each history is the start."""

    p: Array
    #: The logits at the end.
    logits: Array
    losses: Array
    #: The likeliest outcomes, likeliest first. They are the columns of `q` and `gradients`.
    followed: Array
    q: Array
    gradients: Array


def descend(p: Array) -> Descent:
    """Minimise H(p, softmax(z)) from z = 0, until softmax(z) has nine digits of each p."""
    followed = np.argsort(-p, kind="stable")[:_MOST_FOLLOWED]
    allowed = _TOLERANCE * np.where(p > 0, p, 1)
    z, history = np.zeros(len(p)), []
    for step in range(_MOST_STEPS + 1):
        loss, gradient = nl.cross_entropy_and_grad(nl.Probs(p), nl.Logits(z))
        q = nl.softmax(z)
        history.append((loss, q[followed], gradient[followed]))
        # Below 1e-290, a gradient has no relative accuracy.
        if (abs(gradient) <= np.maximum(allowed, 1e-290)).all() or step == _MOST_STEPS:
            break
        # Plain steps would need about 1 / p of them for a rare outcome. A scaled step is no longer
        # than log(p / q), so the loss still falls.
        z -= gradient if step < PLAIN_STEPS else gradient / np.maximum(p, q).clip(1e-290)
    losses, q, gradients = map(np.array, zip(*history, strict=True))
    return Descent(p, z, losses, followed, q, gradients)
