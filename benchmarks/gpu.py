"""`make gpu`: check every kernel against the oracle, time it, and write the tables of docs/gpu.md.

It needs only NumPy, torch and Triton. The exit status is 0 only if every check and timing of
natloss ran and passed. With TRITON_INTERPRET=1 it runs on the CPU, and times small inputs.
"""

import argparse
import io
import os
import re
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

_START = time.monotonic()  # before the imports, which are slow on a new machine

from benchmarks import gpu_checks, gpu_device, gpu_timings, isolation, report  # noqa: E402
from benchmarks.gpu_timings import Timing, Work  # noqa: E402
from benchmarks.isolation import NO_TIME, Outcome, Task  # noqa: E402

# The checks mostly wait for compilers, so they share the GPU. The timings then have it alone.
_MOST_WORKERS, _CHECKS_SHARE_OF_TIME = 8, 0.6
_SECONDS_EACH = 120


def main() -> int:
    options = _options()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each worker starts a pool
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    try:
        machine = gpu_device.description()
    except (ImportError, RuntimeError) as error:
        print(f"Nothing was run: {error}", file=sys.stderr)
        return 2
    print(machine, flush=True)
    results = Results(machine, options.only, options.page)
    if not (results.checks or results.timings):
        print(f"No task's name matches {options.only!r}.", file=sys.stderr)
        return 2
    runner, end = isolation.Runner(results.record, _SECONDS_EACH), _START + options.seconds
    share = _CHECKS_SHARE_OF_TIME if results.timings else 1
    runner.run(results.checks, options.workers, _START + share * options.seconds)
    runner.run([[task] for task in results.timings], 1, end)
    runner.run(results.unfinished_checks(), options.workers, end)
    results.write()
    print(f"\n{results.text()}")
    return 1 if results.failures() else 0


class Results:
    """The tasks whose names match a pattern, and their outcomes so far."""

    def __init__(self, machine: str, pattern: str, page: Path | None) -> None:
        self._machine, self._page = machine, page
        self._outcomes: dict[str, Outcome] = {}
        is_chosen = re.compile(pattern).search
        # In case time is short, all checks run in one layout first, and natloss is timed first.
        chains = (
            [_check_task(name, *layout, mode) for mode in gpu_checks.MODES]
            for layout in gpu_checks.LAYOUTS
            for name in gpu_checks.CHECKS
        )
        self.checks = [*filter(None, ([t for t in c if is_chosen(t.name)] for c in chains))]
        self.timings = {
            task: (work, library)
            for library in gpu_timings.LIBRARIES
            for work in gpu_timings.WORKS
            if gpu_timings.takes_part(work, library)
            and is_chosen((task := _timing_task(work, library)).name)
        }

    def record(self, task: Task, outcome: Outcome) -> None:
        """Print an outcome, and write the page again, so that a run that is cut short is kept."""
        self._outcomes[task.name] = outcome
        if outcome == NO_TIME:  # it may yet run
            return
        verdict = f"FAILED: {outcome.failure}" if outcome.failure else "passed"
        if isinstance(outcome.value, Timing):
            verdict = f"{report.milliseconds(outcome.value.with_backward)} ms with backward"
        print(f"{time.monotonic() - _START:4.0f} s  {task.name}: {verdict}", flush=True)
        print(outcome.details, end="", flush=True)
        self.write()

    def write(self) -> None:
        if self._page is not None:
            with redirect_stdout(io.StringIO()):
                report.write(self._page, "results", self.text())

    def unfinished_checks(self) -> list[list[Task]]:
        return [[t for t in chain if self._outcome(t) == NO_TIME] for chain in self.checks]

    def failures(self) -> list[str]:
        """A line for each task of natloss's that failed or has not run. A peer may fail."""
        tasks = [task for chain in self.checks for task in chain]
        tasks += [task for task, (_, library) in self.timings.items() if library == "natloss"]
        outcomes = ((task.name, self._outcome(task).failure) for task in tasks)
        return [f"- {name}: `{why.replace('`', '')}`" for name, why in outcomes if why]

    def text(self) -> str:
        failures = self.failures()
        verdict = "\n".join(["These failed:", "", *failures]) if failures else "Nothing failed."
        tables = (table for table in (self._check_table(), self._timing_table()) if table[1:])
        return "\n\n".join([self._machine, *map(report.markdown, tables), verdict])

    def _outcome(self, task: Task) -> Outcome:
        return self._outcomes.get(task.name, Outcome(failure="not run"))

    def _check_table(self) -> list[list[str]]:
        by_cell: dict[tuple[str, str], list[Outcome]] = {}
        for task in (task for chain in self.checks for task in chain):
            name, *_, mode = task.run.args
            subject = _subject(name, gpu_checks.CHECKS[name].family)
            by_cell.setdefault((subject, mode), []).append(self._outcome(task))
        table = [["Checks of", *(mode.capitalize() for mode in gpu_checks.MODES), "Worst error"]]
        for group in dict.fromkeys(group for group, _ in by_cell):
            cells = [by_cell.get((group, mode), []) for mode in gpu_checks.MODES]
            errors = [[o.value for o in cell if not o.failure] for cell in cells]
            counts = [
                f"{len(e)} of {len(cell)}" if cell else ""
                for e, cell in zip(errors, cells, strict=True)
            ]
            worst = max((error for cell in errors for error in cell), default=None)
            table.append([group, *counts, "" if worst is None else f"{worst:.2f}"])
        return table

    def _timing_table(self) -> list[list[str]]:
        times = ["Forward, ms", "Bandwidth", "With backward, ms", "Bandwidth", "Floor, ms", "GiB"]
        table = [["Work", "Shape", "Library", *times]]
        in_order = sorted(
            self.timings.items(), key=lambda item: gpu_timings.WORKS.index(item[1][0])
        )
        for task, (work, library) in in_order:
            outcome = self._outcome(task)
            cause = re.split("[:,]", outcome.failure)[0]
            cells = [cause, *[""] * (len(times) - 1)] if cause else _cells(outcome.value)
            table.append([work.name, _shape(work), library, *cells])
        return table


