"""From a file of predictions to a verdict. `docs/scoring.md` is the manual."""

from natloss.scoring._report import Report
from natloss.scoring._scoring import score

__all__ = ["Report", "score"]

# Pickles name the module, and this one will outlast the private ones.
Report.__module__ = score.__module__ = __name__
