"""The names under which `_figures` imports the layouts."""

from natloss.scoring._layout import Layout as Plan
from natloss.scoring._layout import RivalLayout as RivalPlan

__all__ = ["Plan", "RivalPlan"]
