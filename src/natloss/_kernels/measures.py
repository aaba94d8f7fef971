"""The table of measures: what the engine and the back ends need to know about each.

Code asks this table, and does not branch on a measure's name. Only formulas go by the name.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

#: The first argument of a measure, or the second. A measure of one distribution has it as q.
Side = Literal["p", "q"]

Formula = TypeVar("Formula")


class Measure(NamedTuple):
    #: How many floats it gives for each row. With none, it gives one for each class.
    outputs: int = 1
    #: The sides that have a gradient.
    gradients: tuple[Side, ...] = ("q",)
    #: After its floats, it gives the likeliest class.
    gives_top_class: bool = False
    #: The pass for its gradient by q gives its values too.
    has_fused_gradient: bool = False
    #: A measure of rows, and a factor, whose gradient by q is this one's backward pass when the
    #: upstream gradient stands as p. Only a measure with no outputs has one.
    backward: tuple[str, float] | None = None
    #: The measure that it equals where p is labels without smoothing.
    on_hard_labels: str | None = None
    #: It subtracts logarithms that may be nearly equal, so unlike kinds need float64.
    is_divergence: bool = False
    #: It is cross-entropy less a term without q, so the gradient by q subtracts nothing.
    is_relative_entropy: bool = False
    #: Its terms have either sign, so their sum needs float64.
    cancels: bool = False
    #: A measure of each class, and a factor, whose entry at a label is this one's value.
    table: tuple[str, float] | None = None
    #: What each output is, among the quantities that shards of the classes can be joined into.
    #: If it is empty, the classes cannot be sharded.
    joined_as: tuple[str, ...] = ()


_BOTH: tuple[Side, ...] = ("p", "q")

MEASURES = {
    # One distribution, q. If there is a p, it holds labels or values.
    "entropy": Measure(joined_as=("q_entropy",)),
    "log_likelihood": Measure(table=("log_softmax", 1.0), joined_as=("log_prob",)),
    "pmf": Measure(table=("softmax", 1.0), joined_as=("prob",)),
    "summarize": Measure(3, gives_top_class=True, joined_as=("log_prob", "q_entropy", "logsumexp")),
    "expectation": Measure(1, _BOTH, cancels=True),
    "logsumexp": Measure(),
    "softmax": Measure(0, (), backward=("expectation", 1.0)),
    "log_softmax": Measure(0, (), backward=("cross_entropy", -1.0)),
    # Two distributions.
    "cross_entropy": Measure(
        1, _BOTH, has_fused_gradient=True, table=("log_softmax", -1.0), joined_as=("cross_entropy",)
    ),
    "kl_divergence": Measure(
        1,
        _BOTH,
        on_hard_labels="cross_entropy",
        is_divergence=True,
        is_relative_entropy=True,
        joined_as=("kl",),
    ),
    "js_divergence": Measure(1, _BOTH, is_divergence=True),
    "decompose": Measure(
        3,
        _BOTH,
        is_divergence=True,
        is_relative_entropy=True,
        joined_as=("cross_entropy", "p_entropy", "kl"),
    ),
    # Element-wise: a call to these has no classes.
    "binary_cross_entropy": Measure(1, _BOTH),
    "binary_entropy": Measure(),
    "binary_kl_divergence": Measure(
        1,
        _BOTH,
        on_hard_labels="binary_cross_entropy",
        is_divergence=True,
        is_relative_entropy=True,
    ),
    "surprisal": Measure(),
    # The engine's own, without q: only a mean's denominator; the weight of each counted row.
    "denominator": Measure(0, ()),
    "counted": Measure(1, ()),
    # The CPU's own: q is another measure's `table`.
    "lookup": Measure(1, ()),
}


class Formulas(dict[tuple[str, Side | None], Callable[..., Any]]):
    """A back end's formula for each measure's values, and for its gradient by each side."""

    def register(self, *measures: str, by: Side | None = None) -> Callable[[Formula], Formula]:
        """A decorator that lists a function as the formula of these measures."""

        def listed(formula: Formula) -> Formula:
            assert callable(formula)
            self.update({(measure, by): formula for measure in measures})
            return formula

        return listed
