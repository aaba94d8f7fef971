"""What a search for a column's role goes by: the user's options, and the columns still free."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from natloss._reporting.display import listed, quoted
from natloss.scoring import _words
from natloss.scoring._columns import Column, names_of, without
from natloss.scoring._reading.table import Table


@dataclass(frozen=True)
class Options:
    """The options of `score`. Columns are given by name, by pattern, or by number from 1."""

    label: str | None = None
    pred: tuple[str, ...] = ()
    id: str | None = None
    weight: str | None = None
    clusters: tuple[str, ...] = ()
    by: str | None = None
    #: The columns or patterns of other models in the first table.
    against: tuple[str, ...] = ()
    positive: str | None = None
    #: The class of a lone probability whose name does not say, as for a rival's.
    usual_positive: str | None = None
    logits: bool = False
    multilabel: bool = False
    clip: float | None = None

    @property
    def weight_and_clusters(self) -> tuple[str | None, ...]:
        return self.weight, *self.clusters


@dataclass(frozen=True)
class Search:
    """A table's columns that have no role yet, and what is known so far."""

    table: Table
    free: Sequence[Column]
    options: Options
    #: The true labels so far, and their column if it is in this table.
    labels: Sequence[str] = ()
    truth: Column | None = None

    @staticmethod
    def of(table: Table, options: Options) -> Search:
        """A search among all of a table's columns."""
        return Search(table, [Column(table, n) for n in range(table.width)], options)

    @cached_property
    def loose_keys(self) -> set[_words.Key]:
        """The true labels as a column's name may spell them."""
        return set(map(_words.loose_key, self.labels))

    @cached_property
    def keys(self) -> set[_words.Key]:
        """The true labels as a cell may spell them, which may be with a prefix such as LABEL_."""
        return set(map(_words.class_key, self.labels))

    def without(self, taken: Iterable[Column]) -> Search:
        return replace(self, free=without(self.free, taken))

    def without_named(self, *names: str | None) -> Search:
        """Leave out the columns with these names. Patterns are ignored: they yield to any role."""
        exact = [name for name in names if name and "*" not in name]
        return self.without(column for name in exact for column in self.named(name))

    def named(self, name: str) -> list[Column]:
        """The columns that have this exact name, or else its loose spelling, pattern or number."""
        pattern = name.replace("[", "[[]")
        for test in (
            lambda column: column.name == name,
            lambda column: _words.fold(column.name) == _words.fold(name),
            lambda column: "*" in name and fnmatch.fnmatchcase(column.name, pattern),
            lambda column: name == str(column.position + 1),
        ):
            if found := list(filter(test, self.free)):
                return found
        return []

    def require(self, name: str, flag: str) -> list[Column]:
        """The column that a flag names, or those of its pattern. Refuses if there is none."""
        if not (found := self.named(name)):
            raise self.table.refuse(
                f"there is no column {quoted(name)} for {flag}. Choose from {names_of(self.free)}."
                + " Columns are numbered from 1, and classes from 0." * (name == "0")
            )
        if len(found) > 1 and ("*" not in name or flag not in ("--pred", "--label", "--against")):
            problem = f"could be column {listed(column.position + 1 for column in found)}."
            raise self.table.refuse(f"{flag} {quoted(name)} {problem} Give its number.")
        return found
