"""The long work: runs the reference once, and then the models, one in memory at a time."""

from __future__ import annotations

import gc
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
import torch
from rich.filesize import decimal

from natloss._reporting import output
from natloss._reporting.display import printable
from natloss._reporting.refusal import Refusal
from natloss.lm import _vocabulary
from natloss.lm._measuring import Run, TokenMeasures, measure
from natloss.lm._models import Predictor, Source, is_out_of_memory
from natloss.lm._options import EvaluationOptions, default_device
from natloss.lm._preparation import Work
from natloss.lm._ranks import Ranks
from natloss.lm._saved import writing
from natloss.lm._saved.reading import SavedPredictor, SavedReference
from natloss.lm._saved.tensor_file import Reader
from natloss.lm._windows import Batch, Window, WindowedCorpus, batches_of

#: Takes the number of tokens that a model has passed, the number in all, and the model's name if
#: there are several passes.
Watch = Callable[[int, int, str | None], None]


class Runner:
    """Does this rank's share of some work. `resources` holds the file of a recorded reference."""

    def __init__(
        self,
        work: Work,
        options: EvaluationOptions,
        ranks: Ranks,
        watch: Watch,
        notices: list[str],
        resources: ExitStack,
    ) -> None:
        self._work, self._options, self._ranks, self._watch = work, options, ranks, watch
        self._notices, self._resources = notices, resources
        self._reference, self._context = work.reference, work.texts[0].context
        self._saved_model: SavedReference | None = None
        self._has_passes = len(work.models) > 1
        #: Why each model that failed did so, by its index.
        self.failures: dict[int, str] = {}

    def save(self, path: Path) -> None:
        """Record the reference in a file or, without one, the model. It is not run again."""
        source = self._reference or self._work.models[0]
        assert not isinstance(source, SavedReference)
        self._has_passes = True
        with output.replacing(path) as partial, partial.open("wb") as file:
            self._record(source, file, partial.parent)
        reader = Reader(self._resources.enter_context(path.open("rb")))
        saved = SavedReference(reader, source.identity.name)
        self._notices.append(f"Saved {saved.name} as {printable(path)}: {decimal(reader.size)}.")
        if self._reference is None:
            self._saved_model = saved
        else:
            self._reference = saved

    def run(self) -> list[Run]:
        """Measure every model, as far as Ctrl-C allows. One of several may fail."""
        work, runs = self._work, []
        for source, text in zip(work.models, work.texts, strict=True):
            measures = TokenMeasures.blank(1 + bool(work.reference), len(text.corpus.ids))
            runs.append(Run(source, text, measures))
        try:
            if len(runs) > 1:
                self._record_for_now()
            for index, run in enumerate(runs):
                self._try(index, run)
        except KeyboardInterrupt:
            pass
        for run in runs:
            self._ranks.gather(run.measures)
        return runs

    def _record_for_now(self) -> None:
        """Put a live reference's predictions in a temporary file, so that it runs only once."""
        source = self._reference
        if source and not isinstance(source, SavedReference) and self._share(self._work.texts[0]):
            file = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            folder = Path(tempfile.gettempdir())
            with output.explaining_failure(folder):
                self._record(source, file, folder)
            self._reference = SavedReference(Reader(file), source.identity.name)

    def _record(self, source: Source, file: IO[bytes], folder: Path) -> None:
        text = self._work.texts[0]
        is_own = np.zeros_like(text.corpus.is_target)
        for windows in self._share(text):
            is_own[windows[0].first : windows[-1].stop] = True
        description = {
            "identity": source.identity._asdict(),
            "vocabulary": self._work.vocabulary,
            "by": self._options.by,
            "notices": self._work.notices,
        }
        with _explaining_limits(self._context), ExitStack() as resources:
            model = self._load(source, text, resources)
            pieces = (p for b in self._batches(text, [model]) for p in model.predictions(b))
            own = text.scoring(text.corpus.is_target & is_own)
            writing.save(file, folder, own, pieces, description)

    def _try(self, index: int, run: Run) -> None:
        if self._has_passes:  # the last model's modules may be in cycles
            gc.collect()
            torch.cuda.empty_cache()
        try:
            with _explaining_limits(self._context), ExitStack() as resources:
                self._measure(run, resources)
        except Exception as error:
            if len(self._work.models) == 1:
                raise
            is_explained = isinstance(error, Refusal)
            self.failures[index] = str(error) if is_explained else printable(repr(error), 300)

    def _measure(self, run: Run, resources: ExitStack) -> None:
        predictors = [self._load(self._saved_model or run.source, run.text, resources)]
        if self._reference is not None:
            predictors.append(self._load(self._reference, run.text, resources, predictors[0]))
        shared = _vocabulary.shared_classes(self._work.vocabulary, predictors, self._notices)
        for batch in self._batches(run.text, predictors):
            measure(batch, run.text.corpus, predictors, shared, run.measures)

    def _load(
        self,
        source: Source | SavedReference,
        text: WindowedCorpus,
        resources: ExitStack,
        partner: Predictor | None = None,
    ) -> Predictor:
        if isinstance(source, SavedReference):
            device = partner.device if partner else self._options.device or default_device()
            return SavedPredictor(source, device)
        predictor = resources.enter_context(source.loaded(self._context, self._notices))
        _vocabulary.require_known(text.corpus, predictor)
        return predictor

    def _share(self, text: WindowedCorpus) -> list[list[Window]]:
        """This rank's batches, which are the same for every model."""
        own, ranks = self._ranks
        return list(islice(batches_of(text.windows, text.batch_size), own, None, ranks))

    def _batches(self, text: WindowedCorpus, predictors: list[Predictor]) -> Iterator[Batch]:
        """This rank's batches for some models, with a report of progress before each."""
        share, targets = self._share(text), np.flatnonzero(text.corpus.is_target)
        if text.batch_size is None and any(predictor.mixes_rows for predictor in predictors):
            share = [[window] for windows in share for window in windows]
        name = predictors[0].name if self._has_passes else None
        for windows in share:
            self._watch(int(targets.searchsorted(windows[0].first)), len(targets), name)
            yield text.batch(windows)


@contextmanager
def _explaining_limits(context: int) -> Iterator[None]:
    """Turn an error for lack of memory or of positions into a refusal that names the flag."""
    try:
        yield
    except (RuntimeError, IndexError, MemoryError) as error:
        if is_out_of_memory(error):
            fix = "Lower --context or --batch-size, or pass --dtype bfloat16."
            raise Refusal(f"The device ran out of memory. {fix}") from error
        # Some models keep positions for padding or for a learned prefix.
        if re.search("index.* out of (bounds|range)", str(error)):
            raise Refusal(
                f"A model ran past one of its tables in a window of up to {context:,} tokens "
                f"({printable(error, 100)}). Try a lower --context."
            ) from error
        raise
