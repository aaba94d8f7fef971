"""Checks of the layout that need every row, since the first may be sorted or otherwise unusual.

Each keeps a few sums as the batches pass, and refuses at the end if they speak against the reading.
"""

from __future__ import annotations

import math
from operator import eq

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
# A model that is always right says nothing in under 4 rows, is unusual from 8, and suspect from 20.
_FEWEST_ROWS, _UNUSUAL_ROWS, _TELLING_ROWS = 4, 8, 20
# Rows of totals are looked for among this many last rows, and in the first.
_LAST_ROWS = 5
# Names that are as usual for a model's output as for the truth.
_OUTPUTS = "label|class|category|answer|response|result"


class Objections:
    """All the checks that apply to a model's predictions. `truth` is None for a rival's."""

    def __init__(self, forecasts: Forecasts, truth: Truth | None) -> None:
        self._forecasts = forecasts
        self._checks: list[
            _StatisticsRow | _PredictedTruth | _Ranks | _Direction | _FirstClass
        ] = []
        if truth is not None and forecasts.are_exclusive:
            self._checks += [_StatisticsRow(forecasts), _PredictedTruth(forecasts, truth)]
        if isinstance(forecasts, SingleForecasts):
            if forecasts.may_be_confidence and not forecasts.is_chosen:
                self._checks.append(_Ranks(forecasts))
            if forecasts.is_assumed or forecasts.may_be_of_truth:
                self._checks.append(_Direction(forecasts))
        elif forecasts.is_assumed:
            self._checks.append(_Ranks(forecasts))
            if truth is not None and truth.share_classes is None:
                self._checks.append(_FirstClass(forecasts))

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


class _FirstClass:
    """Gives a notice if classes go by position from 0, and the labels may count from 1."""

    def __init__(self, forecasts: Forecasts) -> None:
        self._forecasts, self._absent = forecasts, forecasts.classes.matches("0")

    def add(self, batch: RowBatch, scores: Array, outcomes: Array) -> None:
        if self._absent and class_totals(outcomes, scores.shape[1])[self._absent].any():
            self._absent = []

    def finish(self) -> None:
        if self._absent:
            self._forecasts.table.note(
                "no label is 0, though the classes were taken by position from 0. If the labels "
                "count from 1, subtract 1 from them, or name each column after its class."
            )


