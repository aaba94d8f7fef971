"""The estimator: scikit-learn's conventions around the solvers."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from natloss._distributions import Counts, Probs, axis_names
from natloss._engine import listed
from natloss._kernels import blas_threads
from natloss._kernels.protocol import Array
from natloss._measures.arrays import log_softmax, softmax
from natloss._reporting.progress import progress_bar
from natloss.sklearn import _labels, _lbfgs, _prediction, _settings, _sgd
from natloss.sklearn._features import read_features
from natloss.sklearn._moments import Moments, moments_of
from natloss.sklearn._objective import Objective
from natloss.sklearn._progress import Progress
from natloss.sklearn._targets import is_soft, read_targets


class SoftmaxClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Multinomial logistic regression, with `LogisticRegression`'s objective and attributes.

    It minimises (Σ weight · cross-entropy + ‖coef‖² / 2C) / Σ weight.

    Args:
        C: The inverse strength of the L2 penalty. `inf` gives plain maximum likelihood.
        fit_intercept: Whether each class has an intercept, which is not penalised.
        class_weight: None, "balanced", or a dict. It multiplies the weight of each class's rows.
        label_smoothing: The share of each target, from 0 to 1, that is spread over all classes.
        solver: "lbfgs", or "sgd" for shuffled minibatches. `LogisticRegression`'s other solvers
            run as L-BFGS, but "liblinear", whose objective differs, is refused.
        tol: L-BFGS stops once no entry of the gradient exceeds this, and the objective has stopped
            falling by more than this share. SGD uses the second test alone.
        max_iter: The most iterations of L-BFGS, or epochs of SGD.
        batch_size: The most rows in a step of SGD, or "auto".
        learning_rate: SGD's step. "auto" takes it from the scale of the features.
        warm_start: Whether `fit` starts from the last fit's coefficients.
        random_state: Seeds SGD's shuffling.
        verbose: Whether `fit` shows a progress bar, on standard error.
        alpha: 1 / C, as another way to give the penalty's strength.
        penalty: "l2", or None for no penalty.
        l1_ratio, dual, intercept_scaling, multi_class, n_jobs: Taken so that code written for
            `LogisticRegression` runs. A value that would change the objective is refused.

    Attributes:
        classes_: The labels, sorted; for soft targets, 0 to K - 1.
        coef_: Of shape (classes, features), or (1, features) for two classes.
        intercept_: Of shape (classes,), or (1,) for two classes.
        n_iter_: Of shape (1,): the number of iterations or epochs.
        loss_curve_: A list of the objective after each of them.
        n_features_in_: The number of features.
        feature_names_in_: Their names, if they came in a data frame that names them with strings.

    Data:
        Features may be dense, sparse, a frame or a memory-mapped file. float32 stays float32, and
        arrays and CSR matrices of floats are not copied. Labels may be of any hashable type.
        Arguments whose indexes or columns have the same names in another order are refused.

        Soft targets are `Probs` or `Counts`. Cross-validation does not stratify them, so shuffle
        sorted rows. Tools that read the targets themselves need labels: `CalibratedClassifierCV`,
        `RFE`, scikit-learn's own scorers, and `cross_val_predict` for any method but `predict`.

    L-BFGS:
        It runs in variables in which the objective is about equally curved in every direction, so
        features need no scaling for its sake. Their units still matter to the penalty. A test of
        the gradient alone, as scikit-learn's, would stop too soon on small features. In float32,
        a fit that rounding stops within √epsilon of the minimum ends without a warning. It holds
        20 to 40 float64 copies of the coefficients, so for many millions of them use SGD.

        With `C=np.inf`, collinear features have many minima and separable classes have none, so
        the coefficients may differ from scikit-learn's.

    SGD:
        It halves its step after three epochs without progress, stops at the sixth halving, and
        keeps the best epoch. The automatic step comes with momentum. It can end well above the
        minimum, without a warning, if the classes are almost separable and the penalty is light,
        or if over 256 features are nearly collinear. A given step makes it the textbook method,
        which raises `ValueError` if it diverges.

    Threads:
        A fit uses `get_num_threads()` threads, and meanwhile sets BLAS's count for the whole
        process. Fits with the same count give the same bits.

    >>> model = SoftmaxClassifier().fit([[0.0], [1.0], [4.0], [5.0]], ["no", "no", "yes", "yes"])
    >>> print(model.predict([[0.5], [4.5]]), model.predict_proba([[2.5]]).round(3))
    ['no' 'yes'] [[0.5 0.5]]
    """

    _parameter_constraints = _settings.CONSTRAINTS

    classes_: Array
    coef_: Array
    intercept_: Array
    n_iter_: Array
    loss_curve_: list[float]
    #: What `partial_fit` goes on from. Pickles hold it, so its keys are a stored format.
    _stream: dict[str, Any]
    #: The names of the columns of the soft targets that it was fitted to, if they had any.
    _target_names: list[Any] | None = None
    #: The names of the features, if they had some that `feature_names_in_` does not take.
    _feature_names: list[Any] | None = None
    # Older pickles lack these parameters.
    alpha: float = 1.0
    penalty: str | None = "l2"
    l1_ratio: float | None = 0.0
    dual: bool = False
    intercept_scaling: float = 1
    multi_class: str = "auto"
    n_jobs: int | None = None

    def __init__(
        self,
        *,
        C: float = 1.0,
        fit_intercept: bool = True,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        label_smoothing: float = 0.0,
        solver: str = "lbfgs",
        tol: float = 1e-4,
        max_iter: int = 1000,
        batch_size: int | Literal["auto"] = "auto",
        learning_rate: float | Literal["auto"] = "auto",
        warm_start: bool = False,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
        alpha: float = 1.0,
        penalty: str | None = "l2",
        l1_ratio: float | None = 0.0,
        dual: bool = False,
        intercept_scaling: float = 1,
        multi_class: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.C = C
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.label_smoothing = label_smoothing
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.warm_start = warm_start
        self.random_state = random_state
        self.verbose = verbose
        self.alpha = alpha
        self.penalty = penalty
        self.l1_ratio = l1_ratio
        self.dual = dual
        self.intercept_scaling = intercept_scaling
        self.multi_class = multi_class
        self.n_jobs = n_jobs

    def fit(
        self, X: Any, y: ArrayLike | Probs | Counts, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit to labels or soft targets. A row of `Counts` weighs as much as its total.

        A fit that fails or is interrupted leaves the model as it was.
        """
        with self._fitting():
            is_warm = self.warm_start and hasattr(self, "coef_")
            objective = self._objective(X, y, sample_weight, reset=not is_warm)
            classes = objective.targets.classes
            if is_warm and len(classes) != len(self.classes_):
                raise ValueError(
                    f"y has {len(classes)} classes, but the last fit had "
                    f"{len(self.classes_)}. Set warm_start=False to start afresh."
                )
            self._target_names = None
            if is_soft(y):
                _labels.check_columns(y, "y", classes, "model.classes_")
                self._target_names = axis_names.column_names(y)
            start = self._parameters() if is_warm else objective.first_guess()
            solver = "sgd" if self.solver == "sgd" else "lbfgs"
            with progress_bar(solver, shown=bool(self.verbose)) as show:
                progress = Progress(float(self.tol), int(self.max_iter), show)
                if solver == "sgd":
                    parameters, advice = self._descent(objective).solve(start, progress)
                else:
                    parameters, advice = _lbfgs.solve(objective, start, progress)
            self._store(objective, parameters, progress.curve)
        if advice:
            message = f"{solver} failed to converge after {self.n_iter_[0]} iteration(s)."
            warnings.warn(f"{message} {advice}.", ConvergenceWarning, stacklevel=2)
        return self

    def partial_fit(
        self,
        X: Any,
        y: ArrayLike | Probs | Counts,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Run one epoch of SGD on these rows, whatever `solver` is.

        The first call needs every class in `classes`, unless the targets are soft. The penalty is
        that of a fit to all rows seen so far. A call that fails leaves the model as it was.

        For n passes over the same rows, divide `C` by n. Give chunks in random order, and clip wild
        values first: each feature is scaled by all its values so far, so one can freeze it.
        """
        with self._fitting():
            if isinstance(self.class_weight, str):
                raise ValueError(
                    "class_weight 'balanced' is not supported for partial_fit, which sees only "
                    "part of y. Pass a dict, made by "
                    "sklearn.utils.class_weight.compute_class_weight from a sample."
                )
            is_first, stream = not hasattr(self, "coef_"), getattr(self, "_stream", {})
            known = self._classes_of_stream(classes, y)
            seen = Moments(*(stream[key] for key in Moments._fields)) if stream else None
            objective = self._objective(X, y, sample_weight, is_first, known, seen)
            if is_soft(y):
                if is_first:
                    _labels.check_columns(y, "y", objective.targets.classes, "sorted(classes)")
                _labels.check_fitted_columns(self, y, "y")
                self._target_names = self._target_names or axis_names.column_names(y)
            descent = self._descent(objective, stream.get("velocity"))
            start = np.zeros(objective.shape) if is_first else self._parameters()
            parameters, value = descent.continue_stream(start)
            curve = [*getattr(self, "loss_curve_", []), value]
            self._store(objective, parameters, curve, descent.velocity)
        return self

    def decision_function(self, X: Any) -> Array:
        """The logits, of shape (rows, classes); for two classes, the second's log-odds."""
        logits = self._map_logits(np.asarray, X)
        return logits[:, 0] if len(self.coef_) == 1 else logits

    def predict(self, X: Any) -> Array:
        """The likeliest class of each row, the first on a tie."""
        columns = self._map_logits(_prediction.top_columns, X)
        labels: Array = self.classes_[columns]
        return labels

    def predict_proba(self, X: Any) -> Array:
        """The probabilities, of shape (rows, classes), in the order of `classes_`."""
        return self._map_logits(lambda z: softmax(_prediction.for_each_class(z)), X)

    def predict_log_proba(self, X: Any) -> Array:
        """The log-probabilities, which stay exact where a probability rounds to 0 or 1."""
        return self._map_logits(lambda z: log_softmax(_prediction.for_each_class(z)), X)

    def score(
        self, X: Any, y: ArrayLike | Probs | Counts, sample_weight: ArrayLike | None = None
    ) -> float:
        """The accuracy. For soft targets, the share of their weight on the predicted classes."""
        columns = self._map_logits(_prediction.top_columns, X)
        axis_names.check_rows(X=X, y=y, sample_weight=sample_weight)
        if is_soft(y):
            _labels.check_fitted_columns(self, y, "y")
        return _prediction.accuracy(columns, self.classes_, y, sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        """Check the parameters, and restore the attributes if the fit inside raises."""
        self._validate_params()
        before = dict(vars(self))  # a fit replaces attributes, and changes none in place
        try:
            # After the solvers' small products, BLAS's threads would spin on the workers' cores.
            with blas_threads.limited_to(1):
                yield
        except BaseException:
            self.__dict__ = before
            raise

    def _map_logits(self, function: Callable[[Array], Any], X: Any) -> Array:
        check_is_fitted(self)
        features = read_features(self, X, reset=False, check_finite=True)
        return _prediction.map_logits(function, features, self.coef_, self.intercept_)

    def _classes_of_stream(self, classes: Any, y: Any) -> Array | None:
        """The classes for `partial_fit`, or None if soft targets are to give their number."""
        known = self.classes_ if hasattr(self, "coef_") else None
        if classes is None:
            if known is None and not is_soft(y):
                raise ValueError("classes must be passed on the first call to partial_fit.")
            return known
        given, _ = _labels.unique(_labels.as_labels(classes, "classes"), "classes")
        if known is not None and _labels.as_list(given) != _labels.as_list(known):
            raise ValueError(
                f"classes={listed(_labels.as_list(given))} is not the same as on the last "
                f"call, {listed(_labels.as_list(known))}. To change them, start afresh."
            )
        return given if known is None else known

    def _objective(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        reset: bool,
        classes: Array | None = None,
        seen: Moments | None = None,
    ) -> Objective:
        """Check the data, and make what a fit minimises. `seen` is of a stream's earlier rows."""
        axis_names.check_rows(X=X, y=y, sample_weight=sample_weight)
        features = read_features(self, X, reset=reset)
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        targets = read_targets(features, y, sample_weight, self.class_weight, classes)
        if not targets.totals.any():
            raise ValueError("class_weight leaves every row with a weight of zero.")
        _settings.refuse_other_objectives(self, len(targets.classes))
        moments = moments_of(features, targets.weight)
        moments = moments if seen is None else seen.joined(moments)
        C, smoothing = _settings.inverse_strength(self), float(self.label_smoothing)
        return Objective(features, targets, moments, C, smoothing, bool(self.fit_intercept))

    def _descent(self, objective: Objective, velocity: Array | None = None) -> _sgd.Descent:
        seed = check_random_state(self.random_state).randint(2**31)
        rng = np.random.default_rng([seed, objective.moments.rows])
        return _sgd.Descent(objective, self.batch_size, self.learning_rate, rng, velocity)

    def _parameters(self) -> Array:
        """The fitted coefficients and intercepts, as the solvers' one matrix."""
        parameters = np.empty((self.coef_.shape[1] + 1, len(self.coef_)))
        parameters[:-1], parameters[-1] = self.coef_.T, self.intercept_ * self.fit_intercept
        if len(self.coef_) > 1:  # the solvers leave any part that all classes share as it is
            parameters -= parameters.mean(axis=1, keepdims=True)
        return parameters

    def _store(
        self, objective: Objective, parameters: Array, curve: list[float], velocity: Any = None
    ) -> None:
        """Set the fitted attributes."""
        with np.errstate(all="ignore"):
            parameters = parameters.astype(objective.dtype)
        if not np.isfinite(parameters).all():
            raise ValueError(f"the coefficients overflowed {objective.dtype}: scale the features.")
        self.classes_ = objective.targets.classes
        self.coef_, self.intercept_ = parameters[:-1].T, parameters[-1].copy()
        self.loss_curve_, self.n_iter_ = curve, np.array([len(curve)], np.int32)
        self._stream = objective.moments._asdict() | {"velocity": velocity}
