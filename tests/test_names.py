"""Names that disagree are never paired in silence, and the advice for them works when pasted."""

import itertools
import subprocess
import sys
import warnings
from copy import deepcopy

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import xarray as xr
from cases import assert_close
from matplotlib.figure import Figure

import natloss as nl
from natloss import plot
from natloss.sklearn import SoftmaxClassifier, log_loss, neg_log_loss

RNG = np.random.default_rng(0)
P, Q = RNG.dirichlet(np.ones(3), (2, 3))
Y, W, MIX = np.array([2, 0, 1]), np.array([1.0, 2.0, 4.0]), [1, 2, 0]
ROWS, CLASSES = np.array(["r1", "r2", "r3"]), np.array(["a", "b", "c"])


def in_pandas(array, names):
    return (pd.Series if array.ndim == 1 else pd.DataFrame)(array, *names.values())


def in_xarray(array, names):
    return xr.DataArray(array, names, dims=list(names))


def in_polars(array, names):
    return pl.DataFrame(array, [str(name) for name in list(names.values())[1]], orient="row")


def in_polars_struct(array, names):
    return in_polars(array, names).to_struct()


def in_pyarrow(array, names):
    return pytest.importorskip("pyarrow").table(in_polars(array, names).to_dict(as_series=False))


INDEXED = [in_pandas, in_xarray]
TABLES = [*INDEXED, in_polars, in_polars_struct, in_pyarrow]


def named(container, array, *dims, mixed=None):
    """The array with names, in which the dimension `mixed` is in another order."""
    names = {dim: ROWS if dim == "row" else CLASSES for dim in dims}
    if mixed:
        array, names[mixed] = array.take(MIX, dims.index(mixed)), names[mixed][MIX]
    return container(array, {dim: values.tolist() for dim, values in names.items()})


def run(call, variables):
    tools = {"deepcopy": deepcopy, "log_loss": log_loss, "neg_log_loss": neg_log_loss}
    return eval(call, {"nl": nl, "np": np} | tools | variables)


def complaint(call, variables, kind=ValueError):
    with pytest.raises(kind) as caught:  # warnings are errors here
        run(call, variables)
    return str(caught.value)


def pasted(message, variables, choice=0):
    """The variables after running one of a message's blocks of indented code."""
    lines = itertools.groupby(message.splitlines(), lambda line: line.startswith("    "))
    blocks = ["\n".join(map(str.strip, block)) for is_code, block in lines if is_code]
    variables = {"np": np, **variables}
    exec(blocks[choice], variables)
    return variables


def assert_advice_works(call, variables, expected, kind=ValueError):
    """Aligning gives the true value, and dropping the names gives the one by position."""
    message = complaint(call, variables, kind)
    assert "align" in message
    assert_close(run(call, pasted(message, variables)), expected)
    bare = {k: v if k in ("model", "classes") else np.asarray(v) for k, v in variables.items()}
    assert_close(run(call, pasted(message, variables, 1)), run(call, bare))


