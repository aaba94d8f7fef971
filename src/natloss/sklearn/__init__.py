"""A softmax classifier for scikit-learn, and drop-ins for its log loss."""
# ruff: noqa: E402

from natloss._reporting import extras as _extras

_extras.require("sklearn", needed_by=__name__)

from natloss.sklearn._classifier import SoftmaxClassifier
from natloss.sklearn._log_loss import log_loss
from natloss.sklearn._scorer import _NegLogLoss, neg_log_loss

__all__ = ["SoftmaxClassifier", "log_loss", "neg_log_loss"]

# Pickles name the module, and this one will outlast the private ones.
SoftmaxClassifier.__module__ = log_loss.__module__ = _NegLogLoss.__module__ = __name__
