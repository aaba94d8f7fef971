"""From a file of predictions to a verdict, and to better predictions."""

from natloss.scoring._calibration.calibrator import Calibrator
from natloss.scoring._calibration.command import calibrate
from natloss.scoring._report import Report
from natloss.scoring._scoring import score

__all__ = ["Calibrator", "Report", "calibrate", "score"]

# Pickles name the module, and this one will outlast the private ones.
Calibrator.__module__ = Report.__module__ = calibrate.__module__ = score.__module__ = __name__
