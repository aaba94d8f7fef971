"""What the engine asks of a back end: one pass over a batch of rows, and some plain algebra.

A back end neither raises for bad data nor finishes a mean. It reports the first bad row, and sums
that can be added over blocks, so a loop over blocks of logits can call it as the engine does.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
#: A NumPy array or a torch tensor. A back end is given one sort throughout.
AnyArray: TypeAlias = Any
#: A float, or where reading one would wait on a device, a tensor of no axes.
Scalar: TypeAlias = Any
Shape = tuple[int, ...]
Side = Literal["p", "q"]
Reduction = Literal["none", "sum", "mean"]

#: As the target of a cross-entropy, "values" are taken as given: neither checked nor normalised.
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
    # Without q: only the denominator of a mean, which a gradient needs beforehand.
    "denominator",
    # Without q: the weight of each counted row, and 0 for the others.
    "counted",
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
#: These give a number for each class.
NORMALISERS = ("softmax", "log_softmax")
DIVERGENCES = ("kl_divergence", "js_divergence", "decompose", "binary_kl_divergence")

#: How many numbers a row has in `Job.row_totals`.
ROW_TOTALS = 6

#: The class count of labels that have no partner to take one from.
UNLIMITED_CLASSES = 2**62

#: How far the sum of a row of probabilities may be from 1. The excess lets 0.98 itself pass.
SUM_TOLERANCE = 0.020001


class Product(Protocol):
    def __call__(self, a: Array, b: Array, out: Array, *, add: bool) -> None:
        """Set `out` to a @ b, or add that to it."""


class Head(NamedTuple):
    """A last linear layer. The engine turns it into logits before a back end sees the job."""

    weight: AnyArray
    bias: AnyArray | None
    round_logits: bool


class Halves(NamedTuple):
    """A float32 matrix as its upper and lower rows. In half precision it fits in the upper."""

    upper: AnyArray
    lower: AnyArray


@dataclass(slots=True)
class Operand:
    """One argument. Its array has batch axes and then the classes, if it has any."""

    name: str
    kind: Kind
    #: With a head, the features.
    array: AnyArray
    temperature: float = 1.0
    softcap: float | None = None
    smoothing: float = 0.0
    ignore: Any = None
    #: The column of each label, where labels are not column numbers themselves.
    columns: Mapping[Hashable, int] | None = None
    head: Head | None = None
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
    """By the time that a back end sees it, every array has been broadcast to the batch."""

    measure: Measure
    p: Operand | None
    q: Operand | None
    batch: Shape
    #: None for element-wise measures.
    classes: int | None
    dtype: np.dtype[Any]
    sample_weight: AnyArray | None = None
    #: One for each class. Element-wise, the weight of class 1 in each element.
    class_weight: AnyArray | None = None
    z_loss: float = 0.0
    beta: float = 0.5
    #: Results are divided by this: the logarithm of their base.
    unit: float = 1.0
    reduction: Reduction = "none"
    #: A drop-in takes any class weights, as its original does, and its errors name its own options.
    is_drop_in: bool = False
    #: For the CPU, in place of `get_num_threads()`.
    threads: int | None = None
    #: For the CPU, in place of BLAS on blocks whose product all those threads share.
    product: Product | None = None

    #: Receives a softmax or a gradient, which is summed over any batch axis that has size 1 here.
    #: It may be the very array of the side that is differentiated.
    out: AnyArray | None = None
    #: Asks for `gradient_scale` times the gradient, by this side, of the weighted sum in nats.
    by: Side | None = None
    gradient_scale: Scalar = 1.0
    #: Each output's factor in that sum, by row. A row whose factors are all 0 is not counted.
    upstream: tuple[AnyArray, ...] = ()
    #: The mean in nats, for the gradient by a p that moves its denominator through class weights.
    baseline: Scalar = 0.0
    #: Contiguous float32s, `ROW_TOTALS` for each row, that start as NaN. A pass for the values may
    #: leave its sums over each row here, which spare the gradient by q a sweep.
    row_totals: AnyArray | None = None
    #: A GPU may give the gradient of a head's half-precision weight as `Halves`.
    splits_weight_gradient: bool = False

    @property
    def outputs(self) -> int:
        return outputs_of(self.measure, self.by)

    @property
    def logits_per_row(self) -> int:
        """Of a head. For an element-wise measure they are the batch's last axis."""
        return self.classes or self.batch[-1]

    def side(self, side: Side) -> Operand:
        operand = self.p if side == "p" else self.q
        assert operand is not None
        return operand


def outputs_of(measure: Measure, by: Side | None) -> int:
    """Of all gradients, only the one that training needs most brings its values along."""
    if by is None or (measure == "cross_entropy" and by == "q"):
        return OUTPUTS.get(measure, 1)
    return 0


@dataclass(slots=True)
class Result:
    #: Each output of the measure, weighted, by row. Empty under a reduction.
    rows: tuple[AnyArray, ...]
    #: The sum of each output under a reduction, in float64 where the device has it.
    sums: list[Scalar]
    denominator: Scalar
    #: The position in the flattened batch of the first row that breaks a rule. It voids the rest.
    #: Where finding that out would wait on a device, such rows are NaN instead.
    bad_row: int | None = None


class Schedule(NamedTuple):
    """How the loop over a head's blocks is to run."""

    most_rows: int
    #: So many threads each take their own blocks.
    workers: int = 1
    #: For a block's products and kernels. None leaves that to each library.
    threads_each: int | None = None


class Backend(Protocol):
    def run(self, job: Job) -> Result: ...

    def ratio(self, numerator: Scalar, denominator: Scalar, if_zero: float) -> Scalar: ...

    def empty_like(self, array: AnyArray, dtype: np.dtype[Any] | None) -> AnyArray:
        """In the same order of axes. None keeps the type."""


class Algebra(Protocol):
    """What the loop over a head's blocks needs, besides arithmetic operators and indexing."""

    def schedule(self, job: Job, rows: int, *, in_order: bool) -> Schedule:
        """`in_order` forbids working on two blocks at once."""

    def run_workers(self, job: Job, plan: Schedule, work: Callable[[int], None]) -> None:
        """Call `work` with each worker's number."""

    def zeros(self, shape: Shape, dtype: np.dtype[Any], like: AnyArray) -> AnyArray: ...

    def zeros_like(self, matrix: AnyArray, dtype: np.dtype[Any]) -> AnyArray:
        """Row-major or column-major, whichever suits the products that use the matrix."""

    def can_multiply(self, matrix: AnyArray, dtype: np.dtype[Any]) -> bool:
        """Whether it has that type, and strides that need no copy."""

    def converted(self, array: AnyArray, dtype: np.dtype[Any]) -> AnyArray:
        """With that type and contiguous rows. It may be the array itself."""

    def multiply(self, a: AnyArray, b: AnyArray, out: AnyArray, *, add: bool) -> None:
        """Set `out` to a @ b, or add that to it."""

    def round_as_product(self, logits: AnyArray, features: AnyArray, weight: AnyArray) -> None:
        """Round in place, if both factors have the same half-precision type."""

    def positions(self, count: int, like: AnyArray) -> AnyArray: ...

    def true_positions(self, mask: AnyArray) -> AnyArray | None:
        """None where the device cannot be waited on."""

    def zero_rows(self, block: AnyArray, keep: AnyArray) -> AnyArray: ...

    def add_rows(self, out: AnyArray, index: tuple[AnyArray, ...], rows: AnyArray) -> None:
        """`out[index] += rows`, for an index that may repeat."""

    def column_sums(self, block: AnyArray) -> AnyArray: ...
