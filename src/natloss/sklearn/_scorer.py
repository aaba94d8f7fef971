"""The scorer for model selection."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest

from natloss._distributions import Counts, Labels, Logits, axis_names
from natloss._measures.loss import cross_entropy
from natloss.sklearn import _labels, _weights
from natloss.sklearn._classifier import SoftmaxClassifier
from natloss.sklearn._log_loss import loss_by_position
from natloss.sklearn._targets import SoftTargets, is_soft


class _NegLogLoss:
    """Minus the log loss of a fitted classifier, so that greater is better: pass it as `scoring`.

    The columns are named by the classifier's `classes_`, so a fold need not hold every class. The
    targets may be `Probs` or `Counts`. Under metadata routing, `set_score_request` returns a scorer
    that asks for weights.

    A model that gives exact zeros can score `-inf`. To clip, use `make_scorer(log_loss, eps=1e-15,
    response_method="predict_proba", greater_is_better=False)`.
    """

    def __init__(self, request: bool | str | None = None) -> None:
        self._request = request

    def __call__(self, estimator: Any, X: Any, y_true: Any, sample_weight: Any = None) -> float:
        is_own = isinstance(_last_step(estimator), SoftmaxClassifier)
        is_labels = not is_soft(y_true)
        axis_names.check_rows(X=X, y_true=y_true, sample_weight=sample_weight, warn=is_labels)
        is_indicator = is_labels and np.ndim(y_true) == 2 and np.shape(y_true)[1] > 1
        if is_indicator or (is_labels and not is_own):
            proba = estimator.predict_proba(X)
            if isinstance(proba, list):  # one two-class forecast for each label
                proba = np.column_stack([part[:, -1] for part in proba])
            classes = getattr(estimator, "classes_", None)
            if is_indicator and isinstance(classes, np.ndarray):
                _labels.check_columns(y_true, "y_true", classes, "model.classes_", warn=True)
            labels = None if is_indicator else estimator.classes_
            return -loss_by_position(y_true, proba, labels, sample_weight)
        # A probability can underflow to 0, and cost infinity, where its logarithm is still finite.
        q = Logits(estimator.predict_log_proba(X)) if is_own else estimator.predict_proba(X)
        weight = _weights.sample_weights(sample_weight, len(q))
        truth: Labels | Counts
        if is_labels:
            given = _labels.as_labels(y_true, "y_true")
            truth = Labels(_labels.encode(given, estimator.classes_, "y_true", "the classes"))
        else:
            soft = SoftTargets(y_true, len(q), weight, q.shape[1])
            _labels.check_fitted_columns(_last_step(estimator), y_true, "y_true")
            truth, weight = Counts(soft.array), soft.row_weight
        return -float(cross_entropy(truth, q, sample_weight=weight, reduction="mean"))

    def __repr__(self) -> str:
        return "neg_log_loss"

    def set_score_request(self, *, sample_weight: bool | str | None) -> _NegLogLoss:
        """A copy that asks for weights, or declines them, under metadata routing."""
        return _NegLogLoss(sample_weight)

    def get_metadata_routing(self) -> Any:
        request = MetadataRequest(owner=repr(self))
        request.score.add_request(param="sample_weight", alias=self._request)
        return request

    def _accept_sample_weight(self) -> bool:
        """Whether the scorer takes weights, which a search with several scorers asks of each."""
        return True


def _last_step(estimator: Any) -> Any:
    """The classifier inside any pipelines and searches."""
    if isinstance(estimator, Pipeline):
        return _last_step(estimator[-1])
    best = getattr(estimator, "best_estimator_", None)
    return estimator if best is None else _last_step(best)


neg_log_loss = _NegLogLoss()
