"""Checks for an optional dependency, and says how to install one that is missing."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec

#: Each module's own name, and the extra that installs it.
_EXTRAS = {
    "jinja2": ("Jinja2", "plot"),
    "llama_cpp": ("llama-cpp-python", "gguf"),
    "matplotlib": ("Matplotlib", "plot"),
    "sklearn": ("scikit-learn", "sklearn"),
    "torch": ("PyTorch", "torch"),
    "transformers": ("transformers", "lm"),
}


class MissingExtraError(ModuleNotFoundError):
    """An optional dependency is not installed. The message is for the user."""


def require(module: str, *, needed_by: str) -> None:
    """Import an optional dependency, or raise an error that names the extra to install."""
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        name, extra = _EXTRAS[module]
        message = (
            f"{needed_by} needs {name}: install natloss with its {extra} extra. In a clone, that "
            f"is pip install '.[{extra}]'"
        )
        raise MissingExtraError(message, name=module) from None


def require_installed(module: str, *, needed_by: str) -> None:
    """As `require`, but without importing a dependency that is there."""
    if find_spec(module) is None:
        require(module, needed_by=needed_by)
