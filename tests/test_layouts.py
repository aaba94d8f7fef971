"""Rule 6: any strides give the same bits, with no whole copy, no write and no stray read."""

import ctypes
import mmap
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import assert_close, assert_same_bits, bfloat16

import natloss as nl
from natloss._kernels.cpu import column_powers, narrow_product, sparse


def padded(array):
    wider = np.full((*(size + 1 for size in array.shape),), np.nan, array.dtype)
    view = wider[tuple(slice(size) for size in array.shape)]
    view[...] = array
    return view


def unaligned(array):
    view = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


# Each returns the same values in another layout, and the axis that the classes are then on.
LAYOUTS = {
    "fortran": lambda z: (np.asfortranarray(z), -1),
    "classes first": lambda z: (np.moveaxis(z, -1, 0).copy(), 0),
    "classes in the middle": lambda z: (np.moveaxis(z, -1, 1).copy(), 1),
    "every second class": lambda z: (np.repeat(z, 2, axis=-1)[..., ::2], -1),
    "reversed": lambda z: (np.flip(np.flip(z).copy()), -1),
    "rows reversed": lambda z: (z[::-1, ::-1].copy()[::-1, ::-1], -1),
    "padded": lambda z: (padded(z), -1),
    "unaligned": lambda z: (unaligned(z), -1),
}


def results(y, p, q, axis, **options):
    p, q = nl.Logits(p, axis=axis), nl.Logits(q, axis=axis, **options)
    loss, gradient = nl.cross_entropy_and_grad(y, q)
    assert gradient.shape == q.shape
    return loss, np.moveaxis(gradient, axis, -1).astype(np.float64), nl.kl_divergence(p, q)


@pytest.mark.parametrize(
    "shape", [(3, 5, 7), (2, 40_000, 10), (9000, 3, 11), (3, 301, 507), (1, 2, 2**18 + 9)]
)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(np.float32, {}), (np.float64, {"temperature": 2.0, "softcap": 3.0}), (bfloat16, {})],
)
def test_every_layout_gives_the_bits_of_a_copy(dtype, options, shape):
    rng = np.random.default_rng(0)
    p, q = rng.standard_normal((2, *shape), np.float32).astype(dtype)
    y = rng.integers(shape[-1], size=shape[:-1])
    expected = results(y, p, q, -1, **options)
    for name, arrange in LAYOUTS.items():
        (p_moved, axis), (q_moved, _) = arrange(p), arrange(q)
        p_moved.flags.writeable = q_moved.flags.writeable = False
        found = results(np.asfortranarray(y), p_moved, q_moved, axis, **options)
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_array_equal(a, b, name)
        np.testing.assert_array_equal(np.moveaxis(q_moved, axis, -1), q, name)


@pytest.mark.parametrize(("rows", "classes"), [(70_001, 13), (2003, 300), (9, 2**18 + 70)])
def test_many_blocks_agree_with_the_plain_formula(rows, classes):
    rng = np.random.default_rng(0)
    z, y = rng.standard_normal((rows, classes)), rng.integers(classes, size=rows)
    class_weight = rng.random(classes)
    log_q = z - np.log(np.exp(z).sum(axis=1, keepdims=True))
    p = 0.5 * (y[:, None] == np.arange(classes)) + 0.5 / classes
    share = p @ class_weight
    loss, gradient = nl.cross_entropy_and_grad(
        nl.Labels(y, smoothing=0.5), nl.Logits(z), class_weight=class_weight, reduction="mean"
    )
    assert_close(loss, -(p * class_weight * log_q).sum() / share.sum())
    pull = p * class_weight
    assert_close(gradient * share.sum() + pull, share[:, None] * np.exp(log_q), 1e-6)
    assert_close(nl.log_softmax(z), log_q)
    assert_same_bits(nl.summarize(y, nl.Logits(z)).top_class, z.argmax(axis=1))


def test_long_one_hot_rows():
    z, y = np.random.default_rng(0).standard_normal((2, 2**18 + 9)), [5, 2**18 + 3]
    rows = nl.one_hot(y, z.shape[1])
    assert_same_bits(nl.pmf(nl.Probs(rows), nl.Logits(z)), nl.pmf(y, nl.Logits(z)))
    rows[1, 0] = 1
    with pytest.raises(ValueError, match="row 1 of y is not one-hot"):
        nl.pmf(nl.Probs(rows), nl.Logits(z))


def test_batch_axes_broadcast():
    rng = np.random.default_rng(0)
    p, q = nl.softmax(rng.standard_normal((4, 1, 5))), rng.standard_normal((3, 5))
    table = [[nl.kl_divergence(a[0], nl.Logits(b)) for b in q] for a in p]
    assert_same_bits(nl.kl_divergence(p, nl.Logits(q)), np.array(table))
    assert_same_bits(
        nl.kl_divergence(nl.Probs(p[0, 0]), nl.Logits(q.T, axis=0)), np.array(table[0])
    )


def test_a_bare_array_takes_its_partners_axis():
    p, q = nl.softmax(np.random.default_rng(0).standard_normal((2, 3, 3, 3)), axis=2)
    expected = nl.cross_entropy(nl.Probs(p, axis=1), nl.Probs(q, axis=-2))
    assert_close(expected, -(p * np.log(q)).sum(axis=1))
    assert_same_bits(nl.cross_entropy(p, nl.Probs(q, axis=1)), expected)
    assert_same_bits(nl.cross_entropy(nl.Probs(p, axis=1), q), expected)


