"""The values that the classifier's parameters may take, in scikit-learn's notation."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from sklearn.utils._param_validation import Interval, StrOptions


class _Range(Interval):  # type: ignore[misc]
    """An interval that does not take True and False for numbers."""

    def is_satisfied_by(self, val: Any) -> bool:
        return not isinstance(val, bool) and super().is_satisfied_by(val)


CONSTRAINTS = {
    "C": [_Range(Real, 0, None, closed="right")],  # which includes inf
    "fit_intercept": ["boolean"],
    "class_weight": [None, StrOptions({"balanced"}), Mapping],
    "label_smoothing": [_Range(Real, 0, 1, closed="both")],
    "solver": [StrOptions({"lbfgs", "sgd"})],
    "tol": [_Range(Real, 0, None, closed="left")],
    "max_iter": [_Range(Integral, 1, None, closed="left")],
    "batch_size": [StrOptions({"auto"}), _Range(Integral, 1, None, closed="left")],
    "learning_rate": [StrOptions({"auto"}), _Range(Real, 0, None, closed="neither")],
    "warm_start": ["boolean"],
    "random_state": ["random_state"],
    "verbose": ["verbose"],
}
