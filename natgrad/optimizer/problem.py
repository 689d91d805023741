"""What one update works on: the model at the current parameters, the batch, and the penalty."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad import ewc
from natgrad.checks import PyTree, is_float
from natgrad.estimation.in_step import BatchFisher
from natgrad.model import Objective, row_count
from natgrad.operators.space import Leaves, Space, ravel, working_dtype
from natgrad.sharding import mesh_of

LARGE_BATCH = 256  # terms
_MANY_PARAMETERS = 10_000


class Problem:
    """The objective is the loss, plus the penalty, plus weight_decay/2 · |θ|².

    Attributes:
        parts: The loss's parts, each with one likelihood.
        hessian: The penalty's curvature, or None.
        fingerprint: A number that changes when that curvature does.
        capped: Whether a change of the outputs can be large in itself. Those of a location family have units.
        large: Whether the model has many parameters.
        penalised: Whether there is a penalty that is not zero.
        terms: How many terms the batch has, such as rows times positions.
        bold: Whether the batch is large and not penalised. Only then do a raised momentum and a tilted
            damping pay: they amplify a small batch's noise, and under a penalty they forget more.
        cautious: Whether the model is large and capped, and the batch is not bold. Low damping then forgets.
        valid: Whether the batch's targets and weights are.
    """

    def __init__(
        self,
        model: Objective,
        params: PyTree,
        batch: Any,
        max_factor_size: int,
        penalty: Any = None,
        weight_decay: Any = 0.0,
    ) -> None:
        self.model, self.params, self.penalty = model, params, penalty
        self.space, self.dtype = Space.of(params), working_dtype(params)
        self.mesh = mesh_of((params, batch))
        self.weight_decay = jnp.asarray(weight_decay, self.dtype)
        self.fisher = BatchFisher(model, params, batch, max_factor_size, derived=False)
        self.parts, self.examples = self.fisher.parts, self.fisher.parts[0].examples
        self.valid = self.fisher.valid
        self.hessian, self.fingerprint = None, self._fingerprint()
        self.terms = max(max(row_count(p.batch), math.prod(p.outputs.shape[:-1])) for p in self.parts)
        self.capped = all(part.model.likelihood.output_units != "targets" for part in self.parts)
        self.large = self.space.size >= _MANY_PARAMETERS
        self.penalised = self.fingerprint != 0
        self.bold = ~self.penalised & (self.terms >= LARGE_BATCH)
        self.cautious = ~self.bold & (self.capped and self.large)
        if penalty is not None:
            self.hessian = ewc.curvature(penalty)

    def gradient(self, grads: PyTree) -> Leaves:
        """The gradient of the whole objective, given that of the loss."""
        pairs = zip(
            self.space.flatten(grads, "grads must be shaped like params."),
            self.space.flatten(self.params),
            strict=True,
        )
        gradient = [g + self.weight_decay * x for g, x in pairs]
        if self.penalty is not None:
            gradient = list(map(jnp.add, gradient, ewc.gradient(self.penalty, self.params)))
        floats = self.examples.of_floats(list)[1]
        return [
            g.astype(self.dtype) if i in floats else jnp.zeros(g.shape, self.dtype)
            for i, g in enumerate(gradient)
        ]

    def packed(self, leaves: Leaves) -> Leaves:
        """The entries in few arrays, for sums over all of them.

        A sum for each leaf takes long to compile. But joining sharded leaves would gather them, and a CPU
        takes ten times longer to join large ones than to sum them.
        """
        limit = 0 if mesh_of(self.params) else 4096 if jax.default_backend() == "cpu" else math.inf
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
