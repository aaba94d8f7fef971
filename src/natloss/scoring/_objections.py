"""Checks of the layout that need every row, since the first may be sorted or otherwise unusual.

Each keeps a few sums as the batches pass, and refuses at the end if they speak against the reading.
"""

from __future__ import annotations

import math

import numpy as np

import natloss as nl
from natloss._kernels.protocol import Array
from natloss._reporting.display import quoted
from natloss.scoring import _words
from natloss.scoring._columns import Column, are_one_to_one, names_of
from natloss.scoring._forecasts import Forecasts, SingleForecasts
from natloss.scoring._outcomes import Truth, as_shares, class_totals
from natloss.scoring._reading.table import RowBatch

# Odds beyond 1 in 100, or 2.5 standard errors, are not put down to chance.
_LOG_ODDS, _ERRORS = math.log(100), 2.5
# A model that is always right is unusual from 8 rows up, and suspect from 20.
_UNUSUAL_ROWS, _TELLING_ROWS = 8, 20
# Rows of totals are looked for among this many last rows, and in the first.
_LAST_ROWS = 5
# Names that are as usual for a model's output as for the truth.
_OUTPUTS = "label|class|category|answer|response|result"


class Objections:
    """All the checks that apply to a model's predictions. `truth` is None for a rival's."""

    def __init__(self, forecasts: Forecasts, truth: Truth | None) -> None:
        self._forecasts = forecasts
        self._checks: list[_MeanRow | _PredictedTruth | _Ranks | _Direction] = []
        if truth is not None:
            self._checks += [_MeanRow(forecasts), _PredictedTruth(forecasts, truth)]
        if isinstance(forecasts, SingleForecasts):
            if forecasts.may_be_confidence and not forecasts.is_chosen:
                self._checks.append(_Ranks(forecasts))
            if forecasts.is_assumed:
                self._checks.append(_Direction(forecasts))
        elif forecasts.is_assumed:
            self._checks.append(_Ranks(forecasts))

    def add(self, batch: RowBatch, scores: Array, outcomes: Array) -> Array | None:
        """Check a batch. Returns each row's sum of probabilities, or None for logits."""
        sums = None if self._forecasts.are_logits else self._forecasts.sum_check.sums(batch, scores)
        with np.errstate(all="ignore"):
            for check in self._checks:
                check.add(batch, scores, outcomes)
        return sums

    @np.errstate(all="ignore")
    def finish(self) -> None:
        """Refuse what the whole table speaks against, and add the notices to the table's."""
        for check in self._checks:
            check.finish()
        self._forecasts.finish()


class _Ranks:
    """Refuses rows that are all sorted, as ranks are, unless one class really is the commonest."""

    def __init__(self, forecasts: Forecasts) -> None:
        self._forecasts, width = forecasts, len(forecasts.classes)
        #: The directions that every row so far is sorted in. One probability is often below 0.5.
        self._signs = {1} if isinstance(forecasts, SingleForecasts) else {1, -1}
        self._distinct: set[bytes] = set()
        self._observed, self._expected = np.zeros(width), np.zeros(width)
        self._loss = self._entropy = 0.0

    def add(self, batch: RowBatch, scores: Array, outcomes: Array) -> None:
        for rows in (scores[:100], scores):
            self._signs = {s for s in self._signs if not (s * np.diff(rows, axis=1) < 0).any()}
        if not self._signs:
            return
        shares = nl.softmax(scores) if self._forecasts.are_logits else scores
        truth, logs = as_shares(outcomes, scores.shape[1]), np.log(shares.clip(1e-9))
        self._distinct |= {row.tobytes() for row in scores[:100] if row.min() < row.max()}
        self._observed += truth.sum(axis=0)
        self._expected += shares.sum(axis=0)
        self._loss -= (truth * logs).sum()
        self._entropy -= (shares * logs).sum()

    def finish(self) -> None:
        found = self._forecasts
        log_odds = self._observed.sum() * math.lgamma(len(found.classes) + 1)
        if isinstance(found, SingleForecasts) and found.is_beside_flag:
            log_odds += math.log(4)  # a little less will do, if that may be the predicted label
        # A constant prediction, such as the classes' frequencies, is sorted or not only once.
        is_sorted = self._signs and len(self._distinct) > 1
        if not is_sorted or log_odds < _LOG_ODDS or found.names_columns:
            return
        if isinstance(found, SingleForecasts):
            doubt = "it is never below 0.5, so it may be the confidence in each row's prediction"
            fix = "If it is the probability of one class, choose it with --pred."
            more = "If not, add a column of the predicted labels, called 'predicted'."
        else:
            doubt = "every row is sorted, so the numbers may be ranked and not in class order"
            fix = "Give each class its own column, under a name such as 'class_0'."
            more = "Or add a list of the classes beside each list of numbers."
        if not self._is_borne_out():
            raise found.columns[0].refuse(f"{doubt}. {fix} {more}")
        found.table.note(f"{doubt}. The labels suggest not.")

    def _is_borne_out(self) -> bool:
        """Whether the labels show that the predictions' top class is always the likeliest."""
        rows, top = self._observed.sum(), self._expected.argmax()
        # Ranks do no better than a uniform guess, if the classes are about equally common.
        uniform = rows * math.log(len(self._observed))
        if uniform - self._loss < min(_LOG_ODDS, (uniform - self._entropy) / 2):
            return False
        # If they are not, the first class falls short of its promise, and the model has no skill.
        promised = self._expected[top]
        error = math.sqrt(max(promised * (1 - promised / rows), 0))
        is_short = promised - self._observed[top] > _ERRORS * error
        return not is_short or self._loss < rows * float(nl.entropy(nl.Counts(self._observed)))


