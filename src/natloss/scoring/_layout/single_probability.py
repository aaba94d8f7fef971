"""Finds which of two classes a prediction of one number a row is for."""

from __future__ import annotations

from collections.abc import Sequence

from natloss._reporting.display import listed, quoted
from natloss._reporting.refusal import Refusal
from natloss.scoring import _words
from natloss.scoring._classes import OneAgainstOther
from natloss.scoring._columns import Column, names_of, sums_to_one, without
from natloss.scoring._forecasts import SingleForecasts
from natloss.scoring._layout.search import Search


class SingleColumn:
    """Works out what a column's number is the probability of, from its name and its neighbours."""

    def __init__(self, search: Search, column: Column) -> None:
        self._labels, self._keys, self._options = search.labels, search.keys, search.options
        self._column, self._others = column, without(search.free, [column])
        self._truth, self._subjects = search.truth, _words.subjects(column.header)
        named = {_words.class_key(s): s for s in sorted(self._subjects, key=len, reverse=True)}
        #: The labels that the column's name says it is the probability of.
        self._named = [stem for key, stem in named.items() if key in self._keys]
        self._values = column.values if column.lists is None else column.items
        self._is_high = not (search.options.logits or (self._values < 0.5).any())

    def forecasts(self) -> SingleForecasts:
        """The column's predictions. Refuses if it is not clear which class they are for."""
        (classes, is_assumed), options = self._classes(), self._options
        predicted = self._predicted_labels()
        spelled = set(map(_words.fold, self._labels)) & set(map(_words.fold, self._subjects))
        names_class = bool(options.positive or spelled)
        return SingleForecasts(
            [self._column],
            classes,
            options.logits,
            names_columns=[] if predicted is None else [predicted],
            is_assumed=is_assumed,
            is_chosen=bool(options.pred),
            may_be_confidence=not (self._named or options.logits),
            may_be_of_truth=not names_class and _words.is_score_of_truth(self._column.header),
            is_beside_flag=any(other.is_whole and other.keys == {0, 1} for other in self._others),
        )

    def _classes(self) -> tuple[OneAgainstOther, bool]:
        """The two classes, and whether it is only assumed which of them the number is for."""
        name, options, truth = self._column.header, self._options, self._truth
        if options.logits and _words.has_word(name, "logprob|logp|log prob|log proba?bility"):
            raise self._refuse("a lone logit is the log-odds. Give the probability, not its log")
        zeros = [subject for subject in self._subjects if _words.value_of(subject) == 0]
        if (positive := options.positive) is not None:
            named = set(map(_words.class_key, self._named + zeros))
            if named and _words.class_key(positive) not in named:
                notice = f"was read as for {quoted(positive)}, despite its name."
                self._column.table.notices.append(f"{quoted(self._column.name)} {notice}")
            return self._classes_for(positive), False
        is_numbers = _are_zero_and_one(self._labels) or self._keys <= {-1, 1}
        is_about_truth = truth and _words.fold(truth.header) in map(_words.fold, self._subjects)
        polarity = 0 if is_about_truth else -1 if zeros else _words.polarity(name)
        if options.usual_positive is not None:
            return self._of_rival(options.usual_positive, polarity)
        # Beside labels of 0 and 1, the 0 of "p0" may be a class or a model's number.
        if len(self._named) == 1 and not (is_numbers and self._named[0] in zeros):
            return OneAgainstOther(self._named[0]), False
        if is_numbers and polarity >= 0 and not self._is_first_of_two():
            is_in_words = any(label.casefold() in ("true", "false") for label in self._labels)
            positive = "true" if is_in_words else "1"
            return self._classes_for(positive, ["0", "-1"]), not is_about_truth
        if len(self._keys) > 2 and not is_numbers:
            raise self._refuse("one number a row serves two classes. Give each class a column")
        if self._is_high and (predicted := self._predicted_labels()):
            return self._of_confidence(predicted), True
        # A file that is sorted by label may not have come to the class in the column's name.
        if len(self._keys) == 1 and not is_numbers and (subject := _words.plainest_subject(name)):
            return OneAgainstOther(subject), True
        raise self._refuse("it is not clear which class this is for. Name it with --positive")

    def _of_rival(self, usual: str, polarity: int) -> tuple[OneAgainstOther, bool]:
        """A rival's classes. Unless its name says otherwise, it is for the first model's class."""
        if self._named:
            return OneAgainstOther(self._named[0]), False
        value = _words.value_of(usual)
        expected = _words.polarity(usual) if value is None else (1 if value > 0 else -1)
        if polarity and polarity != (expected or 1):
            raise self._refuse(
                f"its name may point at another class than {quoted(usual)}. Name it after its "
                f"class, as in {quoted(f'p_{usual}')}"
            )
        return self._classes_for(usual), True

    def _of_confidence(self, predicted: Column) -> OneAgainstOther:
        """The classes of a confidence in predicted labels. The surest row's is the second."""
        if predicted.keys.isdisjoint(self._keys):
            problem = f"it may be the confidence in {quoted(predicted.name)}."
            raise self._refuse(f"{problem} Spell those labels as the true ones are")
        is_plain = predicted.lists is None
        surest = predicted.texts[int(self._values.argmax())] if is_plain else self._labels[0]
        own = [t for t in self._labels if _words.class_key(t) == _words.class_key(surest)]
        return self._classes_for([*own, surest][0])

    def _classes_for(self, positive: str, allowed: Sequence[str] = ()) -> OneAgainstOther:
        """The two classes. The other is named now if it can be, as predicted labels may need it."""
        classes = OneAgainstOther(positive, allowed)
        predicted = self._predicted_labels() if len(self._keys) == 1 else None
        more = predicted.labels if predicted and self._keys <= predicted.keys else []
        others = [text for text in (*self._labels, *more) if not classes.matches(text)]
        if len(self._keys) <= 2 and len(set(map(_words.class_key, others))) == 1:
            classes.name_other(others[0])
        return classes

    def _predicted_labels(self) -> Column | None:
        """The column of each row's predicted label, if the number may be the confidence in that."""
        if self._options.logits or self._named:
            return None
        found = list(filter(self._may_be_predicted_labels, self._others))
        named = [column for column in found if _words.is_predicted(column.header)] or found
        likely = [column for column in named if column.keys <= self._keys] or named
        if len(likely) > 1 and self._is_high and not self._options.pred:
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

    def _is_first_of_two(self) -> bool:
        """Whether the column is the first of two unnamed ones that sum to 1, and so for class 0."""
        after = [c for c in self._others if c.position == self._column.position + 1]
        return self._column.table.names is None and sums_to_one([self._column, *after])

    def _refuse(self, problem: str) -> Refusal:
        if self._is_first_of_two():
            problem += ". Columns are numbered from 1, so the first is usually for class 0"
        return self._column.refuse(f"{problem}; the labels are {listed(self._labels)}.")


def _are_zero_and_one(labels: Sequence[str]) -> bool:
    """Whether the labels are 0, 1 or shares in between. A stray one is reported with its line."""
    values = [value for value in map(_words.value_of, labels) if value is not None]
    are_shares = 2 * len(values) >= len(labels) and all(0 <= value <= 1 for value in values)
    return are_shares or {0, 1} <= set(values)
