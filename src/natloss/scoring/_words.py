"""What the names of columns usually mean, and when two spellings are the same class."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from itertools import product

Key = Decimal | str
_SURE = r"true|truth|actual|gold|groundtruth|gt|observed|obs|real|reference|expected|correct"
_LABEL = r"labels?|y|targets?|class|category|outcome|answer"
_TRUTH = re.compile(
    rf"({_SURE})({_LABEL}|value)|({_LABEL})({_SURE}|test|val|valid|name|id|idx|index|text)?"
    r"|true|truth|actuals?|gold|groundtruth|gt|observed|obs|reference|expected|response"
)
_PREDICTED = re.compile(r"pred|yhat|guess|estimat|argmax|output|forecast|decision|^top|^model")
_SCORE = re.compile(
    r"(p|pr|prob|proba|probs|probability|probabilities|scores?|logits?|logodds|logprobs?|pred|preds"
    r"|predicted|predictions?|forecast|yhat|y|of|is|class|label|positive|pos|values)+"
)
_ID = re.compile(r"(?i:id|uid|uuid|guid|key|idx)|.*([^a-zA-Z](?i:id)|[a-z]I[dD])")
_INDEX = re.compile(
    r"|Unnamed: \d+|__index_level_\d+__|\.\.\.1|(?i:index|row|row.?names?|row.?number)|#"
)
# An acronym, a word or a number. A token may also be any one other character.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")
_TOKEN, _MOST_TOKENS = re.compile(rf"{_WORD.pattern}|.", re.DOTALL), 8
_CLASS_PREFIX = re.compile(r"[\W_]*(?:label|class)[_ .:=]*(?=.)", re.IGNORECASE)
_NEGATIVE = re.compile(
    r"\b(neg|negative|no|non|not|false|absent|other|ham|benign|normal|legit|legitimate|healthy)\b"
    r"|\b(p|pr|prob\w*|score|pred\w*|class|label|is) (0|zero)\b|^(p|prob)(neg|no|false)"
)
# As in "1-p", "one_minus_p", "!p" and "p_complement". R reads the first as "X1.p".
_COMPLEMENT = re.compile(
    r"(^|[(=:])\s*(1(\.0)?|100%?)?\s*[-−–]\s*[^\W\d]|^x1\.+p|^[!¬~]|(1|one)[\W_]*minus"
    r"|(?<![a-z])(complement|inverse|inverted|opposite)",
    re.IGNORECASE,
)
_POSITIVE = re.compile(r"\b(pos|positive|yes|true)\b")
_DIGITS = r"(\d+([.,]\d*)?|[.,]\d+)"
_VALUE = re.compile(rf"[-+]?{_DIGITS}(e[-+]?\d{{1,3}})?")
_NUMERIC = re.compile(rf"[-+−]?{_DIGITS}(e[-+]?\d+)?\s*%?|[-+]?inf(inity)?", re.IGNORECASE)


def fold(text: str) -> str:
    """A text without letter case or spacing. R spells a space in a column's name as a dot."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return re.sub(r"[\s_]|(?<=[^\W\d])\.(?=\w)", "", text)


def value_of(text: str) -> Decimal | None:
    """The number or truth value that a text spells."""
    text = text.strip().casefold()
    text = {"true": "1", "false": "0"}.get(text, text)
    return Decimal(text.replace(",", ".")) if _VALUE.fullmatch(text) else None


def looks_numeric(cell: str) -> bool:
    """Whether a cell is a number, a percentage or an infinity."""
    return _NUMERIC.fullmatch(cell) is not None


def loose_key(text: str) -> Key:
    """A key that is equal for two spellings of one class."""
    return fold(text) if (value := value_of(text)) is None else value


def class_key(text: str) -> Key:
    """`loose_key`, but without a prefix that only says "label" or "class", as in LABEL_2."""
    prefix = _CLASS_PREFIX.match(text)
    return loose_key(text[prefix.end() :] if prefix else text)


def answer_key(text: str) -> Key:
    """`class_key`, but with "yes" and "no" as 1 and 0."""
    return class_key({"yes": "1", "no": "0"}.get(fold(text), text))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _spaced(name: str) -> str:
    return " ".join(_WORD.findall(name)).casefold()


