"""The values that the classifier's parameters may take, in scikit-learn's notation."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NoReturn

from sklearn.utils._param_validation import Hidden, Interval, StrOptions


class _Range(Interval):  # type: ignore[misc]
    """An interval that does not take True and False for numbers."""

    def is_satisfied_by(self, val: Any) -> bool:
        return not isinstance(val, bool) and super().is_satisfied_by(val)


#: `LogisticRegression`'s default for an argument that it is retiring.
_UNSET = Hidden(StrOptions({"deprecated"}))
_NEWTONS = {"newton-cg", "newton-cholesky", "newton-cd", "newton-cd-gram"}

CONSTRAINTS = {
    "C": [_Range(Real, 0, None, closed="right"), _UNSET],  # which includes inf
    "fit_intercept": ["boolean"],
    "class_weight": [None, StrOptions({"balanced"}), Mapping],
    "label_smoothing": [_Range(Real, 0, 1, closed="both")],
    "solver": [StrOptions({"lbfgs", "sgd", "auto", "sag", "saga", "liblinear", *_NEWTONS})],
    "tol": [_Range(Real, 0, None, closed="left")],
    "max_iter": [_Range(Integral, 1, None, closed="left")],
    "batch_size": [StrOptions({"auto"}), _Range(Integral, 1, None, closed="left")],
    "learning_rate": [StrOptions({"auto"}), _Range(Real, 0, None, closed="neither")],
    "warm_start": ["boolean"],
    "random_state": ["random_state"],
    "verbose": ["verbose"],
    "alpha": [_Range(Real, 0, None, closed="left")],
    "penalty": [None, StrOptions({"l2", "l1", "elasticnet"}), _UNSET],
    "l1_ratio": [None, _Range(Real, 0, 1, closed="both")],
    "dual": ["boolean", _UNSET],
    "intercept_scaling": [_Range(Real, 0, None, closed="neither"), _UNSET],
    "multi_class": [StrOptions({"auto", "multinomial", "ovr"}), _UNSET],
    "n_jobs": [None, Integral],
}


def inverse_strength(model: Any) -> float:
    """The C of the model's L2 penalty, which `alpha` or `penalty=None` may set instead."""
    C = 1.0 if model.C == "deprecated" else float(model.C)
    if C != 1 and model.alpha != 1:
        raise ValueError(f"C={C} and alpha={model.alpha} both set the penalty. Give only one.")
    return math.inf if model.penalty is None or model.alpha == 0 else C / float(model.alpha)


def refuse_other_objectives(model: Any, classes: int) -> None:
    """Refuse an argument with which `LogisticRegression` would solve another problem."""

    def refuse(name: str, reason: str, fix: str = "use LogisticRegression") -> NoReturn:
        raise ValueError(
            f"{type(model).__name__} does not take {name}={getattr(model, name)!r}, which "
            f"{reason}. Leave it out, or {fix}."
        )

    if model.penalty in ("l1", "elasticnet"):
        refuse("penalty", "adds an L1 penalty")
    if model.l1_ratio:
        refuse("l1_ratio", "adds an L1 penalty")
    if model.solver == "liblinear":
        refuse("solver", "penalises the intercept and fits each class against the rest")
    if model.dual and model.dual != "deprecated":
        refuse("dual", "is the dual of liblinear's problem")
    if model.multi_class == "ovr" and classes > 2:
        refuse("multi_class", "fits each class against the rest", "use OneVsRestClassifier")
    if model.multi_class == "multinomial" and classes == 2:
        refuse("multi_class", "halves the penalty for two classes", "replace it by doubling C")
