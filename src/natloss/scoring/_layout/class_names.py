"""Finds what names the classes row by row: a parallel list, or a column beside each number."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import compress
from typing import NamedTuple

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting.display import quoted
from natloss.scoring import _words
from natloss.scoring._classes import Classes
from natloss.scoring._columns import Column, are_one_to_one, names_of, without
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._layout import groups
from natloss.scoring._layout.search import Search
from natloss.scoring._reading import cells

# Rows that agree against longer odds than these do not agree by chance.
_LOG_ODDS = math.log(4000)
# In fewer rows, two columns may correspond by chance.
_FEWEST_ROWS = 5
_INPUTS = "input|mask|feature|embedding|hot|onehot|type|position|shape|offset"


class ClassNames(NamedTuple):
    """Columns that may name the classes of the predicted numbers."""

    columns: list[Column]
    #: The sampled rows that have as many names as numbers, and a matrix of each.
    rows: Array
    names: Array
    numbers: Array
    #: Every name in the table's head.
    vocabulary: list[str]
    #: Whether the headers suggest it, as "top_ids" does, or "class_1" beside "prob_1".
    is_hinted: bool

    @property
    def are_numbers(self) -> bool:
        return all(_words.value_of(name) is not None for name in self.vocabulary)

    @property
    def is_constant(self) -> bool:
        return bool((self.names == self.names[0]).all())

    @property
    def is_sorted(self) -> bool:
        """Whether the numbers fall along every row, or rise along every row."""
        later, earlier = self.numbers[:, 1:], self.numbers[:, :-1]
        return not (later > earlier).any() or not (later < earlier).any()

    @property
    def classes(self) -> Classes:
        first_spellings: dict[_words.Key, str] = {}
        for name in self.vocabulary:
            first_spellings.setdefault(_words.loose_key(name), name)
        # If a row lists every class, other spellings are not further classes.
        is_complete = len(first_spellings) == self.names.shape[1]
        return Classes(list(first_spellings.values()) if is_complete else self.vocabulary)


def find(search: Search, predicted: list[Column]) -> ClassNames | None:
    """What names the classes of the `predicted` columns, or None if nothing may."""
    others, keys = without(search.free, predicted), search.keys
    is_list = len(predicted) == 1
    tried = _in_lists(predicted[0], others) if is_list else _in_columns(predicted, others)
    found = [each for each in tried if _could_name_classes(each, keys)]
    found = [each for each in found if not _is_derived(search, each, predicted[0])]

    def merit(each: ClassNames) -> tuple[int, bool]:
        """How many labels the names include, and whether they share an object with the numbers."""
        known = keys.intersection(map(_words.class_key, each.vocabulary))
        parents = {column.header.rpartition(".")[0] for column in (each.columns[0], predicted[0])}
        return len(known), len(parents) == 1

    best = [each for each in found if merit(each) == max(map(merit, found))]
    if len(best) > 1 and not all(np.array_equal(each.names, best[0].names) for each in best):
        choices = " or ".join(names_of(each.columns) for each in best[:3])
        problem = f"the classes of {names_of(predicted)} could be in {choices}."
        raise search.table.refuse(f"{problem} Keep one of those.")
    return best[0] if best else None


def _in_lists(column: Column, others: Sequence[Column]) -> Iterator[ClassNames]:
    """Each column whose lists are mostly as long as those of `column`."""
    if (numbers := column.sampled_lists) is None:
        return
    lengths = numbers.list.len().fill_null(0)
    width = max(lengths.to_list())
    for other in others:
        if (names := other.sampled_lists) is None or other.has_fractions_in_lists:
            continue
        is_as_long = (names.list.len() == lengths).fill_null(False)
        rows = np.flatnonzero((is_as_long & (lengths == width)).to_numpy())
        # Rows without names do not count against a list that is named as the classes.
        is_named = other.lists is not None and _words.mentions_class(other.header)
        counted = (names.list.len() > 0).sum() if is_named else len(names)
        if 2 * is_as_long.sum() > counted and len(rows):
            texts = cells.as_texts(cells.items_of(names.gather(rows))).fill_null("").to_numpy()
            values = cells.as_numbers(cells.items_of(numbers.gather(rows)))
            items = cells.as_texts(cells.items_of(names if other.lists is None else other.lists))
            vocabulary = items.drop_nulls().unique(maintain_order=True).to_list()
            matrices = texts.reshape(-1, width), values.reshape(-1, width)
            yield ClassNames([other], rows, *matrices, vocabulary, _is_named_as_classes(other))


def _in_columns(predicted: list[Column], others: Sequence[Column]) -> Iterator[ClassNames]:
    """Each set of columns that pairs with `predicted` by name, or else by place."""
    whole = {c.position: c for c in others if c.is_whole and c.lists is None and not c.is_index}
    if len(whole) < len(predicted):
        return
    stems = groups.stripped(predicted).classes
    by_name = [
        [group.columns[group.classes.index(stem)] for stem in stems]
        for group in groups.groups_of(list(whole.values()))
        if len(group.stems) == len(stems) and sorted(group.classes) == sorted(set(stems))
    ]
    by_place = [
        [whole[column.position + offset] for column in predicted]
        for offset in (-1, 1, -len(predicted), len(predicted))
        if all(column.position + offset in whole for column in predicted)
    ]
    numbers = np.column_stack([column.values for column in predicted])
    for columns in by_name or by_place:
        names = np.column_stack([column.texts.to_numpy() for column in columns])
        vocabulary = list(dict.fromkeys(label for column in columns for label in column.labels))
        is_hinted = bool(by_name) or all(map(_is_named_as_classes, columns))
        yield ClassNames(columns, np.arange(len(names)), names, numbers, vocabulary, is_hinted)


def _is_named_as_classes(column: Column) -> bool:
    name = column.header
    is_named = _words.mentions_class(name) or _words.mentions_rank(name)
    is_named |= _words.has_word(name, r"id|indices|pred\w*")
    return is_named or (not name and column.is_numeric)


def _could_name_classes(found: ClassNames, keys: set[_words.Key]) -> bool:
    """Whether the supposed names look like classes, and not like features, tokens or text."""
    first, width = found.columns[0], found.names.shape[1]
    own = set(map(_words.class_key, found.vocabulary))
    is_known, is_complete = not keys.isdisjoint(own), len(own) <= width
    if first.lists is not None and not found.are_numbers and is_known:
        return True
    if np.mean([len(set(row)) == width for row in found.names]) < 0.9:
        return False
    if found.are_numbers and _words.has_word(first.header, _INPUTS):
        return False
    if found.is_hinted or first.lists is not None:
        return is_complete or (is_known and (found.is_hinted or found.is_sorted))
    if found.are_numbers:  # two columns of 0 and 1 may well encode a feature
        return is_complete and (width > 2 or len(found.columns) == 1)
    if len(found.columns) == 1:
        return is_known and is_complete
    return is_known or (is_complete and not found.is_constant)


def _is_derived(search: Search, found: ClassNames, numbers: Column) -> bool:
    """Whether the supposed names only rank numbers that stay in class order, or are one-hot.

    Their first item then follows from the place of the largest number, or from the truth. Refuses
    if the classes are then left without names. In very few rows this may be chance, and is ignored
    for columns that are named as classes or hold words.
    """
    firsts, tops = found.names[:, 0].tolist(), found.numbers.argmax(axis=1).tolist()
    is_binary = {_words.value_of(name) for name in found.vocabulary} == {0, 1}
    truth = search.truth
    labels = truth.texts.gather(found.rows).to_list() if truth and is_binary else tops
    if found.is_sorted or found.is_constant:
        return False
    if not (are_one_to_one(firsts, tops) or are_one_to_one(firsts, labels)):
        return False
    name = found.columns[0].header
    is_telling = len(found.rows) * math.lgamma(found.names.shape[1] + 1) > _LOG_ODDS
    is_telling |= _words.mentions_rank(name) and not _words.mentions_rank(numbers.header)
    if not is_telling and (found.is_hinted or not found.are_numbers):
        return False
    if is_binary or list(map(_words.value_of, firsts)) == tops:
        return True
    raise search.table.refuse(
        f"{quoted(name)} ranks the classes, but the numbers in {quoted(numbers.name)} are in "
        "another order. Give each class its own column, named after it."
    )


def require_order_by_position(search: Search, found: Forecasts) -> None:
    """Refuse classes by position if another column lists or numbers them in another way."""
    others = without(search.free, found.columns)
    require_lists_paired(found, others)
    classes, truth = found.classes, search.truth
    labelled = [
        c
        for c in others
        if (_words.mentions_class(c.header) or _words.is_labels(c.header) or not c.header)
        and 0 < len(c.labels) <= len(classes)
        and all(
            classes.matches(text) or isinstance(_words.class_key(text), Decimal)
            for text in c.labels
        )
    ]

    def codes(column: Column) -> list[int | str]:
        return [(classes.matches(text) or [text])[0] for text in column.texts]

    def renumbers(own: list[int | str], others: list[int | str]) -> bool:
        return len(own) >= _FEWEST_ROWS and own != others and are_one_to_one(own, others)

    for column in labelled:
        is_output = not column.header or _words.is_predicted(column.header)
        may_be_truth = not is_output and all(map(classes.matches, column.labels))
        if truth and may_be_truth and renumbers(codes(column), codes(truth)):
            if search.options.label is not None:
                return
            raise search.table.refuse(
                f"the truth could be {quoted(truth.name)} or {quoted(column.name)}, which number "
                "the classes differently. Choose the one that counts the predictions' positions "
                "with --label."
            )
    if not labelled or (scores := found.preview()) is None:
        return
    # Labels that include 0 do not count from 1, whatever another column does.
    lacks_zero = classes.matches("0") and 0 not in search.keys
    for column in labelled:
        sampled = scores[:: column.stride]
        is_untied = (sampled == sampled.max(axis=1, keepdims=True)).sum(axis=1) == 1
        own, tops = list(compress(codes(column), is_untied)), sampled[is_untied].argmax(axis=1)
        is_from_one = lacks_zero and len(classes) in column.keys and 0 not in column.keys
        is_in_doubt = lacks_zero or all(map(classes.matches, column.labels))
        if (is_from_one and _words.is_predicted(column.header)) or (
            is_in_doubt and renumbers(own, tops.tolist())
        ):
            raise column.refuse(
                "it numbers the likeliest class otherwise than by its position from 0, and so may "
                "the labels. Give each class its own column, under a name such as 'class_1'."
            )


def require_lists_paired(found: Forecasts, others: Sequence[Column]) -> None:
    """Refuse a list that is named as the classes, but has not one for each number."""
    paired = [each.columns[0] for each in _in_lists(found.columns[0], others)] * found.is_list
    for column in without(others, paired):
        name, lists = column.header, column.sampled_lists
        if column.lists is None or lists is None or _words.has_word(name, _INPUTS):
            continue
        if cells.items_of(column.lists).dtype.is_nested():
            is_doubt = _is_named_as_classes(column)
        else:
            is_named = _words.mentions_class(name) or _words.has_word(name, "indices")
            # Of several labels, a list may well hold those that are predicted.
            is_doubt = is_named and column.width > 1 and found.are_exclusive
            is_doubt = is_doubt and not _agrees_with(found, column)
        if is_doubt:
            raise column.refuse(
                f"it may name the classes of {names_of(found.columns)}, but cannot be paired with "
                "them. Give each row a flat list of classes and one of as many numbers, or remove "
                "it."
            )


def _agrees_with(found: Forecasts, column: Column) -> bool:
    """Whether a column's lists hold fractions, are one-hot, in class order, or start at the top."""
    assert column.sampled_lists is not None
    rows, scores = column.sampled_lists.to_list(), found.preview()
    if scores is None or column.has_fractions_in_lists:
        return True
    codes = [[(found.classes.matches(str(item)) or [-1])[0] for item in row or ()] for row in rows]
    in_order, scores = list(range(len(found.classes))), scores[:: column.stride]
    is_one_hot = len(in_order) > 2 and set(column.items.tolist()) == {0, 1}
    tops = (scores == scores.max(axis=1, keepdims=True)).tolist()
    return (
        (is_one_hot and column.width == len(in_order))
        or all(row == in_order for row in codes)
        or all(row and row[0] >= 0 and top[row[0]] for row, top in zip(codes, tops, strict=True))
    )
