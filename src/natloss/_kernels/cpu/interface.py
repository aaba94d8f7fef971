"""The calling convention that every compiled row kernel shares."""

from __future__ import annotations

from typing import Literal, NamedTuple

from natloss._kernels.measures import Side

#: Up to here a vector holds one class of many rows. Beyond, it holds many classes of one row.
NARROW_CLASSES = 96
#: Up to here several rows are swept side by side.
SHORT_CLASSES = 256
#: A longer row is cut into segments of this length, a power of two, which threads can share.
SEGMENT_CLASSES = 2**18

#: A pass of up to so many elements and rows is one block, even if its arrays have to be copied.
SMALL_ELEMENTS, SMALL_ROWS = 2**18, 2**16

#: A kernel can divide by a temperature between these, whose reciprocal fits two float32s.
TEMPERATURES = 2.0**-100, 2.0**100

# A kernel returns the position of its first bad row, or one of these.
DONE = -1
#: The kernel needs a record of each segment of a long row, and has left its own in `totals`.
NEEDS_SWEEP = -2

#: The length of a segment's record, or of a block's `totals`, whose last is the denominator.
TOTALS = 12

Layout = Literal["elements", "narrow", "short", "wide", "long"]
Form = Literal["logits", "masses", "labels", "smoothed", "values"]
#: For each layout of whole rows, the most classes that it takes.
MOST_CLASSES: dict[Layout, int] = {
    "narrow": NARROW_CLASSES,
    "short": SHORT_CLASSES,
    "wide": SEGMENT_CLASSES,
}


class Variant(NamedTuple):
    """All that a kernel is compiled for. Other options are its arguments."""

    measure: str
    p: Form | None
    q: Form | None
    layout: Layout
    arithmetic: str
    p_type: str
    q_type: str
    #: Empty if the kernel writes no matrix.
    matrix_type: str
    result_type: str
    sample_weighted: bool
    class_weighted: bool
    #: The side whose gradient the matrix receives.
    by: Side | None = None
    has_upstream: bool = False
    #: Which of "p", "q" and "matrix" come as classes × rows, the very form of a narrow tile.
    turned: tuple[str, ...] = ()
    #: The floats that it gives for each row.
    outputs: int = 1
    #: False for an element-wise measure.
    has_classes: bool = True
    #: The sides that the kernel divides by their temperature.
    tempered: tuple[Side, ...] = ()
