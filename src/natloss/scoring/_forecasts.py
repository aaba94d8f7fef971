"""Reads a batch's predictions as a matrix with a column for each class, and checks them."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from natloss._kernels.protocol import SUM_TOLERANCE, Array
from natloss.scoring._classes import Classes, NoMatchError, OneAgainstOther
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import Batch, Table


@dataclass(eq=False)
class Forecasts:
    table: Table
    columns: list[int]
    classes: Classes
    are_logits: bool
    is_list: bool
    #: A column of lists that name the classes, row by row.
    names_column: int | None
    _could_be_probabilities: bool = field(default=True, init=False)

    @property
    def notices(self) -> list[str]:
        """Of all the batches that have been read."""
        notice = (
            f"{self.table.source}: the predictions were read as logits, but every row could hold "
            "probabilities. If they do, leave out --logits."
        )
        return [notice] if self.are_logits and self._could_be_probabilities else []

    @property
    def number_columns(self) -> list[int]:
        return [] if self.is_list else self.columns

    def read(self, batch: Batch) -> Array:
        """Logits, or probabilities whose rows may miss 1 by rounding."""
        is_lone = isinstance(self.classes, OneAgainstOther)
        if not self.is_list:
            scores = cells.numbers(self.table, batch, self.columns)
        elif self.names_column is None:
            scores = cells.list_matrix(
                self.table, batch, self.columns[0], len(self.classes) - is_lone
            )
        else:
            scores = self._from_parallel_lists(batch, self.names_column)
        if self.are_logits:
            if self._could_be_probabilities:
                self._could_be_probabilities = _are_probabilities(scores, is_lone=is_lone)
            if is_lone:  # infinite log-odds become a masked class
                scores = np.minimum(np.hstack([-scores, scores]), 0)
            self._check_logits(batch, scores)
            return scores
        self._check_range(batch, scores, 1 if is_lone else 1 + SUM_TOLERANCE)
        return np.hstack([1 - scores, scores]) if is_lone else scores

    def _from_parallel_lists(self, batch: Batch, names_column: int) -> Array:
        """A class that a row leaves out has probability 0."""
        values, lengths = cells.list_numbers(self.table, batch, self.columns[0])
        names, name_counts = cells.list_items(self.table, batch, names_column)
        rows = np.repeat(np.arange(len(lengths)), name_counts)
        if (is_bad := name_counts != lengths).any():
            problem = "the classes are not as many as their numbers. Give one for each."
            raise self.table.refuse(problem, batch.places[is_bad.argmax()], names_column)
        try:
            columns = self.classes.encode(cells.as_texts(names).fill_null(""))
        except NoMatchError as error:
            problem = "it names a class that the first rows do not. List every class in every row."
            raise self.table.refuse(problem, batch.places[rows[error.row]], names_column) from None
        scores = np.full((len(lengths), len(self.classes)), np.nan)
        scores[rows, columns] = values
        is_absent = np.isnan(scores)
        if (is_bad := len(self.classes) - is_absent.sum(axis=1) != lengths).any():
            problem = "it names a class twice. List each once."
            raise self.table.refuse(problem, batch.places[is_bad.argmax()], names_column)
        scores[is_absent] = -np.inf if self.are_logits else 0
        return scores

    def _check_range(self, batch: Batch, scores: Array, most: float) -> None:
        if scores.min() >= 0 and scores.max() <= most:
            return
        row, position = np.argwhere((scores < 0) | (scores > most))[0]
        raise self.table.refuse(
            f"{scores[row, position]:.6g} is not a probability. For logits or log-probabilities, "
            "pass --logits. For percentages, add a % sign.",
            batch.places[row],
            self.columns[0 if self.is_list else position],
        )

    def _check_logits(self, batch: Batch, scores: Array) -> None:
        if not (is_fine := np.isfinite(scores.max(axis=1))).all():
            row = is_fine.argmin()
            raise self.table.refuse(
                "a logit is +inf, or all are -inf, which is no distribution. Give finite ones.",
                batch.places[row],
                self.columns[0 if self.is_list else scores[row].argmax()],
            )


def _are_probabilities(scores: Array, *, is_lone: bool) -> bool:
    if scores.min() < 0 or scores.max() > 1:
        return False
    return is_lone or bool(np.abs(scores.sum(axis=1) - 1).max() <= SUM_TOLERANCE)
