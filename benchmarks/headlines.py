"""The README's figures, which are picked from the tables of docs/performance.md."""

from benchmarks import report

README = report.DOCS.parent / "README.md"
_TORCH, _LARGE = "torch, compiled or not", "65536 × 1000"
#: The work, its peer, and where its speed-up stands: the table's marker, and the row's first cells.
_SPEEDUPS = [
    (f"Loss and backward, {_LARGE}", _TORCH, "training", "Loss and backward", _LARGE),
    ("The same, 32 × 10", "Eager torch", "small calls", "Drop-in and backward", "32 × 10"),
    ("`Linear`, 2048 × 768 × 50257", _TORCH, "training", "`Linear`"),
    (f"NumPy cross-entropy, {_LARGE}", "torch and optax", "arrays", "Cross-entropy", _LARGE),
    (f"NumPy entropy, {_LARGE}", "SciPy", "arrays", "Entropy of probabilities", _LARGE),
    ("A fit, 100,000 × 128 × 200", "`LogisticRegression`", "fits", "Dense, independent"),
    (
        "`natloss score`, ten million rows",
        "pandas and scikit-learn",
        "files",
        "10,000,000 rows, labels as numbers",
    ),
    ("`natloss lm`, KL on distilgpt2", "The usual loop", "language models", "KL"),
    ("A fused training step", "The unfused model", "language models", "Training step"),
]


def text() -> str:
    table = [["Work", "Beside", "Speed-up"]]
    table += [[work, peer, _row(*place)["Speed-up"]] for work, peer, *place in _SPEEDUPS]
    memory = _row("head memory", "2048")
    return (
        f"{report.markdown(table)}\n\nThat `Linear` needs {memory['natloss']} MiB beyond its inputs "
        f"and gradients, where `torch.compile` needs {memory['torch.compile']} and eager torch "
        f"{memory['torch']}."
    )


def _row(marker: str, *first_cells: str) -> dict[str, str]:
    heading, *rows = report.read(report.PERFORMANCE, marker)
    (row,) = (row for row in rows if tuple(row[: len(first_cells)]) == first_cells)
    return dict(zip(heading, row, strict=True))
