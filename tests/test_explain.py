"""`natloss explain`, and the error that `entropy` gives for a column of observations."""

import json
import math
import re
import shlex
from collections import Counter
from fractions import Fraction
from pathlib import Path

import mpmath
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from commands import natloss, refusal
from scipy import special, stats

import natloss as nl
from natloss.cli._explain import fitting

MANUAL = (Path(__file__).parents[1] / "docs/mathematics.md").read_text(encoding="utf-8")


def figures_of(command, *more):
    done = natloss("explain", *shlex.split(command), *more, "--json")
    assert done.status == 0, done.err
    return json.loads(done.out, parse_constant=pytest.fail)


def exactly(value, rel=1e-12):
    return pytest.approx(value, rel=rel, abs=0)


def lines_of(*arguments):
    done = natloss("explain", *arguments)
    assert (done.status, done.err) == (0, "")
    return [" ".join(line.split()) for line in done.out.splitlines()]


def test_each_outcome_and_then_the_split():
    lines = lines_of("1,0,0", "0.1,0.3,0.6")
    assert lines[1:3] == [
        "0 1.000000 0.100000 2.302585 2.302585 2.302585",
        "1 0.000000 0.300000 1.203973 0.000000 0.000000",
    ]
    assert lines[-2:] == ["H(p, q) = H(p) + KL(p‖q)", "2.302585 = 0.000000 + 2.302585 nats"]


def test_entropy_fractions_and_infinity():
    assert lines_of("[1/4, 25%, 0.5, 0]", "--bits")[-1] == "H(p) = 1.500000 bits"
    assert lines_of("0.5,0.5", "1,0")[-1] == "inf = 0.693147 + inf nats"
    assert lines_of("0.33,0.33,0.33")[0] == "P sums to 0.99, and is divided by that."


def test_logits_show_the_softmax():
    lines = lines_of("0,1,0", "-1,1,-inf", "--logits")
    assert lines[1] == "0 -1.000000 -2.000000 0.135335 0.119203"
    assert lines[5].endswith("1.000000 + ln 1.135335 = 1.126928")
    assert lines[-1] == "0.126928 = 0.000000 + 0.126928 nats"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["0.5,x"], "'x' in P is not a number"),
        (["1,0", "1/0,0"], "'1/0' in Q"),
        (["1,0", "0.2,0.3,0.5"], "P has 2 outcomes and Q has 3"),
        (["1,0", "2,3"], "Q sums to 5, not 1"),
        (["--observed", "heads", "H=0.7,T=0.3"], "no outcome 'heads', only 'H', 'T'. Name every"),
        (["cat:0.5,dog:0.5"], "cat=0.2,dog=0.8"),
        (["inf,0", "--logits"], "+inf"),
        (["1,0", "--bit"], "no option '--bit'"),
        (["1,0", "--plot", "a.txt"], ".png"),
        ([], "--observed"),
        (["--observed", "--fit"], "needs outcomes"),
        (["--observed", "a,,b", "--fit"], "empty outcome"),
        (["--observed", "a=3,b=1", "--fit"], "Repeat each one"),
        (["a=0.5,0.5"], "names only some"),
        (["a=0.5,a=0.5"], "names 'a' twice"),
        (["a=0.5,A=0.5", "a=0.5,b=0.5"], "are one outcome"),
        (["--observed", "1,0,1", "--binary", "0.9,0.2"], "2 forecasts for 3 observations"),
        (["--observed", "1,0", "--binary", "0.9,1.01"], "holds 1.01, which is not a probability"),
        (["--observed", "a,b,c", "--binary", "0.9"], "needs the outcomes 1 and 0"),
        (["--observed", "0,1", "0.5,0.5", "0.2,0.3,0.5"], "unequal lengths"),
        (["0.5,0.5", "--binary"], "--binary takes"),
    ],
)
def test_bad_lists_are_refused(arguments, words):
    assert words in refusal("explain", *arguments)