class _Direction:
    """Refuses one probability that falls as its class gets commoner: it may be the other's."""

    def __init__(self, forecasts: SingleForecasts) -> None:
        self._forecasts, self._products = forecasts, np.zeros((3, 3))

    def add(self, batch: RowBatch, scores: Array, outcomes: Array) -> None:
        shares = nl.softmax(scores) if self._forecasts.are_logits else scores
        positive = outcomes if outcomes.ndim == 1 else outcomes[:, 1]
        terms = np.array([np.ones(len(shares)), shares[:, 1], positive])
        self._products += terms @ terms.T

    def finish(self) -> None:
        found, (rows, *sums) = self._forecasts, self._products[0]
        if found.is_confidence:
            return
        column, positive = found.columns[0], found.classes.names[1]
        has_subject = _words.plainest_subject(column.header) is not None
        spread = self._products[1:, 1:] - np.outer(sums, sums) / rows
        correlation = spread[0, 1] / np.sqrt(np.diag(spread).prod())
        # A name such as "p_died" may point either way, so that less will do.
        least = min(_ERRORS / math.sqrt(rows), 0.3 if has_subject and rows > 3 else math.inf)
        if -correlation > least and spread[0, 0] > 1e-12 * rows:
            doubt = f"it is lower where the label is {quoted(positive)}"
        elif not sums[1] and _words.value_of(positive) is None and has_subject:
            doubt = f"no label is {quoted(positive)}"
        else:
            return
        refusal = column.refuse(
            f"{doubt}, so it may be for the other class. Name its class with --positive, or in a "
            f"file for --against by a header such as {quoted(f'p_{positive}')}."
        )
        if found.table.names is not None and not _words.is_score(column.name):
            raise refusal
        found.table.notices.append(str(refusal))


class _PredictedTruth:
    """Refuses a truth that the predictions give away in every row: it may be predicted labels."""

    def __init__(self, forecasts: Forecasts, truth: Truth) -> None:
        self._forecasts, self._truth = forecasts, truth
        self._rows = self._telling_rows = 0
        self._is_top = self._has_labels = True
        #: Of two classes, the second's highest lead in rows of the first, and lowest in its own.
        self._highest, self._lowest, self._lowest_of_all = -math.inf, math.inf, math.inf

    def add(self, batch: RowBatch, scores: Array, outcomes: Array) -> None:
        self._rows += len(scores)
        self._has_labels &= outcomes.ndim == 1
        if self._has_labels and self._is_top:
            top = scores.max(axis=1)
            self._is_top = bool((scores[np.arange(len(top)), outcomes] == top).all())
            self._telling_rows += int(np.count_nonzero(top > scores.min(axis=1)))
        if self._has_labels and scores.shape[1] == 2:
            lead = scores[:, 1] - scores[:, 0]
            self._highest = lead.max(where=outcomes == 0, initial=self._highest)
            self._lowest = lead.min(where=outcomes == 1, initial=self._lowest)
            self._lowest_of_all = lead.min(initial=self._lowest_of_all)

    def finish(self) -> None:
        found, truth = self._forecasts, self._truth
        if not self._has_labels:
            return
        name, is_many = truth.columns[0].name, self._rows >= _TELLING_ROWS
        is_always_right = self._is_top and self._telling_rows > 0
        is_confidence = isinstance(found, SingleForecasts) and found.is_confidence
        if (
            is_always_right
            and is_confidence
            and not _words.is_predicted(found.names_columns[0].name)
        ):
            raise found.names_columns[0].refuse(
                "it equals the truth in every row, so it may not hold predicted labels. If it "
                "does, rename it to 'predicted'. If not, remove it."
            )
        if truth.alternatives is None:
            return
        is_by_threshold = is_many and -math.inf < self._highest < self._lowest < math.inf
        is_output = self._rows > 3 and _words.has_word(name, _OUTPUTS)
        is_single = isinstance(found, SingleForecasts) and found.may_be_confidence
        is_beside_confidence = (
            is_output and is_single and not found.names_columns and self._lowest_of_all >= 0
        )
        is_suspect = is_many or is_output
        rivals = [
            other
            for other in truth.alternatives
            if not self._adds_nothing(other)
            and (self._rows >= _UNUSUAL_ROWS or is_beside_confidence or self._is_likely(other))
        ]
        if is_suspect and rivals and (is_always_right or is_by_threshold or is_beside_confidence):
            raise truth.table.refuse(
                f"{quoted(name)} looks like the model's predicted label, and the truth could be "
                f"{names_of(rivals)}. Choose the truth with --label."
            )
        if is_always_right and is_many and truth.table is found.table:
            found.table.notices.append(
                f"{quoted(name)} is the likeliest class in every row. If it holds predicted "
                "labels, choose the truth with --label or --truth."
            )

    def _adds_nothing(self, other: Column) -> bool:
        """Whether a column is constant, or only spells the truth in another way."""
        if self._rows > len(other.table.head.places):  # later rows of a sorted file may differ
            return False
        return len(other.labels) == 1 or are_one_to_one(other.texts, self._truth.columns[0].texts)

    def _is_likely(self, other: Column) -> bool:
        """Whether a column's name or its values suggest labels."""
        classes = self._forecasts.classes
        if _words.is_truth(other.header) or all(map(classes.matches, other.labels)):
            return True
        return other.keys == {"yes", "no"} or len(other.keys) == len(classes) > 2


