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
        self._indexes: list[dict[Hashable, list[int]]] = [defaultdict(list) for _ in _KEYS]
        for column, name in enumerate(names):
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
    def column_of_one(self) -> int | None:
        """If the classes are 0 and 1, for which a label may be any share in between."""
        values = [_words.value_of(name) for name in self.names[:3]]
        return values.index(1) if values in ([0, 1], [1, 0]) else None  # type: ignore[arg-type]


class OneAgainstOther(Classes):
    """The second class has a probability of its own. The first is whatever other label turns up."""

    def __init__(self, positive: str) -> None:
        value, other = _words.value_of(positive), f"not {positive}"
        if value in (0, 1):
            other = str(not value).lower() if positive.isalpha() else str(int(not value))
        self._may_change = True
        super().__init__([other, positive])

    def column_of(self, label: str) -> int:
        if not self.matches(label) and self._may_change:
            super().__init__([label, self.names[1]])
        if not (found := self.matches(label)):
            raise NoMatchError(
                f"the label {quoted(label)} is neither {quoted(self.names[1])}, whose probability "
                "is "
                f"given, nor {quoted(self.names[0])}. One probability serves two classes: check "
                "--positive, or give each class a column."
            )
        self._may_change &= found[-1] == 1
        return found[-1]