@pytest.mark.parametrize(
    ("command", "chances"),
    [
        ("--observed cat,cat,dog cat=0.5,dog=0.3,bird=0.2", [0.5, 0.5, 0.3]),
        ("--observed cat, Cat , dog dog=30%, cat=1/2, bird=.2", [0.5, 0.5, 0.3]),
        ("--observed cat --observed dog 'cat = 0.7 dog = 0.3'", [0.7, 0.3]),
        ("""--observed "['a b', 'c']" "{'a b': 0.7, 'c': 0.3}" """, [0.7, 0.3]),
        ("--observed A,a,a a=0.7,A=0.3", [0.3, 0.7, 0.7]),
        ("--observed '2\n0\n2.0\n' [0.1, 0.3, 0.6]", [0.6, 0.1, 0.6]),
        ("--observed 1,0,1 --binary 0.9,0.2,0.6", [0.9, 0.8, 0.6]),
        ("--observed 1,0,1 --binary 0.9", [0.9, 0.1, 0.9]),
        ("--observed -1,1 --binary 0.2,0.6", [0.8, 0.6]),
        ("--observed T,H,h 70%", [0.3, 0.7, 0.7]),
        ("--observed tails,heads --binary 0.1,0.7", [0.9, 0.7]),
        ("--observed True,False 0.7", [0.7, 0.3]),
        ("--observed rain,dry rain=0.7", [0.7, 0.3]),
        ("--observed 1,0 --binary --logits -2,3", special.expit([-2, -3])),
        ("--observed 1,1 --binary --logits inf,0", [1, 0.5]),
        ("--observed 0,1 --logits −1,1", special.softmax([-1, 1])),
        ("--observed 0,1 0.8,0.2 0.4,0.6", [0.8, 0.6]),
        ("--observed 0,1 '[[0.8, 0.2], [0.4, 0.6]]'", [0.8, 0.6]),
        ("--observed a,b 'a=0.8,b=0.2; b=0.6,a=0.4'", [0.8, 0.6]),
        ("--observed 0,1 --logits -1,1 2,0", special.expit([-2, -2])),
        ("0 0.1,0.3,0.6", [0.1]),
        ("dog cat=0.7,dog=0.3", [0.3]),
        ("1 0.8", [0.8]),
        ("1 0.99", [0.99]),
        ("0 0.8", [0.2]),
        ("1 -2 --logits", [special.expit(-2)]),
        ("1,0 0.9,0.2 --binary", [0.9, 0.8]),
    ],
)
def test_the_likelihood_is_the_product_however_it_is_typed(command, chances):
    found, log = figures_of(command), math.fsum(map(math.log, chances))
    assert found["likelihood"] == exactly(math.prod(chances))
    assert found["log_likelihood"] == exactly(log)
    assert found["cross_entropy"] == exactly(-log / len(chances))
    assert found["entropy"] + found["kl_divergence"] == exactly(found["cross_entropy"])
    assert found["fitted"] is None
    for flags, unit, name in (([], 1, "nats"), (["--bits"], math.log(2), "bits")):
        lines = lines_of(*shlex.split(command), *flags)
        (mean,) = (line for line in lines if line.startswith("negative mean"))
        assert mean.endswith(f"= {-log / len(chances) / unit:.6f} {name}")


@pytest.mark.parametrize(
    ("command", "p", "q"),
    [
        ("b=0.25,a=0.75 A=0.5,b=0.3,c=0.2", [0.75, 0.25, 0], [0.5, 0.3, 0.2]),
        ("b=0.25,a=0.75 0.4,0.6", [0.25, 0.75], [0.4, 0.6]),
        ("'0.25 0.25,0.5' '(0.1 , 0.3, 0.6)'", [0.25, 0.25, 0.5], [0.1, 0.3, 0.6]),
        ("0.3 0.8", [0.7, 0.3], [0.2, 0.8]),
        ("100% 80%", [0, 1], [0.2, 0.8]),
        ("--observed a,b,a a=0.5,b=0.3,c=0.2", [2 / 3, 1 / 3, 0], [0.5, 0.3, 0.2]),
    ],
)
def test_the_kl_and_each_of_its_terms(command, p, q):
    found = figures_of(command)
    assert found["entropy"] == exactly(stats.entropy(p))
    assert found["kl_divergence"] == exactly(stats.entropy(p, q))
    terms = [line.split()[-1] for line in lines_of(*shlex.split(command))[-3 - len(p) : -3]]
    assert terms == [f"{term:.6f}" for term in special.rel_entr(p, q)]


