"""What the engine asks of a back end: one measure of a batch of rows, and nothing else.

A back end neither raises for bad data nor finishes a mean. It reports the first bad row, and sums
that can be added over blocks, so a loop over blocks of logits can call it as the engine does.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

Kind = Literal["logits", "probs", "counts", "labels", "one_hot", "values"]
Measure = Literal[
    # One distribution, q. If there is a p, it holds labels or values.
    "entropy",
    "log_likelihood",
    "pmf",
    "summarize",
    "expectation",
    "logsumexp",
    "softmax",
    "log_softmax",
    # Two distributions.
    "cross_entropy",
    "kl_divergence",
    "js_divergence",
    "decompose",
    # Element-wise.
    "binary_cross_entropy",
    "binary_entropy",
    "binary_kl_divergence",
    "surprisal",
    # Only the denominator of a mean, which a gradient needs beforehand.
    "denominator",
    # A back end's own shortcut: q is a table, and the result its entry at each label.
    "lookup",
]

#: The number of floats that a measure gives for each row, where it is not one.
OUTPUTS: dict[Measure, int] = {
    "decompose": 3,
    "summarize": 3,  # and the top class
    "softmax": 0,
    "log_softmax": 0,
    "denominator": 0,
}

#: The class count of labels that have no partner to take one from.
UNLIMITED_CLASSES = 2**62

#: How far the sum of a row of probabilities may be from 1. The excess lets 0.98 itself pass.
SUM_TOLERANCE = 0.020001


@dataclass(slots=True)
class Operand:
    """One argument. Its array has the job's batch shape and then the classes, if it has any."""

    name: str
    kind: Kind
    array: Array
    temperature: float = 1.0
    softcap: float | None = None
    smoothing: float = 0.0
    ignore: Any = None
    #: The column of each label, where labels are not column numbers themselves.
    columns: Mapping[Hashable, int] | None = None
    #: The batch shape that the caller gave, if the array has been broadcast from it.
    given_batch: Shape | None = None

    @property
    def is_labels(self) -> bool:
        return self.kind in ("labels", "one_hot")

    @property
    def is_hard_labels(self) -> bool:
        return self.is_labels and not self.smoothing


@dataclass(slots=True)
class Job:
    measure: Measure
    p: Operand | None
    q: Operand | None
    batch: Shape
    #: None for element-wise measures.
    classes: int | None
    dtype: np.dtype[Any]
    #: Of the batch shape.
    sample_weight: Array | None = None
    #: One for each class. Element-wise, the weight of class 1, of the batch shape.
    class_weight: Array | None = None
    z_loss: float = 0.0
    beta: float = 0.5
    #: Results are divided by this: the logarithm of their base.
    unit: float = 1.0
    reduction: Literal["none", "sum", "mean"] = "none"
    #: Receives a softmax, or `gradient_scale` times the gradient by q of the weighted sum in nats.
    #: Where a batch axis has size 1 and the job's does not, the gradient is summed over it.
    out: Array | None = None
    gradient_scale: float = 1.0


@dataclass(slots=True)
class Result:
    #: Each output of the measure, weighted, by row. Empty under a reduction.
    rows: tuple[Array, ...]
    #: The sum of each output under a reduction, in float64.
    sums: list[float]
    denominator: float
    #: The position in the flattened batch of the first row that breaks a rule. It voids the rest.
    bad_row: int | None = None


class Backend(Protocol):
    def run(self, job: Job) -> Result: ...
