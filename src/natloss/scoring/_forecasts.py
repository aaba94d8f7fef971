"""Reads a batch's predictions as scores, which are probabilities or logits for each class."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import polars as pl

from natloss._kernels.protocol import SUM_TOLERANCE, Array
from natloss._reporting.display import quoted
from natloss._reporting.refusal import Refusal
from natloss.scoring import _words
from natloss.scoring._classes import Classes, NoMatchError, OneAgainstOther
from natloss.scoring._columns import Column, SumCheck, read_matrix, read_number_lists, read_numbers
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import RowBatch

# A row may leave out classes that have no more probability than this between them.
_NEGLIGIBLE = 1e-3
_NOT_ONE = (
    "Each row needs the probability of every class. If the wrong columns were taken, choose them "
    "with --pred."
)


@dataclass(eq=False)
class Forecasts:
    """Predictions whose every column, or position in a list, is for one class."""

    columns: list[Column]
    classes: Classes
    are_logits: bool
    #: The columns that name classes row by row.
    names_columns: Sequence[Column] = ()
    #: Whether only their order, or a convention, says which class the numbers are for.
    is_assumed: bool = False
    #: Whether a row is one distribution over the classes.
    are_exclusive: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.table, self.sum_check = self.columns[0].table, SumCheck(self.columns, _NOT_ONE)
        self.is_list = len(self.columns) == 1 and self.columns[0].lists is not None
        #: The columns that a reader may parse straight to numbers.
        self.positions_of_numbers = {c.position for c in self.columns if not self.is_list}
        #: Whether logits might have been probabilities, in every row so far.
        self.could_be_probabilities = True

    def read(self, batch: RowBatch) -> Array:
        """A batch's logits, or its probabilities, whose rows' sums are not yet checked."""
        return self._checked(batch, read_matrix(batch, self.columns))

    def as_stored(self, batch: RowBatch, shares: Array) -> Array:
        """The reverse of `read`: probabilities by class, laid out as the batch's numbers are."""
        return shares

    def preview(self) -> Array | None:
        """What `read` gives for the table's head, or None if it refuses. Settles nothing."""
        with suppress(Refusal):
            return copy(self).read(self.table.head)
        return None

    def finish(self) -> None:
        """Refuse what only the whole table can show to be unclear, and give it any notices."""
        parent, dot, _ = self.columns[0].name.rpartition(".")
        for key, place in self.table.late_keys.items():
            may_name_classes = _words.mentions_class(key) or _words.mentions_rank(key)
            if (self.is_assumed and may_name_classes) or (dot and key.startswith(parent + dot)):
                doubt = "is not in the first rows, and may bear on the classes"
                fix = "Give it in every row, or in none."
                raise self.table.refuse(f"the key {quoted(key)} {doubt}. {fix}", place)
        if self.are_logits and self.could_be_probabilities:
            self.table.note(
                "the predictions were read as logits, but every row could hold probabilities. If "
                "they do, leave out --logits."
            )
        self.sum_check.finish()

    def _checked(self, batch: RowBatch, scores: Array) -> Array:
        """Return the scores, or refuse any that cannot be probabilities or logits."""
        is_single = scores.shape[1] == 1 or not self.are_exclusive
        if not self.are_logits:
            most = 1 if is_single else 1 + SUM_TOLERANCE
            if scores.min() < 0 or scores.max() > most:
                raise self._out_of_range(batch, scores, (scores < 0) | (scores > most))
            return scores
        self.could_be_probabilities = self.could_be_probabilities and _are_probabilities(scores)
        if not is_single and not (is_fine := np.isfinite(scores.max(axis=1))).all():
            row = int(is_fine.argmin())
            problem = "a logit is +inf, or all are -inf, which is no distribution."
            raise self._refuse(f"{problem} Give finite ones.", batch, row, scores[row].argmax())
        return scores

    def _out_of_range(self, batch: RowBatch, scores: Array, is_bad: Array) -> Refusal:
        row, position = np.argwhere(is_bad)[0]
        fix = "For logits or log-probabilities, pass --logits. For percentages, add a % sign."
        others = scores[~is_bad.any(axis=1)]
        if len(scores) - len(others) <= 2 < len(others) and _are_probabilities(others):
            fix = "Correct it, or remove the row if it holds totals."
        problem = f"{scores[row, position]:.6g} is not a probability. {fix}"
        return self._refuse(problem, batch, row, position)

    def _refuse(self, problem: str, batch: RowBatch, row: int, position: int) -> Refusal:
        column = self.columns[0 if self.is_list or self.names_columns else position]
        return column.refuse(problem, batch.places[row])

    def _read_names(self, batch: RowBatch) -> tuple[pl.Series, Array]:
        """The classes that a batch's rows name, end to end, and how many each row has."""
        if self.is_list:
            items, counts = self.names_columns[0].read_lists(batch)
            return cells.as_texts(items).fill_null(""), counts
        columns = [column.read_texts(batch, "class") for column in self.names_columns]
        by_row = np.arange(len(columns) * len(batch.places)).reshape(len(columns), -1).T
        return pl.concat(columns).gather(by_row.ravel()), np.full(len(by_row), len(columns))


