"""A Hugging Face language model's output layer as a `Linear`, and its loss through one.

No architecture has code of its own here. The model is called on a few tokens with a stand-in for
its output layer, which finds any scale and cap, and the result is compared with the model's own.

Both `fuse` and `head` refuse an output layer that has an adapter, a hook, or a quantised or
offloaded weight, and a model that does more to its logits than scale and cap them. `fuse` also
refuses one that computes its loss itself (Bart), uses the logits twice (Bamba's z-loss) or has
another `loss_function`. `head` also refuses one with a layer between its body and its output layer
(BERT as a decoder), and one that FSDP2 holds.
"""
# ruff: noqa: E402

from natloss._reporting import extras as _extras

_extras.require("transformers", needed_by=__name__)
_extras.require("torch", needed_by=__name__)

from natloss.transformers._fusion import fuse, unfuse
from natloss.transformers._head import head

__all__ = ["fuse", "head", "unfuse"]
