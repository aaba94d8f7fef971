"""Where classes go by position, checks that no other column numbers them differently."""

from __future__ import annotations

from natloss._reporting.display import quoted
from natloss.scoring import _words
from natloss.scoring._classes import Classes
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._layout.columns import Column, Search, are_one_to_one

# In fewer rows, two columns may correspond by chance.
_FEWEST_ROWS = 5


def require_agreement(search: Search, found: Forecasts) -> None:
    """Refuse if a column of labels numbers the classes unlike the truth or the predictions."""
    table, classes, truth = found.table, found.classes, search.truth
    labelled = [
        column
        for column in search.free
        if (_words.mentions_class(column.header) or column.is_named_as_labels or not column.header)
        and column.position not in found.columns
        and len(column.texts) >= _FEWEST_ROWS
        and 1 < len(column.labels) <= len(classes)
        and all(map(classes.matches, column.labels))
    ]
    for column in labelled:
        may_be_truth = column.header and not _words.is_predicted(column.header)
        if truth and may_be_truth and _renumbers(column, _codes(truth, classes), classes):
            if search.options.label is not None:
                return
            raise table.refuse(
                f"the truth could be {quoted(truth.name)} or {quoted(column.name)}, which number "
                "the classes differently. Choose the one that counts the predictions' positions "
                "with --label."
            )
    if not labelled or (scores := found.preview()) is None:
        return
    for column in labelled:
        if _renumbers(column, scores[:: column.stride].argmax(axis=1).tolist(), classes):
            raise column.refuse(
                "it numbers the likeliest class otherwise than by its position, so the predictions "
                "are in another order than the labels. Give each class its own column, under a "
                "name such as 'class_0'."
            )


def _codes(column: Column, classes: Classes) -> list[int]:
    """The position of each sampled row's label among the classes, or -1 if it has none."""
    return [(classes.matches(text) or [-1])[0] for text in column.texts]


def _renumbers(column: Column, codes: list[int], classes: Classes) -> bool:
    """Whether the column's classes correspond one to one with `codes`, but are not equal."""
    own = _codes(column, classes)
    return own != codes and are_one_to_one(own, codes)