TABLE, BY_ROW, BY_CLASS = ("row", "class"), ("row",), ("class",)
#: Each call with its two named arguments, and their dimensions.
CALLS = {
    "nl.cross_entropy(p, q)": {"p": (P, TABLE), "q": (Q, TABLE)},
    "nl.cross_entropy_and_grad(nl.Counts(p), nl.Logits(q))[0]": {"p": (P, TABLE), "q": (Q, TABLE)},
    "nl.kl_divergence(nl.Probs(p), q)": {"p": (W / 7, BY_CLASS), "q": (Q, TABLE)},
    "nl.js_divergence(p, nl.Counts(q))": {"p": (P, TABLE), "q": (W, BY_CLASS)},
    "nl.decompose(nl.Logits(p, axis=0), nl.Logits(q, axis=0))": {
        "p": (P, TABLE[::-1]),
        "q": (Q, TABLE[::-1]),
    },
    "nl.perplexity(p, q)": {"p": (Y, BY_ROW), "q": (Q, TABLE)},
    "nl.cross_entropy(nl.Labels(p, smoothing=0.1), q)": {"p": (Y, BY_ROW), "q": (Q, TABLE)},
    "nl.pmf(y, nl.Logits(q))": {"y": (Y, BY_ROW), "q": (Q, TABLE)},
    "nl.summarize(nl.Probs(y), q).log_prob": {"y": (np.eye(3)[Y], TABLE), "q": (Q, TABLE)},
    "nl.expectation(values, p)": {"values": (P, TABLE), "p": (Q, TABLE)},
    "nl.binary_cross_entropy(p, nl.Logits(q))": {"p": (P, TABLE), "q": (Q, TABLE)},
    "nl.binary_cross_entropy(nl.Labels(p), q)": {"p": (np.eye(3)[Y], TABLE), "q": (Q, TABLE)},
    "nl.binary_kl_divergence(p, q)": {"p": (P[0], BY_ROW), "q": (Q[0], BY_ROW)},
    "nl.entropy(p, sample_weight=sample_weight)": {"p": (P, TABLE), "sample_weight": (W, BY_ROW)},
    "nl.binary_entropy(p, sample_weight=sample_weight)": {
        "p": (P, TABLE),
        "sample_weight": (Q, TABLE),
    },
    "nl.log_likelihood(y, [0.2, 0.3, 0.5], sample_weight=sample_weight)": {
        "y": (Y, BY_ROW),
        "sample_weight": (W, BY_ROW),
    },
    "nl.cross_entropy([2, 0, 1], q, sample_weight=sample_weight)": {
        "q": (Q, TABLE),
        "sample_weight": (W, BY_ROW),
    },
    "nl.cross_entropy([2, 0, 1], q, class_weight=class_weight)": {
        "q": (Q, TABLE),
        "class_weight": (W, BY_CLASS),
    },
    "nl.cross_entropy(p, [0.2, 0.3, 0.5] * np.ones((3, 1)), class_weight=class_weight)": {
        "p": (P, TABLE),
        "class_weight": (W, BY_CLASS),
    },
    "nl.binary_cross_entropy(np.eye(3), q, pos_weight=pos_weight)": {
        "q": (Q, TABLE),
        "pos_weight": (W, BY_CLASS),
    },
    "nl.cross_entropy(p, nl.Linear(features, np.eye(3)))": {
        "p": (Y, BY_ROW),
        "features": (Q, TABLE),
    },
    "nl.cross_entropy([2, 0, 1], nl.Linear(features, weight))": {
        "weight": (P, ("output", "class")),
        "features": (Q, TABLE),
    },
    "nl.cross_entropy([2, 0, 1], nl.Linear(np.eye(3), weight, bias))": {
        "weight": (P, ("class", "width")),
        "bias": (W, BY_CLASS),
    },
    "nl.cross_entropy(p, nl.Linear(np.eye(3), weight, [0, 1, 3]))": {
        "weight": (Q, ("class", "width")),
        "p": (P, TABLE),
    },
    "nl.cross_entropy(p, nl.Linear(np.eye(3), np.eye(3), bias))": {
        "bias": (W, BY_CLASS),
        "p": (P, TABLE),
    },
}


@pytest.mark.parametrize("container", TABLES)
@pytest.mark.parametrize("call", CALLS)
def test_the_same_names_in_another_order_are_an_error(call, container):
    (a, (a_array, a_dims)), (b, (b_array, b_dims)) = CALLS[call].items()
    expected = run(call, {a: a_array, b: b_array})
    for other, dim in itertools.product(TABLES[:3], set(a_dims) & set(b_dims)):
        # Polars and pyarrow name only the columns of a table.
        first, second = (
            kind if kind in INDEXED or dims[1:] == (dim,) else in_pandas
            for kind, dims in ((other, a_dims), (container, b_dims))
        )
        variables = {a: named(first, a_array, *a_dims), b: named(second, b_array, *b_dims)}
        assert_close(run(call, variables), expected)
        variables[b] = named(second, b_array, *b_dims, mixed=dim)
        assert_advice_works(call, variables, expected)


