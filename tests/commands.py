"""Runs the command line in this process, as a user would from a shell."""

import contextlib
import io
import json
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from natloss import cli

FILES = Path(__file__).parent / "prediction_files"


class Done(NamedTuple):
    status: int
    out: str
    err: str


def natloss(*arguments, stdin=b""):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch("sys.argv", ["natloss", *map(str, arguments)]),
        mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin))),
        mock.patch.object(cli, "gc"),
        mock.patch.object(cli, "atexit"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            cli.main()
        except SystemExit as end:
            return Done(end.code, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")


def scored(*arguments, stdin=b""):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    done = natloss("score", *arguments, "--json", stdin=stdin)
    assert (done.status, done.err) == (0, ""), done.err
    return json.loads(done.out, parse_constant=refuse)


def refusal(*arguments, stdin=b""):
    done = natloss(*arguments, stdin=stdin)
    assert (done.status, done.out) == (2, "") and done.err.count("\n") == 1, done
    return done.err


def write(name, content):
    """In the current folder. In a text, " / " ends a line."""
    is_text = isinstance(content, str)
    Path(name).write_bytes((content.replace(" / ", "\n") + "\n").encode() if is_text else content)
    return name
