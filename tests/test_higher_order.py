"""Second and forward-mode derivatives, against differences of the kernels' results and torch's."""

import math

import pytest
import torch
from measures import BINARY, EVERY, REDUCIBLE, as_tuple
from test_autograd import leaf, random
from test_transforms import assert_close, data, from_logits, fused, plain
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.nn import functional

import natloss as nl
import natloss.torch
from natloss._engine.tensors import definitions
from natloss._kernels.measures import MEASURES

# torch's forward mode uses parts of torch that it has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")

INF, Y = math.inf, torch.tensor([0, 4, 2])


def check(function, *inputs):
    options = {"fast_mode": True, "atol": 1e-8, "rtol": 1e-6, "eps": 1e-5}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


def test_every_measure_with_a_gradient_has_a_definition():
    named = {name for name, facts in MEASURES.items() if facts.gradients or facts.backward}
    assert named == definitions._FORMULAS.keys()


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("name", REDUCIBLE | BINARY)
def test_weights_reductions_base_temperature_and_cap(name, reduction):
    y, weight = nl.Labels(torch.tensor([0, 4, 9, 1]), ignore=9), torch.tensor([1.0, 0, 2, 0.5])
    options = {"reduction": reduction, "base": 2}
    options["sample_weight"] = weight[..., None] if name in BINARY else weight

    def measure(a, b):
        p, q = nl.Logits(a, temperature=2.0, softcap=1.5), nl.Logits(b, temperature=0.7, softcap=3)
        return EVERY[name](p, q, y, **options)

    check(measure, random(4, 5), random(4, 5, seed=1))


@pytest.mark.parametrize("name", EVERY)
def test_probabilities_and_counts(name):
    def measure(a, b):
        p = a.sigmoid() if name in BINARY else nl.Counts(a.exp())
        return EVERY[name](p, b.softmax(-1) * 1.01, Y)

    check(measure, random(3, 5), random(3, 5, seed=1))


@pytest.mark.parametrize("name", EVERY)
def test_heads(name):
    def measure(h, w, bias):
        return EVERY[name](nl.Linear(h.sin(), w), nl.Linear(h, w, bias), Y)

    check(measure, random(3, 2), random(5, 2, seed=1), random(5, seed=2))