@pytest.mark.parametrize("container", TABLES)
@pytest.mark.parametrize(
    "classes",
    [["a", "b", "c"], None, [0, 1, 2], [7, 8, 9], [f"c{k}" for k in range(20)], [False, True]],
    ids=str,
)
def test_columns_must_be_in_the_order_of_the_labels_classes(classes, container):
    names = classes or [0, 1, 2]
    if isinstance(names[0], bool):
        classes, container = None, in_pandas
    q = RNG.dirichlet(np.ones(len(names)), 2)
    table = container(q[:, ::-1], {"row": [5, 6], "class": names[::-1]})
    variables = {"y": names[:2], "classes": classes, "q": table}
    assert_advice_works("nl.pmf(nl.Labels(y, classes=classes), q)", variables, q.diagonal())


def test_a_layer_s_classes_are_given_to_the_labels_and_not_moved_from_their_bias():
    weight = named(in_pandas, P, "class", "width", mixed="class")
    call = "nl.pmf(nl.Labels([*'cab'], classes=classes), nl.Linear(np.eye(3), weight, bias))"
    variables = {"weight": weight, "bias": W[MIX], "classes": [*"abc"]}
    assert_advice_works(call, variables, nl.pmf(Y, nl.Logits(P.T + W)))


def test_two_layers_are_told_apart():
    call = "nl.kl_divergence(nl.Linear(p_features, p_weight), nl.Linear(q_features, q_weight))"
    arrays = {"p_features": P, "p_weight": Q, "q_features": Q, "q_weight": P}
    for part, dims in (("features", ("row", "width")), ("weight", ("class", "width"))):
        variables = arrays | {
            f"p_{part}": named(in_pandas, arrays[f"p_{part}"], *dims),
            f"q_{part}": named(in_pandas, arrays[f"q_{part}"], *dims, mixed=dims[0]),
        }
        found = run(call, pasted(complaint(call, variables), variables))
        assert_close(np.sort(found), np.sort(run(call, arrays)))


INDEXES = {
    "integers": pd.Index(np.arange(100) * 2),
    "identifiers from 0": pd.RangeIndex(100, name="id"),
    "text": pd.Index([f"r{k}" for k in range(100)]),
    "times": pd.date_range("2020", periods=100, tz="UTC"),
    "levels": pd.MultiIndex.from_product([range(10), [*"abcdefghij"]]),
    "a missing one": pd.Index([np.nan, *range(99)]),
    "categories": pd.CategoricalIndex([f"r{k}" for k in range(100)]),
}


@pytest.mark.parametrize("kind", INDEXES)
def test_two_swapped_rows_are_found_in_any_index(kind):
    y, q = RNG.integers(3, size=100), RNG.dirichlet(np.ones(3), 100)
    order = [*range(50), 51, 50, *range(52, 100)]
    variables = {"y": pd.Series(y, INDEXES[kind]), "q": pd.DataFrame(q, INDEXES[kind]).iloc[order]}
    assert "from position 48" in complaint("nl.pmf(y, q)", variables)
    assert_advice_works("nl.pmf(y, q)", variables, nl.pmf(y, q))
    for other in INDEXES.keys() - {kind, "text", "categories"}:
        assert_close(nl.pmf(pd.Series(y, INDEXES[other]), variables["q"]), nl.pmf(y, q[order]))


def test_repeated_names_cannot_be_aligned():
    variables = {"y": pd.Series(Y, [*"aab"]), "q": pd.DataFrame(Q, [*"aba"])}
    message = complaint("nl.pmf(y, q)", variables)
    assert "Names repeat" in message
    assert_close(run("nl.pmf(y, q)", pasted(message, variables)), nl.pmf(Y, Q))


