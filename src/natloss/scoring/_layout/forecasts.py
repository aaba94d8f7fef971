"""Finds the columns that hold the predictions, given the labels that they should cover."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from natloss._display import listed, quoted
from natloss._kernels.protocol import SUM_TOLERANCE, Array
from natloss.scoring import _words
from natloss.scoring._classes import Classes
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._layout import groups, lone
from natloss.scoring._layout.columns import Column, miss_of, names_of, require, sums_to_one
from natloss.scoring._layout.groups import Group
from natloss.scoring._options import Options
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import Table


def find(
    table: Table, free: Sequence[Column], labels: Sequence[str], options: Options
) -> Forecasts:
    """`free` are the columns that have no other role."""
    return _Search(table, free, labels, options).result()


class _Search:
    def __init__(
        self, table: Table, free: Sequence[Column], labels: Sequence[str], options: Options
    ) -> None:
        self._table, self._free, self._labels, self._options = table, free, labels, options
        self._keys = set(map(_words.loose_key, labels))

    def result(self) -> Forecasts:
        if self._options.pred:
            return self._of_chosen(self._named_by_user())
        numeric = list(filter(self._could_hold_scores, self._free))
        lists = [column for column in self._free if column.holds_number_lists]
        if self._table.names is None and not lists:
            return self._of_chosen(self._sole(numeric) if len(numeric) < 2 else numeric)
        if found_groups := self._valid_groups(numeric):
            return self._of_group(self._one_of(found_groups))
        if lists:
            fractional = [
                c for c in lists if not _holds_whole_numbers(c) and not _words.is_truth(c.name)
            ]
            return self._of_chosen(self._sole(fractional or lists))
        found = self._lone_column(numeric)
        if len(found) == 1 and not self._options.logits:
            lone.refuse_confidence(self._table, found[0], self._free)
        return self._of_chosen(found)

    def _named_by_user(self) -> list[Column]:
        """A pattern passes over columns of text."""
        names = self._options.pred
        found = [c for name in names for c in require(self._table, self._free, name, "--pred")]
        usable = [c for c in found if c.is_numeric or c.name in names or c.lists is not None]
        return list(dict.fromkeys(usable or found))

    def _could_hold_scores(self, column: Column) -> bool:
        is_class = _words.loose_key(column.header) in self._keys
        is_label = _words.is_truth(column.header) and column.is_whole and not is_class
        return column.is_numeric and not (column.is_index or is_label)

    def _of_chosen(self, columns: list[Column]) -> Forecasts:
        if len(columns) == 1:
            return (
                self._of_lone(columns[0]) if columns[0].lists is None else self._of_list(columns[0])
            )
        if self._table.names is None:
            return self._forecasts(columns, _numbered(len(columns)))
        whole = [
            g for g in groups.best_for(columns, self._labels) if len(g.columns) == len(columns)
        ]
        return self._of_group(whole[0] if whole else groups.stripped(columns))

    def _of_group(self, group: Group) -> Forecasts:
        if len(set(group.stems)) < len(group.stems):
            twice = next(stem for stem in group.stems if group.stems.count(stem) > 1)
            raise self._table.refuse(
                f"the class {quoted(twice)} has two columns. Rename or remove one."
            )
        return self._forecasts(group.columns, Classes(group.stems))

    def _forecasts(
        self, columns: Sequence[Column], classes: Classes, names: int | None = None
    ) -> Forecasts:
        positions = [column.position for column in columns]
        is_list = columns[0].lists is not None
        return Forecasts(self._table, positions, classes, self._options.logits, is_list, names)

    def _valid_groups(self, numeric: list[Column]) -> list[Group]:
        found = [self._trimmed(group) for group in groups.best_for(numeric, self._labels)]
        found = list({tuple(g.columns): g for g in reversed(found) if len(g.columns) > 1}.values())
        # One-hot columns beside others are the truth, or the predicted class.
        found = [group for group in found if not group.is_one_hot] or found
        return [group for group in found if group.is_distribution != self._options.logits] or found

    def _trimmed(self, group: Group) -> Group:
        """A column that no label matches may be a class that has not occurred yet."""
        pairs = zip(group.columns, group.stems, strict=True)
        kept = [column for column, stem in pairs if _words.loose_key(stem) in self._keys]
        others = sorted(set(group.columns) - set(kept), key=lambda column: column.position)
        if self._options.logits:
            others = [column for column in others if not column.is_whole]
            span = range(kept[0].position, kept[-1].position)
            doubtful = [c for c in others if c.position not in span and not c.header.isdigit()]
            if doubtful and group.affix == ("", ""):
                raise self._table.refuse(
                    f"no label so far is {names_of(doubtful)}, so these may not be classes. Choose "
                    "the logits with --pred, or all columns of numbers with --pred '*'."
                )
            return group.keeping(kept + others)
        return group.keeping(kept + _unseen_classes(kept, others, is_bare=group.affix == ("", "")))

    def _one_of(self, found: list[Group]) -> Group:
        widest = max(found, key=lambda group: len(group.columns))
        if all(set(group.columns) <= set(widest.columns) for group in found):
            return widest
        readings = " or ".join(f"({names_of(group.columns)})" for group in reversed(found[:3]))
        raise self._table.refuse(f"the predictions could be {readings}. Choose them with --pred.")

    def _lone_column(self, numeric: list[Column]) -> list[Column]:
        fractional = [column for column in numeric if not column.is_whole]
        shares = [column for column in fractional if column.is_share]
        if sums_to_one(shares):
            return shares  # classes after all, and reading the labels will show which has no column
        usable = fractional if self._options.logits else shares or fractional
        if len(usable) == 1 and len(numeric) > 1 and not _sounds_predicted(usable[0]):
            usable = usable + [column for column in numeric if column.is_whole]
            return self._sole(usable, by_name=False)
        return self._sole(usable or [c for c in numeric if _words.is_score(c.name)] or numeric)

    def _sole(self, columns: list[Column], *, by_name: bool = True) -> list[Column]:
        likely = [column for column in columns if by_name and _words.is_score(column.name)]
        likely = [c for c in likely if _words.is_logit(c.name) == self._options.logits] or likely
        if len(columns) == 1 or len(likely) == 1:
            return likely or columns
        if not columns:
            raise self._table.refuse(
                "no column holds predicted probabilities. Add one for each class, or choose with "
                "--pred."
            )
        raise self._table.refuse(
            f"the columns {names_of(columns)} are not named after the labels "
            f"{listed(self._labels)}, and any could be the prediction. Choose with --pred, or name "
            "each column after its class."
        )

    def _of_lone(self, column: Column) -> Forecasts:
        classes = lone.classes_for(self._table, column, self._labels, self._options)
        return self._forecasts([column], classes)

    def _of_list(self, column: Column) -> Forecasts:
        assert column.lists is not None
        lengths = column.lists.list.len()
        parallel = [
            other
            for other in self._free
            if other is not column
            and other.lists is not None
            and 2 * (other.lists.list.len() == lengths).sum() > len(lengths)
            and self._keys.intersection(map(_words.loose_key, _items(other)))
            and (not other.holds_number_lists or _lists_classes(other))
        ]
        if len(parallel) > 1:
            problem = f"the classes of {quoted(column.name)} could be in {names_of(parallel)}."
            raise self._table.refuse(f"{problem} Keep one of those.")
        if parallel:
            names = _items(parallel[0])
            # If every row lists every class, other spellings are not further classes.
            distinct = {_words.loose_key(name): name for name in reversed(names)}
            if len(distinct) == lengths.max():
                names = [name for name in names if distinct[_words.loose_key(name)] == name]
            return self._forecasts([column], Classes(names), parallel[0].position)
        width = int(lengths.filter(lengths > 0)[0])
        return self._of_lone(column) if width == 1 else self._forecasts([column], _numbered(width))


def _unseen_classes(seen: list[Column], others: list[Column], *, is_bare: bool) -> list[Column]:
    """Those of the other columns that bring the rows' sums to 1."""

    def miss(total: Array) -> float:
        return float(np.minimum(np.abs(total - 1), 1).mean())

    values = {c: np.clip(np.nan_to_num(c.values), -1, 2) for c in seen + others}
    shares = [column for column in others if column.is_share and values[column].any()]
    total, added = np.sum([values[column] for column in seen], axis=0), []
    with_all = total + np.sum([values[column] for column in shares], axis=0)
    for column in sorted(shares, key=lambda column: -values[column].sum()):
        if miss(total + values[column]) < miss(total):
            total = total + values[column]
            added.append(column)
    # Rounding can make any one small class look needless.
    added = shares if miss(with_all) <= min(2 * miss(total), SUM_TOLERANCE) else added
    if miss_of(seen + added) > SUM_TOLERANCE:
        return []
    # A column of zeros says nothing for itself: it must share the affix, or stand beside the rest.
    zeros = {column.position: column for column in others if not values[column].any()}
    frontier = (
        list(zeros)
        if not is_bare
        else [c.position + step for c in seen + added for step in (-1, 1)]
    )
    for position in frontier:
        if position in zeros:
            added.append(zeros.pop(position))
            frontier += [position - 1, position + 1]
    return added


def _sounds_predicted(column: Column) -> bool:
    name = column.name.casefold()
    has_word = any(word in name for word in ("prob", "score", "logit", "confidence", "risk"))
    return (
        has_word
        or _words.is_predicted(name)
        or len(lone.subjects_of(column)) > 1
        or _words.is_score(name)
    )


def _numbered(count: int) -> Classes:
    return Classes(list(map(str, range(count))), are_numbered=True)


def _items(column: Column) -> list[str]:
    assert column.lists is not None
    items = cells.as_texts(column.lists.explode()).drop_nulls()
    return list(items.unique(maintain_order=True))


def _holds_whole_numbers(column: Column) -> bool:
    assert column.lists is not None
    values = cells.as_numbers(column.lists.head(100).explode().to_frame(), False)
    return not (values > np.floor(values)).any()


def _lists_classes(column: Column) -> bool:
    """Numbers that name classes, unlike one-hot rows or token ids."""
    is_named = any(word in column.name.casefold() for word in ("class", "label", "indices"))
    assert column.lists is not None
    is_distinct = (column.lists.list.n_unique() == column.lists.list.len()).all()
    return is_named and is_distinct and _holds_whole_numbers(column)