@pytest.mark.parametrize("command", ["1/4,3/4", "0.75", "--observed a,b,b,b", "0.25, 0.75"])
def test_a_part_that_does_not_apply_is_null(command):
    others = ["likelihood", "log_likelihood", "cross_entropy", "kl_divergence", "fitted"]
    assert figures_of(command) == dict.fromkeys(others) | {
        "entropy": exactly(stats.entropy([1, 3]))
    }


def test_a_guess_is_stated():
    assert "outcome that happened" in lines_of("0", "0.1,0.3,0.6")[0]
    assert "probability of outcome 1" in lines_of("1", "0.8")[1]
    assert "probability of outcome H" in lines_of("--observed", "T,H", "0.8")[0]
    assert "numbered from 0" in lines_of("--observed", "1,2", "0.2,0.3,0.5")[0]
    assert "add --binary" in lines_of("--observed", "1,0,1", "0.2,0.3,0.5")[0]
    assert "counted apart" in lines_of("--observed", "H,h,T", "--fit")[0]
    assert "'HHT' was read as one outcome" in lines_of("--observed", "HHT", "--fit")[0]
    assert "1e-400 is too small" in lines_of("1,0", "1e-400,1")[0]
    assert "is 1 - q(1)" in lines_of("--observed", "1,0", "--binary", "0.9,0.2")[0]
    assert "(the 3 likeliest of 4 outcomes)" in lines_of("--observed", "a,b,c,d,d", "--fit")
    assert "0.3,0.7" in lines_of("0.3", "0.7")[0]
    assert "outcome that happened" in natloss("explain", "1", "0.8", "--json").err


def test_a_likelihood_too_small_for_a_float_is_shown():
    lines = lines_of("--observed", ",".join("HT" * 5000), "H=0.7,T=0.3")
    (line,) = (line for line in lines if line.startswith("likelihood"))
    assert (
        line.endswith(f"× ... = {mpmath.nstr(mpmath.mpf('0.21') ** 5000, 6)}") and len(lines) < 40
    )
    assert "likelihood = exp(-1e+300)" in lines_of("0", "-1e300,0", "--logits")


def test_an_impossible_outcome():
    assert "probability 0 to 'b'" in " ".join(lines_of("--observed", "a,b", "a=1,b=0"))
    found = figures_of("--observed a,b a=1,b=0")
    assert (found["likelihood"], found["log_likelihood"]) == (0, "-Infinity")
    assert found["cross_entropy"] == found["kl_divergence"] == "Infinity"


@pytest.mark.parametrize(
    "counts",
    [[2, 1], [5], [20_000, 1, 1], [1] * 300 + [2000], range(1, 200)],
    ids=["two", "one", "unequal", "many rare", "many"],
)
def test_the_fit_reaches_the_frequencies(counts):
    sample = [f"k{outcome}" for outcome, count in enumerate(counts) for _ in range(count)]
    found = figures_of("--fit --observed", ",".join(sample))
    shares = {name: count / len(sample) for name, count in Counter(sample).items()}
    assert found["fitted"] == exactly(shares, rel=2e-9)
    assert found["cross_entropy"] == exactly(stats.entropy(counts))
    assert found["log_likelihood"] == exactly(-len(sample) * stats.entropy(counts))


