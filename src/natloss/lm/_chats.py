"""Reads a chat from a record, and finds its answers in the text that a template makes of it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from os.path import commonprefix
from typing import Any, NamedTuple

from natloss._reporting.display import printable
from natloss._reporting.refusal import Refusal

Message = dict[str, Any]

CHAT_FIELDS = ("messages", "conversations")
# ShareGPT's names, and Gemini's.
_KEYS = {"from": "role", "value": "content"}
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "function"}
# Between characters of the private use area, which no template acts on.
_PLACEHOLDER = "\ue000answer\ue001"


class Chat(NamedTuple):
    """A conversation, in the form that chat templates take."""

    messages: list[Message]
    #: The indices of the messages to score.
    answers: list[int]
    tools: list[Any] | None

    @property
    def unusual_role(self) -> str | None:
        """The first role that may be another name for the assistant's, if there is one."""
        return next((m["role"] for m in self.messages if m["role"] not in _USUAL_ROLES), None)


def chat_in(name: str, record: Mapping[str, Any], field: str | None) -> Chat | None:
    """The chat that a record holds, in `field` or in one of the usual ones. None if it has none."""
    key = field or next((key for key in CHAT_FIELDS if record.get(key) is not None), None)
    prompt: list[Message] = []
    if key is not None:
        if key not in record or (field and not _is_list(record[key])):
            return None
        rest = _messages(name, record[key])
    elif "prompt" in record and "completion" in record:
        prompt = _messages(name, record["prompt"], "user")
        rest = _messages(name, record["completion"], "assistant")
    else:
        return None
    # ShareGPT keeps the system prompt beside the turns.
    system = record.get("system")
    if isinstance(system, str) and system and all(m["role"] != "system" for m in prompt + rest):
        prompt.insert(0, {"role": "system", "content": system})
    answers = [k for k, message in enumerate(rest, len(prompt)) if message["role"] == "assistant"]
    return Chat(prompt + rest, answers, _tools(name, record.get("tools")) or None)


def rendered(chat: Chat, render: Callable[[Chat], str]) -> tuple[str, list[tuple[int, int]]]:
    """A chat's text, and the bytes at which each answer starts and stops in it.

    An answer is the stretch that changes when a placeholder takes its place. Rendering only the
    turns before it would not do, as many templates treat the last turn differently.
    """
    text, spans = render(chat), []
    for k in chat.answers:
        messages = chat.messages.copy()
        messages[k] = {"role": "assistant", "content": _PLACEHOLDER}
        before, is_shown, after = render(chat._replace(messages=messages)).partition(_PLACEHOLDER)
        if is_shown:
            start = _shared_length(before, text)
            stop = len(text) - _shared_length(after[::-1], text[start:][::-1])
            spans.append((len(text[:start].encode()), len(text[:stop].encode())))
    return text, spans


def _shared_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 - these are no paths


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _tools(name: str, given: Any) -> list[Any]:
    """A record's tools. Data sets often hold their list as a string of JSON."""
    if isinstance(given, str) and given.strip():
        try:
            given = json.loads(given)
        except (ValueError, RecursionError):
            raise Refusal(
                f"The tools of {name} are not JSON. Give a list of them, or leave the field out."
            ) from None
    return list(given) if _is_list(given) else []


def _messages(name: str, given: Any, role_of_text: str | None = None) -> list[Message]:
    if role_of_text and isinstance(given, str):
        return [{"role": role_of_text, "content": given}]
    if not _is_list(given):
        raise Refusal(
            f"{name} holds {printable(repr(given), 40)} in place of a chat's turns. Give a list "
            "of objects, each with a role and content."
        )
    return [_message(f"Message {k} of {name}", each) for k, each in enumerate(given, 1)]


def _message(name: str, given: Any) -> Message:
    """One turn, with the usual keys and roles, and its content as one string."""
    items = given.items() if isinstance(given, Mapping) else ()
    message: Message = {_KEYS.get(key, str(key)): v for key, v in items if v is not None}
    role = message.get("role")
    content: Any = message.get("content")
    if content is None and "tool_calls" in message:
        content = ""
    elif _is_list(content):
        parts: list[Any] = [p.get("text") if isinstance(p, Mapping) else p for p in content]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else None
    if not isinstance(role, str) or not isinstance(content, str):
        raise Refusal(
            f"{name} is {printable(repr(given), 60)}. Give an object with a role, and with "
            "content that is all text."
        )
    role = role.strip().lower()
    return message | {"role": _ROLES.get(role, role), "content": content}
