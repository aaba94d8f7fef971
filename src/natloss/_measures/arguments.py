"""What the measures accept, for their annotations. A tensor is array-like too."""

from numpy.typing import ArrayLike

from natloss._distributions import Counts, Labels, Linear, Logits, Probs, TopK

Distribution = Probs | Counts | Logits | Linear | TopK | ArrayLike
Truth = Labels | Distribution
Observed = Labels | Probs | ArrayLike
Forecast = Probs | Logits | Linear | ArrayLike
