"""The calibrator's file: JSON, with a format version."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from natloss._reporting.display import printable
from natloss._reporting.refusal import Refusal
from natloss._reporting.text import Input, damaged, exact_text

FORMAT, VERSION = "natloss calibrator", 1
_COLUMNS = {"pred": list, "others": list, "positive": str | None, "logits": bool}


def read(path: str | os.PathLike[str], names: Iterable[str]) -> dict[str, Any]:
    """The fields of these names. Refuses a file that is no calibrator, is damaged or is newer."""
    with ExitStack() as resources:
        file = Input(path, resources)
        text = exact_text(file.name, file.read())
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError):
        stored = None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        fix = "Give the file that natloss calibrate --save wrote."
        raise Refusal(f"{file.name} is no calibrator, or is cut short. {fix}")
    if (version := stored.get("version")) != VERSION:
        raise Refusal(
            f"{file.name} has format version {printable(version, 20)}, and this natloss reads "
            f"version {VERSION}. Upgrade natloss, or fit the calibrator again."
        )
    try:
        fields = {name: stored[name] for name in names}
        _check(**fields)
        losses = {name: float(loss) for name, loss in dict(fields["held_out_losses"]).items()}
        figures = {name: float(fields[name]) for name in ("log_loss", "saving")}
        return fields | figures | {"held_out_losses": losses}
    except KeyError as error:
        raise damaged(file.name, "calibrator", f"it lacks {error}") from None
    except (TypeError, ValueError) as error:
        raise damaged(file.name, "calibrator", error) from None


def _check(classes: Any, columns: Any, floor: Any, **parts: Any) -> None:
    """Raise an error unless the fields make a map that gives probabilities."""
    temperature, biases = parts["temperature"], parts["biases"]
    x, y = (np.array(parts[name] or [], float) for name in ("log_odds", "probabilities"))
    is_curve = len(classes) == 2 and x.shape == y.shape == (len(x),) and (np.diff(x) > 0).all()
    has_columns = all(isinstance(columns[key], kind) for key, kind in _COLUMNS.items())
    are_valid = {
        "classes": len(classes) > 1 and all(isinstance(name, str) for name in classes),
        "columns": has_columns and all(isinstance(name, str) for name in columns["pred"]),
        "floor": 0 <= floor < 1,
        "temperature": temperature is None or 0 < temperature < math.inf,
        "biases": biases is None
        or (len(biases) == len(classes) and all(map(math.isfinite, biases))),
        "probabilities": (parts["log_odds"] is None and parts["probabilities"] is None)
        or (is_curve and len(x) > 0 and ((y > 0) & (y < 1)).all()),
    }
    if invalid := [name for name in are_valid if not are_valid[name]]:
        raise ValueError(f"its {invalid[0]} cannot be right")
