"""Reports that were pickled in a released format still open whole."""

import json
import pickle
from pathlib import Path

import pytest

STORED = Path(__file__).with_name("pickles")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("lm_report_1", "Passages that moved most"),
        ("score_report_1", "Reliability"),
        ("lm_report_2", "Mean KL against size"),
        ("score_report_2", "what a temperature of"),
    ],
)
def test_a_stored_report_gives_its_figures_and_its_page(name, words):
    report, printed = pickle.loads((STORED / f"{name}.pickle").read_bytes())
    assert report.to_dict().items() >= json.loads(printed).items()
    assert words in report.to_html()
    again = pickle.loads(pickle.dumps(report))
    assert again.to_dict() == report.to_dict() and again.to_html() == report.to_html()


def test_a_stored_report_does_not_claim_a_start_token():
    report, _ = pickle.loads((STORED / "lm_report_1.pickle").read_bytes())
    assert report.to_dict()["start_token"] is None and "start token" not in report.to_html()
    assert (report.ranking, report.by_group, report.by_document) == (None, None, None)
