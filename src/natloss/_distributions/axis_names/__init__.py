"""Arguments pair by position. Where they also name their rows or classes, the names must agree.

Nothing here imports pandas, Polars, xarray or pyarrow: their objects exist only once someone has.
"""

from natloss._distributions.axis_names.axes import (
    Axes,
    axes_of,
    column_names,
    indexed,
    names_of,
    of_index,
)
from natloss._distributions.axis_names.checks import (
    check,
    check_classes,
    check_elements,
    check_rows,
)

__all__ = [
    "Axes",
    "axes_of",
    "check",
    "check_classes",
    "check_elements",
    "check_rows",
    "column_names",
    "indexed",
    "names_of",
    "of_index",
]
