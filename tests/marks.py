"""Marks that pick some of a test's cases by their parameters."""

import inspect

import pytest


def thorough_if(is_slow):
    """Leave a case to `make test-all` if `is_slow` is true of its parameters, given by name.

    `backend` stands for either fixture of back ends. A parameter that a test lacks is None.
    """
    return pytest.mark.thorough_if.with_args(is_slow)


def is_thorough(item):
    given = dict(getattr(getattr(item, "callspec", None), "params", {}))
    backend = given.get("every_backend") or given.get("tensor_backend")
    given["backend"] = "numba" if backend == "numpy" else backend
    rules = (mark.args[0] for mark in item.iter_markers("thorough_if"))
    return any(rule(*map(given.get, inspect.signature(rule).parameters)) for rule in rules)


def first_cases(items, step):
    """The first case that is not thorough, of every `step`th test of each file from its first."""
    files = {}
    for item in items:
        if not item.get_closest_marker("thorough"):
            files.setdefault(item.path, {}).setdefault(item.nodeid.split("[")[0], item)
    return [item for firsts in files.values() for item in list(firsts.values())[::step]]