def has_word(name: str, words: str) -> bool:
    """Whether any word of a name, or its singular, matches the regular expression `words`."""
    return re.search(rf"\b({words})(e?s)?\b", _spaced(name)) is not None


def polarity(name: str) -> int:
    """-1 if a column's name points at the negative class, 1 if at the positive one, or else 0."""
    if _COMPLEMENT.search(name) or _NEGATIVE.search(_spaced(name)):
        return -1
    return int(bool(_POSITIVE.search(_spaced(name))))


def mentions_class(name: str) -> bool:
    """Whether a name has a word such as "label" or "class"."""
    return has_word(name, "label|class|category|categories")


def mentions_rank(name: str) -> bool:
    """Whether a name has a word such as "top" or "rank"."""
    return has_word(name, "top|topk|rank|ranked|ranking|sorted|best")


def is_truth(name: str) -> bool:
    """Whether a column's name is a usual one for the true labels."""
    return _TRUTH.fullmatch(_letters(name)) is not None


def is_surely_truth(name: str) -> bool:
    """Whether a name says "true" or the like. A model's output may well be called "label"."""
    return is_truth(name) and re.search(_SURE, _letters(name)) is not None


def is_predicted(name: str) -> bool:
    """Whether a column's name says that it holds a model's output."""
    return _PREDICTED.search(_letters(name)) is not None


def is_labels(name: str) -> bool:
    """Whether a column's name is one for true labels, or for predicted ones."""
    return is_truth(name) or is_predicted(name)


def is_score(name: str) -> bool:
    """Whether a name says no more than that its column holds a probability, or logits."""
    return _SCORE.fullmatch(_letters(name)[:40]) is not None and not is_truth(name)


def is_score_of_truth(name: str) -> bool:
    """Whether a name, such as "p_true", may mean the probability of each row's own label."""
    rest, count = re.subn("true|truth|correct|actual|gold|label", "", _letters(name))
    return count > 0 and is_score(rest) and not is_predicted(name)


def is_id(name: str) -> bool:
    """Whether a column's name is a usual one for ids, such as "id" or "image_id"."""
    return _ID.fullmatch(name) is not None and not is_truth(name)


def is_index(name: str) -> bool:
    """Whether a header is one for row names, which a data frame writes without being asked."""
    return _INDEX.fullmatch(name) is not None


def is_column_name(text: str) -> bool:
    """Whether a text is a usual name for a column of labels, scores or ids."""
    return len(text) > 1 and (is_truth(text) or is_score(text) or is_id(text))


def splits(name: str, *, at_words: bool = False) -> Iterator[tuple[str, str, str]]:
    """Each way to read a column's name as a prefix, a class and a suffix."""
    edges = [0, *(token.end() for token in _TOKEN.finditer(name))]
    starts = set(edges[:_MOST_TOKENS])
    if not at_words:  # as in "pcat" and "probcat"
        starts |= {len(word) for word in ("p", "prob") if name.casefold().startswith(word)}
    for start, end in product(starts, edges[-_MOST_TOKENS:]):
        prefix, stem, suffix = name[:start], name[start:end], name[end:]
        is_trim = stem == name or stem == stem.strip("_. ")
        # A number stays with its minus and its decimals.
        is_cut = stem[:1].isdigit() and re.search(r"(^|_)-$|\d\.$", prefix)
        if stem and is_trim and not (is_cut or re.match(r"\.\d*[1-9]", suffix)):
            yield prefix, stem, suffix


def subjects(name: str) -> list[str]:
    """What a column's name may say that it is the probability of, as "prob_spam" does."""
    if _COMPLEMENT.match(name):  # the 1 of "1-p" is no class
        return [name]
    return [stem for start, stem, end in splits(name) if stem == name or is_score(start + end)]


def plainest_subject(name: str) -> str | None:
    """The "spam" of a name such as "p_spam", or None if the name has no such part."""
    stems = [stem for start, stem, end in splits(name, at_words=True) if is_score(start + end)]
    return None if is_score(name) or _COMPLEMENT.match(name) else min(stems, key=len, default=None)
