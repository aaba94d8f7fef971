"""Finds which of two classes a prediction of one number a row is for."""

from __future__ import annotations

from collections.abc import Sequence

from natloss._reporting.display import listed, quoted
from natloss._reporting.refusal import Refusal
from natloss.scoring import _words
from natloss.scoring._classes import OneAgainstOther
from natloss.scoring._forecasts import SingleForecasts
from natloss.scoring._layout import groups
from natloss.scoring._layout.columns import Column, Search, names_of, sums_to_one, without


def subjects_of(column: Column) -> list[str]:
    """What a column's name may say that it is the probability of, as "prob_spam" does."""
    return [
        group.stems[0]
        for group in groups.groups_of([column])
        if group.is_bare or _words.is_score(group.affix_text)
    ]


def sounds_predicted(column: Column) -> bool:
    """Whether a column's name suggests a model's output, and not a feature."""
    name = column.name.casefold()
    return (
        any(word in name for word in ("prob", "score", "logit", "conf", "risk"))
        or _words.is_predicted(name)
        or _words.is_score(name)
        or len(subjects_of(column)) > 1
    )


def forecasts_of(search: Search, column: Column) -> SingleForecasts:
    """The predictions in a column that has one number a row."""
    found = _SingleColumn(search, column)
    classes, is_assumed = found.classes(search.truth)
    predicted, others = found.predicted_labels(), without(search.free, [column])
    return SingleForecasts(
        search.table,
        [column.position],
        classes,
        search.options.logits,
        is_list=column.lists is not None,
        names_columns=[] if predicted is None else [predicted.position],
        is_assumed=is_assumed,
        is_chosen=bool(search.options.pred),
        may_be_confidence=not (found.named or search.options.logits),
        has_subject=found.plainest_subject() is not None,
        is_beside_flag=any(other.is_whole and other.keys == {0, 1} for other in others),
    )


