"""Reads documents: strings, records, chats, text files, JSON Lines and standard input."""

from __future__ import annotations

import hashlib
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
from natloss.lm._chats import CHAT_FIELDS, Chat, chat_in

_JSON_LINES, _PLAIN = (".jsonl", ".ndjson"), (".txt", ".md")
_MODELS = (".gguf", ".safetensors")
_PACKED = re.compile(r"\.(gz|bz2|xz|zst)$")
_LIKE_JSON = re.compile(r'\A\s*"|^[\s[]*{\s*"', re.MULTILINE)
_UNSCORED = "Only turns whose role is assistant are scored."
_HAS_BOTH = "Records with both text and {0} are scored by their text. See --field {0}."


class Document(NamedTuple):
    name: str
    content: str | Chat
    #: Its value in the field of `--by`.
    group: str | None

    @property
    def digest(self) -> str:
        """A short hash of the content, by which a saved reference knows its text again."""
        return hashlib.blake2b(as_bytes(self.content), digest_size=8).hexdigest()


class Fields(NamedTuple):
    """Where a record holds its text or chat, if not in the usual field, and its group."""

    text: str | None = None
    by: str | None = None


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


def read(sources: Iterable[Any], fields: Fields, notices: list[str]) -> Iterator[Document]:
    """The documents in some sources, in order."""
    for place, source in enumerate(sources):
        if isinstance(source, os.PathLike):
            yield from _documents_in(Path(source), fields, notices)
            continue
        if place == 0 and isinstance(source, str) and os.path.isfile(source):
            notices.append(
                f"{quoted(source)} is scored as it stands. To read that file, pass a Path."
            )
        yield _document(f"texts[{place}]", source, fields, notices)


def _documents_in(path: Path, fields: Fields, notices: list[str]) -> Iterator[Document]:
    if path.suffix.lower() in _MODELS:  # as from a shell's *.gguf
        raise Refusal(
            f"{printable(path)} is not a text. Put --against before each further model, and "
            "--reference before the original or its saved file."
        )
    with ExitStack() as resources:
        file = Input("-" if str(path) == "-" else path, resources)
        name, text = file.name, exact_text(file.name, file.read())
    if "\0" in text:
        raise Refusal(f"{name} is not text: it holds a zero byte. Save it as UTF-8.")
    suffix, field = Path(_PACKED.sub("", path.name.lower())).suffix, fields.text
    if suffix not in _PLAIN and (suffix in _JSON_LINES or field or _starts_with_record(text)):
        # Not `splitlines`: JSON lets a string hold Unicode's other line ends.
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                record = _parsed(name, number, line)
                yield _document(f"{name}, line {number}", record, fields, notices)
        return
    if suffix == ".json":
        raise Refusal(
            f"{name} is not JSON Lines. Write one object on each line, or to score the JSON "
            "itself, name it .txt."
        )
    if field or (suffix not in _PLAIN and _LIKE_JSON.search(text, 0, 1000)):
        notices.append(f"{name} is scored as one plain text, not as JSON Lines.")
    yield _document(name, text, fields, notices)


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


def _document(name: str, given: Any, fields: Fields, notices: list[str]) -> Document:
    content = (
        _content_of(name, given, fields.text, notices) if isinstance(given, Mapping) else given
    )
    if not isinstance(content, str | Chat):
        where = name if content is given else f"the field {quoted(fields.text or 'text')} of {name}"
        raise Refusal(f"{where} holds {printable(repr(content), 40)}, not text. Give a string.")
    try:
        as_bytes(content)
    except UnicodeEncodeError as error:
        place = f", at character {error.start + 1:,}" * isinstance(content, str)
        raise Refusal(
            f"{name} holds half of a surrogate pair{place}, which is not text. Mend or remove it."
        ) from None
    return Document(name, content, None if fields.by is None else _group(name, given, fields.by))


def _content_of(name: str, record: Mapping[str, Any], field: str | None, notices: list[str]) -> Any:
    """A record's text or, if it has none, its chat."""
    key = field or "text"
    if not isinstance(record.get(key), str) and (chat := chat_in(name, record, field)):
        if (role := chat.unusual_role) and not any(_UNSCORED in notice for notice in notices):
            notices.append(f"{name} has the role {quoted(role)}. {_UNSCORED}")
        return chat
    _require_field(name, record, key, "Name one with --field.")
    for other in CHAT_FIELDS if field is None else ():
        if other in record and (notice := _HAS_BOTH.format(other)) not in notices:
            notices.append(notice)
    return record[key]


def _group(name: str, given: Any, by: str) -> str | None:
    if not isinstance(given, Mapping):
        raise Refusal(f"{name} is plain text, with no fields for --by. Give JSON Lines.")
    _require_field(name, given, by, "Give every record the field of --by, or null there.")
    return None if given[by] is None else str(given[by])


def _require_field(name: str, record: Mapping[str, Any], key: str, fix: str) -> None:
    if key not in record:
        others = f", only {listed(record)}" if record else ""
        raise Refusal(f"{name} has no field {quoted(key)}{others}. {fix}")


def as_bytes(content: str | Chat) -> bytes:
    """A text in UTF-8, or a chat as JSON."""
    if isinstance(content, Chat):
        content = json.dumps(content, ensure_ascii=False, sort_keys=True, default=str)
    return content.encode()
