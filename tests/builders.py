"""A `Case` is a model, its data and its expected plan; the functions here build one from each library.

Parameters are drawn with numpy, in the current float type, because the libraries' initialisers take long
to compile and start biases and adapters at zero, which hides faults.
"""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from natgrad import Batch, Model, likelihoods
from natgrad.estimation.chunks import SLICE_BYTES
from tests.promotion import free_promotion

ROWS, STEPS, WORDS = 3, 3, 5


@dataclass(frozen=True)
class Case:
    model: Model
    params: Any
    batch: Batch
    diagonal: tuple[str, ...] = ()  # parts of the names of the leaves that get no Kronecker block
    unshared: bool = False  # an example meets each weight once, so K-FAC is exact for one example
    tolerance: float = 1e-6

    @property
    def names(self):
        """Each leaf's path, as in "Dense_0/kernel"."""
        paths = [path for path, _ in jax.tree.leaves_with_path(self.params)]
        return [jax.tree_util.keystr(p, simple=True, separator="/").removesuffix("/value") for p in paths]

    @property
    def plan(self):
        """The expected block of each leaf, keyed as `natgrad.explain` keys it."""
        keys = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(self.params)]
        blocks = ["diagonal" if any(d in name for d in self.diagonal) else "kronecker" for name in self.names]
        return dict(zip(keys, blocks, strict=True))


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape))


def tokens():
    """[ROWS, STEPS], with a word repeated within a row and a word that never occurs."""
    return jnp.asarray([[0, 2, 0], [3, 1, 2], [1, 1, 3]])


def draw(shapes, dtype=float):
    """Random parameters for a pytree of shapes: tuples, or anything that has a `.shape`."""
    rng, dtype = np.random.default_rng(1), jax.dtypes.canonicalize_dtype(dtype)
    return jax.tree.map(
        lambda s: jnp.asarray(rng.normal(0, 0.5, getattr(s, "shape", s)).astype(dtype)),
        shapes,
        is_leaf=lambda s: isinstance(s, tuple) and s != () and isinstance(s[0], int),
    )


@free_promotion()
def plain(apply, shapes, inputs, likelihood=None, *, weights=None, context=None, dtype=float, **expected):
    """A case with random parameters, and targets that lie in the likelihood's support."""
    likelihood, params = likelihood or likelihoods.Categorical(), draw(shapes, dtype)
    shape = jax.eval_shape(apply, params, inputs, *(() if context is None else (context,))).shape
    targets = np.random.default_rng(2).integers(2, size=shape[: len(shape) - likelihood.event_ndim])
    if not isinstance(likelihood, likelihoods.Categorical):
        targets = targets + (0.5 if isinstance(likelihood, likelihoods.Gamma) else 0.0)
    batch = Batch(inputs, jnp.asarray(targets), weights, context)
    return Case(Model(apply, likelihood), params, batch, **expected)


@free_promotion()
def linen(body, inputs, *args, **options):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return body(x)

    return plain(Net().apply, jax.eval_shape(Net().init, jax.random.key(0), inputs), inputs, *args, **options)


def from_nnx(build, forward, inputs, *args, **options):
    graph, shapes = nnx.split(nnx.eval_shape(lambda: nnx.Dict(build(nnx.Rngs(0)))))
    return plain(lambda p, x: forward(nnx.merge(graph, p), x), shapes, inputs, *args, **options)


def equinox(build, forward, inputs, *args, **options):
    net = eqx.filter_eval_shape(build, jax.random.key(0))
    shapes, static = eqx.partition(net, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def apply(params, x):
        return jax.vmap(lambda row: forward(eqx.combine(params, static), row))(x)

    return plain(apply, shapes, inputs, *args, **options)


def with_ballast(inputs, rows_in_a_slice):
    """`(inputs, zeros)`, whose rows are so large that a slice for the device has only so many."""
    return inputs, np.zeros((len(inputs), SLICE_BYTES // 8 // rows_in_a_slice - inputs[0].size))


def flat(x):
    return x.reshape(len(x), -1)


def layer(inputs, outputs):
    return {"w": (inputs, outputs), "b": (outputs,)}


def dense(p, x):
    return x @ p["w"] + p["b"]