class _SingleColumn:
    """Works out what a column's number is the probability of, from its name and its neighbours."""

    def __init__(self, search: Search, column: Column) -> None:
        self._table, self._labels, self._options = search.table, search.labels, search.options
        self._column, self._others = column, without(search.free, [column])
        self._keys = set(map(_words.class_key, search.labels))
        named = {_words.class_key(s): s for s in sorted(subjects_of(column), key=len, reverse=True)}
        #: The labels that the column's name says it is the probability of.
        self.named = [stem for key, stem in named.items() if key in self._keys]
        self._values = column.values if column.lists is None else column.items
        self._may_be_confidence = not (search.options.logits or (self._values < 0.5).any())

    def classes(self, truth: Column | None) -> tuple[OneAgainstOther, bool]:
        """The two classes, and whether it is only assumed which of them the number is for."""
        name, options = self._column.header, self._options
        if options.logits and _words.has_word(name, "logprob|logp|log prob|log proba?bility"):
            raise self._refuse("a lone logit is the log-odds. Give the probability, not its log")
        if options.positive is not None:
            self._notice_other_class(options.positive)
            return self._classes_for(options.positive), False
        is_numbers = _are_zero_and_one(self._labels) or self._keys <= {-1, 1}
        subjects = subjects_of(self._column)
        is_about_truth = truth and _words.fold(truth.header) in map(_words.fold, subjects)
        is_zero = 0 in map(_words.value_of, subjects)
        polarity = 0 if is_about_truth else -1 if is_zero else _words.polarity(name)
        if options.usual_positive is not None:
            return self._of_rival(options.usual_positive, polarity)
        # Beside labels of 0 and 1, the 0 of "p0" may be a class or a model's number.
        if len(self.named) == 1 and not (is_numbers and _words.value_of(self.named[0]) == 0):
            return OneAgainstOther(self.named[0]), False
        if is_numbers and polarity >= 0 and not self._is_first_of_two():
            is_in_words = any(label.casefold() in ("true", "false") for label in self._labels)
            positive = "true" if is_in_words else "1"
            return self._classes_for(positive, ["0", "-1"]), not is_about_truth
        if len(self._keys) > 2 and not is_numbers:
            raise self._refuse("one number a row serves two classes. Give each class a column")
        predicted = self.predicted_labels() if self._may_be_confidence else None
        if predicted is not None:
            if predicted.keys.isdisjoint(self._keys):
                raise self._refuse(
                    f"it may be the confidence in {quoted(predicted.name)}. Spell those labels as "
                    "the true ones are"
                )
            is_plain = predicted.lists is None
            surest = predicted.texts[int(self._values.argmax())] if is_plain else self._labels[0]
            own = [t for t in self._labels if _words.class_key(t) == _words.class_key(surest)]
            return self._classes_for([*own, surest][0]), True
        # A file that is sorted by label may not have come to the class in the column's name.
        if len(self._keys) == 1 and not is_numbers and (subject := self.plainest_subject()):
            return OneAgainstOther(subject), True
        raise self._refuse("it is not clear which class this is for. Name it with --positive")

    def predicted_labels(self) -> Column | None:
        """The column of each row's predicted label, if the number may be the confidence in that."""
        if self._options.logits or self.named:
            return None
        found = [column for column in self._others if self._may_be_predicted_labels(column)]
        named = [column for column in found if _words.is_predicted(column.header)] or found
        likely = [column for column in named if column.keys <= self._keys] or named
        if len(likely) > 1 and self._may_be_confidence and not self._options.pred:
            raise self._column.refuse(
                f"it may be the confidence in any of {names_of(likely)}. Keep only the predicted "
                "label. If it is the probability of one class, choose it with --pred."
            )
        return likely[0] if len(likely) == 1 else None

    def _may_be_predicted_labels(self, column: Column) -> bool:
        name = column.header
        if (column.lists is None) != (self._column.lists is None) or column.width > 1:
            return False
        if not column.is_whole or column.is_index or _words.is_surely_truth(name):
            return False
        is_named = _words.mentions_class(name) or _words.is_predicted(name)
        if is_named and len(column.labels) <= 2 and not _words.has_word(name, "model|name"):
            return bool(column.labels)
        is_spelled_alike = not column.keys.isdisjoint(self._keys) and len(column.keys) <= 2
        return is_spelled_alike and (is_named or not name or not column.is_numeric)

    def _classes_for(self, positive: str, allowed: Sequence[str] = ()) -> OneAgainstOther:
        """The two classes. The other is named now if it can be, as predicted labels may need it."""
        classes = OneAgainstOther(positive, allowed)
        predicted = self.predicted_labels() if len(self._keys) == 1 else None
        is_alike = predicted is not None and self._keys <= predicted.keys
        texts = [*self._labels, *(predicted.labels if predicted and is_alike else ())]
        others = [text for text in texts if not classes.matches(text)]
        if len(self._keys) <= 2 and len(set(map(_words.class_key, others))) == 1:
            classes.name_other(others[0])
        return classes

    def _of_rival(self, usual: str, polarity: int) -> tuple[OneAgainstOther, bool]:
        """A rival's classes. Unless its name says otherwise, it is for the first model's class."""
        if self.named:
            return OneAgainstOther(self.named[0]), False
        value = _words.value_of(usual)
        expected = _words.polarity(usual) if value is None else (1 if value > 0 else -1)
        if polarity and polarity != (expected or 1):
            raise self._refuse(
                f"its name may point at another class than {quoted(usual)}. Name it after its "
                f"class, as in {quoted(f'p_{usual}')}"
            )
        return self._classes_for(usual), True

    def _is_first_of_two(self) -> bool:
        """Whether it is the first of two unnamed columns that sum to 1, and so for class 0."""
        after = [c for c in self._others if c.position == self._column.position + 1]
        return self._table.names is None and sums_to_one([self._column, *after])

    def plainest_subject(self) -> str | None:
        """The "spam" of a name such as "p_spam", whether or not that is a label."""
        if _words.is_score(self._column.header):
            return None
        found = groups.groups_of([self._column], at_words=True)
        stems = [group.stems[0] for group in found if _words.is_score(group.affix_text)]
        return min(stems, key=len, default=None)

    def _notice_other_class(self, positive: str) -> None:
        named = [*self.named, *(s for s in subjects_of(self._column) if _words.value_of(s) == 0)]
        if named and _words.class_key(positive) not in map(_words.class_key, named):
            self._table.notices.append(
                f"{quoted(self._column.name)} was read as for {quoted(positive)}, despite its name."
            )

    def _refuse(self, problem: str) -> Refusal:
        if self._is_first_of_two():
            problem += ". Columns are numbered from 1, so the first is usually for class 0"
        return self._column.refuse(f"{problem}; the labels are {listed(self._labels)}.")


def _are_zero_and_one(labels: Sequence[str]) -> bool:
    """Whether the labels are 0, 1 or shares in between. A stray one is reported with its line."""
    values = [value for value in map(_words.value_of, labels) if value is not None]
    if {0, 1} <= set(values):
        return True
    is_mostly_numbers = 2 * len(values) >= len(labels)
    return is_mostly_numbers and all(0 <= value <= 1 for value in values)
