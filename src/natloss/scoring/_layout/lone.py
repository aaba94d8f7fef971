"""A lone column of predictions: which class is it for?"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from natloss._display import listed, quoted
from natloss.scoring import _words
from natloss.scoring._classes import OneAgainstOther
from natloss.scoring._layout import groups
from natloss.scoring._layout.columns import Column
from natloss.scoring._options import Options
from natloss.scoring._reading.table import Table


def subjects_of(column: Column) -> list[str]:
    """What its name may say that it is the probability of, as "prob_spam" does."""
    return [
        group.stems[0]
        for group in groups.groups_of([column])
        if group.is_bare or _words.is_score(group.affix_text)
    ]


def sounds_predicted(column: Column) -> bool:
    name = column.name.casefold()
    return (
        any(word in name for word in ("prob", "score", "logit", "confidence", "risk"))
        or _words.is_predicted(name)
        or _words.is_score(name)
        or len(subjects_of(column)) > 1
    )


def classes_for(
    table: Table, column: Column, labels: Sequence[str], options: Options
) -> OneAgainstOther:
    keys = set(map(_words.loose_key, labels))
    named = [stem for stem in subjects_of(column) if _words.loose_key(stem) in keys | {0}]
    if options.positive is not None:
        if named and _words.loose_key(options.positive) not in map(_words.loose_key, named):
            table.notices.append(
                f"{quoted(column.name)} was read as for {quoted(options.positive)}, despite its "
                "name."
            )
        return OneAgainstOther(options.positive)
    is_zero_and_one = _are_zero_and_one(labels)
    # Beside labels of 0 and 1, the 0 of "p0" may be a class or a model's number.
    is_unclear = is_zero_and_one and any(_words.value_of(stem) == 0 for stem in named)
    named = [stem for stem in named if _words.loose_key(stem) in keys]
    if options.usual_positive is not None:
        return OneAgainstOther(named[0] if named else options.usual_positive)
    if is_zero_and_one and not is_unclear:
        is_in_words = any(label.casefold() in ("true", "false") for label in labels)
        return OneAgainstOther("true" if is_in_words else "1", is_assumed=True)
    if len(named) == 1 and not is_unclear:
        return OneAgainstOther(named[0])
    problem = "it is not clear which class this is for. Name it with --positive"
    if len(keys) > 2 and not is_zero_and_one:
        problem = "one number a row serves two classes. Give each class a column"
    raise table.refuse(f"{problem}; the labels are {listed(labels)}.", column=column.position)


def refuse_confidence(table: Table, column: Column, others: Sequence[Column]) -> None:
    """Some tools give the probability of whichever class they predicted, which is at least half."""
    if (column.values < 0.5).any() or np.isnan(column.values).all():
        return
    is_beside_labels = any(
        c.is_whole and c.is_named_as_labels and len(c.labels) == 2 for c in others
    )
    if is_beside_labels or "confidence" in column.header.casefold():
        raise table.refuse(
            "it is never below 0.5, so it may be the confidence in each row's predicted label. "
            "Save the probability of one class instead. If it is that already, choose it with "
            "--pred.",
            column=column.position,
        )


def _are_zero_and_one(labels: Sequence[str]) -> bool:
    """Or shares in between. A stray label among them is left to be reported with its line."""
    values = [value for value in map(_words.value_of, labels) if value is not None]
    if {0, 1} <= set(values):
        return True
    is_mostly_numbers = 2 * len(values) >= len(labels)
    return is_mostly_numbers and all(0 <= value <= 1 for value in values)
