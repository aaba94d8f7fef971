"""A Hugging Face language model's output layer as a `Linear`, and its loss through one.

`docs/language-models.md` is the manual.
"""
# ruff: noqa: E402

from natloss._reporting import extras as _extras

_extras.require("transformers", needed_by=__name__)
_extras.require("torch", needed_by=__name__)

from natloss.transformers._fusion import fuse, unfuse
from natloss.transformers._head import head

__all__ = ["fuse", "head", "unfuse"]
