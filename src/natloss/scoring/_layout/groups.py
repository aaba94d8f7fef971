"""Columns that are named after classes, bare or with a common prefix and suffix."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from natloss.scoring import _words
from natloss.scoring._layout.columns import Column, sums_to_one

# An acronym, a word, a number or any one other character.
_TOKEN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+|.", re.DOTALL)
_MOST_TOKENS = 8
Affix = tuple[str, str]


class Group(NamedTuple):
    """Columns whose names have the same prefix and suffix."""

    affix: Affix
    columns: list[Column]
    #: The class that each is named after.
    stems: list[str]

    @property
    def affix_text(self) -> str:
        return "".join(self.affix)

    @property
    def is_bare(self) -> bool:
        return not any(self.affix)

    @property
    def is_distribution(self) -> bool:
        return sums_to_one(self.columns)

    @property
    def is_one_hot(self) -> bool:
        return self.is_distribution and all(column.is_whole for column in self.columns)

    def keeping(self, kept: Sequence[Column]) -> Group:
        members = set(kept)
        pairs = [pair for pair in zip(self.columns, self.stems, strict=True) if pair[0] in members]
        return Group(self.affix, [column for column, _ in pairs], [stem for _, stem in pairs])


def groups_of(columns: Sequence[Column], *, at_words: bool = False) -> list[Group]:
    """A group for each affix that any column's name could have."""
    found: dict[Affix, Group] = {}
    for column in columns:
        for prefix, stem, suffix in _splits(column.header, at_words):
            affix = prefix.casefold(), suffix.casefold()
            group = found.setdefault(affix, Group(affix, [], []))
            group.columns.append(column)
            group.stems.append(stem)
    return list(found.values())


def best_for(columns: Sequence[Column], labels: Sequence[str]) -> list[Group]:
    """The groups that have a column for the most labels. Each is in its plainest reading."""
    keys = set(map(_words.loose_key, labels))
    by_score: dict[int, dict[tuple[int, ...], Group]] = defaultdict(dict)
    for group in sorted(groups_of(columns), key=lambda group: len(group.affix_text)):
        matched = keys.intersection(map(_words.loose_key, group.stems))
        members = tuple(column.position for column in group.columns)
        by_score[len(matched)].setdefault(members, group)
    by_score.pop(0, None)
    return list(by_score[max(by_score)].values()) if by_score else []


def stripped(columns: Sequence[Column]) -> Group:
    """These columns as a group, by the longest prefix and suffix that they all have."""
    groups = groups_of(columns, at_words=True)
    whole = [group for group in groups if len(group.columns) == len(columns)]
    plain = Group(("", ""), list(columns), [column.header for column in columns])
    return max(whole, key=lambda group: len(group.affix_text), default=plain)


def _splits(name: str, at_words: bool) -> Iterator[tuple[str, str, str]]:
    """Each way to read a name as a prefix, a class and a suffix."""
    edges = [0, *(token.end() for token in _TOKEN.finditer(name))]
    starts = set(edges[:_MOST_TOKENS])
    if not at_words:  # as in "pcat" and "probcat"
        starts |= {len(word) for word in ("p", "prob") if name.casefold().startswith(word)}
    for start, end in product(starts, edges[-_MOST_TOKENS:]):
        prefix, stem, suffix = name[:start], name[start:end], name[end:]
        is_trim = stem == name or stem == stem.strip("_. ")
        if stem and is_trim and not _cuts_number(prefix, stem, suffix):
            yield prefix, stem, suffix


def _cuts_number(prefix: str, stem: str, suffix: str) -> bool:
    """Whether this split parts a number from its minus or its decimals."""
    if stem[0].isdigit() and re.search(r"(^|_)-$|\d\.$", prefix):
        return True
    return re.match(r"\.\d*[1-9]", suffix) is not None
