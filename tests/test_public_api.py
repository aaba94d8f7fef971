"""Holds the public names, signatures and flags, which no later release may take back.

After adding one on purpose, run this file to rewrite the list, and read the difference.
"""

import importlib
import inspect
import pkgutil
from pathlib import Path

import typer

import natloss
from natloss import cli

LISTED = Path(__file__).with_name("public_api.txt")


def spelled(name, function):
    parts = inspect.signature(function).parameters.values()
    public = [p.replace(annotation=p.empty) for p in parts if not p.name.startswith("_")]
    return f"{name}{inspect.Signature(public)}"


def members_of(name, kind):
    """Those that natloss itself defines, as a base class of another library's may gain some."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("natloss")]
    for member in sorted({member for base in own for member in vars(base) if member[0] != "_"}):
        value = getattr(kind, member)
        if not inspect.isfunction(value):
            yield f"{name}.{member}"
        elif value.__module__.startswith("natloss"):
            yield spelled(f"{name}.{member}", value)


def public_lines():
    found = (info.name for info in pkgutil.iter_modules(natloss.__path__))
    for module in ["natloss", *(f"natloss.{name}" for name in sorted(found) if name[0] != "_")]:
        for name in sorted(importlib.import_module(module).__all__):
            value = getattr(importlib.import_module(module), name)
            yield spelled(f"{module}.{name}", value)
            if inspect.isclass(value):
                yield from members_of(f"{module}.{name}", value)
    for name, command in sorted(typer.main.get_command(cli._app).commands.items()):
        yield " ".join(["natloss", name, *(parameter.opts[0] for parameter in command.params)])


def test_the_public_surface_is_the_listed_one():
    assert list(public_lines()) == LISTED.read_text().splitlines()


if __name__ == "__main__":
    LISTED.write_text("".join(f"{line}\n" for line in public_lines()))
