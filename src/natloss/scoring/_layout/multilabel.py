"""Finds the truth and the predictions of `--multilabel`, whose rows need not sum to 1."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from natloss.scoring import _words
from natloss.scoring._classes import Classes
from natloss.scoring._columns import Column, names_of, without
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._layout import class_names, groups
from natloss.scoring._layout.search import Search
from natloss.scoring._layout.truth import Reading
from natloss.scoring._multilabel import (
    MultilabelForecasts,
    MultilabelTruth,
    PairedMultilabelForecasts,
    as_label_lists,
)
from natloss.scoring._reading import cells


def with_forecasts(observed: Search, predicted: Search) -> Reading:
    """Find the truth among the `observed` columns, and the predictions. They may share a table."""
    options = observed.options
    if observed.table is predicted.table:
        observed = observed.without(c for name in options.pred for c in observed.named(name))
    columns = _truth_among(observed)
    if len(columns) == 1 and not _holds_flags(columns[0]):
        items = cells.as_texts(cells.items_of(as_label_lists(columns[0].texts)))
        labels = items.drop_nulls().unique().to_list()
        found = find(replace(predicted.without(columns), labels=labels))
        return Reading(MultilabelTruth(columns), found)
    stems = [stem for group in groups.groups_of(columns) for stem in group.classes]
    found = find(replace(predicted.without(columns), labels=stems))
    keys = set(map(_words.loose_key, found.classes.names))
    if len(columns) > 1 and observed.table.names and (best := groups.best_for(columns, keys)):
        if not (best := [g for g in best if options.label or not _words.is_predicted(g.affix)]):
            raise observed.table.refuse(
                f"{names_of(columns)} are named as predicted labels. Choose the truth with "
                "--label, or give its file with --truth."
            )
        group = _sole(observed, best, "truth", "--label")
        named = {c: stem for c, stem in group.stems.items() if _words.loose_key(stem) in keys}
        named = group.stems if options.label or group.affix else named
        return Reading(MultilabelTruth(list(named), list(named.values())), found)
    return Reading(MultilabelTruth(columns, _classes_of(columns).names), found)


def find(search: Search) -> Forecasts:
    """Find the predictions: those of --pred, a list, or the columns named after the labels."""
    options = search.options
    named = [column for name in options.pred for column in search.require(name, "--pred")]
    free = named or [column for column in search.free if not column.is_index]
    numeric = [c for c in dict.fromkeys(free) if c.is_numeric]
    lists = [column for column in free if column.has_fractions_in_lists]
    best = groups.best_for(numeric, search.loose_keys) if search.table.names else []
    if best and len(best[0].stems) > 1 and not named:
        fractional = [group for group in best if not all(c.is_whole for c in group.stems)]
        group = _sole(search, fractional or best, "predictions", "--pred")
        # Without an affix, only its values tell a class that has not occurred from another column.
        stems = {
            column: stem
            for column, stem in group.stems.items()
            if group.affix
            or _words.loose_key(stem) in search.loose_keys
            or (not column.is_whole and (column.is_share or options.logits))
        }
        return MultilabelForecasts(list(stems), Classes(list(stems.values())), options.logits)
    columns = lists if len(lists) == 1 else numeric if named or not search.table.names else []
    if not columns or len(classes := _classes_of(columns)) < 2:
        raise search.table.refuse(
            f"among {names_of(free)}, no columns are named after two or more classes of the truth. "
            "Choose the predictions with --pred, and the truth with --label."
        )
    if len(columns) == 1 and (names := class_names.find(search, columns)):
        return PairedMultilabelForecasts(columns, names.classes, options.logits, names.columns)
    found = MultilabelForecasts(columns, classes, options.logits)
    if classes.are_numbered:
        class_names.require_lists_paired(found, without(search.free, columns))
    return found


def _truth_among(search: Search) -> list[Column]:
    """The columns of --label, or else those of 0 and 1, or one that is named as labels."""
    if (label := search.options.label) is not None:
        return search.require(label, "--label")
    free = [column for column in search.free if not column.is_index]
    if search.table.names is None:
        return free
    named = [c for c in free if _words.is_truth(c.header) or _words.has_word(c.header, "tag")]
    flags = [column for column in free if column.is_whole and column.is_share]
    if len(named) == 1 and named[0] not in flags:
        return named
    if len(flags) < 2 and len(free) != 1:
        raise search.table.refuse(
            f"none of the columns {names_of(free)} is clearly the truth. Choose with --label a "
            "pattern for a column of 0 and 1 for each class, or a column that lists the labels."
        )
    return flags or free


def _holds_flags(column: Column) -> bool:
    """Whether a column's lists have a share for each class, and so are no lists of labels."""
    if column.lists is None or not column.holds_number_lists or column.width < 2:
        return False
    return column.lists.list.len().n_unique() == 1 and bool(np.all(column.items <= 1))


def _classes_of(columns: list[Column]) -> Classes:
    if len(columns) > 1 and columns[0].table.names:
        return Classes(groups.stripped(columns).classes)
    return Classes.numbered(len(columns) if len(columns) > 1 else columns[0].width)


def _sole(search: Search, found: list[groups.Group], role: str, flag: str) -> groups.Group:
    if len(found) > 1:
        readings = " or ".join(f"({names_of(group.columns)})" for group in found[:3])
        raise search.table.refuse(f"the {role} could be {readings}. Choose with {flag}.")
    return found[0]
