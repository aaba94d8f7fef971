"""What a call consists of, and what the engine asks of a back end.

A call is a `Spec`, which picks the code, and `Operands`, which that code runs on. A back end turns
a spec into a `Pass` over the rows. A pass neither raises for bad data nor finishes a mean. It
reports the first bad row, and sums that can be added, so it can be run on one block of a call.

What `torch.compile` traces is a method, as torch 2.8 cannot trace a named tuple's properties, its
slices or `_replace`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from natloss._kernels.measures import MEASURES, Measure, Side

Array = NDArray[Any]
#: A NumPy array or a torch tensor. A back end is given one sort throughout.
AnyArray: TypeAlias = Any
#: A float, or where reading one would wait on a device, a tensor of no axes.
Scalar: TypeAlias = Any
Shape = tuple[int, ...]
Reduction = Literal["none", "sum", "mean"]

#: How a side is written down. "values" are taken as given: neither checked nor normalised. A row
#: of "top_k" holds k log-probabilities, their k classes and perhaps the rest, in the widest float.
#: The engine turns it into logits, so no back end sees it.
Kind = Literal["logits", "probs", "counts", "labels", "smoothed", "one_hot", "values", "top_k"]
#: The kinds that hold one class for each row.
LABELS: tuple[Kind, ...] = ("labels", "smoothed", "one_hot")
#: Of those, the ones without smoothing, and the ones whose array has no class axis.
HARD_LABELS: tuple[Kind, ...] = ("labels", "one_hot")
CLASS_NUMBERS: tuple[Kind, ...] = ("labels", "smoothed")

SIDES: tuple[Side, ...] = ("p", "q")
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

#: How many numbers a row has in `Operands.row_totals`.
ROW_TOTALS = 6

#: The class count of labels that have no partner to take one from.
UNLIMITED_CLASSES = 2**62

#: How far the sum of a row of probabilities may be from 1. The excess lets 0.98 itself pass.
SUM_TOLERANCE = 0.020001


class Spec(NamedTuple):
    """All that picks a call's code or words its errors. It holds no size and no number."""

    measure: str
    p: Kind | None
    q: Kind | None
    #: Whether the working type is float64, and not float32.
    in_float64: bool
    reduction: Reduction = "none"
    #: The caller's names for the two sides.
    p_name: str = "p"
    q_name: str = "q"
    #: What to advise for a bad label, which stands for its `{}`, in place of wrapping it.
    label_advice: str = ""
    #: Class weights may be negative or infinite.
    allows_any_class_weight: bool = False
    #: A mean counts a smoothed row by its label's class weight alone.
    weighs_mean_by_label: bool = False
    #: For a pass: the side whose gradient it writes.
    by: Side | None = None

    @property
    def facts(self) -> Measure:
        """The measure's row in the table."""
        return MEASURES[self.measure]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The working type."""
        return FLOAT64 if self.in_float64 else FLOAT32

    @property
    def outputs(self) -> int:
        """How many floats the pass gives for each row. Most passes for a gradient give none."""
        gives_values = self.by is None or (self.by == "q" and self.facts.has_fused_gradient)
        return self.facts.outputs if gives_values else 0

    def summed(self) -> Spec:
        """The same with a sum as its reduction."""
        fields: list[Any] = [*self]
        fields[4] = "sum"
        return Spec(*fields)

    def kind(self, side: Side) -> Kind | None:
        return self.p if side == "p" else self.q

    def name(self, side: Side) -> str:
        return self.p_name if side == "p" else self.q_name


class Options(NamedTuple):
    """A call's numbers. They may change with every call, and no code depends on them."""

    p_temperature: float = 1.0
    p_softcap: float | None = None
    q_temperature: float = 1.0
    q_softcap: float | None = None
    smoothing: float = 0.0
    ignore: Any = None
    z_loss: float = 0.0
    beta: float = 0.5
    #: Results are divided by this: the logarithm of their base.
    unit: float = 1.0
    #: Whether a head's logits are rounded to the half-precision type of its factors.
    p_rounds: bool = False
    q_rounds: bool = False
    #: The column of each label, where labels are not column numbers themselves.
    columns: Mapping[Hashable, int] | None = None

    def temperature(self, side: Side) -> float:
        return self.p_temperature if side == "p" else self.q_temperature

    def softcap(self, side: Side) -> float | None:
        return self.p_softcap if side == "p" else self.q_softcap

    def transforms(self, side: Side) -> bool:
        """Whether that side's logits have a temperature or a cap."""
        return self.temperature(side) != 1 or self.softcap(side) is not None