def test_if_only_a_default_index_disagrees_there_is_a_warning():
    y, q = pd.Series(Y, MIX), pd.DataFrame(Q)
    with pytest.warns(UserWarning, match="Pairing by position") as caught:
        assert_close(nl.pmf(y, q), nl.pmf(Y, Q))
    assert [warning.filename for warning in caught] == [__file__]
    assert_advice_works("nl.pmf(y, q)", {"y": y, "q": q}, nl.pmf(Y, Q[MIX]), UserWarning)
    p = pl.DataFrame(P, orient="row")
    variables = {"p": p, "q": pl.DataFrame(Q, orient="row")[:, MIX]}
    assert_advice_works("nl.cross_entropy(p, q)", variables, nl.cross_entropy(P, Q), UserWarning)


UNRELATED = {
    "a test set beside a fresh frame": (pd.Series(Y, [17, 2, 0]), pd.DataFrame(Q)),
    "a shifted series": (pd.Series(Y, [2, 3, 4]), pd.DataFrame(Q, [1, 2, 3])),
    "other identifiers": (pd.DataFrame(P, ROWS), pd.DataFrame(Q, CLASSES)),
    "Polars": (pl.DataFrame(P, ["y_a", "y_b", "y_c"]), pl.DataFrame(Q, ["p_a", "p_b", "p_c"])),
    "Polars and pandas": (pl.DataFrame(P, [*"abc"]), pd.DataFrame(Q)),
    "classes from 1": (nl.Labels(Y + 1, classes=[1, 2, 3]), pd.DataFrame(Q)),
    "classes beside default columns": (nl.Labels(2 - Y, classes=[2, 1, 0]), pd.DataFrame(Q)),
    "columns from 1": (Y, pl.DataFrame(Q, [*"123"])),
    "other dimensions": (xr.DataArray(P, dims=["x", "y"]), xr.DataArray(Q, dims=["u", "v"])),
    "default dimensions": (nl.Probs(xr.DataArray(P[0])), xr.DataArray(Q)),
    "one row for all": (pd.DataFrame(P[:1], ["r2"]), pd.DataFrame(Q, ROWS)),
    "no rows": (pd.Series(Y, ROWS)[:0], pd.DataFrame(Q)[:0]),
}


@pytest.mark.parametrize("case", UNRELATED)
def test_unrelated_names_pair_by_position(case):
    p, q = UNRELATED[case]
    bare = Y if isinstance(p, nl.Labels) else np.asarray(p)
    bare = nl.Probs(bare) if isinstance(p, nl.Probs) else bare
    assert_close(nl.cross_entropy(p, q), nl.cross_entropy(bare, np.asarray(q)))


@pytest.mark.parametrize("columns", [["p_a", "p_b", "p_c"], None])
@pytest.mark.parametrize("call", ["nl.cross_entropy(p, q)", "nl.binary_cross_entropy(p, q)"])
def test_pandas_columns_of_other_names_get_advice_that_works(call, columns):
    p, q = pd.DataFrame(P, columns=["y_a", "y_b", "y_c"]), pd.DataFrame(Q, columns=columns)
    message = complaint(call, {"p": p, "q": q})
    assert "align" not in message
    assert_close(run(call, pasted(message, {"p": p, "q": q})), run(call, {"p": P, "q": Q}))


@pytest.mark.parametrize("container", INDEXED)
def test_histograms_that_lack_classes_are_filled_with_no_mass(container):
    p = container(np.array([1, 3]), {"class": ["b", "a"]})
    q = container(np.array([2.0, 1.0]), {"class": ["a", "c"]})
    call = "nl.js_divergence(nl.Counts(p), nl.Logits(q))"
    expected = run(call, {"p": [3, 1, 0], "q": [2, -np.inf, 1]})
    assert_close(run(call, pasted(complaint(call, {"p": p, "q": q}), {"p": p, "q": q})), expected)


