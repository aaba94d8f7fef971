"""Turns typed text into lists of outcomes, and lists of numbers with or without names."""

from __future__ import annotations

import math
import re
from collections import Counter
from fractions import Fraction
from typing import NamedTuple

from natloss._reporting.display import quoted
from natloss._reporting.refusal import Refusal


class Numbers(NamedTuple):
    """A list of probabilities or logits."""

    #: Empty if the outcomes were given no names.
    names: list[str]
    values: list[float]


def items(text: str) -> list[str]:
    """Split a list at its commas and line ends or, if it has no comma, at its spaces."""
    text = re.sub(r"\s*=\s*", "=", text.replace(":", "=") if text.startswith("{") else text)
    text = text.strip("[](){}, \t\r\n").replace(";", ",")
    keeps_spaces = "," in text or text.count("=") == 1  # as in "light rain=0.2"
    parts = re.split(r"\s*[,\n]\s*", text) if keeps_spaces else text.split()
    return [part.strip().strip("'\"") for part in parts]


def rows(texts: tuple[str, ...]) -> list[str]:
    """Split each text that holds several lists, as `a,b;c,d` or `[[a,b],[c,d]]`."""
    return [row for text in texts for row in re.split(r";|[\])}]\s*,?\s*(?=[\[({])", text)]


def outcomes(text: str) -> list[str]:
    """Parse the sample of `--observed`."""
    words = items(text)
    if not words or not all(words):
        raise Refusal("--observed has an empty outcome. Write the outcomes as H,T,H.")
    if "=" in text:
        raise Refusal("--observed takes outcomes without numbers. Repeat each one, as in H,T,H.")
    return words


def numbers(side: str, text: str) -> Numbers:
    """Parse a list such as `0.2,0.8`, `1/5 80%` or `cat=0.2,dog=0.8`. `side` is P or Q."""
    entries = [item.rpartition("=") for item in items(text) or [""]]
    names = [name.strip("'\"") for name, _, _ in entries if name]
    if not names:
        return Numbers([], [_number(side, x) for *_, item in entries for x in item.split() or [""]])
    if len(names) < len(entries):
        raise Refusal(f"{side} names only some outcomes. Name all or none, as in cat=0.2,dog=0.8.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise Refusal(f"{side} names {quoted(name)} twice. Name each outcome once.")
    return Numbers(names, [_number(side, item) for *_, item in entries])


def value_of(text: str) -> float:
    """The value of a decimal, a fraction or a percentage. NaN if the text is none of these."""
    text = text.replace("\N{MINUS SIGN}", "-")
    try:
        value = float(Fraction(text)) if "/" in text else float(text.removesuffix("%"))
    except (ValueError, ArithmeticError):
        return math.nan
    return value / 100 if text.endswith("%") else value


def could_be_outcome(text: str) -> bool:
    """Whether an item is a word or a whole number, and so may name an outcome."""
    is_word = math.isnan(value_of(text)) and not re.search(r"=|[./]\d", text)
    return is_word or bool(re.fullmatch(r"[-+]?\d+(\.0*)?", text))


def _number(side: str, text: str) -> float:
    if math.isnan(value := value_of(text)):
        raise Refusal(
            f"{quoted(text)} in {side} is not a number. "
            "Write the list as 0.2,0.8 or 1/5,4/5 or cat=0.2,dog=0.8."
        )
    return value
