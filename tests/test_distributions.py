import pickle

import numpy as np
import pandas as pd
import pytest
from cases import assert_same_bits
from sklearn.model_selection import train_test_split

import natloss as nl

Z = np.random.default_rng(0).random((6, 3, 4))


@pytest.mark.parametrize("wrap", [nl.Probs, nl.Counts, nl.Logits, nl.Labels])
def test_a_wrapper_is_immutable_and_copies_nothing(wrap):
    wrapper = wrap(Z)
    assert (wrapper.shape, len(wrapper), wrapper[1:3].shape) == ((6, 3, 4), 6, (2, 3, 4))
    assert np.shares_memory(wrapper[1:3]._array, Z)
    with pytest.raises(AttributeError, match="immutable"):
        wrapper.shape = (72,)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(
    "rows", [1, slice(1, None), [2, 0], (0, 1), (..., 1), (slice(None), None), ([0, 1], ...)]
)
def test_indexing_picks_rows_and_keeps_the_options(axis, rows):
    logits = nl.Logits(Z, axis=axis, temperature=2.0, softcap=0.5)
    assert_same_bits(nl.entropy(logits[rows]), nl.entropy(logits)[rows])
    assert len(logits) == len(nl.entropy(logits))


def test_classes_cannot_be_indexed():
    with pytest.raises(IndexError, match="by rows"):
        nl.Logits(Z)[0, 0, 0]


def test_a_data_set_can_be_split():
    y = nl.Labels([*"abcdab"], classes=[*"abcd"], smoothing=0.1, ignore="d")
    q = nl.Logits(Z[:, 0])
    split_y, _, split_q, _, expected, _ = train_test_split(
        y, q, nl.cross_entropy(y, q), random_state=0
    )
    assert_same_bits(nl.cross_entropy(split_y, split_q), expected)
    assert nl.cross_entropy(y[1], q[1]) == nl.cross_entropy(y, q)[1]


def test_rows_of_a_data_frame_keep_their_class_names():
    frame = pd.DataFrame([[1, 2], [3, 4]], columns=["a", "b"])
    with pytest.raises(ValueError, match="align"):
        nl.kl_divergence(nl.Counts(frame)[0], nl.Counts(frame[["b", "a"]])[0])


def test_wrappers_survive_pickling():
    y = nl.Labels(["b"] * 6, classes=[*"abc"], smoothing=0.1)
    q = nl.Logits(Z[..., 0].T, axis=0, temperature=3.0)
    assert_same_bits(nl.cross_entropy(*pickle.loads(pickle.dumps((y, q)))), nl.cross_entropy(y, q))


def test_repr_shows_the_options_that_were_given():
    assert repr(nl.Logits(Z, axis=1, softcap=2)) == (
        "Logits(<float64 array of shape (6, 3, 4)>, axis=-2, softcap=2.0)"
    )
    assert repr(nl.Labels([0], ignore=0)) == "Labels(<int64 array of shape (1,)>, ignore=0)"