class PairedForecasts(Forecasts):
    """Predictions whose rows say which class each number is for. An omitted class has 0."""

    def read(self, batch: RowBatch) -> Array:
        if self.is_list:
            values, lengths = read_number_lists(batch, self.columns[0])
        else:
            values = read_numbers(batch, self.columns).ravel()
            lengths = np.full(len(batch.places), len(self.columns))
        (names, counts), column = self._read_names(batch), self.names_columns[0]
        problem = "the classes are not as many as their numbers. Give one each."
        column.refuse_any(batch, counts != lengths, problem)
        rows = np.repeat(np.arange(len(lengths)), lengths)
        scores = np.full((len(lengths), len(self.classes)), np.nan)
        try:
            scores[rows, self.classes.encode(names)] = values
        except NoMatchError as error:
            problem = "it names a class that the first rows do not. List every class in every row."
            raise column.refuse(problem, batch.places[rows[error.row]]) from None
        is_absent = np.isnan(scores)
        problem = "it names a class twice. List each once."
        column.refuse_any(batch, (~is_absent).sum(axis=1) != lengths, problem)
        scores[is_absent] = -np.inf if self.are_logits else 0
        self._checked(batch, scores)
        # Logits over a row's own choices are whole, unlike the top few of all the classes.
        is_ranked = (values[1:] <= values[:-1])[rows[1:] == rows[:-1]].all()
        if is_absent.any() and (is_ranked or not (self.are_logits and self.are_exclusive)):
            listed = (np.exp(scores.clip(max=1)) if self.are_logits else scores).sum(axis=1)
            is_whole = (np.abs(listed - 1) <= _NEGLIGIBLE) & self.are_exclusive
            is_partial = is_absent.any(axis=1) & ~is_whole
            problem = "it lists only some classes, so the others' probabilities are not known."
            column.refuse_any(batch, is_partial, f"{problem} List every class in every row.")
        return scores

    def as_stored(self, batch: RowBatch, shares: Array) -> Array:
        names, counts = self._read_names(batch)
        problem = "it leaves out a class, which calibration would give some probability."
        fix = "List every class in every row."
        self.names_columns[0].refuse_any(batch, counts != shares.shape[1], f"{problem} {fix}")
        return np.take_along_axis(shares, self.classes.encode(names).reshape(shares.shape), axis=1)


