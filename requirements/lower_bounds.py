"""Prints pip constraints that pin each lower bound in pyproject.toml, for `make lock`."""

import re
import tomllib
from itertools import chain
from pathlib import Path


def pins(settings):
    project = settings["project"]
    extras = project["optional-dependencies"].values()
    declared = chain(settings["build-system"]["requires"], project["dependencies"], *extras)
    bounds = filter(None, (re.match(r"([\w-]+)>=([\d.]+)", each) for each in declared))
    return sorted({f"{bound[1]}=={bound[2]}" for bound in bounds})


if __name__ == "__main__":
    text = (Path(__file__).parents[1] / "pyproject.toml").read_text()
    print(*pins(tomllib.loads(text)), sep="\n")
