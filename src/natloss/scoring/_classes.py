"""Matches labels to the classes that the predictions are for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import product

import numpy as np
import polars as pl

from natloss._kernels.protocol import Array
from natloss._reporting.display import listed, quoted
from natloss.scoring import _words

_KEYS: tuple[Callable[[str], Hashable], ...] = (str, _words.fold, _words.value_of)
_NAME_THE_CLASSES = (
    "Name each column after its class, or write each label as the position of its class's number "
    "in the row."
)


class NoMatchError(Exception):
    """A label has no class. The message gives the cause and the fix, but not the file."""

    row = 0


class Classes:
    """The classes of the predictions' columns, to which labels are matched.

    A label matches by its exact text, or else without case and spacing, by value, or without a
    prefix such as "LABEL_". The match must be unique.
    """

    #: The class that a single probability is for.
    positive: str | None = None

    def __init__(self, names: Sequence[str], *, are_numbered: bool = False) -> None:
        self.names, self.are_numbered = list(names), are_numbered
        self._keys = _KEYS if are_numbered else (*_KEYS, _words.class_key)
        self._index_names()

    @staticmethod
    def numbered(count: int) -> Classes:
        """Classes that have no names, and go by their positions from 0."""
        return Classes(list(map(str, range(count))), are_numbered=True)

    def _index_names(self) -> None:
        self._indexes = {key: defaultdict[Hashable, list[int]](list) for key in self._keys}
        for (key, index), (column, name) in product(self._indexes.items(), enumerate(self.names)):
            if (value := key(name)) is not None:
                index[value].append(column)

    def __len__(self) -> int:
        return len(self.names)

    def matches(self, label: str) -> list[int]:
        """The columns that a label could be for, by the strictest spelling that has any."""
        found = (index.get(key(label)) for key, index in self._indexes.items())
        return next(filter(None, found), [])

    def column_of(self, label: str) -> int:
        """The one column that a label is for. Raises `NoMatchError` if there is none."""
        if len(found := self.matches(label)) == 1:
            return found[0]
        if found:
            raise NoMatchError(
                f"the label {quoted(label)} could be any of the classes "
                f"{listed(self.names[column] for column in found)}. Spell it exactly as one."
            )
        if self.are_numbered:
            raise NoMatchError(
                f"the label {quoted(label)} is not a class number from 0 to {len(self) - 1}, and "
                f"the predictions name no classes. {_NAME_THE_CLASSES}"
            )
        several = " If it lists several, pass --multilabel." if set(label) & set("|;,") else ""
        raise NoMatchError(
            f"the label {quoted(label)} has no column among the classes {listed(self.names)}. "
            f"Spell the labels and the classes alike, add its class, or remove the row.{several}"
        )

    def order_of(self, names: Sequence[str]) -> list[int] | None:
        """The column of each of `names`, if they are these very classes in some order."""
        found = [column for name in names for column in self.matches(name)]
        is_same = len(names) == len(self) and sorted(found) == list(range(len(self)))
        return found if is_same else None

    def encode(self, labels: pl.Series) -> Array:
        """The column of each label. A `NoMatchError` has the row of the first without one."""
        distinct = labels.unique(maintain_order=True)
        columns = np.empty(len(distinct), np.int64)
        for position, label in enumerate(distinct):
            try:
                columns[position] = self.column_of(label)
            except NoMatchError as error:
                error.row = labels.index_of(label) or 0
                raise
        encoded: Array = columns[labels.cast(pl.Enum(distinct)).to_physical().to_numpy()]
        return encoded

    @property
    def column_of_one(self) -> int | None:
        """The column of class 1, if the classes are 0 and 1. A label may then be any share."""
        values = [_words.value_of(name) for name in self.names[:3]]
        return values.index(1) if values in ([0, 1], [1, 0]) else None  # type: ignore[arg-type]


class OneAgainstOther(Classes):
    """Two classes, of which the second has a probability of its own and the first has the rest.

    The first class is the first other label to be read, which must be one of `others`, if given.
    """

    def __init__(self, positive: str, others: Sequence[str] = ()) -> None:
        value, other = _words.value_of(positive), f"not {positive}"
        if value in (0, 1):
            other = str(not value).lower() if positive.isalpha() else str(int(not value))
        self._others, self._is_other_known = Classes(others), False
        self.positive = positive
        super().__init__([other, positive])

    def name_other(self, label: str) -> None:
        """Take a label for the first class, if that is still open and may have this name."""
        may_be_other = not len(self._others) or self._others.matches(label)
        if may_be_other and not self._is_other_known and not self.matches(label):
            self.names[0], self._is_other_known = label, True
            self._index_names()

    def column_of(self, label: str) -> int:
        self.name_other(label)
        if not (found := self.matches(label)):
            other, positive = map(quoted, self.names)
            raise NoMatchError(
                f"the label {quoted(label)} is neither {positive}, whose probability is given, nor "
                f"{other}. Correct or remove it, or name the right class with --positive. "
                "More classes need a column each."
            )
        self._is_other_known |= found[-1] == 0
        return found[-1]
