"""Reads documents: strings, records, text files, JSON Lines and standard input."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from natloss._reporting.display import listed, printable, quoted
from natloss._reporting.refusal import Refusal
from natloss._reporting.text import Input, exact_text

_JSON_LINES, _PLAIN = (".jsonl", ".ndjson"), (".txt", ".md")
_PACKED = re.compile(r"\.(gz|bz2|xz|zst)$")
_LIKE_JSON = re.compile(r'\A\s*"|^[\s[]*{\s*"', re.MULTILINE)


class Document(NamedTuple):
    name: str
    text: str


def sources_of(texts: Any) -> Iterable[Any]:
    """Check `evaluate`'s `texts`, and list them. A stream of documents is left as a stream."""
    if isinstance(texts, str | os.PathLike):
        return [texts]
    is_frame = hasattr(texts, "columns")
    if not isinstance(texts, Iterable) or isinstance(texts, bytes | Mapping) or is_frame:
        raise TypeError(
            f"texts must be a string, a Path, or a list of strings, Paths or records, not "
            f"{type(texts).__name__}." + " Pass its column of text." * is_frame
        )
    if isinstance(texts, list | tuple):
        return list(texts)
    rest = iter(texts)
    first = list(islice(rest, 1))
    return [*first, *rest] if paths_among(first) else chain(first, rest)


def paths_among(sources: Iterable[Any]) -> list[str]:
    """The files among some sources. A stream, which a look would use up, counts as having none."""
    listed_sources = sources if isinstance(sources, list) else []
    return [os.fspath(source) for source in listed_sources if isinstance(source, os.PathLike)]


def read(sources: Iterable[Any], field: str | None, notices: list[str]) -> Iterator[Document]:
    """The documents in some sources, in order. `field` is where a record holds its text."""
    for place, source in enumerate(sources):
        if isinstance(source, os.PathLike):
            yield from _documents_in(Path(source), field, notices)
            continue
        if place == 0 and isinstance(source, str) and os.path.isfile(source):
            notices.append(
                f"{quoted(source)} is scored as it stands. To read that file, pass a Path."
            )
        yield _document(f"texts[{place}]", source, field)


def _documents_in(path: Path, field: str | None, notices: list[str]) -> Iterator[Document]:
    with ExitStack() as resources:
        file = Input("-" if str(path) == "-" else path, resources)
        name, text = file.name, exact_text(file.name, file.read())
    if "\0" in text:
        raise Refusal(f"{name} is not text: it holds a zero byte. Save it as UTF-8.")
    suffix = Path(_PACKED.sub("", path.name.lower())).suffix
    if suffix not in _PLAIN and (suffix in _JSON_LINES or field or _starts_with_record(text)):
        # Not `splitlines`: JSON lets a string hold Unicode's other line ends.
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield _document(f"{name}, line {number}", _parsed(name, number, line), field)
        return
    if suffix == ".json":
        raise Refusal(
            f"{name} is not JSON Lines. Write one object on each line, or to score the JSON "
            "itself, name it .txt."
        )
    if field or (suffix not in _PLAIN and _LIKE_JSON.search(text, 0, 1000)):
        notices.append(f"{name} is scored as one plain text, not as JSON Lines.")
    yield Document(name, text)


def _starts_with_record(text: str) -> bool:
    try:
        return isinstance(json.loads(text.lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


def _parsed(name: str, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise Refusal(
            f"{name}, line {number}, is not JSON: {getattr(error, 'msg', 'it is too large')}. "
            "Write one object on each line, or to score it as one text, name the file .txt."
        ) from None


def _document(name: str, given: Any, field: str | None) -> Document:
    key, text = field or "text", given
    if isinstance(given, Mapping):
        if key not in given:
            others = f", only {listed(given)}" if given else ""
            raise Refusal(f"{name} has no field {quoted(key)}{others}. Name one with --field.")
        text = given[key]
    if not isinstance(text, str):
        where = f"the field {quoted(key)} of {name}" if text is not given else name
        raise Refusal(f"{where} holds {printable(repr(text), 40)}, not text. Give a string.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Refusal(
            f"{name} holds half of a surrogate pair, at character {error.start + 1:,}, which is "
            "not text. Mend or remove it."
        ) from None
    return Document(name, text)
