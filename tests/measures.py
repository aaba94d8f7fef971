"""Every measure as a function of two distributions and labels, for tests that run over them all."""

import natloss as nl


def _summary(p, q, y):
    return tuple(
        getattr(nl.summarize(y, q), field) for field in ("log_prob", "entropy", "logsumexp")
    )


#: Each takes a sample weight, a reduction and a base too.
REDUCIBLE = {
    "cross_entropy": lambda p, q, y, **options: nl.cross_entropy(p, q, **options),
    "cross_entropy of labels": lambda p, q, y, **options: nl.cross_entropy(y, q, **options),
    "entropy": lambda p, q, y, **options: nl.entropy(q, **options),
    "kl_divergence": lambda p, q, y, **options: nl.kl_divergence(p, q, **options),
    "js_divergence": lambda p, q, y, **options: nl.js_divergence(p, q, beta=0.3, **options),
    "decompose": lambda p, q, y, **options: tuple(nl.decompose(p, q, **options)),
    "log_likelihood": lambda p, q, y, **options: nl.log_likelihood(y, q, **options),
}
BY_ROW = REDUCIBLE | {
    "pmf": lambda p, q, y: nl.pmf(y, q),
    "summarize": _summary,
    "perplexity": lambda p, q, y: nl.perplexity(y, q),
    "expectation": lambda p, q, y: nl.expectation(list(range(q.shape[-1])), q),
}
BINARY = {
    "binary_cross_entropy": lambda p, q, y, **options: nl.binary_cross_entropy(p, q, **options),
    "binary_entropy": lambda p, q, y, **options: nl.binary_entropy(q, **options),
    "binary_kl_divergence": lambda p, q, y, **options: nl.binary_kl_divergence(p, q, **options),
}
EVERY = BY_ROW | BINARY | {"surprisal": lambda p, q, y: nl.surprisal(q)}


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)