@pytest.mark.parametrize("p", [[0.7, 0.2, 0.1], [1, 1e-200, 0], [0.6, 0.4 - 1e-6, 1e-6]])
def test_the_descent_follows_the_gradient_downhill(p):
    descent, z = fitting.descend(np.array(p)), np.zeros(3)
    for step in range(20):
        q = special.softmax(z)
        assert descent.losses[step] == exactly(-np.log(q) @ p)
        assert descent.gradients[step] == exactly(q - p, rel=1e-9)
        z -= q - p
    assert (descent.losses[1:] <= descent.losses[:-1] * (1 + 1e-14)).all()
    for fitted, share in zip(special.softmax(descent.logits), p, strict=True):
        assert fitted == exactly(share, rel=2e-9) if share else fitted < 1e-9


def test_with_q_and_a_fit_the_figures_are_those_of_q():
    found = figures_of("--observed a,a,b a=0.5,b=0.3,c=0.2 --fit")
    assert found["likelihood"] == exactly(0.075)
    assert found["fitted"] == pytest.approx({"a": 2 / 3, "b": 1 / 3, "c": 0}, abs=1e-9)


@pytest.mark.parametrize(
    ("command", "likelihood"),
    [
        ("--observed H,T,H 0.7,0.3", "147/1000"),
        ("--observed H,T 0.7,0.3 0.4,0.6", "42/100"),
        ("0.1,0.3,0.6 1", "3/10"),
        ("--observed 'a b,c' --binary 0.9,0.2", "72/100"),
        ("--observed cat,dog cat=0.7 dog=0.3", "21/100"),
        ("--observed a,b a=0.5,b=0.3", "15/100"),
        ("--observed a,b a=3,b=1", "3/16"),
        ("--observed 1,6 1/6,1/6,1/6,1/6,1/6,1/6", "1/36"),
        ("--observed 1,0,1 0.9,0.2,0.6", "432/1000"),
        ("--observed HHT H=2/3,T=1/3", "4/27"),
        ("--observed H/T/H 0.5", "1/8"),
        ("--observed H T H 0.7", "147/1000"),
        ("1,0,1 0.9,0.2,0.6", "432/1000"),
        ("3 0.1,0.3,0.6", "6/10"),
        ("a,b,a --fit", "4/27"),
    ],
)
def test_the_first_suggested_command_does_what_was_meant(command, likelihood):
    first, *others = re.findall(
        r"`natloss explain (.*?)`", refusal("explain", *shlex.split(command))
    )
    assert figures_of(first)["likelihood"] == exactly(float(Fraction(likelihood)))
    assert all(map(figures_of, others))


@pytest.mark.parametrize(
    ("command", "meant"),
    [
        ("0.2 0.3 0.5 --bits", "0.2,0.3,0.5 --bits"),
        ("1 0 0.4 0.6", "1,0 0.4,0.6"),
        ("3,1", "3/4,1/4"),
        ("2,-1", "2,-1 --logits"),
    ],
)
def test_lists_get_suggestions_too(command, meant):
    assert f"`natloss explain {meant}`" in refusal("explain", *command.split())


@pytest.mark.parametrize(
    ("command", "count"),
    [("--observed HHTH 0.5", 1), ("--observed 0.5,1 --binary 0.9,0.2", 0), ("2 0.8", 0)],
)
def test_nothing_far_fetched_is_suggested(command, count):
    assert refusal("explain", *command.split()).count("`natloss") == count


def test_names_stay_text():
    done = natloss("explain", "--observed", "\x1b[2Ja,[b]x,\x1b[2Ja", "--fit")
    assert "\x1b" not in done.out and r"q(\x1b[2Ja)" in done.out and "q([b]x)" in done.out


@pytest.mark.parametrize(
    ("command", "name", "start", "label"),
    [
        ("0.5,0.5 1,0", "a.png", b"\x89PNG", b""),
        ("cat=0.5,dog=0.5", "a.svg", b"<?xml", b"dog"),
        ("--observed 1,0 --binary 0.9,1", "a.svg", b"<?xml", b"q of what happened"),
        ("--observed $^$,b,b --fit --bits", "a.svg", b"<?xml", b"loss (bits)"),
    ],
)
def test_it_draws(command, name, start, label, tmp_path):
    lines_of(*command.split(), "--plot", tmp_path / name)
    image = (tmp_path / name).read_bytes()
    assert image.startswith(start) and label in image


