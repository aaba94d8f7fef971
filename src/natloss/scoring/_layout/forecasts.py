"""Finds the columns that hold the predictions, given the labels that they should cover."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from natloss._reporting.display import listed, quoted
from natloss._reporting.refusal import Refusal
from natloss.scoring import _words
from natloss.scoring._classes import Classes
from natloss.scoring._forecasts import Forecasts, PairedForecasts
from natloss.scoring._layout import class_names, groups, numbering, single_probability, unseen
from natloss.scoring._layout.columns import Column, names_of, require, sums_to_one, without
from natloss.scoring._layout.groups import Group
from natloss.scoring._options import Options
from natloss.scoring._reading.table import Table


def find(
    table: Table,
    free: Sequence[Column],
    labels: Sequence[str],
    truth: Column | None,
    options: Options,
) -> Forecasts:
    """Find the predictions among the `free` columns. `truth` is the labels' column, if here."""
    return _Search(table, free, labels, truth, options).result()


@dataclass
class _Search:
    table: Table
    free: Sequence[Column]
    labels: Sequence[str]
    truth: Column | None
    options: Options

    def __post_init__(self) -> None:
        self.keys = set(map(_words.loose_key, self.labels))

    def result(self) -> Forecasts:
        """Try the user's choice, unnamed columns, a column for each class, a list, one column."""
        if self.options.pred:
            return self._of_chosen(self._named_by_user())
        numeric = list(filter(self._could_hold_scores, self.free))
        lists = [column for column in self.free if column.holds_number_lists]
        if not numeric and not lists:
            self._refuse_printed_objects()
            raise self.table.refuse(
                "no column holds predicted probabilities. Add one for each class."
            )
        if self.table.names is None and not lists:
            return self._of_chosen(self._without_labels(numeric))
        if found := self._groups_in(numeric):
            return self._of_columns(self._widest(found))
        # Whole numbers are ids or one-hot rows, unless there is nothing else.
        likely = [c for c in lists if c.has_fractions_in_lists and not _words.is_truth(c.name)]
        shares = [column for column in numeric if column.is_share and not column.is_whole]
        if likely or (lists and not shares):
            return self._of_chosen([self._sole(likely or lists)])
        if sums_to_one(shares):
            return self._of_chosen(shares)  # reading the labels will show which has no column
        if not any(map(single_probability.sounds_predicted, shares)):
            self._refuse_printed_objects()
        return self._of_chosen([self._single_among(numeric, shares)])

    def _refuse_printed_objects(self, among: Sequence[Column] = ()) -> None:
        for column in among or self.free:
            if column.holds_printed_probabilities:
                raise self.table.refuse(
                    "its probabilities have been written out as text. Save the table as JSON "
                    "Lines or Parquet, or give each class a column.",
                    column=column.position,
                )

    def _without_labels(self, numeric: list[Column]) -> list[Column]:
        """Of unnamed columns, those that are no ids or class numbers."""
        whole = [c for c in numeric if c.is_whole and len(c.labels) > 1]
        rest = without(numeric, whole)
        if all(column.is_whole for column in numeric) or sums_to_one(numeric):
            return numeric
        if not self.options.logits or (len(rest) > 1 and self._of_pairs(rest)):
            return rest
        if whole and len(whole[0].values) > 3:
            raise self.table.refuse(
                "it holds only whole numbers, so it may be no logit. Choose those with --pred.",
                column=whole[0].position,
            )
        return numeric

    def _named_by_user(self) -> list[Column]:
        """The columns of --pred. A pattern passes over those of text."""
        names = self.options.pred
        found = [c for name in names for c in require(self.table, self.free, name, "--pred")]
        usable = [c for c in found if c.is_numeric or c.name in names or c.holds_number_lists]
        return list(dict.fromkeys(usable or found))

    def _could_hold_scores(self, column: Column) -> bool:
        is_class = _words.loose_key(column.header) in self.keys
        is_label = _words.is_truth(column.header) and column.is_whole and not is_class
        return column.is_numeric and not (column.is_index or column.is_pandas_index or is_label)

    def _groups_in(self, numeric: list[Column]) -> list[Group]:
        are_logits, distinct = self.options.logits, dict[tuple[Column, ...], Group]()
        for group in groups.best_for(numeric, self.labels):
            kept = unseen.trimmed(self.table, group, self.keys, are_logits=are_logits)
            distinct.setdefault(tuple(kept.columns), kept)
        found = [group for group in distinct.values() if len(group.columns) > 1]
        # One-hot columns beside others are the truth, or the predicted class.
        found = [group for group in found if not group.is_one_hot] or found
        return [group for group in found if group.is_distribution != are_logits] or found

    def _widest(self, found: list[Group]) -> Group:
        """The group that contains every other. Refuses if there is none."""
        widest = max(found, key=lambda group: len(group.columns))
        if all(set(group.columns) <= set(widest.columns) for group in found):
            return widest
        readings = " or ".join(f"({names_of(group.columns)})" for group in found[:3])
        raise self.table.refuse(f"the predictions could be {readings}. Choose them with --pred.")

    def _single_among(self, numeric: list[Column], shares: list[Column]) -> Column:
        fractional = [column for column in numeric if not column.is_whole]
        whole = [column for column in numeric if column.is_whole]
        usable = fractional if self.options.logits else shares or fractional
        # It may be a feature, beside predictions of only 0 and 1.
        if len(usable) == 1 and whole and not single_probability.sounds_predicted(usable[0]):
            raise self._unclear(usable + whole)
        return self._sole(usable or whole)

    def _sole(self, columns: list[Column]) -> Column:
        """The only column, or the only one that is named as a score of the right kind."""
        scores = [column for column in columns if _words.is_score(column.name)]
        of_kind = [c for c in scores if _words.is_logit(c.name) == self.options.logits]
        if len(likely := of_kind or scores or columns) > 1:
            raise self._unclear(columns)
        return likely[0]

    def _unclear(self, columns: list[Column]) -> Refusal:
        return self.table.refuse(
            f"the columns {names_of(columns)} are not named after the labels "
            f"{listed(self.labels)}, and any could be the prediction. Choose with --pred, or name "
            "each column after its class."
        )

    def _of_chosen(self, columns: list[Column]) -> Forecasts:
        if len(columns) > 1:
            best = groups.best_for(columns, self.labels)
            whole = [group for group in best if len(group.columns) == len(columns)]
            return self._of_columns(whole[0] if whole else groups.stripped(columns))
        (column,) = columns
        self._refuse_printed_objects(columns)
        if column.width == 1:
            return single_probability.forecasts_of(
                self.table, column, self.free, self.labels, self.truth, self.options
            )
        if column.width > 3 and _holds_pairs(column):
            problem = "its lists hold classes between the numbers. Give each a list of its own."
            raise self.table.refuse(problem, column=column.position)
        return self._of_pairs(columns) or self._by_position(columns, Classes.numbered(column.width))

    def _of_columns(self, group: Group) -> Forecasts:
        columns, values = group.columns, list(map(_words.value_of, group.stems))
        is_numbered = set(values) in ({*range(len(values))}, {*range(1, len(values) + 1)})
        is_by_name = not is_numbered and not self.keys.isdisjoint(
            map(_words.loose_key, group.stems)
        )
        if not is_by_name and (paired := self._of_pairs(columns)):
            return paired
        if self.table.names is None:
            return self._by_position(columns, Classes.numbered(len(columns)))
        if twice := [stem for stem, count in Counter(group.stems).items() if count > 1]:
            raise self.table.refuse(
                f"the class {quoted(twice[0])} has two columns. Rename or remove one."
            )
        if is_numbered and _words.mentions_rank(group.affix_text):
            raise self.table.refuse(
                f"the columns {names_of(columns)} are named as ranks. Put a column with its class "
                "beside each, or give each class its own column, under a name such as 'class_0'."
            )
        # The numbers in "prob_1, prob_2" may count ranks. Those of "class_1" or "p0, p1" do not.
        if is_numbered and not _words.mentions_class(group.affix_text) and set(values) != {0, 1}:
            return self._by_position(columns, Classes(group.stems))
        return self._forecasts(Forecasts, columns, Classes(group.stems))

    def _of_pairs(self, columns: list[Column]) -> Forecasts | None:
        names = class_names.find(self.table, columns, self.free, self.labels, self.truth)
        if names is None:
            return None
        found = self._forecasts(PairedForecasts, columns, names.classes)
        found.names_columns = [column.position for column in names.columns]
        return found

    def _by_position(self, columns: list[Column], classes: Classes) -> Forecasts:
        found = self._forecasts(Forecasts, columns, classes)
        found.is_assumed = True
        numbering.require_agreement(
            found, without(self.free, columns), self.truth, is_chosen=self.options.label is not None
        )
        return found

    def _forecasts(
        self, kind: type[Forecasts], columns: list[Column], classes: Classes
    ) -> Forecasts:
        positions = [column.position for column in columns]
        return kind(self.table, positions, classes, self.options.logits, is_list=len(columns) == 1)


def _holds_pairs(column: Column) -> bool:
    """Whether every other item of its lists is a class number, between fractions."""
    halves = column.items[::2], column.items[1::2]
    are_classes = any((half == half.round()).all() and half.max() > 0 for half in halves)
    is_telling = column.width % 2 == 0 and len(column.items) > 2 * column.width
    return are_classes and is_telling and column.has_fractions_in_lists
