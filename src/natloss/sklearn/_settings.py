"""Checks the classifier's parameters, when a fit begins."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np


def _is_real(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def _is_word(value: Any, *words: str) -> bool:
    return isinstance(value, str) and value in words


_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "C": ("a number above 0, or inf for no penalty", lambda v: _is_real(v) and v > 0),
    "fit_intercept": ("True or False", _is_flag),
    "class_weight": (
        'None, "balanced" or a dict from classes to weights',
        lambda v: v is None or _is_word(v, "balanced") or isinstance(v, Mapping),
    ),
    "label_smoothing": ("a number from 0 to 1", lambda v: _is_real(v) and 0 <= v <= 1),
    "solver": ('"lbfgs" or "sgd"', lambda v: _is_word(v, "lbfgs", "sgd")),
    "tol": ("a finite number, at least 0", lambda v: _is_real(v) and 0 <= v < math.inf),
    "max_iter": ("an integer, at least 1", _is_count),
    "batch_size": (
        '"auto" or an integer, at least 1',
        lambda v: _is_word(v, "auto") or _is_count(v),
    ),
    "learning_rate": (
        '"auto" or a finite number above 0',
        lambda v: _is_word(v, "auto") or (_is_real(v) and 0 < v < math.inf),
    ),
    "warm_start": ("True or False", _is_flag),
    "random_state": (
        "None, an integer from 0 to 2**32 - 1, or a numpy.random.RandomState",
        lambda v: (
            v is None
            or isinstance(v, np.random.RandomState)
            or (isinstance(v, Integral) and 0 <= int(v) < 2**32)
        ),
    ),
    "verbose": (
        "an integer, at least 0, or a boolean",
        lambda v: _is_flag(v) or (isinstance(v, Integral) and int(v) >= 0),
    ),
}


class InvalidParameterError(ValueError, TypeError):
    """Of both kinds, like scikit-learn's private class of this name."""


def check(estimator: Any) -> None:
    for name, (wanted, is_valid) in _RULES.items():
        if not is_valid(value := getattr(estimator, name)):
            raise InvalidParameterError(
                f"The {name!r} parameter of {type(estimator).__name__} must be {wanted}. "
                f"Got {value!r:.60} instead."
            )
