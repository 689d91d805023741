"""Models put together at random from the supported pieces agree with brute force.

A piece maps activations [B, STEPS, WIDTH] to the same shape, so any order of them is a model.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad
from natgrad import likelihoods
from tests import oracle
from tests.builders import STEPS, WORDS, dense, layer, plain

WIDTH = 4


def projection(rng):
    kernel, output = ("".join(rng.permutation(list(axes))) for axes in ("hijk", "btjk"))

    def apply(w, x):
        y = jnp.einsum(f"bthi,{kernel}->{output}", x.reshape(-1, STEPS, 2, 2), w)
        return y.transpose([output.index(axis) for axis in "btjk"]).reshape(x.shape)

    return apply, (2, 2, 2, 2)


def convolution(rng):
    size, stride, dilation, spread = (int(n) for n in rng.integers(1, 3, 4))
    groups, kernel = int(rng.choice([1, 2, 4])), "".join(rng.permutation(list("WIO")))
    padding = (STEPS - 1) * (stride - spread) + (size - 1) * dilation  # keeps the length; may be negative
    left = int(rng.integers(0, 2))

    def apply(p, x):
        options = (
            (stride,),
            [(left, padding - left)],
            (spread,),
            (dilation,),
            ("NWC", kernel, "NWC"),
            groups,
        )
        return jax.lax.conv_general_dilated(x, p["w"][::-1], *options) + p["b"]

    sizes = {"W": size, "I": WIDTH // groups, "O": WIDTH}
    return apply, {"w": tuple(sizes[axis] for axis in kernel), "b": (WIDTH,)}


def recurrence(rng):
    reverse = bool(rng.integers(2))

    def apply(p, x):
        def step(h, x_t):
            return (jnp.tanh(dense(p, h) + x_t),) * 2

        return jax.lax.scan(step, x[:, 0], x.swapaxes(0, 1), reverse=reverse)[1].swapaxes(0, 1)

    return apply, layer(WIDTH, WIDTH)


def attention(rng):
    def apply(p, x):
        return jax.nn.softmax(jnp.einsum("bsi,ij,btj->bst", x, p["score"], x)) @ dense(p["value"], x)

    return apply, {"score": (WIDTH, WIDTH), "value": layer(WIDTH, WIDTH)}


def adapter(rng):
    return (lambda p, x: x + x @ p["down"] @ p["up"].T), {"down": (WIDTH, 2), "up": (WIDTH, 2)}


def gain(rng):
    return (lambda p, x: x * p["gain"]), {"gain": (WIDTH,)}


def cut(rng):
    """A weight that is a random slice of one of two, or of their stack."""
    rows, cols = (slice(*((0, WIDTH), (2, 6), (6, None, -2))[i]) for i in rng.integers(3, size=2))
    index, scale, stack = int(rng.integers(2)), rng.uniform(0.5, 2, WIDTH), rng.integers(2)

    def apply(p, x):
        w = jnp.stack(jnp.split(p["w"], 2))[index] if stack else p["w"][7 * index :]
        return x @ (w[:7][rows, cols] * scale) + p["table"][1 : STEPS + 1]

    return apply, {"w": (14, 7), "table": (STEPS + 2, WIDTH)}


def reference(rng):
    def apply(p, x):
        total = jax.new_ref(x)
        total[...] += x @ p["w"]
        return total[...]

    return apply, {"w": (WIDTH, WIDTH)}


def stacked(apply, shapes):
    def scan(p, x):
        return jax.lax.scan(lambda h, one: (jnp.tanh(apply(one, h)), None), x, p)[0]

    return scan, jax.tree.map(lambda s: (2, *s), shapes, is_leaf=lambda s: isinstance(s, tuple))


PIECES = [projection, convolution, recurrence, attention, adapter, gain, cut]
WRAPPERS = [
    lambda apply, shapes: (jax.jit(apply), shapes),
    lambda apply, shapes: (jax.checkpoint(apply), shapes),
    lambda apply, shapes: (lambda p, x: apply(p, jnp.sin(apply(p, x))), shapes),
    lambda apply, shapes: (lambda p, x: jax.vmap(lambda row: apply(p, row[None])[0])(x), shapes),
    stacked,
]
LIKELIHOODS = [
    likelihoods.Categorical(),
    likelihoods.Bernoulli(),
    likelihoods.Poisson(),
    likelihoods.Gaussian(scale=0.7),
    likelihoods.HeteroscedasticGaussian(),
]


# Each moves rows about. The first three mix them, and the others put each row back.
MOVES = [
    lambda x: x - x.mean(0),
    lambda x: x + jnp.roll(x, 1, 0),
    lambda x: x.cumsum(0),
    lambda x: jnp.sin(x[::-1])[::-1],
    lambda x: jnp.sin(x[(order := x[:, 0, 0].argsort())])[order.argsort()],
]


def random_case(seed, extra=None):
    rng = np.random.default_rng(seed)
    pieces = []
    for index in (seed % len(PIECES), rng.integers(len(PIECES))):
        piece = PIECES[index](rng)
        for wrapper in rng.choice(len(WRAPPERS), rng.integers(3), replace=False):
            piece = WRAPPERS[wrapper](*piece)
        pieces.append(piece)
    if extra:
        pieces.insert(rng.integers(3), extra)
    tied = rng.integers(2)

    def apply(p, ids):
        x = p["table"][ids]
        for (function, _), own in zip(pieces, p["pieces"], strict=True):
            x = jnp.tanh(function(own, x))
        return (x @ p["table"].T)[..., :2] if tied else dense(p["head"], x)

    rows = rng.integers(2, 6)
    weights = rng.uniform(0.5, 2, (rows, STEPS)[: rng.integers(1, 3)])
    weights.flat[rng.integers(weights.size)] = 0
    shapes = {"table": (WORDS, WIDTH), "pieces": [own for _, own in pieces]}
    shapes |= {} if tied else {"head": layer(WIDTH, 2)}
    ids = jnp.asarray(rng.integers(WORDS, size=(rows, STEPS)))
    likelihood = LIKELIHOODS[seed % len(LIKELIHOODS)]
    return plain(apply, shapes, ids, likelihood, weights=jnp.asarray(weights), diagonal=("gain",))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(PIECES)))
def test_a_random_model_has_the_expected_plan_and_the_true_diagonal(seed):
    case = random_case(seed)
    F = natgrad.fisher(case.model, case.params, case.batch)
    exact = oracle.fisher(case.model, case.params, case.batch)
    oracle.assert_close(oracle.flatten(F.diagonal()), np.diag(exact))
    plan = natgrad.explain(case.model, case.params, case.batch)
    assert {key: entry.block for key, entry in plan.items()} == case.plan


@pytest.mark.slow
@pytest.mark.parametrize("seed", [12, 13])
def test_the_exact_structures_of_a_random_model_are_its_fisher(seed):
    case = random_case(seed)
    arguments = (case.model, case.params, case.batch)
    exact = oracle.fisher(*arguments)
    oracle.assert_close(natgrad.fisher(*arguments, structure="dense").to_dense(), exact)
    product = natgrad.fisher(*arguments, structure="implicit").matvec(case.params)
    oracle.assert_close(oracle.flatten(product), exact @ oracle.flatten(case.params))
    # EKFAC is the Fisher's diagonal in an orthonormal basis, so it keeps the trace.
    oracle.assert_close(natgrad.fisher(*arguments, structure="ekfac").trace(), np.trace(exact))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(MOVES)))
def test_a_random_model_is_refused_just_if_it_mixes_rows(seed):
    piece, shapes = (reference if seed % 2 else cut)(np.random.default_rng(seed))
    case = random_case(20 + seed, (lambda p, x: MOVES[seed](piece(p, x)), shapes))
    arguments = (case.model, case.params, case.batch._replace(weights=None))  # a zero may hide the mixing
    exact = oracle.fisher(*arguments)
    if seed >= 3:
        oracle.assert_close(oracle.flatten(natgrad.fisher(*arguments).diagonal()), np.diag(exact))
        return
    with pytest.raises(ValueError, match="coupled"):
        natgrad.fisher(*arguments)
    product = natgrad.fisher(*arguments, structure="implicit").matvec(case.params)
    oracle.assert_close(oracle.flatten(product), exact @ oracle.flatten(case.params))
