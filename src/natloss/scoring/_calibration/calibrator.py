"""`Calibrator`, which applies a fitted map to any predictions, and saves itself."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

from natloss._reporting import output, pages
from natloss.scoring import _opening
from natloss.scoring._calibration import applying, containers, storing
from natloss.scoring._calibration.applying import Calibrated
from natloss.scoring._calibration.wording import Wording
from natloss.scoring._maps import Map
from natloss.scoring._reading import Sources


@dataclass(frozen=True)
class Calibrator:
    """A map from predictions to better ones.

    Its file is JSON with these keys, after `format` ("natloss calibrator") and `version` (1).
    Losses are in nats, and a part that does not apply is None.

    Attributes:
        method: "none", "temperature", "temperature_and_biases", "logistic" or "isotonic".
        classes: The classes' names.
        columns: How to find the predictions again: their `pred` columns, the `others` that had a
            role, the `positive` class, and whether they are `logits`.
        floor: What an input of 0 counts as. It is raised if true classes are at times so unlikely
            as to spoil the temperature, as with naive Bayes.
        temperature: The map is softmax(log max(q, floor) / temperature + biases). A weak prior
            holds back one below 1, so that a sample without mistakes is not sharpened without end.
        biases: One for each class.
        log_odds: With `probabilities`, the corners of an isotonic map, between which it is linear.
        rows: The rows of the fit's table.
        held_out_rows: How many were held out in turn. Above four million probabilities, that is
            only as many folds as give 10,000 rows or clusters.
        log_loss: Those rows' loss as given.
        held_out_losses: Their loss under each method.
        saving: What the chosen map saves on them. Its 95% `saving_interval` is paired, and widened
            for the choice among maps.
        notices: Sentences for a person.
    """

    method: str
    classes: list[str]
    columns: dict[str, Any] = field(repr=False)
    floor: float
    temperature: float | None
    biases: list[float] | None = field(repr=False)
    log_odds: list[float] | None = field(repr=False)
    probabilities: list[float] | None = field(repr=False)
    rows: int
    held_out_rows: int
    log_loss: float
    held_out_losses: dict[str, float]
    saving: float
    saving_interval: list[float] | None
    notices: list[str]

    def apply(
        self,
        predictions: Any,
        *,
        pred: str | Sequence[str] | None = None,
        positive: Any = None,
        logits: bool | None = None,
    ) -> Any:
        """Calibrated probabilities, in the shape and container of the predictions.

        These are a frame, a dict of columns, an array or a list, whose other columns are kept.
        Classes are matched by name, and others raise `ValueError`. The keywords are those of
        `score`, and by default as they were for the fit.
        """
        if isinstance(predictions, str | os.PathLike):
            fix = "For a file, call calibrate(path, use=calibrator, output=new_path)."
            raise TypeError(f"apply takes a frame, a dict of columns, an array or a list. {fix}")
        return containers.replaced(predictions, self._read(predictions, pred, positive, logits))

    def to_dict(self) -> dict[str, Any]:
        """The calibrator as its file holds it, and as `--json` prints it."""
        found: dict[str, Any] = output.as_json(asdict(self))
        return {"format": storing.FORMAT, "version": storing.VERSION} | found

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the calibrator as JSON, whole or not at all."""
        output.check_destination(Path(path))
        output.write(Path(path), f"{json.dumps(self.to_dict(), indent=2)}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Calibrator:
        """Read a calibrator that `save` wrote. Any other file raises `ValueError`."""
        return cls(**storing.read(path, (each.name for each in fields(cls))))

    def _repr_html_(self) -> str | None:
        words = Wording.of(self)
        page = partial(pages.render, "scoring/_calibration/page.html", words=words)
        return pages.for_notebook(page, height=19 + 4 * len(words.notices))

    def _read(self, predictions: Any, pred: Any, positive: Any, logits: bool | None) -> Calibrated:
        """The calibrated values of a file or an object."""
        _opening.refuse_forked_child()
        are_logits = self.columns["logits"] if logits is None else logits
        options = _opening.options_of(pred, are_logits, positive=positive)
        hints = _opening.hints_of([*options.pred, *self.columns["pred"]])
        with ExitStack() as resources:
            table = Sources(resources).open(predictions, "predictions", hints)
            found = applying.find(table, self.classes, self.columns, options)
            change = Map(*(getattr(self, name) for name in Map._fields))
            new = applying.calibrated(found, self.classes, change)
        # A few log-odds may all lie from 0 to 1 by chance.
        is_telling = (
            len(new.places) * (len(self.classes) - 1) > 10 or found.classes.positive is None
        )
        if logits is None and are_logits and found.could_be_probabilities and is_telling:
            raise table.refuse(
                "the calibrator was fitted to logits, but every row here could hold probabilities. "
                "Say which they are, with --logits or --no-logits."
            )
        return new
