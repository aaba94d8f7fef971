"""Rule 7: an error names the argument, the row, the value and the fix; NaN stays in its row."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from cases import assert_same_bits
from marks import thorough_if

import natloss as nl

pytestmark = pytest.mark.usefixtures("every_backend")

Q = np.array([[0.2, 0.3, 0.5], [0.1, 0.1, 0.8]])
Z, Y = nl.Logits(Q), [0, 1]
FRAME = pd.DataFrame(Q, columns=["a", "b", "c"])
ce, bce = nl.cross_entropy, nl.binary_cross_entropy

BAD_VALUES = {
    r"label 10 in row 1 of p is outside 0\.\.2.*Labels\(y, ignore=10\)": lambda: ce([0, 10], Z),
    r"label -1 in row \(0, 1\) of y": lambda: nl.pmf([[0, -1]], Q[None]),
    r"label 1\.5 in row 0 of y is not a whole": lambda: nl.log_likelihood([1.5, 0], Z),
    r"label nan in row 1 .*ignore=np\.nan": lambda: ce(nl.Labels([0, np.nan]), Z),
    r"label inf in row 1": lambda: ce(nl.Labels([0, np.inf]), Z),
    r"label -9223372036854775808": lambda: ce([0, -(2**63)], Z),
    r"label 18446744073709551615": lambda: ce(nl.Labels(np.uint64([0, 2**64 - 1]), ignore=-1), Z),
    r"label 4294967296": lambda: ce([0, 2**32], Z),
    r"label 'd' in row 1 .*\['a', 'b', 'c'\]": lambda: ce(
        nl.Labels(["a", "d"], classes=[*"abc"]), Z
    ),
    r"label 2 in element 1 of p is outside 0\.\.1": lambda: bce(nl.Labels([0, 2]), [0.5, 0.5]),
    r"label 3 in row 1 of y is outside": lambda: nl.one_hot([0, 3], 3),
    r"label -2 in row 0 of p is not a class": lambda: nl.entropy(nl.Labels([-2])),
    r"row 1 of q sums to 7\.2: wrap logits in Logits, or counts in Counts": lambda: ce(
        Y, Q * [[1], [7.2]]
    ),
    r"row 0 of p sums to 0\.97": lambda: nl.kl_divergence(Q * 0.97, Q),
    r"p sums to 0:": lambda: nl.entropy([0, 0]),
    r"p sums to inf": lambda: nl.entropy([np.inf, 0]),
    r"q sums to 1\.7.*binary_cross_entropy": lambda: ce([1, 0], [0.9, 0.8]),
    r"p sums to 2.*Labels.*binary_cross_entropy": lambda: ce([1, 0, 1], [0.2, 0.3, 0.5]),
    r"row 0 of q has a negative probability, -1\.6.* class 0.*Logits": lambda: ce(Y, np.log(Q)),
    r"row 1 of p has a negative count, -1 for class 1": lambda: nl.entropy(
        nl.Counts([[1, 2], [3, -1]])
    ),
    r"element 1 of q is 1\.5.*Logits": lambda: bce([0, 1], [0.5, 1.5]),
    r"element \(0, 1\) of p is -1": lambda: bce([[0, -1]], [[0.5, 0.5]]),
    r"^q sums to 1\.8.*binary_cross_entropy": lambda: nl.pmf([0, 1, 1], [0.9, 0.2, 0.7]),
    r"^row 1 of q sums to 2": lambda: ce(np.stack([Q, Q]), Q * [[1], [2]]),
    r"row 0 of q sums to 0\.9.*binary_cross_entropy": lambda: ce(Y, [[0.9], [0.2]]),
    r"element 0 of p is -100.*Labels": lambda: bce([-100, 1], [0.5, 0.5]),
    r"label None in row 1.*ignore=np\.nan": lambda: ce(nl.Labels(["a", None], classes=[*"abc"]), Z),
    r"row 0 of q sums to 1\.2": lambda: nl.cross_entropy_and_grad(
        nl.Labels([0, 9], ignore=-1), Q * [[1.2], [1]], reduction="mean"
    ),
    r"probability is 2": lambda: nl.surprisal(2),
    r"row 1 of y is not one-hot.*cross_entropy": lambda: nl.pmf(
        nl.Probs([[1, 0, 0], [0.5, 0.5, 0]]), Q
    ),
    r"row 1 of sample_weight is -1.*sum": lambda: ce(Y, Z, sample_weight=[1, -1], reduction="mean"),
    r"entry 1 of class_weight is -1": lambda: ce(Y, Z, class_weight=[1, -1, 1]),
    r"entry 0 of pos_weight is nan": lambda: bce(1, 0.5, pos_weight=np.nan),
}
BAD_SHAPES_AND_OPTIONS = {
    r"labels of shape \(3,\).*rows of shape \(2,\)": lambda: ce([0, 1, 2], Z),
    r"labels of shape \(1,\)": lambda: ce([0], Z),
    r"Wrap one-hot rows in Probs": lambda: ce(nl.Labels(np.eye(3)[:2]), Z),
    r"has 2 classes, but q.* has 3": lambda: ce([[0.5, 0.5]], Z),
    r"has 1 classes, but q.* has 3": lambda: ce([[1], [1]], Z),
    r"has 4 classes.*binary_cross_entropy": lambda: ce([0, 1, 1, 0], [0.3, 0.7]),
    r"p has 2 classes, but q has 3": lambda: ce(nl.Labels(["a", "b"], classes=["a", "b"]), Z),
    r"The truth comes first": lambda: ce(Z, Y),
    r"do not broadcast": lambda: ce(np.eye(3), Z),
    r"different axes": lambda: ce(nl.Probs(np.eye(3), axis=0), nl.Logits(np.eye(3))),
    r"no classes": lambda: nl.entropy(np.ones((2, 0))),
    r"single number": lambda: nl.entropy(0.5),
    r"not a rectangular": lambda: nl.entropy([[1], [0.5, 0.5]]),
    r"single 1 in each row.*Labels.*Probs": lambda: nl.pmf([1, 0, 0], [0.1, 0.3, 0.6]),
    r"axis 2 does not exist": lambda: nl.Logits(Q, axis=2),
    r"sample_weight has shape \(2, 1\)": lambda: ce(Y, Z, sample_weight=[[1], [1]]),
    r"sample_weight has shape \(\)": lambda: ce(Y, Z, sample_weight=2),
    r"class_weight has shape \(2,\)": lambda: ce(Y, Z, class_weight=[1, 1]),
    r"pos_weight, of shape \(2,\)": lambda: bce(Q, Q, pos_weight=[1, 1]),
    r"reduction must be": lambda: ce(Y, Z, reduction="batchmean"),
    r"base must be above 1": lambda: ce(Y, Z, base=1),
    r"beta must lie": lambda: nl.js_divergence(Q, Q, beta=1),
    r"z_loss must be at least 0": lambda: ce(Y, Z, z_loss=-1),
    r"z_loss.*Logits": lambda: ce(Y, Q, z_loss=0.1),
    r"z_loss.*no base": lambda: ce(Y, Z, z_loss=0.1, base=2),
    r"temperature must be above 0": lambda: nl.Logits(Q, temperature=0),
    r"softcap must be finite": lambda: nl.Logits(Q, softcap=np.nan),
    r"smoothing must be from 0 to 1": lambda: nl.Labels(Y, smoothing=1.5),
    r"cannot be smoothed": lambda: nl.log_likelihood(nl.Labels(Y, smoothing=0.1), Z),
    r"unknown number of classes": lambda: nl.entropy(nl.Labels(Y, smoothing=0.1)),
    r"'a' twice": lambda: nl.Labels(["a"], classes=["a", "a"]),
    r"a binary measure has two": lambda: bce(nl.Labels([0], classes=3), [0.5]),
    r"p and q label their classes differently.*align": lambda: ce(FRAME, FRAME[["b", "a", "c"]]),
    r"class_weight and q label": lambda: ce(Y, FRAME, class_weight=pd.Series(1, [*"cba"])),
    r"values and p label": lambda: nl.expectation(pd.Series([1, 2, 3], [*"cba"]), FRAME),
    r"q has them in another order, \['a'": lambda: ce(nl.Labels([*"ab"], classes=[*"cba"]), FRAME),
    r"class_weight and p label": lambda: ce(FRAME, Q, class_weight=pd.Series(1, [*"cba"])),
    r"class_weight has them in another": lambda: ce(Y, Q, class_weight=pd.Series(1, [2, 0, 1])),
    r"q has them in another order, \[1, 0": lambda: nl.pmf(1, pd.Series([0.75, 0.25], [1, 0])),
    r"p and q label.*\['c', 'b'": lambda: bce(FRAME, nl.Logits(FRAME[[*"cba"]])),
    r"pos_weight and q label": lambda: bce(Q, FRAME, pos_weight=pd.Series(1, [*"cba"])),
    r"wrap it with axis=1": lambda: ce(np.zeros((4, 5), int), nl.Logits(np.zeros((4, 3, 5)))),
    r"c holds a number beyond float64": lambda: nl.Counts([10**400, 1]),
    r"base must be finite": lambda: ce(Y, Z, base=10**400),
    r"n must be at least 1": lambda: nl.set_num_threads(0),
}
BAD_TYPES = {
    r"one axis fewer.*Labels.*Probs": lambda: ce([0.0, 1.0], Z),
    r"probability must be probabilities.*not Labels": lambda: nl.surprisal(nl.Labels([1])),
    r"holds 'a' at position 0.*Labels": lambda: ce(pd.Series(["a", "b"]), Z),
    r"q must be Probs, Counts, Logits or Linear": lambda: ce(Q, nl.Labels(Y)),
    r"y must be labels": lambda: nl.pmf(Z, Z),
    r"Labels\(y, classes=": lambda: ce(["a", "b"], Z),
    r"not complex128": lambda: nl.entropy([0.5j, 0.5]),
    r"holds None at position 1": lambda: nl.entropy([0.5, None]),
    r"masked array": lambda: nl.entropy(np.ma.array([0.5, 0.5], mask=[0, 1])),
    r"sparse": lambda: nl.entropy(scipy.sparse.csr_array(Q)),
    r"plain array is needed": lambda: nl.softmax(Z),
    r"needed here, not Probs": lambda: nl.Logits(nl.Probs([0.5, 0.5])),
    r"needed here, not Counts": lambda: nl.Logits([nl.Counts([1, 2])]),
    r"q is Counts": lambda: bce([1], nl.Counts([2])),
    r"axis must be one integer": lambda: nl.softmax(Q, axis=None),
    r"temperature must be one real number": lambda: nl.Logits(Q, temperature=[1, 2]),
    r"in order, not \{0: 1\}": lambda: ce(Y, Z, class_weight={0: 1}),
    r"ignore must be one label": lambda: nl.Labels(Y, ignore=[0, 1]),
    r"ignore must be a number": lambda: nl.Labels(Y, ignore="pad"),
    r"classes must list": lambda: nl.Labels(["a"], classes={"a", "b"}),
    r"whole number of threads": lambda: nl.set_num_threads(1.5),
}


@pytest.mark.parametrize("words", [*BAD_VALUES, *BAD_SHAPES_AND_OPTIONS])
def test_a_value_error_names_the_cause(words):
    with pytest.raises(ValueError, match=words):
        (BAD_VALUES | BAD_SHAPES_AND_OPTIONS)[words]()


@pytest.mark.parametrize("words", BAD_TYPES)
def test_a_type_error_names_the_cause(words):
    with pytest.raises(TypeError, match=words):
        BAD_TYPES[words]()


@pytest.mark.parametrize(("rows", "classes"), [(300_000, 4), (3000, 500), (5, 2**18 + 1)])
def test_the_first_bad_row_is_named_whichever_thread_finds_it(rows, classes):
    q, y = np.full((rows, classes), 1 / classes, np.float32), np.zeros(rows, int)
    q[rows // 2, -1], y[rows // 2 + 1], y[-1] = 2, -5, classes
    with pytest.raises(ValueError, match=f"row {rows // 2} of q sums to"):
        ce(y, q)
    with pytest.raises(ValueError, match=f"label -5 in row {rows // 2 + 1} "):
        nl.cross_entropy_and_grad(y, nl.Logits(q))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_within_two_percent_of_one_are_divided_by_their_sum(dtype):
    assert nl.pmf(Y, np.array([[0.49, 0.49], [0.51, 0.51]], dtype)).tolist() == [0.5, 0.5]


def every_result(wrap, scores, y):
    q, other = wrap(scores), wrap(np.full(scores.shape, 1 / scores.shape[1], scores.dtype))
    summary = nl.summarize(y, q)
    return [
        nl.entropy(q),
        nl.pmf(y, q),
        nl.expectation(np.ones(scores.shape[1]), q),
        summary.log_prob,
        summary.entropy,
        summary.logsumexp,
        *nl.cross_entropy_and_grad(y, q),
        *nl.cross_entropy_and_grad(q, other),
        nl.cross_entropy_and_grad(q, other, class_weight=np.ones(q.shape[1]), reduction="mean")[1],
        *(
            f(a, b)
            for f in (nl.kl_divergence, nl.js_divergence)
            for a, b in ((q, other), (other, q))
        ),
        *nl.decompose(other, q),
    ]


@pytest.mark.parametrize("classes", [3, 110, 2**18 + 3])
@pytest.mark.parametrize(
    ("wrap", "columns", "junk"),
    [
        (nl.Logits, -1, np.nan),
        (nl.Logits, -1, np.inf),
        (nl.Logits, slice(None), -np.inf),
        (lambda z: nl.Logits(z, softcap=5.0), -1, np.inf),
        (nl.Probs, -1, np.nan),
        (nl.Probs, slice(None), np.nan),
        (nl.Counts, -1, np.inf),
        (nl.Counts, slice(None), 0),
    ],
)
@thorough_if(lambda classes: classes > 2**18)
def test_an_undefined_row_is_nan_and_leaves_the_others_alone(wrap, columns, junk, classes):
    scores = nl.softmax(np.random.default_rng(0).standard_normal((3, classes), np.float32))
    y = np.array([0, 1, 2])
    clean = every_result(wrap, scores[[0, 2]], y[[0, 2]])
    scores[1, columns] = junk
    for found, expected in zip(every_result(wrap, scores, y), clean, strict=True):
        assert np.isnan(found[1]).all()
        assert_same_bits(found[[0, 2]], expected)
    assert nl.summarize(y, wrap(scores)).top_class[1] == -1


def test_a_nan_one_hot_row_is_nan():
    found = nl.log_likelihood(nl.Probs([[np.nan, 0, 0], [0, 1, 0]]), Q)
    assert np.isnan(found).tolist() == [True, False]


def test_logsumexp_takes_infinities():
    z = np.array(
        [[np.inf, 0], [np.inf, np.inf], [-np.inf, -np.inf], [np.inf, np.nan], [0, -np.inf]]
    )
    assert_same_bits(nl.logsumexp(z), np.array([np.inf, np.inf, -np.inf, np.nan, 0]))
    assert np.isnan(nl.softmax(z)[:4]).all()
    assert np.isnan(nl.log_softmax(z)[:4]).all()


def test_two_columns_in_a_binary_measure_point_to_the_general_one():
    with pytest.raises(ValueError, match="use cross_entropy or kl_divergence"):
        nl.binary_cross_entropy([0, 1], [[0.2, 0.8], [0.4, 0.6]])