class Head(NamedTuple):
    """A last linear layer. Pickled wrappers name this class, in this module."""

    weight: AnyArray
    bias: AnyArray | None
    round_logits: bool


class Product(Protocol):
    def __call__(self, a: Array, b: Array, out: Array, *, add: bool) -> None:
        """Set `out` to a @ b, or add that to it."""


#: The names of a call's arrays, in the order of `Operands`, and of those that can have a gradient.
DIFFERENTIABLE = ("p", "q", "p_weight", "p_bias", "q_weight", "q_bias")
ARRAYS = (*DIFFERENTIABLE, "sample_weight", "class_weight")


class Operands(NamedTuple):
    """A call's sizes, numbers and arrays. A pass gets them broadcast, and without heads."""

    batch: Shape
    #: None for an element-wise measure.
    classes: int | None
    options: Options
    #: Each has batch axes and then any classes. With a head, it holds the features.
    p: AnyArray = None
    q: AnyArray = None
    p_weight: AnyArray = None
    p_bias: AnyArray = None
    q_weight: AnyArray = None
    q_bias: AnyArray = None
    sample_weight: AnyArray = None
    #: One for each class. Element-wise, the weight of class 1 in each element.
    class_weight: AnyArray = None
    #: Contiguous float32s, `ROW_TOTALS` for each row, that start as NaN. A pass for the values may
    #: leave its sums over each row here, which spare the gradient by q a sweep.
    row_totals: AnyArray = None
    #: For the CPU, in place of `get_num_threads()`.
    threads: int | None = None
    #: For the CPU, in place of BLAS on blocks whose product all those threads share.
    product: Product | None = None

    def arrays(self) -> tuple[AnyArray, ...]:
        """In the order of `ARRAYS`."""
        return (*self,)[3:11]

    def with_arrays(self, arrays: Iterable[AnyArray]) -> Operands:
        """The same sizes and numbers, with these as the fields from `p` on."""
        return Operands(self.batch, self.classes, self.options, *arrays)

    def array(self, name: str) -> AnyArray:
        return getattr(self, name)

    def scores(self) -> AnyArray:
        """The array of q, or without one, of p."""
        return self.p if self.q is None else self.q

    def has_head(self) -> bool:
        return self.p_weight is not None or self.q_weight is not None

    def head(self, side: Side) -> Head | None:
        if side == "p" and self.p_weight is not None:
            return Head(self.p_weight, self.p_bias, self.options.p_rounds)
        if side == "q" and self.q_weight is not None:
            return Head(self.q_weight, self.q_bias, self.options.q_rounds)
        return None

    @property
    def logits_per_row(self) -> int:
        """How many logits a head makes from one row. Element-wise, they are the last batch axis."""
        return self.classes or self.batch[-1]


class Upstream(NamedTuple):
    """What multiplies the gradient of a measure's weighted sum in nats."""

    scale: Scalar = 1.0
    #: A further factor for each output, by row. A row whose factors are all 0 is not counted.
    rows: tuple[AnyArray, ...] = ()
    #: The mean in nats, for the gradient by a p that moves its denominator through class weights.
    baseline: Scalar = 0.0


NO_UPSTREAM = Upstream()


class Result(NamedTuple):
    #: Each output of the measure, weighted, by row. Empty under a reduction.
    rows: tuple[AnyArray, ...]
    #: The sum of each output under a reduction, in float64 where the device has it.
    sums: list[Scalar]
    denominator: Scalar
    #: The position in the flattened batch of the first row that breaks a rule. It voids the rest.
    #: Where finding that out would wait on a device, such rows are NaN instead.
    bad_row: int | None = None


