"""Memory aware synapses (Aljundi et al., 2018)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.checks import PyTree
from natgrad.continual.learner import EXCLUDED
from natgrad.continual.strategies.base import CurrentTask, RunState
from natgrad.continual.strategies.quadratic import Quadratic
from natgrad.model import Batch, Model
from natgrad.operators import Diagonal, Operator

_GRADIENT_ENTRIES = 2**23  # held at once, over all the examples of a chunk
_MAX_CHUNK = 64


class MemoryAwareSynapses(Quadratic):
    """F = the mean over examples of |∂‖f(x)‖² / ∂θ|, for the outputs f, or an exact head's features."""

    strength = 0.01

    def importance(self, state: RunState, task: CurrentTask, limit: int | None) -> Operator:
        size = sum(leaf.size for leaf in jax.tree.leaves(state.params))
        chunk = int(np.clip(_GRADIENT_ENTRIES // size, 1, _MAX_CHUNK))
        total, count = jax.tree.map(np.zeros_like, state.params), 0
        for batch in self.batches(state, task, limit):
            x, rows = np.asarray(batch.inputs), int(np.sum(batch.weights))
            for start in range(0, rows, chunk):
                own = np.arange(start, start + chunk)
                total = self._add_sensitivities(total, state.params, x[own % rows], own < rows, batch.context)
            count += rows
        return Diagonal.of(jax.tree.map(lambda leaf: np.asarray(leaf) / count, total), count=count)

    @functools.cached_property
    def _add_sensitivities(self) -> Callable[..., PyTree]:
        model = self.learner.model if self.method.head == "linear" else self.learner.feature_model
        return jax.jit(functools.partial(_add_sensitivities, model))


def _add_sensitivities(
    model: Model, total: PyTree, params: PyTree, x: Any, counts: Any, context: Any
) -> PyTree:
    def squared_norm(params: PyTree, x: jax.Array) -> jax.Array:
        outputs = model.outputs(params, Batch(x[None], context=context))
        return jnp.sum(jnp.where(outputs == EXCLUDED, 0, outputs) ** 2)

    grads = jax.vmap(jax.grad(squared_norm), (None, 0))(params, x)
    return jax.tree.map(lambda sum_, g: sum_ + jnp.tensordot(counts.astype(g.dtype), abs(g), 1), total, grads)
