"""Finds the columns that hold the predictions, given the labels that they should cover."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from natloss._display import listed, quoted
from natloss._refusal import Refusal
from natloss.scoring import _words
from natloss.scoring._classes import Classes
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._layout import groups, lists, lone, unseen
from natloss.scoring._layout.columns import Column, names_of, require, sums_to_one
from natloss.scoring._layout.groups import Group
from natloss.scoring._options import Options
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
        """In order: the user's choice, columns without names, one for each class, lists, one."""
        if self._options.pred:
            return self._of_chosen(self._named_by_user())
        numeric = list(filter(self._could_hold_scores, self._free))
        number_lists = [column for column in self._free if column.holds_number_lists]
        if not numeric and not number_lists:
            raise self._table.refuse(
                "no column holds predicted probabilities. Add one for each class, or choose with "
                "--pred."
            )
        if self._table.names is None and not number_lists:
            return self._of_chosen(numeric)
        if found := self._groups_in(numeric):
            return self._of_group(self._widest(found))
        if number_lists:
            return self._of_list(self._sole(lists.likely_predictions(number_lists)))
        if sums_to_one(shares := [c for c in numeric if c.is_share and not c.is_whole]):
            return self._of_chosen(shares)  # reading the labels will show which has no column
        column = self._lone_among(numeric, shares)
        if not self._options.logits:
            lone.refuse_confidence(self._table, column, self._free)
        return self._of_chosen([column])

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

    def _groups_in(self, numeric: list[Column]) -> list[Group]:
        are_logits, distinct = self._options.logits, dict[tuple[Column, ...], Group]()
        for group in groups.best_for(numeric, self._labels):
            kept = unseen.trimmed(self._table, group, self._keys, are_logits=are_logits)
            distinct.setdefault(tuple(kept.columns), kept)
        found = [group for group in distinct.values() if len(group.columns) > 1]
        # One-hot columns beside others are the truth, or the predicted class.
        found = [group for group in found if not group.is_one_hot] or found
        return [group for group in found if group.is_distribution != are_logits] or found

    def _widest(self, found: list[Group]) -> Group:
        """It must take in all the others."""
        widest = max(found, key=lambda group: len(group.columns))
        if all(set(group.columns) <= set(widest.columns) for group in found):
            return widest
        readings = " or ".join(f"({names_of(group.columns)})" for group in found[:3])
        raise self._table.refuse(f"the predictions could be {readings}. Choose them with --pred.")

    def _lone_among(self, numeric: list[Column], shares: list[Column]) -> Column:
        fractional = [column for column in numeric if not column.is_whole]
        whole = [column for column in numeric if column.is_whole]
        usable = fractional if self._options.logits else shares or fractional
        # It may be a feature, beside predictions of only 0 and 1.
        if len(usable) == 1 and whole and not lone.sounds_predicted(usable[0]):
            raise self._unclear(usable + whole)
        return self._sole(usable or whole)

    def _sole(self, columns: list[Column]) -> Column:
        """The only one, or the only one that is named as a score of the right kind."""
        scores = [column for column in columns if _words.is_score(column.name)]
        of_kind = [c for c in scores if _words.is_logit(c.name) == self._options.logits]
        if len(likely := of_kind or scores or columns) > 1:
            raise self._unclear(columns)
        return likely[0]

    def _unclear(self, columns: list[Column]) -> Refusal:
        return self._table.refuse(
            f"the columns {names_of(columns)} are not named after the labels "
            f"{listed(self._labels)}, and any could be the prediction. Choose with --pred, or name "
            "each column after its class."
        )

    def _of_chosen(self, columns: list[Column]) -> Forecasts:
        if len(columns) == 1:
            (column,) = columns
            return self._of_lone(column) if column.lists is None else self._of_list(column)
        if self._table.names is None:
            return self._forecasts(columns, Classes.numbered(len(columns)))
        best = groups.best_for(columns, self._labels)
        whole = [group for group in best if len(group.columns) == len(columns)]
        return self._of_group(whole[0] if whole else groups.stripped(columns))

    def _of_group(self, group: Group) -> Forecasts:
        if twice := [stem for stem, count in Counter(group.stems).items() if count > 1]:
            raise self._table.refuse(
                f"the class {quoted(twice[0])} has two columns. Rename or remove one."
            )
        return self._forecasts(group.columns, Classes(group.stems))

    def _of_lone(self, column: Column) -> Forecasts:
        classes = lone.classes_for(self._table, column, self._labels, self._options)
        return self._forecasts([column], classes)

    def _of_list(self, column: Column) -> Forecasts:
        if parallel := lists.parallel_to(self._table, column, self._free, self._keys):
            return self._forecasts([column], lists.classes_in(parallel, column), parallel.position)
        if (width := lists.width_of(column)) == 1:
            return self._of_lone(column)
        return self._forecasts([column], Classes.numbered(width))

    def _forecasts(
        self, columns: Sequence[Column], classes: Classes, names: int | None = None
    ) -> Forecasts:
        positions = [column.position for column in columns]
        is_list = len(columns) == 1 and columns[0].lists is not None
        return Forecasts(self._table, positions, classes, self._options.logits, is_list, names)
