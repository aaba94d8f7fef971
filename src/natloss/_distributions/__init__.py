"""The wrappers, and the checks that pair them into a `Spec` and `Operands`.

`torch.compile` traces this room, so it reads no values, and sizes and floats may be symbolic.
Its `isinstance` checks take tuples, as torch 2.8 cannot trace `|`.
"""

import sys

from natloss._distributions import linear
from natloss._distributions.linear import Linear
from natloss._distributions.top_k import TopK
from natloss._distributions.wrappers import Counts, Labels, Logits, Probs, Scores

__all__ = ["Counts", "Labels", "Linear", "Logits", "Probs", "Scores", "TopK"]

# Pickles of format 1 name `Linear` there, and the other wrappers here.
sys.modules["natloss._linear"] = linear