@dataclass(eq=False)
class SingleForecasts(Forecasts):
    """One number a row, for two classes: the second's probability, or a predicted label's.

    Beside a predicted label, the two readings agree until a row predicts the first class or has
    less than 0.5. The first batch with such a row settles which it is.
    """

    classes: OneAgainstOther
    #: Whether the user has named the column with --pred.
    is_chosen: bool = False
    #: Whether it may be the confidence in a predicted label: false if its name gives its class.
    may_be_confidence: bool = False
    #: Whether its name, such as "p_true", may mean the probability of each row's own label.
    may_be_of_truth: bool = False
    #: Whether another column holds only 0 and 1, as predicted labels would.
    is_beside_flag: bool = False
    is_confidence: bool | None = field(default=None, init=False)
    #: The least number so far, and the least in rows that predict the second class.
    _least: float = field(default=1, init=False)
    _least_of_second: float = field(default=np.inf, init=False)

    def read(self, batch: RowBatch) -> Array:
        scores = super().read(batch).astype(float, copy=False)
        if self.are_logits:  # infinite log-odds become a masked class
            logits: Array = np.minimum(np.vstack([-scores.T, scores.T]), 0).T
            return logits
        self._least = min(self._least, scores.min())
        if self.names_columns and self.is_confidence is None:
            self._decide_if_confidence(batch, scores[:, 0])
        both = np.vstack([1 - scores.T, scores.T]).T  # by columns, as sums over rows are then fast
        if not self.is_confidence:
            return both
        if self._least < 0.5:
            raise self._unclear("it is below 0.5 here only", batch.places[scores.argmin()])
        return np.where(self._predicts_first(batch)[:, np.newaxis], both[:, ::-1], both)

    def as_stored(self, batch: RowBatch, shares: Array) -> Array:
        if self.is_confidence:
            raise self._unclear("it is never below 0.5", None)
        return shares[:, 1:]

    def finish(self) -> None:
        super().finish()
        lacks_labels = self._is_named_confidence and not self.names_columns
        is_doubted = self.is_confidence is False or lacks_labels
        if is_doubted and self._least >= 0.5 and not (self.is_chosen or self.are_logits):
            fix = " If it is that already, choose it with --pred."
            raise self._unclear("it is never below 0.5", None, fix)
        if self.is_confidence:
            self.table.note(
                f"{quoted(self.columns[0].name)} was read as the probability of each row's "
                f"predicted label, {quoted(self.names_columns[0].name)}."
            )

    @property
    def _is_named_confidence(self) -> bool:
        return _words.has_word(self.columns[0].name, "conf|confidence|max|top")

    def _decide_if_confidence(self, batch: RowBatch, scores: Array) -> None:
        """Decide whether the number is a confidence, if this batch shows it."""
        try:
            is_first = self._predicts_first(batch, may_name_class=scores.min() >= 0.5)
        except Refusal:
            if scores.min() >= 0.5:
                raise
            is_first = np.zeros(len(scores), bool)  # they are not needed, however they are spelled
        first = scores[is_first]
        self._least_of_second = scores.min(where=~is_first, initial=self._least_of_second)
        is_by_threshold = first.max(initial=0) < self._least_of_second < np.inf
        if scores.min() < 0.5:
            if len(first) and first.min() >= 0.5 and not is_by_threshold and self.is_assumed:
                raise self._unclear("it is high wherever the other class is predicted", None)
            self.is_confidence = False
        elif len(first):
            self.is_confidence = self._is_named_confidence or not is_by_threshold
        if self.is_confidence is False:
            self.names_columns = ()

    def _predicts_first(self, batch: RowBatch, *, may_name_class: bool = True) -> Array:
        """Whether each row's predicted label is the first class."""
        names, counts = self._read_names(batch)
        if may_name_class and self._least_of_second < np.inf:
            # The truth may have come to only one class so far.
            for name in names.unique(maintain_order=True):
                self.classes.name_other(name)
        matches = {name: self.classes.matches(name) for name in names.unique()}
        is_bad = ~names.is_in([name for name in matches if matches[name]]).to_numpy()
        if (is_bad := counts > 1 if counts.max() > 1 else is_bad).any():
            row, (first, second) = int(is_bad.argmax()), map(quoted, self.classes.names)
            raise self.names_columns[0].refuse(
                f"the predicted label {quoted(names[row])} is neither {first} nor {second}. Spell "
                "it as the true labels are. More than two classes need a probability each.",
                batch.places[row],
            )
        return names.is_in([name for name in matches if matches[name] == [0]]).to_numpy()

    def _unclear(self, cause: str, place: int | None, more: str = "") -> Refusal:
        return self.columns[0].refuse(
            f"{cause}, so it may be the confidence in each row's predicted label. Save one class's "
            f"probability under a name such as {quoted(f'p_{self.classes.positive}')}.{more}",
            place,
        )


def _are_probabilities(scores: Array) -> bool:
    if scores.min() < 0 or scores.max() > 1:
        return False
    return scores.shape[1] == 1 or bool(np.abs(scores.sum(axis=1) - 1).max() <= SUM_TOLERANCE)
