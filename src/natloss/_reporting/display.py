"""Formats numbers, and text from a file, for a person to read."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

_SHOWN = 6


class Section(NamedTuple):
    """A titled table of a report, for the terminal or the page."""

    title: str
    #: None for rows of a name, a figure and a remark.
    heading: list[str] | None
    rows: list[list[str]]
    remark: str = ""
    #: The columns that hold words, and so are set to the left.
    words: tuple[int, ...] = (0, 2)


class Unit(NamedTuple):
    """The unit in which losses are shown: nats or bits."""

    name: str
    base: float | None

    @classmethod
    def of(cls, bits: bool) -> Unit:
        return cls("bits", 2) if bits else cls("nats", None)

    def convert(self, nats: Any) -> Any:
        return nats if self.base is None else nats / math.log(self.base)

    def show(self, nats: float) -> str:
        return number(self.convert(nats))


def number(value: float, decimals: int = 4) -> str:
    """A number to so many decimals, or with an exponent if it is very small or large."""
    if not math.isfinite(value):
        return "undefined" if math.isnan(value) else str(float(value))
    is_plain = value == 0 or 10.0 ** (1 - decimals) <= abs(value) < 1e6
    return f"{value + 0:.{decimals}f}" if is_plain else f"{value:.{decimals - 2}e}"


def printable(text: object, most: int | None = None) -> str:
    """Text of at most `most` characters, with control codes spelled out so that they are inert."""
    text = str(text)
    if most is not None and len(text) > most:
        text = text[: most - 3] + "..."
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(text: object) -> str:
    return f"'{printable(text, 60)}'"


def listed(texts: Iterable[object]) -> str:
    """The first few texts in quotes, and a count of the rest."""
    given = list(texts)
    more = f" and {len(given) - _SHOWN:,} more" if len(given) > _SHOWN else ""
    return ", ".join(map(quoted, given[:_SHOWN])) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def impossible_headline(found: dict[str, Any], own: str, other: str, noun: str, truth: str) -> str:
    """Say that rows of infinite loss decide a comparison, and what the rest of the rows show.

    `found` is from `intervals.without_impossible`. `noun` is the word for a row.
    """
    (in_own, in_other), rows = found["by_model"], counted(found["count"], noun)
    if in_own and in_other:
        opening = (
            f"Both losses are infinite, so they decide nothing: {truth} has probability 0 in "
            f"{counted(in_own, noun)} of {own} and {in_other:,} of {other}."
        )
    else:
        opening = (
            f"{rows} alone {'decides' if found['count'] == 1 else 'decide'} this comparison: "
            f"{own if in_own else other} gives {truth} probability 0 there, so its loss is "
            "infinite."
        )
    if (rest := found["rest"]) is None:
        return f"{opening} No other {noun} is left to compare them on."
    result = f"{own} is {rest['verdict']} than {other}"
    if rest["verdict"] == "unclear":
        result = "neither is shown to be better"
    return f"{opening} On the other {counted(rest['count'], noun)}, {result}."