WEIGHT = torch.tensor([1.0, 0, 5, 2, 3], dtype=torch.float64)
OTHERS = {
    "class weights": lambda a, b: nl.cross_entropy(
        nl.Logits(a), nl.Logits(b), class_weight=WEIGHT, z_loss=0.1, reduction="mean"
    ),
    "smoothing": lambda a, b: nl.decompose(nl.Labels(Y, smoothing=0.2), nl.Logits(a * b)),
    "a shared row": lambda a, b: nl.js_divergence(nl.Logits(a[0]), nl.Logits(b)),
    "one-hot rows": lambda a, b: nl.log_likelihood(nl.Probs(nl.one_hot(Y, 5)), nl.Logits(a * b)),
    "values": lambda a, b: nl.expectation(a, nl.Logits(b)),
    "plain arrays": lambda a, b: nl.softmax(a, axis=0) * nl.log_softmax(b) + nl.logsumexp(a[0]),
    "binary labels": lambda a, b: nl.binary_cross_entropy(
        nl.Labels(Y - 1 > 0, smoothing=0.1), nl.Logits((a * b)[:, 0]), pos_weight=3
    ),
    "drop-in": lambda a, b: natloss.torch.cross_entropy(a * b, Y, WEIGHT, label_smoothing=0.1),
    "soft drop-in": lambda a, b: natloss.torch.cross_entropy(a, b, WEIGHT, label_smoothing=0.1),
    "binary drop-in": natloss.torch.BCEWithLogitsLoss(WEIGHT, pos_weight=WEIGHT),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_calls(name):
    check(OTHERS[name], random(3, 5), random(3, 5, seed=1))


TRANSFORMS = {
    "hessian": hessian,
    "forward twice": lambda f: jacfwd(jacfwd(f)),
    "reverse twice": lambda f: jacrev(jacrev(f)),
    "reverse of forward": lambda f: jacrev(jacfwd(f)),
    "third": lambda f: jacrev(jacrev(jacrev(f))),
    "penalty": lambda f: grad(lambda h: grad(f)(h).square().sum()),
    "mapped": lambda f: lambda h: vmap(hessian(f))(torch.stack([h, -h])),
    "vectorised": lambda f: lambda h: torch.autograd.functional.hessian(f, h, vectorize=True),
    "product": lambda f: lambda h: torch.autograd.functional.hvp(f, h, h),
    "forward of a pullback": lambda f: (
        lambda h: jvp(torch.func.vjp(f, h)[1], (h.sum(),), (h.mean(),))
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("loss", [from_logits, fused])
def test_transforms_agree_with_torch(loss, name):
    _, h, w, y = (tensor.detach() for tensor in data(4))
    found, expected = (TRANSFORMS[name](lambda h, f=f: f(h, w, y))(h) for f in (loss, plain))
    assert_close(found, expected)


@pytest.mark.also_on_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_penalty_through_the_drop_in(dtype, tensor_backend):
    def penalty(loss, dtype):
        z = random(3, 1500).detach().to(torch.bfloat16).to(dtype).requires_grad_()
        (first,) = torch.autograd.grad(loss(z, Y), z, create_graph=True)
        return torch.autograd.grad(first.square().sum(), z)[0].double()

    expected = penalty(functional.cross_entropy, torch.float64)
    allowed = max(1e-5, 4 * torch.finfo(dtype).eps) * expected.abs().max()
    assert_close(penalty(natloss.torch.cross_entropy, dtype), expected, 0, allowed)


def test_a_confident_row_keeps_its_tiny_curvature():
    z, curvature = torch.tensor([30.0, 0.0]), math.exp(-30)
    for transform in (hessian, TRANSFORMS["reverse twice"]):
        found = transform(lambda z: nl.cross_entropy(0, nl.Logits(z)))(z)
        assert_close(found, torch.tensor([[1.0, -1], [-1, 1]]) * curvature, 1e-5, 0)


@pytest.mark.parametrize("name", REDUCIBLE | BINARY)
def test_values_and_gradients_stay_the_kernels(name):
    """Near-equal rows, whose KL the plain formula loses."""
    a = random(3, 5, dtype=torch.float32).detach()
    b = a + 1e-3 * a.flip(1)

    def total(b):
        return sum(part.sum() for part in as_tuple(EVERY[name](nl.Logits(a), nl.Logits(b), Y)))

    assert torch.equal(jvp(total, (b,), (a,))[0], total(b))
    z = b.clone().requires_grad_()
    exact = torch.autograd.grad(total(z), z)[0]
    assert torch.equal(torch.autograd.grad(total(z), z, create_graph=True)[0], exact)


@pytest.mark.parametrize("mask", [-INF, torch.finfo(torch.float64).min])
@pytest.mark.parametrize("name", REDUCIBLE)
def test_masked_classes_and_uncounted_rows_change_nothing(name, mask):
    def total(z, y, weight):
        p, q = nl.Logits(z, temperature=2.0), nl.Logits(z)
        return 3 * sum(as_tuple(EVERY[name](p, q, y, sample_weight=weight, reduction="mean")))

    z = random(3, 5).detach()
    padded = functional.pad(functional.pad(z, (0, 1), value=mask), (0, 0, 0, 1), value=math.nan)
    expected = functional.pad(hessian(total)(z, Y, None), (0, 1) * 4)
    for transform in (hessian, TRANSFORMS["reverse twice"]):
        found = transform(lambda z: total(z, [0, 4, 2, 0], [1, 1, 1, 0]))(padded)
        assert_close(found, expected)


@pytest.mark.parametrize("name", EVERY)
def test_forward_mode_agrees_with_the_gradient_at_a_probability_of_zero(name):
    def total(p, q):
        return sum(part.sum() for part in as_tuple(EVERY[name](p, q, [0, 0])))

    p, q = leaf([[0.6, 0, 0.4], [0.2, 0.3, 0.5]]), leaf([[0.2, 0.3, 0.5], [0.1, 0.8, 0.1]])
    assert_close(jacfwd(total, (0, 1))(p, q), jacrev(total, (0, 1))(p, q))


def test_surprisal_has_derivatives_at_a_probability_of_one():
    one = torch.tensor(1.0)
    assert jacfwd(nl.surprisal)(one) == -1 and hessian(nl.surprisal)(one) == 1


@pytest.mark.parametrize("padding", [math.nan, -INF])
def test_an_unused_row_may_hold_anything(padding):
    def penalty(h):
        w = random(5, 2)
        (first,) = torch.autograd.grad(nl.entropy(nl.Linear(h, w))[0], w, create_graph=True)
        return torch.autograd.grad(first.square().sum(), w)

    h = leaf([[1, 0], [padding, padding]])
    assert_close(penalty(h), penalty(h[:1]))


def test_an_infinite_loss_stays_infinite_in_forward_mode():
    z = torch.tensor([0.0, -INF])
    assert jvp(lambda z: nl.cross_entropy(1, nl.Logits(z)), (z,), (torch.ones(2),))[0] == INF


def test_no_grad_does_not_stop_forward_mode():
    def entropy(z):
        with torch.no_grad():
            q = nl.Logits(z)
        return nl.entropy(q) + z.sum()

    z = random(4).detach()
    expected = grad(lambda z: nl.entropy(nl.Logits(z)))(z) + 1
    assert_close(jacfwd(entropy)(z), expected)
    assert_close(jacfwd(lambda z: torch.func.grad_and_value(entropy)(z)[1])(z), expected)
    assert_close(grad(entropy)(z), torch.ones_like(z))


def test_a_tangent_of_the_upstream_gradient():
    z = random(3, 5)
    loss = natloss.torch.cross_entropy(z, Y)
    with forward_ad.dual_level():
        upstream = forward_ad.make_dual(loss.new_tensor(1), loss.new_tensor(2))
        found, tangent = forward_ad.unpack_dual(torch.autograd.grad(loss, z, upstream)[0])
    assert found.any() and torch.allclose(tangent, 2 * found, 1e-12, 0)


def test_an_option_with_a_tangent_is_refused():
    z = random(3).detach()
    with pytest.raises(ValueError, match="temperature requires a gradient"):
        jvp(lambda t: nl.entropy(nl.Logits(z, temperature=t)), (z[0].abs(),), (z[0],))


def test_autocast_does_not_round_a_head_s_second_derivative():
    _, h, w, y = data(dtype=torch.float32)
    (first,) = torch.autograd.grad(fused(h, w, y), h, create_graph=True)
    expected = torch.autograd.grad(first.square().sum(), w, retain_graph=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(torch.autograd.grad(first.square().sum(), w), expected, 0, 0)


def test_a_teacher_from_inference_mode():
    z = random(3, 5)
    with torch.inference_mode():
        teacher = nl.Logits(z * 2)
    (first,) = torch.autograd.grad(
        nl.kl_divergence(teacher, nl.Logits(z)).sum(), z, None, True, True
    )
    expected = torch.autograd.grad(z.softmax(1)[0, 0], z)
    assert_close(torch.autograd.grad(first[0, 0], z), expected)


@pytest.mark.parametrize("name", ["hessian", "penalty"])
def test_compiled(name):
    _, h, w, y = (tensor.detach() for tensor in data(4))
    found, expected = (TRANSFORMS[name](lambda h, f=f: f(h, w, y)) for f in (from_logits, plain))
    assert_close(torch.compile(found, backend="aot_eager")(h), expected(h))


def test_an_exported_program_is_never_silently_flat():
    class Model(torch.nn.Module):
        def forward(self, z):
            return nl.entropy(nl.Logits(z))

    z = random(5).detach()
    program = torch.export.export(Model(), (z,)).module()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="exported"):
        program(forward_ad.make_dual(z, z))
    with pytest.raises(NotImplementedError, match="exported"):
        jvp(program, (z,), (z,))
    assert_close(torch.autograd.functional.hessian(program, z), hessian(Model())(z))