def test_the_manual_shows_what_its_commands_print():
    examples = re.findall(r"```console\n\$ natloss (.*?)\n(.*?)```", MANUAL, re.DOTALL)
    assert len(examples) == MANUAL.count("```console") > 0
    for command, shown in examples:
        assert natloss(*shlex.split(command)) == (0, shown, "")
    for command in re.findall(r"`natloss explain ([^`]+)`", MANUAL):
        figures_of(command)


@pytest.mark.parametrize(
    ("p", "counts"),
    [
        (["a", "b", "a"], [2, 1]),
        ("abab c", [2, 2, 1, 1]),
        ([3, 1, 3, 2], [2, 1, 1]),
        ([-1, 1, 1], [1, 2]),
        ([4.5, 3.5, 4.5], [2, 1]),
        ([True, False, True], [2, 1]),
        (pd.Series([*"aba"]), [2, 1]),
        (pd.Series([*"aba"], dtype="category"), [2, 1]),
        (pd.Series([3, 1, 3], dtype="Int64"), [2, 1]),
        (pd.Series([3, 1, 3], dtype=object), [2, 1]),
        (pd.DataFrame({"pet": [*"aba"]}), [2, 1]),
        (pd.DataFrame({"die": [3, 1, 3]}), [2, 1]),
        (pd.Series(["a", None, "b", "a"]), [2, 1]),
        (pd.Series(["a", None, 1, "a"]), [2, 1]),
        (pd.Series([True, None, False, True], dtype="boolean"), [2, 1]),
        (pd.Series(pd.to_datetime(["2020-01-01", "2021-01-01", "2020-01-01"])), [2, 1]),
        (pd.Categorical([*"aba"], categories=[*"abc"]), [2, 1]),
        (pd.Index([*"aba"]), [2, 1]),
        (["a", None, "a"], [2, 1]),
        (np.array([b"a", b"b", b"a"]), [2, 1]),
        (np.array([3, 1, 3], np.uint8), [2, 1]),
        (pl.Series([*"aba"]), [2, 1]),
        (pl.Series([3, 1, 3]), [2, 1]),
        (pl.Series(["a", None, "b", "a"], dtype=pl.Categorical), [2, 1]),
        (pl.DataFrame({"pet": ["a", None, "b", "a"]}), [2, 1]),
        (pl.Series([True, False, True]), [2, 1]),
        (torch.tensor([3, 1, 3, 2]), [2, 1, 1]),
        (torch.tensor([True, False, True]), [2, 1]),
        (torch.tensor([3.0, 1, 3], dtype=torch.bfloat16, requires_grad=True), [2, 1]),
    ],
)
def test_the_hint_for_observations_gives_the_entropy_of_their_frequencies(p, counts):
    with pytest.raises((TypeError, ValueError)) as error:
        nl.entropy(p, base=2)
    (call,) = re.findall(r"nl\.entropy\(.*\)", str(error.value))
    found = eval(call, {"nl": nl, "np": np, "p": p})
    assert float(found) == exactly(stats.entropy(counts, base=2), rel=1e-6)
    assert "Labels" not in str(error.value)


def test_the_hint_keeps_to_columns_of_observations():
    with pytest.raises(ValueError, match="a count for each class, wrap it in Counts"):
        nl.entropy([3, 1, 3, 2])
    with pytest.raises(TypeError, match="leaves out missing values"):
        nl.entropy(pd.Series(["a", None, "b"]))
    with pytest.raises(TypeError, match="numbers as text"):
        nl.entropy(["0.5", "0.5"])
    with pytest.raises(TypeError, match="counts missing values"):
        nl.entropy(["a", None, "b"])
    for p, options in [
        ([0.2, 0.2], {}),
        ([[3, 1], [2, 2]], {}),
        ([0, 1], {"base": -1}),
        ([10**400], {}),
    ]:
        with pytest.raises(ValueError, match=r"^(?!.*observations)"):
            nl.entropy(p, **options)