def test_histograms_of_other_lengths_are_filled_too():
    variables = {"p": pd.Series([*"aab"]).value_counts(), "q": pd.Series([*"cbba"]).value_counts()}
    call = "nl.kl_divergence(nl.Counts(p), nl.Counts(q))"
    expected = run(call, {"p": [2, 1, 0], "q": [1, 2, 1]})
    assert_close(run(call, pasted(complaint(call, variables), variables)), expected)


def test_a_shared_column_in_another_place_is_an_error():
    variables = {"p": pl.DataFrame(P, [*"abc"]), "q": pl.DataFrame(Q, [*"bcd"])}
    for call in ("nl.pmf(nl.Labels([*'abc'], classes=[*'abc']), q)", "nl.cross_entropy(p, q)"):
        found = run(call, pasted(complaint(call, variables), variables))
        assert_close(found, run(call, {"p": P, "q": Q}))


CUBE = RNG.dirichlet(np.ones(3), (3, 3))
DIMS = ("batch", "time", "class")


@pytest.mark.parametrize("order", list(itertools.permutations(DIMS))[1:], ids="-".join)
@pytest.mark.parametrize(
    ("call", "p", "dims"),
    [
        ("nl.cross_entropy(p, nl.Logits(q))", CUBE[::-1], DIMS),
        ("nl.cross_entropy(p, nl.Logits(q))", RNG.integers(3, size=(3, 3)), DIMS[:2]),
        ("nl.binary_cross_entropy(p, q)", CUBE[::-1], DIMS),
    ],
)
def test_dimensions_in_another_order_are_an_error(call, p, dims, order):
    q = xr.DataArray(CUBE, dims=DIMS).transpose(*order)
    variables = {"p": xr.DataArray(p, dims=dims), "q": q}
    found = run(call, pasted(complaint(call, variables), variables))
    assert_close(found, run(call, {"p": p, "q": CUBE}))


def test_either_argument_may_be_the_transposed_one():
    variables = {"p": xr.DataArray(P, dims=TABLE).T, "q": xr.DataArray(Q, dims=TABLE)}
    call = "nl.cross_entropy(p, q)"
    found = run(call, pasted(complaint(call, variables), variables, 1))
    assert_close(found, nl.cross_entropy(P, Q))
    with pytest.warns(UserWarning, match="dim_1"):
        nl.binary_cross_entropy(xr.DataArray(P), xr.DataArray(Q).T)


KEYS = [slice(None, None, -1), MIX, np.array(MIX), (MIX, ...), torch.tensor(MIX), pd.Series(MIX)]


@pytest.mark.parametrize("key", KEYS, ids=lambda key: type(key).__name__)
@pytest.mark.parametrize("container", INDEXED)
def test_names_follow_the_rows_of_an_indexed_wrapper(container, key):
    y, frame = nl.Labels(named(container, Y, "row")), named(container, Q, *TABLE)
    for q in (nl.Logits(frame), nl.Logits(frame.T, axis=0), nl.Linear(frame, np.eye(3))):
        assert_close(nl.pmf(y[key], q[key]), nl.pmf(Y, nl.Logits(Q))[key])
        for rows in (1, [], np.array([True, False, True]), None, np.array([[0], [2]])):
            assert_close(nl.pmf(y[rows], q[rows]), nl.pmf(Y, nl.Logits(Q))[rows])
        for first, second in ((y[key], q), (y, q[key]), (y[None], q[key][None])):
            with pytest.raises(ValueError, match="label their rows differently"):
                nl.pmf(first, second)


def test_names_are_checked_beside_a_tensor_and_in_compiled_code():
    y, weight = named(in_pandas, Y, "row"), named(in_pandas, W, "row", mixed="row")

    def loss(z):
        return nl.cross_entropy(y, nl.Logits(z), sample_weight=weight)

    with warnings.catch_warnings(action="ignore"):  # of the compiler's breaks in the graph
        for function in (loss, torch.compile(loss, backend="eager")):
            with pytest.raises(ValueError, match="label their rows differently"):
                function(torch.tensor(Q))


