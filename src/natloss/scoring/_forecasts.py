"""Reads a batch's predictions as a matrix with a column for each class, and checks them."""

from __future__ import annotations

from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from natloss._kernels.protocol import SUM_TOLERANCE, Array
from natloss._reporting.display import quoted
from natloss._reporting.refusal import Refusal
from natloss.scoring import _words
from natloss.scoring._classes import Classes, NoMatchError, OneAgainstOther
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import RowBatch, Table

# A row may leave out classes that have no more probability than this between them.
_NEGLIGIBLE = 1e-3


@dataclass(eq=False)
class Forecasts:
    """Predictions whose every column, or position in a list, is for one class."""

    table: Table
    columns: list[int]
    classes: Classes
    are_logits: bool
    is_list: bool
    #: The columns that name classes row by row.
    names_columns: list[int] = field(default_factory=list)
    #: Whether only their order, or a convention, says which class the numbers are for.
    is_assumed: bool = False
    _could_be_probabilities: bool = field(default=True, init=False)

    @property
    def notices(self) -> list[str]:
        """What to tell the user of the batches that have been read."""
        notice = (
            f"{self.table.source}: the predictions were read as logits, but every row could hold "
            "probabilities. If they do, leave out --logits."
        )
        return [notice] if self.are_logits and self._could_be_probabilities else []

    @property
    def names_column(self) -> int | None:
        return self.names_columns[0] if self.names_columns else None

    @property
    def number_columns(self) -> list[int]:
        """The columns that the reader may parse straight to numbers."""
        return [] if self.is_list else self.columns

    def read(self, batch: RowBatch) -> Array:
        """The batch's logits, or its probabilities, whose rows may miss 1 by rounding."""
        return self._checked(
            batch, cells.matrix(self.table, batch, self.columns, len(self.classes))
        )

    def preview(self) -> Array | None:
        """What `read` gives for the table's head, or None if it refuses. Settles nothing."""
        with suppress(Refusal):
            return copy(self).read(self.table.head)
        return None

    def finish(self) -> None:
        """Refuse what only the whole table can show to be unclear."""
        parent, dot, _ = self.table.name_of(self.columns[0]).rpartition(".")
        for key, place in self.table.late_keys.items():
            may_name_classes = _words.mentions_class(key) or _words.mentions_rank(key)
            if (self.is_assumed and may_name_classes) or (dot and key.startswith(parent + dot)):
                doubt = "is not in the first rows, and may bear on the classes"
                fix = "Give it in every row, or in none."
                raise self.table.refuse(f"the key {quoted(key)} {doubt}. {fix}", place)

    def _checked(self, batch: RowBatch, scores: Array) -> Array:
        """Return the scores, or refuse any that cannot be probabilities or logits."""
        is_single = scores.shape[1] == 1
        if not self.are_logits:
            most = 1 if is_single else 1 + SUM_TOLERANCE
            if scores.min() < 0 or scores.max() > most:
                raise self._out_of_range(batch, scores, (scores < 0) | (scores > most))
            return scores
        if self._could_be_probabilities:
            self._could_be_probabilities = _are_probabilities(scores)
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
        return self.table.refuse(problem, batch.places[row], column)

    def _names(self, batch: RowBatch) -> tuple[pl.Series, Array]:
        """The classes that the rows name, end to end, and how many each row has."""
        if self.is_list:
            items, counts = cells.list_items(self.table, batch, self.names_columns[0])
            return cells.as_texts(items).fill_null(""), counts
        columns = [cells.texts(self.table, batch, column, "class") for column in self.names_columns]
        by_row = np.arange(len(columns) * len(batch.places)).reshape(len(columns), -1).T
        return pl.concat(columns).gather(by_row.ravel()), np.full(len(by_row), len(columns))


