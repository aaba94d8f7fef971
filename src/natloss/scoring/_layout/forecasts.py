"""Finds the columns that hold the predictions, given the labels that they should cover."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from natloss._reporting.display import listed, quoted
from natloss._reporting.refusal import Refusal
from natloss.scoring import _words
from natloss.scoring._classes import Classes
from natloss.scoring._forecasts import Forecasts, PairedForecasts
from natloss.scoring._layout import class_names, groups, numbering, single_probability, unseen
from natloss.scoring._layout.columns import Column, Search, names_of, require, sums_to_one, without
from natloss.scoring._layout.groups import Group


def find(search: Search) -> Forecasts:
    """Find the predictions: those of --pred, a column for each class, a list, or one column."""
    if names := search.options.pred:
        named = [c for name in names for c in require(search.table, search.free, name, "--pred")]
        # A pattern passes over the columns of text.
        usable = [c for c in named if c.is_numeric or c.name in names or c.holds_number_lists]
        return _of_columns(search, list(dict.fromkeys(usable or named)))
    keys = set(map(_words.loose_key, search.labels))
    numeric = [column for column in search.free if _could_hold_scores(column, keys)]
    lists = [column for column in search.free if column.holds_number_lists]
    if not numeric and not lists:
        _refuse_printed_objects(search.free)
        problem = "no column holds predicted probabilities. Add one for each class."
        raise search.table.refuse(problem)
    if search.table.names is None and not lists:
        return _of_columns(search, _without_labels(search, numeric))
    if found := _groups_in(search, numeric, keys):
        return _of_group(search, _widest(search, found))
    # Whole numbers are ids or one-hot rows, unless there is nothing else.
    likely = [c for c in lists if c.has_fractions_in_lists and not _words.is_truth(c.name)]
    shares = [column for column in numeric if column.is_share and not column.is_whole]
    if likely or (lists and not shares):
        return _of_columns(search, [_sole(search, likely or lists)])
    if sums_to_one(shares):
        return _of_columns(search, shares)  # reading the labels will show which has no column
    if not any(map(single_probability.sounds_predicted, shares)):
        _refuse_printed_objects(search.free)
    return _of_columns(search, [_single_among(search, numeric, shares)])


def _refuse_printed_objects(columns: Sequence[Column]) -> None:
    for column in columns:
        if column.holds_printed_probabilities:
            raise column.refuse(
                "its probabilities have been written out as text. Save the table as JSON Lines or "
                "Parquet, or give each class a column."
            )


def _without_labels(search: Search, numeric: list[Column]) -> list[Column]:
    """The unnamed columns that are no ids or class numbers."""
    whole = [c for c in numeric if c.is_whole and len(c.labels) > 1]
    rest = without(numeric, whole)
    if all(column.is_whole for column in numeric) or sums_to_one(numeric):
        return numeric
    if not search.options.logits or (len(rest) > 1 and _with_class_names(search, rest)):
        return rest
    if whole and len(whole[0].values) > 3:
        problem = "it holds only whole numbers, so it may be no logit."
        raise whole[0].refuse(f"{problem} Choose those with --pred.")
    return numeric


def _could_hold_scores(column: Column, keys: set[_words.Key]) -> bool:
    is_class = _words.loose_key(column.header) in keys
    is_label = _words.is_truth(column.header) and column.is_whole and not is_class
    return column.is_numeric and not (column.is_index or column.is_pandas_index or is_label)


def _groups_in(search: Search, numeric: list[Column], keys: set[_words.Key]) -> list[Group]:
    """The groups of columns that are named after the labels, and could be the predictions."""
    are_logits, distinct = search.options.logits, dict[tuple[Column, ...], Group]()
    for group in groups.best_for(numeric, search.labels):
        kept = unseen.trimmed(group, keys, are_logits=are_logits)
        distinct.setdefault(tuple(kept.columns), kept)
    found = [group for group in distinct.values() if len(group.columns) > 1]
    # One-hot columns beside others are the truth, or the predicted class.
    found = [group for group in found if not group.is_one_hot] or found
    return [group for group in found if group.is_distribution != are_logits] or found


def _widest(search: Search, found: list[Group]) -> Group:
    """The group that contains every other. Refuses if there is none."""
    widest = max(found, key=lambda group: len(group.columns))
    if all(set(group.columns) <= set(widest.columns) for group in found):
        return widest
    readings = " or ".join(f"({names_of(group.columns)})" for group in found[:3])
    raise search.table.refuse(f"the predictions could be {readings}. Choose them with --pred.")


def _single_among(search: Search, numeric: list[Column], shares: list[Column]) -> Column:
    """The one column that holds the predictions. Refuses if it is not clear which."""
    fractional = [column for column in numeric if not column.is_whole]
    whole = [column for column in numeric if column.is_whole]
    usable = fractional if search.options.logits else shares or fractional
    # It may be a feature, beside predictions of only 0 and 1.
    if len(usable) == 1 and whole and not single_probability.sounds_predicted(usable[0]):
        raise _unclear(search, usable + whole)
    return _sole(search, usable or whole)


def _sole(search: Search, columns: list[Column]) -> Column:
    """The only column, or the only one that is named as a score of the right kind."""
    scores = [column for column in columns if _words.is_score(column.name)]
    of_kind = [c for c in scores if _words.is_logit(c.name) == search.options.logits]
    if len(likely := of_kind or scores or columns) > 1:
        raise _unclear(search, columns)
    return likely[0]


def _unclear(search: Search, columns: list[Column]) -> Refusal:
    return search.table.refuse(
        f"the columns {names_of(columns)} are not named after the labels "
        f"{listed(search.labels)}, and any could be the prediction. Choose with --pred, or name "
        "each column after its class."
    )


def _of_columns(search: Search, columns: list[Column]) -> Forecasts:
    """The predictions in these columns, whether they are one number, a list, or several."""
    if len(columns) > 1:
        best = groups.best_for(columns, search.labels)
        whole = [group for group in best if len(group.columns) == len(columns)]
        return _of_group(search, whole[0] if whole else groups.stripped(columns))
    (column,) = columns
    _refuse_printed_objects(columns)
    if column.width == 1:
        return single_probability.forecasts_of(search, column)
    if column.width > 3 and _holds_pairs(column):
        problem = "its lists hold classes between the numbers. Give each a list of its own."
        raise column.refuse(problem)
    paired = _with_class_names(search, columns)
    return paired or _by_position(search, columns, Classes.numbered(column.width))


def _of_group(search: Search, group: Group) -> Forecasts:
    """The predictions in several columns, whose classes are in other columns or in the names."""
    columns, values = group.columns, list(map(_words.value_of, group.stems))
    is_numbered = set(values) in ({*range(len(values))}, {*range(1, len(values) + 1)})
    keys = set(map(_words.loose_key, search.labels))
    is_by_name = not is_numbered and not keys.isdisjoint(map(_words.loose_key, group.stems))
    if not is_by_name and (paired := _with_class_names(search, columns)):
        return paired
    if search.table.names is None:
        return _by_position(search, columns, Classes.numbered(len(columns)))
    if twice := [stem for stem, count in Counter(group.stems).items() if count > 1]:
        problem = f"the class {quoted(twice[0])} has two columns. Rename or remove one."
        raise search.table.refuse(problem)
    if is_numbered and _words.mentions_rank(group.affix_text):
        raise search.table.refuse(
            f"the columns {names_of(columns)} are named as ranks. Put a column with its class "
            "beside each, or give each class its own column, under a name such as 'class_0'."
        )
    # The numbers in "prob_1, prob_2" may count ranks. Those of "class_1" or "p0, p1" do not.
    if is_numbered and not _words.mentions_class(group.affix_text) and set(values) != {0, 1}:
        return _by_position(search, columns, Classes(group.stems))
    return _forecasts(search, Forecasts, columns, Classes(group.stems))


def _with_class_names(search: Search, columns: list[Column]) -> Forecasts | None:
    """The predictions in these columns, if others name their classes row by row."""
    names = class_names.find(search, columns)
    if names is None:
        return None
    found = _forecasts(search, PairedForecasts, columns, names.classes)
    found.names_columns = [column.position for column in names.columns]
    return found


def _by_position(search: Search, columns: list[Column], classes: Classes) -> Forecasts:
    """The predictions in these columns, with only their order to say which class is which."""
    found = _forecasts(search, Forecasts, columns, classes)
    found.is_assumed = True
    numbering.require_agreement(search, found)
    return found


def _forecasts(
    search: Search, kind: type[Forecasts], columns: list[Column], classes: Classes
) -> Forecasts:
    positions = [column.position for column in columns]
    return kind(search.table, positions, classes, search.options.logits, is_list=len(columns) == 1)


def _holds_pairs(column: Column) -> bool:
    """Whether every other item of its lists is a class number, between fractions."""
    halves = column.items[::2], column.items[1::2]
    are_classes = any((half == half.round()).all() and half.max() > 0 for half in halves)
    is_telling = column.width % 2 == 0 and len(column.items) > 2 * column.width
    return are_classes and is_telling and column.has_fractions_in_lists
