"""Finds the columns that hold the predictions, given the labels that they should cover."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from natloss._reporting.display import listed, quoted
from natloss._reporting.refusal import Refusal
from natloss.scoring import _words
from natloss.scoring._classes import Classes
from natloss.scoring._columns import Column, names_of, sums_to_one, without
from natloss.scoring._forecasts import Forecasts, PairedForecasts
from natloss.scoring._layout import class_names, groups
from natloss.scoring._layout.groups import Group
from natloss.scoring._layout.search import Search
from natloss.scoring._layout.single_probability import SingleColumn


def find(search: Search) -> Forecasts:
    """Find the predictions: those of --pred, a column for each class, a list, or one column."""
    if names := search.options.pred:
        named = [c for name in names for c in search.require(name, "--pred")]
        # A pattern passes over the columns of text.
        usable = [c for c in named if c.is_numeric or c.name in names or c.holds_number_lists]
        return _of_columns(search, list(dict.fromkeys(usable or named)))
    numeric = [column for column in search.free if _could_hold_scores(column, search.loose_keys)]
    lists = [column for column in search.free if column.holds_number_lists]
    if not numeric and not lists:
        _refuse_printed_objects(search.free)
        problem = "no column holds predicted probabilities. Add one for each class."
        raise search.table.refuse(problem)
    if search.table.names is None and not lists:
        return _of_columns(search, _without_labels(search, numeric))
    if group := _group_among(search, numeric):
        return _of_group(search, group)
    # Whole numbers are ids or one-hot rows, unless there is nothing else.
    likely = [c for c in lists if c.has_fractions_in_lists and not _words.is_truth(c.name)]
    shares = [column for column in numeric if column.is_share and not column.is_whole]
    if likely or (lists and not shares):
        return _of_columns(search, [_sole(search, likely or lists)])
    if sums_to_one(shares):
        return _of_columns(search, shares)  # reading the labels will show which has no column
    if not any(map(_sounds_predicted, shares)):
        _refuse_printed_objects(search.free)
    return _of_columns(search, [_single_among(search, numeric, shares)])


def _sounds_predicted(column: Column) -> bool:
    """Whether a column's name suggests a model's output, and not a feature."""
    name = column.name.casefold()
    has_word = any(word in name for word in ("prob", "score", "logit", "conf", "risk"))
    has_subject = len(_words.subjects(column.header)) > 1
    return has_word or has_subject or _words.is_predicted(name) or _words.is_score(name)


def _refuse_printed_objects(columns: Sequence[Column]) -> None:
    """Refuse text with probabilities in it, such as a printed dict or "b:0.9 a:0.1"."""
    for column in (each for each in columns if not each.is_numeric and each.lists is None):
        has_fractions = 2 * column.texts.str.contains(r"\b0\.\d").sum() > len(column.texts)
        if has_fractions and len(column.labels) > min(len(column.texts) // 2, 20):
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


def _group_among(search: Search, numeric: list[Column]) -> Group | None:
    """The widest group that is named after the labels, if any. It must contain every other."""
    are_logits, distinct = search.options.logits, dict[tuple[Column, ...], Group]()
    for group in groups.best_for(numeric, search.loose_keys):
        kept = groups.trimmed(group, search.loose_keys, are_logits=are_logits)
        distinct.setdefault(tuple(kept.columns), kept)
    found = [group for group in distinct.values() if len(group.stems) > 1]
    # One-hot columns beside others are the truth, or the predicted class.
    found = [group for group in found if not group.is_one_hot] or found
    found = [group for group in found if sums_to_one(group.columns) != are_logits] or found
    widest = max(found, key=lambda group: len(group.stems), default=None)
    if widest is None or all(group.stems.keys() <= widest.stems.keys() for group in found):
        return widest
    readings = " or ".join(f"({names_of(group.columns)})" for group in found[:3])
    raise search.table.refuse(f"the predictions could be {readings}. Choose them with --pred.")


def _single_among(search: Search, numeric: list[Column], shares: list[Column]) -> Column:
    """The one column that holds the predictions. Refuses if it is not clear which."""
    fractional = [column for column in numeric if not column.is_whole]
    whole = [column for column in numeric if column.is_whole]
    usable = fractional if search.options.logits else shares or fractional
    # It may be a feature, beside predictions of only 0 and 1.
    if len(usable) == 1 and whole and not _sounds_predicted(usable[0]):
        raise _unclear(search, usable + whole)
    return _sole(search, usable or whole)


def _sole(search: Search, columns: list[Column]) -> Column:
    """The only column, or the only one that is named as a score of the right kind."""
    scores = [column for column in columns if _words.is_score(column.name)]
    of_kind = [c for c in scores if ("log" in c.name.casefold()) == search.options.logits]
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
        best = groups.best_for(columns, search.loose_keys)
        whole = [group for group in best if len(group.columns) == len(columns)]
        found = _of_group(search, whole[0] if whole else groups.stripped(columns))
        has_class = any(map(found.classes.matches, search.labels))
        is_chosen = search.options.pred and search.table.names and not search.options.logits
        if is_chosen and not (has_class or sums_to_one(columns)):
            raise search.table.refuse(
                f"the columns {names_of(columns)} are not named after the labels, and do not sum "
                "to 1. If each is a model, give one to --pred and the others to --against."
            )
        return found
    (column,) = columns
    _refuse_printed_objects(columns)
    if column.width == 1:
        return SingleColumn(search, column).forecasts()
    if column.width > 3 and _holds_pairs(column):
        problem = "its lists hold classes between the numbers. Give each a list of its own."
        raise column.refuse(problem)
    paired = _with_class_names(search, columns)
    return paired or _by_position(search, columns, Classes.numbered(column.width))


def _of_group(search: Search, group: Group) -> Forecasts:
    """The predictions in several columns, whose classes are in other columns or in the names."""
    columns, values = group.columns, list(map(_words.value_of, group.classes))
    is_numbered = set(values) in ({*range(len(values))}, {*range(1, len(values) + 1)})
    has_labels = not search.loose_keys.isdisjoint(map(_words.loose_key, group.classes))
    if (is_numbered or not has_labels) and (paired := _with_class_names(search, columns)):
        return paired
    if search.table.names is None:
        return _by_position(search, columns, Classes.numbered(len(columns)))
    if twice := [stem for stem, count in Counter(group.classes).items() if count > 1]:
        problem = f"the class {quoted(twice[0])} has two columns. Rename or remove one."
        raise search.table.refuse(problem)
    if is_numbered and _words.mentions_rank(group.affix):
        raise search.table.refuse(
            f"the columns {names_of(columns)} are named as ranks. Put a column with its class "
            "beside each, or give each class its own column, under a name such as 'class_0'."
        )
    # The numbers in "prob_1, prob_2" may count ranks. Those of "class_1" or "p0, p1" do not.
    if is_numbered and not _words.mentions_class(group.affix) and set(values) != {0, 1}:
        return _by_position(search, columns, Classes(group.classes))
    return Forecasts(columns, Classes(group.classes), search.options.logits)


def _with_class_names(search: Search, columns: list[Column]) -> Forecasts | None:
    """The predictions in these columns, if others name their classes row by row."""
    names = class_names.find(search, columns)
    return names and PairedForecasts(columns, names.classes, search.options.logits, names.columns)


def _by_position(search: Search, columns: list[Column], classes: Classes) -> Forecasts:
    """The predictions in these columns, with only their order to say which class is which."""
    found = Forecasts(columns, classes, search.options.logits, is_assumed=True)
    class_names.require_order_by_position(search, found)
    return found


def _holds_pairs(column: Column) -> bool:
    """Whether every other item of a column's lists is a class number, between fractions."""
    halves = column.items[::2], column.items[1::2]
    are_classes = any((half == half.round()).all() and half.max() > 0 for half in halves)
    is_telling = column.width % 2 == 0 and len(column.items) > 2 * column.width
    return are_classes and is_telling and column.has_fractions_in_lists
