"""`calibrate`: checks its options, then fits or loads a calibrator, and writes the files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from natloss._reporting import output as writing
from natloss._reporting.display import printable
from natloss._reporting.refusal import Refusal
from natloss.scoring import _opening
from natloss.scoring._calibration import applying, choosing, files
from natloss.scoring._calibration.calibrator import Calibrator
from natloss.scoring._passes import Passes, Watch
from natloss.scoring._reading import parts
from natloss.scoring._reading.table import NoRowsError


def calibrate(
    predictions: Any,
    *,
    truth: Any = None,
    label: str | None = None,
    pred: str | Sequence[str] | None = None,
    id: str | None = None,
    weight: Any = None,
    cluster: Any = None,
    positive: Any = None,
    logits: bool | None = None,
    save: str | os.PathLike[str] | None = None,
    use: Calibrator | str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
) -> Calibrator:
    """Fit the calibrator that does best on held-out rows, as `natloss calibrate` does.

    The predictions should be for rows that the model was not trained on. Bad input raises
    `ValueError`. The arguments up to `logits` are those of `score`.

    Args:
        save: A file to write the calibrator to.
        use: A calibrator, or its file, to take instead of fitting one.
        output: Where to write a copy of the file of predictions, with them calibrated.

    >>> calibrator = calibrate([0.99, 0.01] * 50, truth=[1, 0, 1, 0, 0, 1, 1, 0] * 12 + [1, 0] * 2)
    >>> print(round(calibrator.apply([0.99])[0], 2))
    0.76
    """
    return watched_calibrate(lambda table, rows: None, **locals())


def watched_calibrate(
    watch: Watch, *, save: Any, use: Any, output: Any, **given: Any
) -> Calibrator:
    """`calibrate`, with a callback that follows the reading, for a progress bar."""
    source, outputs = given["predictions"], [Path(p) for p in (save, output) if p is not None]
    if len(set(map(os.path.realpath, outputs))) < len(outputs):
        raise Refusal("--save and --output name the same file. Give each its own.")
    copies = {} if output is None else _copies(source, Path(output))
    paths = [each for each in (source, given["truth"], use) if isinstance(each, str | os.PathLike)]
    inputs = [path for each in paths for path in parts.find(each) or [os.fspath(each)]]
    for path in outputs:
        writing.check_destination(path, inputs)
    calibrator = _fit(watch, **given) if use is None else _load(use, output, given)
    contents = {}
    for path, copy in copies.items():
        try:
            new = calibrator._read(path, given["pred"], given["positive"], given["logits"])
            contents[copy] = files.rewritten(path, new, copy)
        except NoRowsError:
            if len(copies) == 1:
                raise
            contents[copy] = path.read_bytes()
    if save is not None:
        calibrator.save(save)
    for copy, content in contents.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        writing.write(copy, content)
    return calibrator


def _fit(watch: Watch, logits: bool | None, **given: Any) -> Calibrator:
    with ExitStack() as resources:
        opened = _opening.open_all(resources, logits=False if logits is None else logits, **given)
        found = opened.layout.forecasts
        as_logs = partial(applying.log_probabilities, are_logits=found.are_logits)
        kept = Passes(opened.layout, watch).read(as_logs)
    arrays = [kept.get(name) for name in ("scores", "outcomes", "weight", "clusters")]
    if "weight" in kept and not (counts := kept["weight"] > 0).all():
        arrays = [None if values is None else values[counts] for values in arrays]
    choice = choosing.choose(*arrays)  # type: ignore[arg-type]
    return Calibrator(
        classes=found.classes.names,
        columns=applying.columns_to_remember(opened.layout),
        rows=len(kept["scores"]),
        **choice | {"notices": opened.notices() + choice["notices"]},
    )


def _load(use: Any, output: Any, given: dict[str, Any]) -> Calibrator:
    if output is None:
        raise Refusal("--use needs a file to write the calibrated predictions to. Give --output.")
    if given["truth"] is not None:
        raise Refusal("--truth is for fitting, and --use fits nothing. Drop one.")
    return use if isinstance(use, Calibrator) else Calibrator.load(use)


def _copies(source: Any, output: Path) -> dict[Path, Path]:
    """Where each file of the predictions is copied to. Parts go to a new folder."""
    if (found := parts.find(source)) is None:
        is_path = isinstance(source, str | os.PathLike)
        if not is_path or source == "-" or (os.path.exists(source) and not os.path.isfile(source)):
            fix = "Save them to one, or in Python, call the calibrator's apply."
            raise Refusal(f"--output makes a copy of a file, and the predictions are none. {fix}")
        return {Path(source): output}
    if not found:
        raise NoRowsError(f"{printable(source)} holds no files. Check the step that wrote it.")
    folders = [Path(path).absolute().parent for path in found]
    root = Path(source).absolute() if os.path.isdir(source) else Path(os.path.commonpath(folders))
    is_inside = os.path.isdir(source) and output.resolve().is_relative_to(root.resolve())
    if is_inside or os.path.lexists(output):
        problem = f"{printable(output)} {'is inside the input' if is_inside else 'exists'}."
        raise Refusal(f"{problem} The calibrated parts need a new folder, beside the old one.")
    return {Path(path): output / Path(path).absolute().relative_to(root) for path in found}