def test_no_library_of_frames_is_imported():
    script = (
        "import sys, natloss as nl\n"
        "nl.Linear([[1]], ((1,), (2,))), nl.Labels(range(3))[1:]\n"
        "print({'pandas', 'polars', 'xarray', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("container", INDEXED)
@pytest.mark.parametrize("mixed", ["y", "sample_weight"])
@pytest.mark.parametrize("wrap", ["y", "nl.Counts(y)"])
@pytest.mark.parametrize(
    "call",
    [
        "model().fit(X, {}, sample_weight).coef_",
        "model(random_state=0).partial_fit(X, {}, range(3), sample_weight).coef_",
        "model().fit(np.eye(3), [2, 0, 1]).score(X, {}, sample_weight)",
    ],
)
def test_the_classifier_refuses_rows_in_another_order(call, wrap, mixed, container):
    call, y = call.format(wrap), Y if wrap == "y" else Q
    arrays = {"y": y, mixed: {"y": y, "sample_weight": W}[mixed]}
    variables = {"model": SoftmaxClassifier, "X": P, "sample_weight": W} | arrays
    expected = run(call, variables)
    variables["X"] = pd.DataFrame(P, ROWS)
    variables[mixed] = named(container, arrays[mixed], *TABLE[: arrays[mixed].ndim], mixed="row")
    assert_advice_works(call, variables, expected)


@pytest.mark.parametrize("container", TABLES)
@pytest.mark.parametrize(
    "call",
    [
        "model.score(X, nl.Probs(y))",
        "neg_log_loss(model, X, nl.Probs(y_true))",
        "deepcopy(model).partial_fit(X, nl.Probs(y)).coef_",
    ],
)
def test_the_classifier_remembers_the_columns_of_soft_targets(call, container):
    model = SoftmaxClassifier(random_state=0).fit(P, nl.Probs(named(container, Q, *TABLE)))
    name = "y_true" if "y_true" in call else "y"
    variables = {"model": model, "X": P, name: named(container, Q, *TABLE, mixed="class")}
    assert_advice_works(call, variables, run(call, variables | {name: Q}))


def test_soft_targets_must_be_in_the_order_of_the_classes():
    variables = {"model": SoftmaxClassifier, "y": pd.DataFrame(Q)[MIX]}
    call = "model().fit(np.eye(3), nl.Probs(y)).coef_"
    assert_advice_works(call, variables, run(call, variables | {"y": Q}))
    variables["y"] = named(in_polars, Q, *TABLE, mixed="class")
    call = "model(random_state=0).partial_fit(np.eye(3), nl.Probs(y), [*'bca']).coef_"
    assert_advice_works(call, variables, run(call, variables | {"y": Q}))


def test_polars_features_must_be_those_of_the_fit():
    model = SoftmaxClassifier().fit(named(in_polars, P, *TABLE), Y)
    variables = {"model": model, "X": named(in_polars, P, *TABLE, mixed="class")}
    call = "model.predict_proba(X)"
    found = run(call, pasted(complaint(call, variables), variables))
    assert_close(found, SoftmaxClassifier().fit(P, Y).predict_proba(P), 1e-9)
    with pytest.raises(ValueError, match=r"feature names should match.*lacks \['c'\]"):
        model.predict(variables["X"].drop("c"))


@pytest.mark.parametrize(
    "variables",
    [
        {"y_true": named(in_pandas, Y, "row"), "y_proba": named(in_xarray, Q, *TABLE, mixed="row")},
        {
            "y_true": named(in_pandas, Y, "row"),
            "sample_weight": named(in_pandas, W, "row", mixed="row"),
        },
        {"y_true": CLASSES[Y], "y_proba": named(in_polars, Q, *TABLE, mixed="class")},
        {"y_proba": pd.DataFrame(Q)[MIX]},
        {
            "y_true": named(in_pandas, np.eye(3)[Y], *TABLE),
            "y_proba": named(in_pandas, Q, *TABLE, mixed="class"),
        },
    ],
)
def test_log_loss_pairs_by_position_as_scikit_learn_does_but_warns(variables):
    variables = {"y_true": Y, "y_proba": Q, "sample_weight": W} | variables
    call = "log_loss(y_true, y_proba, sample_weight=sample_weight)"
    with pytest.warns(UserWarning, match="Pairing by position"):
        found = run(call, variables)
    assert found == run(call, {name: np.asarray(value) for name, value in variables.items()})
    assert_advice_works(call, variables, log_loss(Y, Q, sample_weight=W), UserWarning)


def test_the_scorer_warns_of_rows_in_another_order():
    model, X = SoftmaxClassifier().fit(P, Y), pd.DataFrame(P, ROWS)
    with pytest.warns(UserWarning, match="X and y_true label their rows"):
        assert neg_log_loss(model, X, pd.Series(Y, ROWS[MIX])) == neg_log_loss(model, P, Y)


@pytest.mark.parametrize("container", [in_xarray, in_pyarrow, in_pandas])
@pytest.mark.parametrize(
    "call", ["model.predict_proba(X)", "deepcopy(model).partial_fit(X, y).coef_"]
)
def test_features_whose_names_scikit_learn_does_not_read_keep_their_order(call, container):
    names = np.array([7, 8, 9]) if container is in_pandas else CLASSES
    X = container(P, {"row": ROWS.tolist(), "feature": names.tolist()})
    mixed = container(P[:, MIX], {"row": ROWS.tolist(), "feature": names[MIX].tolist()})
    variables = {"model": SoftmaxClassifier(random_state=0).fit(X, Y), "X": mixed, "y": Y}
    message = complaint(call, variables)
    if not hasattr(variables["model"], "feature_names_in_"):  # or scikit-learn has refused them
        assert_close(run(call, pasted(message, variables)), run(call, variables | {"X": X}))


def test_shuffled_default_features_give_a_warning():
    model = SoftmaxClassifier().fit(pd.DataFrame(P), Y)
    variables = {"model": model, "X": pd.DataFrame(P)[MIX]}
    assert_advice_works("model.predict_proba(X)", variables, model.predict_proba(P), UserWarning)


@pytest.mark.parametrize(
    "call", ["log_loss(y_true, X, labels=labels)", "neg_log_loss(model, X, y_true)"]
)
def test_one_hot_columns_out_of_the_classes_order_give_a_warning(call):
    variables = {"model": SoftmaxClassifier().fit(Q, CLASSES[Y]), "X": Q, "labels": CLASSES}
    expected = run(call, variables | {"y_true": np.eye(3)[Y]})
    variables["y_true"] = named(in_pandas, np.eye(3)[Y], *TABLE, mixed="class")
    assert_advice_works(call, variables, expected, UserWarning)


@pytest.mark.parametrize("mixed", ["y", "q", "sample_weight"])
@pytest.mark.parametrize("wrap", ["y, q", "nl.Labels(y), nl.Logits(q)"])
@pytest.mark.parametrize(("y", "q"), [(Y % 2, Q[0]), (Y, Q)], ids=["binary", "classes"])
def test_a_reliability_diagram_refuses_rows_in_another_order(y, q, wrap, mixed):
    call = f"plot.reliability({wrap}, sample_weight=sample_weight, ax=new()).lines[0].get_xydata()"
    tools = {"plot": plot, "new": lambda: Figure().subplots()}
    arrays = {"y": y, "q": q, "sample_weight": W}
    expected = run(call, tools | arrays)
    for other in arrays.keys() - {mixed}:
        variables = tools | arrays
        for name, dim in ((other, None), (mixed, "row")):
            variables[name] = named(in_pandas, arrays[name], *TABLE[: arrays[name].ndim], mixed=dim)
        aligned = pasted(complaint(call, variables), variables)
        (third,) = arrays.keys() - {mixed, other}
        aligned[third] = arrays[third][np.searchsorted(ROWS, aligned[mixed].index)]
        assert_close(run(call, aligned), expected)
