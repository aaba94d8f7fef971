"""Matches labels to the classes that the predictions are for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import polars as pl

from natloss._display import listed, quoted
from natloss._kernels.protocol import Array
from natloss.scoring import _words

_KEYS: tuple[Callable[[str], Hashable], ...] = (str, _words.fold, _words.value_of)


class NoMatchError(Exception):
    """Its text is the cause and the fix. The catcher knows the file."""

    row = 0


class Classes:
    """By exact text, then without case and spacing, then by value; each only if that is unique."""

    def __init__(self, names: Sequence[str], *, are_numbered: bool = False) -> None:
        self.names, self.are_numbered = list(names), are_numbered
        self._index_names()

    @staticmethod
    def numbered(count: int) -> Classes:
        return Classes(list(map(str, range(count))), are_numbered=True)

    def _index_names(self) -> None:
        self._indexes: list[dict[Hashable, list[int]]] = [defaultdict(list) for _ in _KEYS]
        for column, name in enumerate(self.names):
            for key, index in zip(_KEYS, self._indexes, strict=True):
                index[key(name)].append(column)
        self._indexes[-1].pop(None, None)

    def __len__(self) -> int:
        return len(self.names)

    def matches(self, label: str) -> list[int]:
        found = (index.get(key(label)) for key, index in zip(_KEYS, self._indexes, strict=True))
        return next(filter(None, found), [])

    def column_of(self, label: str) -> int:
        if len(found := self.matches(label)) == 1:
            return found[0]
        if found:
            raise NoMatchError(
                f"the label {quoted(label)} could be any of the classes "
                f"{listed(self.names[column] for column in found)}. Spell it exactly as one."
            )
        if self.are_numbered:
            raise NoMatchError(
                f"the label {quoted(label)} is not a class number from 0 to {len(self) - 1}. The "
                "predictions name no classes: number the labels from 0, or name the columns."
            )
        raise NoMatchError(
            f"the label {quoted(label)} has no column among the classes {listed(self.names)}. "
            "Correct it, add its column, or choose the columns with --pred."
        )

    def encode(self, labels: pl.Series) -> Array:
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
    def positive(self) -> str | None:
        """The class that a lone probability is for."""
        return None

    @property
    def column_of_one(self) -> int | None:
        """If the classes are 0 and 1, for which a label may be any share in between."""
        values = [_words.value_of(name) for name in self.names[:3]]
        return values.index(1) if values in ([0, 1], [1, 0]) else None  # type: ignore[arg-type]


class OneAgainstOther(Classes):
    """The second class has a probability of its own, and the first has the rest."""

    def __init__(self, positive: str, *, is_assumed: bool = False) -> None:
        """Unless the classes are assumed to be 0 and 1, the first takes the first other label."""
        value, other = _words.value_of(positive), f"not {positive}"
        if value in (0, 1):
            other = str(not value).lower() if positive.isalpha() else str(int(not value))
        self._is_other_known = is_assumed
        super().__init__([other, positive])

    @property
    def positive(self) -> str:
        return self.names[1]

    def column_of(self, label: str) -> int:
        if not self.matches(label) and not self._is_other_known:
            self.names[0] = label
            self._index_names()
        if not (found := self.matches(label)):
            other, positive = map(quoted, self.names)
            raise NoMatchError(
                f"the label {quoted(label)} is neither {positive}, whose probability is given, nor "
                f"{other}. Correct it, name the class with --positive, or give each class a column."
            )
        self._is_other_known |= found[-1] == 0
        return found[-1]
