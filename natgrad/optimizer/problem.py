"""What one update of `natural_gradient` works on: the objective at the current parameters, on one batch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad import ewc
from natgrad.checks import PyTree
from natgrad.estimation.in_step import BatchFisher
from natgrad.estimation.jacobian import Jacobian
from natgrad.model import Objective
from natgrad.operators.space import Leaves, Space, inner, ravel, working_dtype
from natgrad.optimizer import arguments
from natgrad.optimizer.arguments import Hyperparameters
from natgrad.sharding import mesh_of

Solve = Callable[[Leaves], Leaves]

_SMALL_LEAF = 4096  # on a CPU, joining larger leaves takes ten times longer than summing them
_MASKED_OUTPUT = 1e4  # an output of this size rules out a class


class Inputs(NamedTuple):
    """The arguments of one update, checked."""

    model: Objective
    grads: PyTree
    params: PyTree
    data: Any
    penalty: ewc.Penalty | None = None
    given: Hyperparameters = Hyperparameters()  # at this step


class Problem:
    """The loss, plus the penalty, plus weight_decay/2·|θ|², as a function of the leaves that are not frozen.

    Attributes:
        fisher: The loss's Fisher F on the batch.
        hessian: The penalty's curvature P, or None.
        frozen: For each leaf, whether `grads` is zero throughout it.
        grads: The user's gradient, as leaves in the working precision.
        gradient: That of the whole objective.
        unitless: Whether the outputs are logits or the like, so that a change of 1 is large in itself.
    """

    def __init__(self, inputs: Inputs, max_factor_size: int) -> None:
        model, grads, params, data, penalty, self.given = inputs
        self.model, self.params, self.data, weight_decay = model, params, data, self.given.weight_decay
        self.space, self.dtype, self.mesh = Space.of(params), working_dtype(params), mesh_of((params, data))
        self.fisher = BatchFisher(model, params, data, max_factor_size)
        self.unitless = all(part.model.likelihood.output_units != "targets" for part in self.fisher.parts)
        self.hessian = None if penalty is None else ewc.curvature(penalty)
        self.fingerprint = arguments.fingerprint(penalty)
        self.weight_decay = jnp.asarray(0 if weight_decay is None else weight_decay, self.dtype)

        self.grads = self.flatten(grads)
        self.frozen = arguments.frozen_leaves(self.grads)
        self.gradient = arguments.with_penalty_gradient(self.grads, penalty, params, self.frozen)
        if weight_decay is not None:
            decay = self.restricted([self.weight_decay * x for x in self.flatten(params)])
            self.gradient = summed([self.gradient, decay])

    @functools.cached_property
    def has_gradient(self) -> Array:
        """Padding has one only as the last micro-batch of several."""
        return self.fisher.has_weight | ~jnp.stack(self.frozen).all()

    @functools.cached_property
    def usable(self) -> Array:
        """Whether there is a step to take."""
        return jnp.isfinite(self.norm(self.gradient)) & self.fisher.valid & self.has_gradient

    @functools.cached_property
    def free(self) -> Array:
        """A flat vector that has 0 for each frozen parameter, and otherwise 1."""
        leaf_of = np.repeat(
            np.arange(len(self.frozen), dtype=np.int32), list(map(math.prod, self.space.shapes))
        )
        return (~jnp.stack(self.frozen)).astype(self.dtype)[leaf_of]

    @functools.cached_property
    def jacobians(self) -> list[Jacobian]:
        """One for each part of the loss."""
        return [Jacobian(part, part.batch) for part in self.fisher.parts]

    @functools.cached_property
    def spreads(self) -> list[Array]:
        """For each part, the standard deviation of its outputs between the batch's terms."""
        return [_spread(j.outputs.astype(self.dtype), j.batch.weights) for j in self.jacobians]

    def flatten(self, tree: PyTree) -> Leaves:
        return arguments.as_leaves(tree, self.params)

    def restricted(self, v: Leaves) -> Leaves:
        """`v` with zeros in the frozen leaves."""
        return arguments.zero_frozen(v, self.frozen)

    def penalty_product(self, v: Leaves) -> Leaves:
        """P·v."""
        if self.hessian is None:
            return [jnp.zeros_like(x) for x in v]
        return self.flatten(self.hessian.matvec(self.space.unflatten(v)))

    def products(self, rows: Sequence[Leaves], cols: Sequence[Leaves]) -> Array:
        """The matrix of inner products."""
        order = [id(v) for v in (*rows, *cols)]

        def product(*pair: Leaves) -> Array:
            first, second = sorted(pair, key=lambda v: order.index(id(v)))  # a·b and b·a compile as one
            return inner(self._packed(first), self._packed(second))

        return jnp.array([[product(a, b) for b in cols] for a in rows])

    def norm(self, v: Leaves) -> Array:
        return jnp.sqrt(self.products([v], [v])[0, 0])

    def _packed(self, leaves: Leaves) -> Leaves:
        """The entries in few arrays, since a sum for each leaf takes long to compile.

        Sharded leaves stay apart: joining them would gather them.
        """
        limit = 0 if mesh_of(self.params) else _SMALL_LEAF if jax.default_backend() == "cpu" else math.inf
        small = [x for x in leaves if x.size < limit]
        return [x for x in leaves if x.size >= limit] + ([ravel(small)] if small else [])


def summed(vectors: Sequence[Leaves]) -> Leaves:
    return [sum(others, first) for first, *others in zip(*vectors, strict=True)]


def _spread(outputs: Array, weights: Array | None) -> Array:
    """Padding and masked outputs do not count."""
    counts = jnp.abs(outputs) < _MASKED_OUTPUT
    if weights is not None:
        counts &= jnp.expand_dims(weights != 0, range(weights.ndim, outputs.ndim))
    width = outputs.shape[-1] if outputs.ndim > 1 else 1
    counts, outputs = (
        x.reshape(-1, width).astype(outputs.dtype) for x in (counts, jnp.where(counts, outputs, 0))
    )
    ones = jnp.ones(len(counts), outputs.dtype)  # products compile and run faster than sums
    n = jnp.matmul(ones, counts, precision="highest")
    means = jnp.matmul(ones, outputs, precision="highest") / jnp.maximum(n, 1)
    return jnp.sqrt((counts * (outputs - means[None]) ** 2).sum() / jnp.maximum(n.sum(), 1))
