"""Lets a list be typed with spaces after its commas, and without quotes."""

from __future__ import annotations

from typing import Any

from typer.core import TyperCommand


class CommaJoiningCommand(TyperCommand):
    """A command that rejoins the arguments which the shell has split beside a comma."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined = args[:1]
        for word in args[1:]:
            last = joined[-1]
            is_split = last.endswith(",") or (word.startswith(",") and not last.startswith("--"))
            if is_split and not word.startswith("--"):
                joined[-1] += word
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)
