"""What one update works on: the model at the current parameters, the batch, and the penalty."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad import ewc
from natgrad.checks import PyTree, is_float
from natgrad.estimation.in_step import BatchFisher, TracedPart
from natgrad.model import Objective, row_count
from natgrad.operators.space import Leaves, Space, inner, ravel, working_dtype
from natgrad.optimizer.policy import POLICY
from natgrad.sharding import mesh_of

# By default a GPU rounds the operands of a float32 product to 11 bits, and a TPU to 8.
_PRODUCT_EPS = {"gpu": 2.0**-10, "tpu": 2.0**-7}
_SMALL_LEAF = 4096


class Problem:
    """The objective is the loss, plus the penalty, plus weight_decay/2 · |θ|².

    Attributes:
        parts: The loss's parts, each with one likelihood.
        hessian: The penalty's curvature, or None.
        fingerprint: A number that changes when that curvature does. It is 0 for a penalty of zero.
        penalised: Whether there is a penalty that is not zero.
        capped: Whether a change of the outputs can be large in itself. Those of a location family have units.
        large_classifier: Whether the model is capped and has many parameters. Its Fisher vanishes as it fits.
    """

    def __init__(
        self,
        model: Objective,
        params: PyTree,
        batch: Any,
        max_factor_size: int,
        penalty: Any = None,
        weight_decay: Any = None,
    ) -> None:
        self.params, self.penalty = params, penalty
        self.space, self.dtype = Space.of(params), working_dtype(params)
        self.mesh = mesh_of((params, batch))
        self._decays = weight_decay is not None
        self.weight_decay = jnp.asarray(weight_decay if self._decays else 0, self.dtype)
        self.fisher = BatchFisher(model, params, batch, max_factor_size, derived=False)
        self.parts = self.fisher.parts
        self.hessian = None if penalty is None else ewc.curvature(penalty)
        self.fingerprint = self._fingerprint()
        self.penalised = self.fingerprint != 0
        self.capped = all(part.model.likelihood.output_units != "targets" for part in self.parts)
        self.large_classifier = self.capped and self.space.size >= POLICY.many_parameters

    @property
    def least_damping(self) -> float:
        """The least damping of a factor, as a share of its mean eigenvalue.

        Where a factor is singular, as a softmax's always is, the gradient holds only rounding errors. Under
        less damping they outgrow the rest of the direction, and the step along it is rejected.
        """
        products = _PRODUCT_EPS.get(jax.default_backend(), 0.0) if self.dtype == jnp.float32 else 0.0
        own = POLICY.rounding_margin * float(jnp.finfo(self.dtype).eps)
        return max(own, products, *(part.examples.eps for part in self.parts))

    def has_large_batch(self) -> Array:
        """Whether some part has many terms, such as rows times positions, that are not padding."""

        def terms(part: TracedPart) -> Array:
            count, weights = (
                max(row_count(part.batch), math.prod(part.outputs.shape[:-1])),
                part.batch.weights,
            )
            return (
                jnp.float32(count) if weights is None else count * jnp.mean(weights != 0, dtype=jnp.float32)
            )

        return jnp.stack([terms(part) for part in self.parts]).max() >= POLICY.large_batch

    def flatten(self, grads: PyTree) -> Leaves:
        """A gradient's leaves in the working precision. Those of parameters that are not floats are zero."""
        leaves = self.space.flatten(grads, "grads must be shaped like params.")
        return [
            g.astype(self.dtype) if is_float(x) else jnp.zeros(g.shape, self.dtype)
            for g, x in zip(leaves, jax.tree.leaves(self.params), strict=True)
        ]

    def gradient(self, gradient: Leaves) -> Leaves:
        """The gradient of the whole objective, given the user's."""
        if self._decays:
            pairs = zip(gradient, self.flatten(self.params), strict=True)
            gradient = [g + self.weight_decay * x for g, x in pairs]
        if self.penalty is None:
            return gradient
        pull = self.flatten(self.space.unflatten(ewc.gradient(self.penalty, self.params)))
        return list(map(jnp.add, gradient, pull))

    def products(self, rows: Sequence[Leaves], cols: Sequence[Leaves]) -> Array:
        """The matrix of inner products."""
        vectors = [*rows, *cols]
        first = {id(v): i for i, v in reversed(list(enumerate(vectors)))}

        def product(a: Leaves, b: Leaves) -> Array:
            """In one order, so that a·b and b·a are compiled as one."""
            return inner(*(self.packed(vectors[i]) for i in sorted((first[id(a)], first[id(b)]))))

        return jnp.array([[product(a, b) for b in cols] for a in rows])

    def packed(self, leaves: Leaves) -> Leaves:
        """The entries in few arrays, for sums over all of them.

        A sum for each leaf takes long to compile. But joining sharded leaves would gather them, and a CPU
        takes ten times longer to join large ones than to sum them.
        """
        limit = 0 if mesh_of(self.params) else _SMALL_LEAF if jax.default_backend() == "cpu" else math.inf
        small = [x for x in leaves if x.size < limit]
        return [x for x in leaves if x.size >= limit] + ([ravel(small)] if small else [])

    def penalty_product(self, v: Leaves) -> Leaves:
        if self.hessian is None:
            return [jnp.zeros_like(x) for x in v]
        return [x.astype(self.dtype) for x in jax.tree.leaves(self.hessian.matvec(self.space.unflatten(v)))]

    def _fingerprint(self) -> Array:
        def digest(x: Array) -> Array:
            x = jnp.diagonal(x, axis1=1, axis2=2) if x.ndim == 3 and x.shape[1] == x.shape[2] else x
            return jnp.abs(x).ravel() @ jnp.linspace(1, 2, x.size, dtype=x.dtype)

        parts = (
            term.strength * digest(x)
            for term in (() if self.penalty is None else self.penalty.terms)
            for path, x in jax.tree.leaves_with_path(term.fisher)
            if is_float(x) and path[-1] != jax.tree_util.GetAttrKey("count")  # a large count hides the rest
        )
        return jnp.asarray(sum(parts), self.dtype)
