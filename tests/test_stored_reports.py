"""Reports that were pickled in a released format still open whole."""

import json
import pickle
from pathlib import Path

import pytest

STORED = Path(__file__).with_name("pickles")


@pytest.mark.parametrize(
    ("name", "words"),
    [("lm_report_1", "Passages that moved most"), ("score_report_1", "Reliability")],
)
def test_a_stored_report_gives_its_figures_and_its_page(name, words):
    report, printed = pickle.loads((STORED / f"{name}.pickle").read_bytes())
    assert report.to_dict().items() >= json.loads(printed).items()
    assert words in report.to_html()
