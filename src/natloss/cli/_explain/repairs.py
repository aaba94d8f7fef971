"""Suggests commands that work, in place of one that was refused."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, takewhile

from natloss._kernels.protocol import SUM_TOLERANCE
from natloss._reporting.refusal import Refusal
from natloss.cli._explain import parsing
from natloss.cli._explain.problem import Request, read

#: What the user may have meant, and the request that would say so.
Guesses = Iterator[tuple[str, Request]]


def suggestions(request: Request) -> list[str]:
    """A sentence for each likely meaning of a refused request. Every command has been tried."""
    # If commas alone mend it, any other guess would be far-fetched.
    return _working(_of_separators(request)) or _working(
        chain(_of_outcomes(request), _of_numbers(request))
    )


def _working(guesses: Guesses) -> list[str]:
    """A sentence for each guess that is not refused in its turn."""
    found = []
    for meaning, meant in guesses:
        with suppress(Refusal):
            read(meant)
            found.append(f"If {meaning}, run `{meant.command()}`.")
    return found


def _of_separators(request: Request) -> Guesses:
    """Guesses that commas were left out."""
    lists, observed = request.lists, request.observed
    if len(lists) > 1 and all(len(parsing.items(text)) == 1 for text in lists):
        yield "this is one list", replace(request, lists=(",".join(lists),))
        half = len(lists) // 2
        halves = ",".join(lists[:half]), ",".join(lists[half:])
        yield "these are two lists", replace(request, lists=halves)
    if observed is not None and len(parsing.items(observed)) == 1:
        if words := list(takewhile(str.isalnum, lists)):
            meant = replace(request, observed=",".join([observed, *words]))
            yield "these are all outcomes", replace(meant, lists=lists[len(words) :])
        if len(letters := re.findall(r"\w", observed)) > len(set(letters)):
            yield "each character is an outcome", replace(request, observed=",".join(letters))


def _of_outcomes(request: Request) -> Guesses:
    """Guesses that a list is a sample, that Q is a row of forecasts, or that Q lacks its names."""
    lists = request.lists
    if request.observed is None:
        if len(lists) == 2 and lists[1].isalnum() and len(parsing.items(lists[0])) > 1:
            yield "the outcome came last", replace(request, observed=lists[1], lists=lists[:1])
        if not lists or (request.logits and len(lists) == 1):
            return
        if not all(map(parsing.could_be_outcome, parsing.items(lists[0]))):
            return
        request = replace(request, observed=lists[0], lists=lists[1:])
        yield "P lists what happened", request
    sample = parsing.items(request.observed or "")
    if sample and request.lists and "=" not in request.lists[-1]:
        if len(parsing.items(request.lists[0])) > 1:
            yield "each number is one yes-or-no forecast", replace(request, binary=True)
        yield from _of_unnamed_q(request, sample)


def _of_unnamed_q(request: Request, sample: list[str]) -> Guesses:
    """Guesses at which outcome each number of Q is for."""
    seen, rows = list(dict.fromkeys(sample)), list(map(parsing.items, parsing.rows(request.lists)))
    if request.binary or len(rows[0]) == 1:
        if all(math.isnan(parsing.value_of(word)) for word in seen):
            named = tuple(f"{seen[0]}={item}" for row in rows for item in row)
            yield "Q is for the first outcome", replace(request, lists=named)
        return
    names = [str(number) for number in range(1, max(map(len, rows)) + 1)]
    if not all(map(str.isdecimal, seen)):
        names = seen + [f"other{name}" for name in names]
    named = tuple(",".join(map("{}={}".format, names, row)) for row in rows)
    yield "Q lists the outcomes in this order", replace(request, lists=named)


def _of_numbers(request: Request) -> Guesses:
    """Guesses that the numbers are not all of a distribution's probabilities."""
    if not request.lists:
        return
    yield "these are counts", replace(request, lists=tuple(map(_as_shares, request.lists)))
    given = parsing.items(request.lists[-1])
    rest = 1 - sum(parsing.value_of(item.rpartition("=")[2]) for item in given)
    if SUM_TOLERANCE < rest < 1 and not request.binary:
        whole = f"{','.join(given)},{'other=' * ('=' in given[0])}{rest:.12g}"
        yield "one more outcome has the rest", replace(request, lists=(*request.lists[:-1], whole))
    yield "these are logits", replace(request, logits=True)


def _as_shares(text: str) -> str:
    """Write a list of whole numbers as fractions of their sum, and leave any other as it is."""
    given = parsing.items(text)
    counts = [item.rpartition("=")[2] for item in given]
    total = sum(map(float, counts)) if all(map(str.isdecimal, counts)) else 0
    if len(given) < 2 or not 1 < total < math.inf:
        return text
    return ",".join(f"{item}/{total:.0f}" for item in given)