class Pass(Protocol):
    def __call__(
        self, operands: Operands, out: AnyArray = None, upstream: Upstream = NO_UPSTREAM, /
    ) -> Result:
        """Run over the rows once.

        `out` receives a softmax, or the gradient that the spec asks for, which is summed over any
        batch axis that has size 1 in `out`. It may be the very array that is differentiated.
        """


class Unlisted(Protocol):
    """Kernels for a matrix of logits beside a `TopK`, whose contiguous `classes` rise in each row.

    A row of `table` has a float64 for each of the k classes, where -1 is an empty slot. Then come
    `top`, the largest unlisted logit or else 0, and one more. The mass of an unlisted class is
    exp((logit - top) / temperature).
    """

    def gather(
        self,
        logits: AnyArray,
        classes: AnyArray,
        table: AnyArray,
        temperature: float,
        rows: AnyArray,
        in_float64: bool,
    ) -> None:
        """Fill the table's marked rows: the listed logits, `top`, and the sum of those masses."""

    def scatter(
        self,
        logits: AnyArray,
        classes: AnyArray,
        table: AnyArray,
        temperature: float,
        out: AnyArray,
    ) -> None:
        """Write the table's entry to each listed class, and to another its mass times the last."""


class Backend(Protocol):
    def plan(self, spec: Spec) -> Pass: ...

    def unlisted_kernels(
        self, matrices: Sequence[AnyArray], temperature: float, thread_count: int | None
    ) -> Unlisted | None:
        """Its kernels for these logits, and any array for their gradient, if it has some."""

    def ratio(self, numerator: Scalar, denominator: Scalar, if_zero: float) -> Scalar: ...

    def empty_like(self, array: AnyArray, dtype: np.dtype[Any] | None) -> AnyArray:
        """An array of its shape and order of axes. None keeps its type."""


class Schedule(NamedTuple):
    """How the loop over a head's blocks is to run."""

    most_rows: int
    #: So many threads each take their own blocks.
    workers: int = 1
    #: The threads for one block's products and kernels.
    threads_each: int = 1


class Algebra(Protocol):
    """What the loop over a head's blocks needs, besides arithmetic operators and indexing."""

    def schedule(
        self, operands: Operands, dtype: np.dtype[Any], rows: int, *, in_order: bool
    ) -> Schedule:
        """Choose blocks and threads for so many rows. `in_order` forbids two blocks at once."""

    def run_workers(
        self, operands: Operands, schedule: Schedule, work: Callable[[int], None]
    ) -> None:
        """Call `work` with each worker's number."""

    def zeros(self, shape: Shape, dtype: np.dtype[Any], like: AnyArray) -> AnyArray: ...

    def zeros_like(self, matrix: AnyArray, dtype: np.dtype[Any]) -> AnyArray:
        """Zeros of its shape, row-major or column-major as suits the products that use it."""

    def can_multiply(self, matrix: AnyArray, dtype: np.dtype[Any]) -> bool:
        """Whether the matrix has that type, and strides that a product takes without a copy."""

    def converted(self, array: AnyArray, dtype: np.dtype[Any]) -> AnyArray:
        """The array in that type and with contiguous rows, copied only if it must be."""

    def multiply(self, a: AnyArray, b: AnyArray, out: AnyArray, *, add: bool) -> None:
        """Set `out` to a @ b, or add that to it."""

    def round_as_product(self, logits: AnyArray, features: AnyArray, weight: AnyArray) -> None:
        """Round the logits in place, if both factors have the same half-precision type."""

    def positions(self, count: int, like: AnyArray) -> AnyArray: ...

    def true_positions(self, mask: AnyArray) -> AnyArray | None:
        """The positions at which a mask is true, or None if the device cannot be waited on."""

    def zero_rows(self, block: AnyArray, keep: AnyArray) -> AnyArray: ...

    def add_rows(self, out: AnyArray, index: tuple[AnyArray, ...], rows: AnyArray) -> None:
        """`out[index] += rows`, for an index that may repeat."""

    def column_sums(self, block: AnyArray) -> AnyArray: ...