def _cells(timing: Timing) -> list[str]:
    cells = []
    for k, seconds in enumerate((timing.forward, timing.with_backward)):
        share = f"{timing.copies[k] * timing.floor / seconds:.0%}" if timing.copies else ""
        cells += [report.milliseconds(seconds), share]
    memory = "" if timing.extra_bytes is None else f"{timing.extra_bytes / 2**30:.2f}"
    return [*cells, report.milliseconds(timing.floor), memory]


def _check_task(name: str, dtype: object, classes: int, mode: str) -> Task:
    case = f"{name}, {str(dtype).removeprefix('torch.')}, {classes} classes, {mode}"
    group = _subject(name, gpu_checks.CHECKS[name].family) + ("" if mode == "eager" else mode)
    return Task(f"check {case}", group, partial(gpu_checks.run, name, dtype, classes, mode))


def _timing_task(work: Work, library: str) -> Task:
    name = f"time {work.name.strip('`')}, {_shape(work)}, {library}"
    group = _subject(work.name, work.family) if library == "natloss" else library
    return Task(name, group, partial(gpu_timings.run, work, library))


def _subject(name: str, family: str) -> str:
    return "`Linear`" if "Linear" in name else f"The {family} kernel"


def _shape(work: Work) -> str:
    return " × ".join(f"{size:,}" if size > 9999 else str(size) for size in work.shape)


def _options() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the tasks' names")
    parser.add_argument("--seconds", type=float, default=560, help="the time for the whole run")
    parser.add_argument("--workers", type=int, default=min(cores, _MOST_WORKERS))
    parser.add_argument("--page", type=Path, help="docs/gpu.md for a whole run on a GPU, or none")
    options = parser.parse_args()
    try:
        re.compile(options.only)
    except re.error as error:
        parser.error(f"--only is no regular expression: {error}")
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    if options.page is None and not (options.only or gpu_device.IS_INTERPRETED):
        options.page = report.DOCS / "gpu.md"
    if options.page and not (options.page.is_file() and _has_markers(options.page)):
        parser.error(f"{options.page} needs <!-- results --> and <!-- end of results --> in it")
    return options


def _has_markers(page: Path) -> bool:
    text = page.read_text("utf-8")
    return "<!-- end of results -->" in text.partition("<!-- results -->")[2]


if __name__ == "__main__":
    sys.exit(main())
