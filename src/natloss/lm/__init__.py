"""Measures a language model on text, alone or against others."""
# ruff: noqa: E402

from natloss._reporting import extras as _extras

# A run of GGUF files need not wait for transformers to be imported.
_extras.require_installed("transformers", needed_by="measuring a language model")
_extras.require("torch", needed_by="measuring a language model")

from natloss.lm._evaluation import evaluate
from natloss.lm._report import Report

__all__ = ["Report", "evaluate"]

# Pickles name the module, and this one will outlast the private ones.
Report.__module__ = evaluate.__module__ = __name__
