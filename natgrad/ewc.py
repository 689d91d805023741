"""Elastic weight consolidation: a quadratic penalty that holds parameters near those of earlier tasks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import PyTree, Scalar, require_choice, require_scalar
from natgrad.estimation.fisher import fisher
from natgrad.estimation.plan import MAX_FACTOR_SIZE
from natgrad.likelihoods import Gaussian
from natgrad.model import Batch, Data, Model, Objective, as_data, rebuilt
from natgrad.operators import Operator
from natgrad.operators.pytrees import pytree
from natgrad.operators.space import Leaves, grown

GROW = "If a head was added or widened, call penalty = penalty.grow(params) first."


class Penalty(ABC):
    """One `EWC` term or a sum of them. `a + b` keeps every term with its own anchor, and so grows."""

    @property
    @abstractmethod
    def terms(self) -> tuple["EWC", ...]:
        """The `EWC` terms."""

    @abstractmethod
    def grow(self, params: PyTree) -> "Penalty":
        """The same penalty for `params` with new or widened leaves, whose new entries it leaves free.

        Leaves are matched by path, and padded at the end of each axis.
        """

    def __call__(self, params: PyTree) -> Array:
        """The penalty, a scalar to add to a loss."""
        return jnp.asarray(sum(t.strength / 2 * t.fisher.quadratic(offset(t, params)) for t in self.terms))

    def __add__(self, other: "Penalty") -> "Penalty":
        if not isinstance(other, Penalty):
            return NotImplemented
        self.terms[0].fisher.space.require(other.terms[0].fisher.space, GROW)
        return PenaltySum(self.terms + other.terms)

    def __radd__(self, other: int) -> "Penalty":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # the start of sum()


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False)
class EWC(Penalty):
    """The penalty strength/2 · (θ − anchor)ᵀ·F·(θ − anchor).

    It is a pytree. Pass it to a compiled step as an argument, and that step serves every task and strength.

    Attributes:
        fisher: F, in any structure.
        anchor: The parameters to stay near. They are copied, in float32 at least.
        strength: λ.
    """

    fisher: Operator
    anchor: PyTree
    strength: Scalar = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.fisher, Operator):
            raise TypeError(
                f"EWC needs an operator from natgrad.fisher; got {type(self.fisher).__name__}. "
                "For a pytree of diagonal values, use natgrad.operators.Diagonal.of(values)."
            )
        require_scalar("strength", self.strength)
        space = self.fisher.space
        vars(self)["fisher"] = replace(self.fisher, is_sum=True)  # so that `consolidate` keeps the structure
        vars(self)["anchor"] = space.unflatten([jnp.array(leaf) for leaf in space.flatten(self.anchor)])
        vars(self)["strength"] = jnp.array(self.strength, self.fisher.count.dtype)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in self.__match_args__], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "EWC":
        penalty = object.__new__(cls)  # JAX unflattens placeholders too, which would fail the checks
        vars(penalty).update(zip(cls.__match_args__, children, strict=True))
        return penalty

    @classmethod
    def zero(
        cls,
        model: Objective,
        params: PyTree,
        batch: Data,
        *,
        structure: str = "diagonal",
        strength: Scalar = 1.0,
        max_factor_size: int = MAX_FACTOR_SIZE,
    ) -> "EWC":
        """The penalty for the first task: zero, with the pytree structure that `consolidate` keeps.

        Only the shapes of `batch` are read.
        """
        require_choice("structure", structure, ("dense", "diagonal", "kfac", "ekfac"))

        def stand_in(part: Model, batch: Batch) -> tuple[Model, Batch]:
            """Every likelihood gives the same structure, and this one needs no targets and only one pass."""
            return Model(part.apply, Gaussian(), part.has_aux), batch._replace(targets=None)

        def estimate(params: PyTree, data: Any) -> Operator:
            simple, rows = rebuilt(model, data, stand_in)
            options: Any = {"structure": structure, "max_factor_size": max_factor_size}
            return fisher(simple, params, rows, estimator="sampled", key=jax.random.key(0), **options)

        shapes = jax.eval_shape(estimate, params, as_data(model, batch))
        return cls(jax.tree.map(jnp.zeros_like, shapes), params, strength)

    @property
    def terms(self) -> tuple["EWC", ...]:
        return (self,)

    def consolidate(self, fisher: Operator, params: PyTree, *, decay: Scalar = 1.0) -> "EWC":
        """Online EWC: the penalty with Fisher decay·F + `fisher`, anchored at `params`, at the same size.

        Two Kronecker products do not add up to one, so each block becomes the product that has both
        partial traces of the sum.
        """
        require_scalar("decay", decay)
        self.fisher.space.require(fisher.space, GROW)
        return EWC(_merged(self.fisher, decay, fisher), params, self.strength)

    def grow(self, params: PyTree) -> "EWC":
        larger = self.fisher.grow(params)
        old, new = self.fisher.space, larger.space
        anchor = grown(old.flatten(self.anchor), old, new, self.fisher.count.dtype)
        anchor = [x.astype(leaf.dtype) for x, leaf in zip(anchor, new.flatten(params), strict=True)]
        return EWC(larger, new.unflatten(anchor), self.strength)


@pytree
class PenaltySum(Penalty):
    """The original form of EWC: one term and one anchor a task."""

    parts: tuple[EWC, ...]

    @property
    def terms(self) -> tuple[EWC, ...]:
        return self.parts

    def grow(self, params: PyTree) -> "PenaltySum":
        return PenaltySum(tuple(term.grow(params) for term in self.parts))

    def consolidate(self, *args: Any, **kwargs: Any) -> EWC:
        raise ValueError(
            "A sum of penalties has several anchors, so it cannot be consolidated. Add the next task with "
            "penalty + natgrad.EWC(...), or use consolidate from the first task on."
        )


@jax.jit
def _merged(old: Operator, decay: Scalar, new: Operator) -> Operator:
    return (decay * old).merge(new)


def require_penalty(penalty: Any) -> Penalty:
    if not isinstance(penalty, Penalty):
        raise TypeError(f"penalty= takes a natgrad.EWC, or a sum of them; got {type(penalty).__name__}.")
    return penalty


def offset(term: EWC, params: PyTree) -> PyTree:
    """θ − anchor, in float32 at least."""
    space = term.fisher.space
    return jax.tree.map(jnp.subtract, space.unflatten(space.flatten(params, GROW)), term.anchor)


def curvature(penalty: Penalty) -> Operator:
    """The penalty's Hessian, Σ λ·F."""
    first, *others = (term.strength * term.fisher for term in penalty.terms)
    return sum(others, first)


def gradient(penalty: Penalty, params: PyTree) -> Leaves:
    """The penalty's gradient, Σ λ·F·(θ − anchor), in float32 at least."""
    terms = [
        [t.strength * x for x in jax.tree.leaves(t.fisher.matvec(offset(t, params)))] for t in penalty.terms
    ]
    return [jnp.asarray(sum(leaves)) for leaves in zip(*terms, strict=True)]