class _Direction:
    """Refuses one probability that does not follow its class: it may be for another."""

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
        negatives, in_negatives = rows - sums[1], sums[0] - self._products[1, 2]
        if found.may_be_of_truth and 2 * in_negatives > negatives > 1:
            raise column.refuse(
                "it is high for both labels, so it may be the probability of each row's own. Save "
                "one class's probability. If it is that already, name the class with --positive."
            )
        if not found.is_assumed:
            return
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
        self._rows, self._has_labels, self._is_top, self._is_uniform = 0, True, True, True
        #: Of two classes, the second's lowest and highest lead, in the rows of each.
        self._lowest, self._highest = np.full(2, np.inf), np.full(2, -np.inf)

    def add(self, batch: RowBatch, scores: Array, outcomes: Array) -> None:
        self._rows += len(scores)
        self._has_labels &= outcomes.ndim == 1
        if self._has_labels and self._is_top:
            top = scores.max(axis=1)
            self._is_top = bool((scores[np.arange(len(top)), outcomes] == top).all())
            self._is_uniform &= bool((top == scores.min(axis=1)).all())
        if self._has_labels and scores.shape[1] == 2:
            lead = scores[:, 1] - scores[:, 0]
            np.minimum.at(self._lowest, outcomes, lead)
            np.maximum.at(self._highest, outcomes, lead)

    def finish(self) -> None:
        found, truth, name = self._forecasts, self._truth, self._truth.columns[0].name
        is_always_right = self._has_labels and self._is_top and not self._is_uniform
        if is_always_right and isinstance(found, SingleForecasts) and found.is_confidence:
            self._require_named_as_predicted(found.names_columns[0])
        if truth.alternatives is None or not self._has_labels or self._rows < _FEWEST_ROWS:
            return
        is_many, is_output = self._rows >= _TELLING_ROWS, _words.has_word(name, _OUTPUTS)
        is_single = isinstance(found, SingleForecasts) and found.may_be_confidence
        may_be_its_label = is_output and is_single and not found.names_columns
        is_by_threshold = -np.inf < self._highest[0] < self._lowest[1] < np.inf
        is_beside_confidence = may_be_its_label and self._lowest.min() >= 0
        # With a threshold of t, a confidence is over t for one label, and over 1 - t for the other.
        is_tuned = is_by_threshold or (may_be_its_label and 0 <= self._lowest.sum() < np.inf)
        if not (is_always_right or is_beside_confidence or is_tuned):
            return
        rivals = [other for other in truth.alternatives if not self._adds_nothing(other)]
        if self._rows < _UNUSUAL_ROWS and not is_beside_confidence:
            rivals = list(filter(self._is_likely, rivals))
        is_given_away = is_always_right or is_by_threshold
        is_clear = is_beside_confidence or (is_given_away and (is_many or is_output))
        if not is_always_right and not is_many:  # a threshold parts a few rows by chance
            rivals = [other for other in rivals if not self._is_top_class(other)]
        doubt = (
            f"{quoted(name)} looks like the model's predicted label, and the truth could be "
            f"{names_of(rivals)}. Choose the truth with --label."
        )
        if any(is_clear or self._mostly_agrees(other) for other in rivals):
            raise truth.table.refuse(doubt)
        if rivals:
            truth.table.note(doubt)
        elif is_always_right and is_many and truth.table is found.table:
            found.table.notices.append(
                f"{quoted(name)} is the likeliest class in every row. If it holds predicted "
                "labels, choose the truth with --label or --truth."
            )

    @staticmethod
    def _require_named_as_predicted(labels: Column) -> None:
        if not _words.is_predicted(labels.name):
            raise labels.refuse(
                "it equals the truth in every row, so it may not hold predicted labels. If it "
                "does, rename it to 'predicted'. If not, remove it."
            )

    def _mostly_agrees(self, other: Column) -> bool:
        """Whether a column equals the supposed truth in half the rows or more."""
        own, others = (map(_words.answer_key, c.texts) for c in (self._truth.columns[0], other))
        return self._rows > _FEWEST_ROWS and 2 * sum(map(eq, own, others)) >= len(other.texts)

    def _is_top_class(self, other: Column) -> bool:
        """Whether a column of the predictions' own table holds each row's likeliest class."""
        scores = self._forecasts.preview() if other.table is self._forecasts.table else None
        tops = [] if scores is None else scores[:: other.stride].argmax(axis=1).tolist()
        return scores is not None and are_one_to_one(other.texts, tops)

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


class _StatisticsRow:
    """Refuses a row at either end that holds a statistic of the others' truth and prediction."""

    def __init__(self, forecasts: Forecasts) -> None:
        self._forecasts, self._rows, self._soft_rows = forecasts, 0, 0
        self._sums: Array | float = 0.0
        self._ends: list[tuple[int, Array]] = []
        self._ranges: list[Array] = []
        #: The second class's truth and prediction, if there are two classes and only one batch.
        self._whole: Array | None = None

    def add(self, batch: RowBatch, scores: Array, outcomes: Array) -> None:
        width = scores.shape[1]
        if self._forecasts.are_logits and isinstance(self._forecasts, SingleForecasts):
            scores = scores - scores[:, :1]
        is_head_of_two = width == 2 and not self._rows
        self._whole = np.c_[as_shares(outcomes, 2)[:, 1], scores[:, 1]] if is_head_of_two else None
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
        for count in (1, 2):
            if self._whole is not None and self._rows - count >= _FEWEST_ROWS:
                self._check_last_rows(self._whole[:-count], self._whole[-count:])

    def _check_last_rows(self, others: Array, last: Array) -> None:
        """Object to last rows that hold the others' median or spread. A median may be chance."""
        spreads = [spread(others, axis=0, ddof=n) for spread in (np.std, np.var) for n in (0, 1)]
        statistics = [np.median(others, axis=0), *spreads]
        if not all(any(_is_rounded(row, each, 2) for each in statistics) for row in last):
            return
        refusal = self._forecasts.table.refuse(
            "it holds the median or the spread of the rows above. If it is no example, remove it.",
            self._ends[-len(last)][0],
        )
        if self._soft_rows and np.isin(others[:, 0], (0, 1)).all() and np.ptp(others[:, 1]):
            raise refusal
        if 2 * len(np.unique(others[:, 1])) > len(others):
            self._forecasts.table.notices.append(str(refusal))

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
