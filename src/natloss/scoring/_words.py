"""What the names of columns usually mean, and when two spellings are the same class."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal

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
_DIGITS = r"(\d+([.,]\d*)?|[.,]\d+)"
_VALUE = re.compile(rf"[-+]?{_DIGITS}(e[-+]?\d{{1,3}})?")
_NUMERIC = re.compile(rf"[-+−]?{_DIGITS}(e[-+]?\d+)?\s*%?|[-+]?inf(inity)?", re.IGNORECASE)


def fold(text: str) -> str:
    """Without letter case or spacing. R spells a space in a column's name as a dot."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return re.sub(r"[\s_]|(?<=[^\W\d])\.(?=\w)", "", text)


def value_of(text: str) -> Decimal | None:
    """The number or truth value that a text spells."""
    text = text.strip().casefold()
    text = {"true": "1", "false": "0"}.get(text, text)
    return Decimal(text.replace(",", ".")) if _VALUE.fullmatch(text) else None


def looks_numeric(cell: str) -> bool:
    """Wider than a class's value: percentages and infinities count too."""
    return _NUMERIC.fullmatch(cell) is not None


def loose_key(text: str) -> Key:
    """Equal for any two spellings that may be one class."""
    return fold(text) if (value := value_of(text)) is None else value


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def is_truth(name: str) -> bool:
    return _TRUTH.fullmatch(_letters(name)) is not None


def is_surely_truth(name: str) -> bool:
    """A model's own output may well be called "label" or "class"."""
    return is_truth(name) and re.search(_SURE, _letters(name)) is not None


def is_predicted(name: str) -> bool:
    return _PREDICTED.search(_letters(name)) is not None


def is_score(name: str) -> bool:
    """Whether it says no more than that it holds a probability, or logits."""
    return _SCORE.fullmatch(_letters(name)[:40]) is not None and not is_truth(name)


def is_logit(name: str) -> bool:
    return "log" in name.casefold()


def is_id(name: str) -> bool:
    return _ID.fullmatch(name) is not None and not is_truth(name)


def is_index(name: str) -> bool:
    """Row names, which a data frame writes without being asked."""
    return _INDEX.fullmatch(name) is not None


def is_column_name(text: str) -> bool:
    return (
        len(text) > 1
        and value_of(text) is None
        and (is_truth(text) or is_score(text) or is_id(text))
    )