class _MeanRow:
    """Refuses a row at either end that is the mean of the others, in truth and prediction."""

    def __init__(self, forecasts: Forecasts) -> None:
        self._forecasts, self._rows, self._soft_rows = forecasts, 0, 0
        self._sums: Array | float = 0.0
        self._ends: list[tuple[int, Array]] = []
        self._ranges: list[Array] = []

    def add(self, batch: RowBatch, scores: Array, outcomes: Array) -> None:
        width = scores.shape[1]
        if self._forecasts.are_logits and isinstance(self._forecasts, SingleForecasts):
            scores = scores - scores[:, :1]
        self._sums = self._sums + np.array([class_totals(outcomes, width), scores.sum(axis=0)])
        last = range(max(len(scores) - _LAST_ROWS, 0), len(scores))
        for row in last if self._rows else sorted({0, *last}):
            truth = as_shares(outcomes[row : row + 1], width)[0]
            self._ends.append((int(batch.places[row]), np.array([truth, scores[row]])))
        self._ends[1:] = self._ends[1:][-_LAST_ROWS:]
        self._ranges.append(np.array([scores[:, -1].min(), scores[:, -1].max()]))
        self._rows += len(scores)
        self._soft_rows += int(np.sum(outcomes.max(axis=1) < 1)) if outcomes.ndim == 2 else 0

    def finish(self) -> None:
        (first_place, first), *last = self._ends
        tried = [(first_place, first, self._sums - first, self._rows - 1)]
        sums, rows = self._sums, self._rows
        for place, row in reversed(last):
            tried.append((place, row, sums := sums - row, rows := rows - 1))
        for place, row, sums, rows in tried:
            if rows > 1 and self._is_mean(row, sums / rows):
                raise self._forecasts.table.refuse(
                    "it holds the mean of the other rows, and so is no example. Remove it.", place
                )

    def _is_mean(self, row: Array, mean: Array) -> bool:
        is_soft, names = row[0].max() < 1, self._forecasts.classes.names
        # Beside a constant prediction, any row is the mean.
        if not (np.ptp(self._ranges) > 0.1 or (is_soft and self._soft_rows == 1)):
            return False
        if not _is_rounded(row[1], mean[1], 2):
            return False
        if is_soft:  # 0.5 may be a tie, and is no evidence to one decimal
            return _is_rounded(row[0], mean[0], 2 if row[0].max() == 0.5 else 1)
        if any(_words.value_of(name) is None for name in names):
            return False
        numbers = np.array([_words.value_of(name) for name in names], float)
        label = row[0] @ numbers
        return numbers.min() < label < numbers.max() and _is_rounded(label, mean[0] @ numbers, 2)


def _is_rounded(shown: Array, exact: Array, least_decimals: int) -> bool:
    """Whether `shown` could be `exact` as a program would print it."""
    error = np.abs(shown - exact)
    is_near = error < 1e-6
    for scale in 10.0 ** np.arange(least_decimals, 6):
        is_near |= (np.abs(shown * scale - np.round(shown * scale)) < 1e-3) & (error < 0.51 / scale)
    return bool(np.all(is_near))