class PairedForecasts(Forecasts):
    """Predictions whose rows say which class each number is for. An omitted class has 0."""

    def read(self, batch: RowBatch) -> Array:
        if self.is_list:
            values, lengths = cells.list_numbers(self.table, batch, self.columns[0])
        else:
            values = cells.numbers(self.table, batch, self.columns).ravel()
            lengths = np.full(len(batch.places), len(self.columns))

        def refuse_any(is_bad: Array, problem: str) -> None:
            if is_bad.any():
                raise self.table.refuse(problem, batch.places[is_bad.argmax()], self.names_column)

        names, counts = self._names(batch)
        problem = "the classes are not as many as their numbers. Give one each."
        refuse_any(counts != lengths, problem)
        rows = np.repeat(np.arange(len(lengths)), lengths)
        try:
            columns = self.classes.encode(names)
        except NoMatchError as error:
            problem = "it names a class that the first rows do not. List every class in every row."
            place = batch.places[rows[error.row]]
            raise self.table.refuse(problem, place, self.names_column) from None
        scores = np.full((len(lengths), len(self.classes)), np.nan)
        scores[rows, columns] = values
        is_absent = np.isnan(scores)
        refuse_any((~is_absent).sum(axis=1) != lengths, "it names a class twice. List each once.")
        scores[is_absent] = -np.inf if self.are_logits else 0
        self._checked(batch, scores)
        # Logits over a row's own choices are whole, unlike the top few of all the classes.
        is_ranked = (values[1:] <= values[:-1])[rows[1:] == rows[:-1]].all()
        if is_absent.any() and (is_ranked or not self.are_logits):
            listed = (np.exp(scores.clip(max=1)) if self.are_logits else scores).sum(axis=1)
            refuse_any(
                is_absent.any(axis=1) & (np.abs(listed - 1) > _NEGLIGIBLE),
                "it lists only some classes, so the others' probabilities are not known. List "
                "every class in every row.",
            )
        return scores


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
    #: Whether its name says what it is the probability of, be that a label or not.
    has_subject: bool = False
    #: Whether another column holds only 0 and 1, as predicted labels would.
    is_beside_flag: bool = False
    is_confidence: bool | None = field(default=None, init=False)
    #: The least number so far, and the least in rows that predict the second class.
    _least: float = field(default=1, init=False)
    _least_of_second: float = field(default=np.inf, init=False)

    @property
    def notices(self) -> list[str]:
        if not self.is_confidence:
            return super().notices
        number, label = (self.table.name_of(c[0]) for c in (self.columns, self.names_columns))
        return [
            f"{self.table.source}: {quoted(number)} was read as the probability of each row's "
            f"predicted label, {quoted(label)}."
        ]

    def read(self, batch: RowBatch) -> Array:
        if self.is_list:
            scores = self._checked(batch, cells.matrix(self.table, batch, self.columns, 1))
        else:
            scores = self._checked(batch, cells.numbers(self.table, batch, self.columns))
        if self.are_logits:  # infinite log-odds become a masked class
            logits: Array = np.minimum(np.hstack([-scores, scores]), 0)
            return logits
        self._least = min(self._least, scores.min())
        if self.names_columns and self.is_confidence is None:
            self._decide_if_confidence(batch, scores[:, 0])
        both = np.hstack([1 - scores, scores])
        if not self.is_confidence:
            return both
        if self._least < 0.5:
            raise self._unclear("it is below 0.5 here only", batch.places[scores.argmin()])
        return np.where(self._predicts_first(batch)[:, np.newaxis], both[:, ::-1], both)

    def finish(self) -> None:
        super().finish()
        lacks_labels = self._is_named_confidence and not self.names_columns
        is_doubted = self.is_confidence is False or lacks_labels
        if is_doubted and self._least >= 0.5 and not (self.is_chosen or self.are_logits):
            fix = " If it is that already, choose it with --pred."
            raise self._unclear("it is never below 0.5", None, fix)

    @property
    def _is_named_confidence(self) -> bool:
        return _words.has_word(self.table.name_of(self.columns[0]), "conf|confidence|max|top")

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
            if len(first) > 1 and first.min() >= 0.5 and not is_by_threshold and self.is_assumed:
                raise self._unclear("it is high wherever the other class is predicted", None)
            self.is_confidence = False
        elif len(first):
            self.is_confidence = self._is_named_confidence or not is_by_threshold
        if self.is_confidence is False:
            self.names_columns = []

    def _predicts_first(self, batch: RowBatch, *, may_name_class: bool = True) -> Array:
        """Whether each row's predicted label is the first class."""
        names, counts = self._names(batch)
        if may_name_class and self._least_of_second < np.inf:
            # The truth may have come to only one class so far.
            for name in names.unique(maintain_order=True):
                self.classes.name_other(name)
        is_first = {name: self.classes.matches(name) == [0] for name in names.unique()}
        is_bad = ~names.is_in([name for name in is_first if self.classes.matches(name)])
        if is_bad.any() or (counts > 1).any():
            row = int(np.argmax(counts > 1)) if (counts > 1).any() else is_bad.arg_max() or 0
            first, second = map(quoted, self.classes.names)
            raise self.table.refuse(
                f"the predicted label {quoted(names[row])} is neither {first} nor {second}. Spell "
                "it as the true labels are. More than two classes need a probability each.",
                batch.places[row],
                self.names_column,
            )
        return names.is_in([name for name in is_first if is_first[name]]).to_numpy()

    def _unclear(self, cause: str, place: int | None, more: str = "") -> Refusal:
        return self.table.refuse(
            f"{cause}, so it may be the confidence in each row's predicted label. Save one class's "
            f"probability under a name such as {quoted(f'p_{self.classes.positive}')}.{more}",
            place,
            self.columns[0],
        )


def _are_probabilities(scores: Array) -> bool:
    if scores.min() < 0 or scores.max() > 1:
        return False
    return scores.shape[1] == 1 or bool(np.abs(scores.sum(axis=1) - 1).max() <= SUM_TOLERANCE)
