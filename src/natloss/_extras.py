"""One line for a missing optional dependency."""

from __future__ import annotations

from importlib import import_module

#: Each is installed by the extra of the same name.
_NAMES = {"sklearn": "scikit-learn", "torch": "PyTorch"}


def require(module: str, *, needed_by: str) -> None:
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(
            f"{needed_by} needs {_NAMES[module]}: install natloss with its {module} extra.",
            name=module,
        ) from None
