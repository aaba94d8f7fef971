"""Bytes become text in one way for both commands."""

import bz2
import gzip
import lzma
from pathlib import Path

import pytest
import xopen
from commands import refusal

from natloss._reporting.text import as_utf8
from natloss.lm import _texts
from natloss.scoring import score

TEXTS = ["y,é\né,0.7\n", "é", "€ “x” ½\n", "y,p\n" * 50 + "été ß", "\x1b[2J ©®™"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", TEXTS)
def test_text_is_decoded_wherever_the_blocks_are_cut(text, encoding):
    data = ("text: " + text).encode(encoding)
    for cut in range(6, len(data) + 1):
        notices = []
        blocks = as_utf8("f", iter([data[:cut], data[cut:]]), notices)
        assert b"".join(blocks).decode() == "text: " + text
        assert len(notices) == (encoding == "cp1252")


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, bytes])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-32"])
def test_packing_is_told_by_the_content_and_not_the_name(pack, encoding, tmp_path):
    path = Path(tmp_path, "a.jsonl.gz")
    path.write_bytes(pack('{"text": "né", "y": 1, "p": 0.5}\n'.encode(encoding)))
    assert [each.content for each in _texts.read([path], _texts.Fields(), [])] == ["né"]
    assert score(path).perplexity == pytest.approx(2)


def test_a_guessed_encoding_reaches_the_report(tmp_path):
    for text in ("y,p,t\n1,0.5,né\n", '{"y": 1, "p": 0.5, "t": "né"}'):
        (path := tmp_path / "f").write_bytes(text.encode("cp1252"))
        assert "read as Windows-1252" in score(path).notices[0]


def test_zstandard_is_read_or_else_refused_in_one_line(tmp_path):
    content = b"y,p\n1,0.5\n"
    # A frame of one block that is stored as it is.
    header = b"\x28\xb5\x2f\xfd\x20" + bytes([len(content), 8 * len(content) + 1, 0, 0])
    (path := tmp_path / "f").write_bytes(header + content)
    if xopen.__version__.startswith("2.0.") and xopen.zstandard is None:
        assert "Zstandard. Unpack it" in refusal("score", path)
    else:
        assert score(path).perplexity == pytest.approx(2)