@pytest.mark.parametrize("wrap", [nl.Logits, nl.Counts])
def test_one_q_for_many_labels_gives_what_a_copy_for_each_would(wrap):
    rng = np.random.default_rng(0)
    q, weight = rng.random(300, np.float32), rng.random(300)
    y = nl.Labels(rng.integers(-1, 300, size=2000), ignore=-1)
    copies = wrap(np.tile(q, (2000, 1)))
    for measure in (nl.log_likelihood, nl.cross_entropy, nl.pmf):
        if wrap is nl.Counts:
            assert_same_bits(measure(y, wrap(q)), measure(y, copies))
        else:  # the table is measured against the top logit, and each copy against its label's
            np.testing.assert_array_max_ulp(measure(y, wrap(q)), measure(y, copies), 4)
    means = (
        nl.cross_entropy(y, x, class_weight=weight, reduction="mean") for x in (wrap(q), copies)
    )
    assert_same_bits(*means)
    with pytest.raises(ValueError, match="label 300 in row 1999"):
        nl.pmf([0] * 1999 + [300], wrap(q))
    with pytest.raises(ValueError, match="q sums to"):
        nl.pmf(y, q)


def test_a_memory_mapped_file(tmp_path):
    z = np.random.default_rng(0).standard_normal((50, 60))
    np.save(tmp_path / "z.npy", z)
    assert_same_bits(nl.softmax(np.load(tmp_path / "z.npy", mmap_mode="r")), nl.softmax(z))


@pytest.mark.parametrize(
    "case",
    [
        lambda z, y: nl.cross_entropy(
            y, nl.Logits(z, softcap=9.0), sample_weight=y > 0, reduction="mean"
        ),
        lambda z, y: nl.kl_divergence(nl.Logits(z[:, 1:]), nl.Counts(z[:, :-1]), reduction="sum"),
        lambda z, y: nl.entropy(nl.Logits(z.reshape(-1, 8, 4), axis=1), reduction="sum"),
        lambda z, y: nl.entropy(nl.Logits(z.reshape(-1))),
        lambda z, y: nl.binary_cross_entropy(y, nl.Logits(z[:, 0]), pos_weight=2, reduction="sum"),
        lambda z, y: nl.perplexity(nl.Labels(y, classes=[1, 0]), [0.5, 0.5]),
    ],
)
def test_extra_memory_is_a_few_megabytes_for_each_thread(case, two_threads):
    z, y = np.ones((8_000_000, 4), np.float16), np.ones(8_000_000, np.int32)
    case(z, y)  # compile first
    tracemalloc.start()
    with ThreadPoolExecutor(1) as fresh:  # a thread with no scratch space yet
        fresh.submit(case, z, y).result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 6 * 2**20


def against_a_wall(array, side):
    """A copy with an unreadable page right before or after it."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    space = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for wall in (0, page + size):
        address = ctypes.c_void_p(space.ctypes.data + wall)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page if side == "start" else page + size - array.nbytes
    copy = space[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nothing_outside_an_array_is_read(dtype, side):
    rng = np.random.default_rng(0)
    for rows, classes in [(1, 1), (5, 3), (33, 17), (3, 96), (17, 101), (5, 301), (1, 2**18 + 1)]:
        plain = (
            rng.random((rows, classes)).astype(dtype),
            rng.integers(classes, size=rows),
            rng.random(rows),
            rng.random(classes).astype(dtype),
        )

        def everything(z, y, weight, class_weight):
            options = {"sample_weight": weight, "class_weight": class_weight}
            return [
                *nl.cross_entropy_and_grad(y, nl.Logits(z), **options),
                nl.cross_entropy(nl.Counts(z), nl.Logits(z), **options),
                nl.softmax(z, axis=0),
                nl.binary_cross_entropy(z, z, pos_weight=z),
            ]

        found = everything(*(against_a_wall(array, side) for array in plain))
        for a, b in zip(found, everything(*plain), strict=True):
            assert_same_bits(a, b)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_nothing_outside_a_gradient_is_written(dtype, side, monkeypatch):
    import torch  # noqa: PLC0415 - slow to import

    def gradients(scores):
        z = torch.tensor(scores, requires_grad=True)
        results = nl.surprisal(nl.Logits(z)), nl.entropy(nl.Logits(z))
        return [torch.autograd.grad(result.sum(), z)[0].numpy() for result in results]

    def walled(array, dtype):
        return against_a_wall(np.empty_like(array, dtype), side)

    rng = np.random.default_rng(0)
    batches = [rng.random(shape).astype(dtype) for shape in [(1, 1), (33, 17), (17, 101)]]
    expected = list(map(gradients, batches))
    monkeypatch.setattr("natloss._kernels.cpu.backend.empty_like", walled)
    for scores, plain in zip(batches, expected, strict=True):
        assert_same_bits(gradients(scores), plain)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("width", [3, 13, 23])
def test_products_and_column_sums_stay_inside_their_arrays(width, side):
    def walled(array, dtype=np.float32):
        return against_a_wall(np.asarray(array, dtype), side)

    rng = np.random.default_rng(0)
    a, b = rng.integers(1, 5, (11, 11)), rng.integers(1, 5, (11, width))
    indices = (walled(part, np.int32) for part in (np.arange(121) % 11, np.arange(0, 122, 11)))
    rows, out = sparse.SparseRows(walled(a.ravel()), *indices, 11), walled(0 * b)
    narrow_product.add_product(walled(a), walled(b), out)
    narrow_product.add_product(walled(a).T, walled(b), out)
    sparse.add_product(rows, walled(b), out)
    sparse.add_transposed_product(rows, walled(b), out)
    np.testing.assert_array_equal(out, 2 * (a + a.T) @ b)

    weight, origin, sums = (walled(part, np.float64) for part in (a[0], b[0], 0 * b[:2]))
    column_powers.add_powers(walled(b), weight, origin, sums)
    np.testing.assert_array_equal(sums, [a[0] @ (b - b[0]) ** power for power in (1, 2)])
