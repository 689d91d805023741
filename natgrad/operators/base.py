"""What every operator offers. A structure supplies the hooks, which work on flat lists of leaves."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from natgrad.checks import PyTree, Scalar, all_finite, guard, require_scalar
from natgrad.memory import require_room
from natgrad.operators.blocks import Block, Pair
from natgrad.operators.space import Leaves, Space, inner, ravel
from natgrad.sharding import automatically

T = TypeVar("T")
SINGULAR = "F + damping·I is singular, or the vector is not finite. Pass a positive damping."


def static() -> Any:
    return field(metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclass(frozen=True, eq=False, repr=False)(cls))


def precise(function: Callable[..., T]) -> Callable[..., T]:
    """Trace `function` with full-precision matrix products, where a GPU would round them to TF32."""

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


@functools.partial(jax.jit, static_argnums=0)
@precise
def _compiled(hook: str, operator: "Operator", *args: Any) -> Any:
    like = args[0] if args else jax.tree.leaves(operator)[1:]  # a vector's sharding, or a diagonal's own
    return automatically(lambda operator, *args: getattr(operator, hook)(*args), operator, *args, like=like)


@pytree
class Operator(ABC):
    """A symmetric positive semi-definite matrix F that acts on pytrees shaped like the parameters.

    `F + G` is the exact sum, and `c * F` scales. For an approximation, F is the approximation itself.

    Attributes:
        count: The total weight Σ w of the data behind F. Counts add under `+`.
    """

    space: Space = static()
    count: Array
    __array_ufunc__ = None  # so that a NumPy scalar times F reaches __rmul__

    def matvec(self, v: PyTree) -> PyTree:
        """F·v."""
        return _like(v, _compiled("_matvec", self, self.space.flatten(v)))

    def quadratic(self, v: PyTree) -> Array:
        """vᵀ·F·v."""
        return _quadratic(self, self.space.flatten(v))

    def solve(self, v: PyTree, damping: Scalar = 0.0) -> PyTree:
        """(F + damping·I)⁻¹·v."""
        require_scalar("damping", damping)
        solution, faults = _compiled("_solve", self, self.space.flatten(v), damping)
        return _like(v, guard(solution, faults or {SINGULAR: ~all_finite(solution)}))

    def diagonal(self) -> PyTree:
        """The diagonal of F, shaped like the parameters."""
        return self.space.unflatten(_compiled("_diagonal", self))

    def trace(self) -> Array:
        """The sum of the diagonal."""
        return jnp.asarray(sum(leaf.sum() for leaf in _compiled("_diagonal", self)))

    def to_dense(self) -> Array:
        """F as a matrix `[n, n]`, in the order of `jax.flatten_util.ravel_pytree`."""
        require_dense_room(self.space.size, self.count.dtype, "Use matvec, solve or diagonal instead.")
        return _compiled("_to_dense", self)

    def logdet(self, damping: Scalar = 0.0) -> Array:
        """log det(F + damping·I)."""
        require_scalar("damping", damping)
        return _compiled("_logdet", self, damping)

    def sample(self, key: Array, damping: Scalar = 0.0) -> PyTree:
        """One draw from N(0, (F + damping·I)⁻¹). Use `jax.vmap` over keys for many."""
        require_scalar("damping", damping)
        noise = self.space.unravel(jax.random.normal(key, (self.space.size,), self.count.dtype))
        draw = _compiled("_colour", self, noise, damping)
        return self.space.unflatten(guard(draw, {SINGULAR: ~all_finite(draw)}))

    def weighted(self, weights: PyTree) -> "Operator":
        """√W·F·√W, for a diagonal W with one number a leaf. It gives each layer an EWC strength of its own.

        `weights` is shaped like the parameters, and one number may stand for a whole subtree.
        """
        try:
            tree = jax.tree.broadcast(weights, self.space.unflatten(self.space.paths))
        except ValueError as error:
            raise ValueError(
                f"weights must be shaped like params, with a number a subtree: {error}"
            ) from None
        for path, weight in zip(self.space.paths, jax.tree.leaves(tree), strict=True):
            require_scalar(f"The weight of params{path}", weight)
        leaves = [jnp.asarray(weight, self.count.dtype) for weight in jax.tree.leaves(tree)]
        return self._weighted(guard(leaves, {"Weights must be at least 0.": jnp.array(leaves).min() < 0}))

    def __add__(self, other: "Operator") -> "Operator":
        from natgrad.operators.iterative import Sum  # a subclass of this one

        if not isinstance(other, Operator):
            return NotImplemented
        self.space.require(other.space)
        return self._plus(other) or Sum.of(self, other)

    def __radd__(self, other: int) -> "Operator":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # the start of sum()

    def __mul__(self, factor: Scalar) -> "Operator":
        require_scalar("The factor that scales an operator", factor)
        return self._scaled(jnp.asarray(factor, self.count.dtype))

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"{type(self).__name__}(parameters={self.space.size}, count={self.count})"

    @abstractmethod
    def _matvec(self, v: Leaves) -> Leaves: ...

    @abstractmethod
    def _diagonal(self) -> Leaves: ...

    @abstractmethod
    def _solve(self, v: Leaves, damping: Scalar) -> tuple[Leaves, dict[str, Array]]:
        """The solution, and any faults of the solver."""

    @abstractmethod
    def _logdet(self, damping: Scalar) -> Array: ...

    @abstractmethod
    def _colour(self, noise: Leaves, damping: Scalar) -> Leaves:
        """W·noise, for some W with W·Wᵀ = (F + damping·I)⁻¹."""

    @abstractmethod
    def _scaled(self, factor: Array) -> "Operator": ...

    @abstractmethod
    def _weighted(self, weights: Leaves) -> "Operator": ...

    @abstractmethod
    def _grown(self, space: Space) -> "Operator":
        """F in a larger space, with zeros for the new parameters."""

    def _plus(self, other: "Operator") -> "Operator | None":
        """The exact sum in this structure, where there is one."""
        return None

    def _merged(self, other: Any) -> "Operator":
        """The sum with an operator of the same type, or the nearest thing to it at a fixed size."""
        return self + other

    def _marginals(self, block: Block) -> Pair:
        """The two partial traces of F's part for `block`, or failing that of its diagonal."""
        diagonal = block.gather(self._diagonal())
        return diagonal.sum(2), diagonal.sum(1)

    def _to_dense(self) -> Array:
        def column(index: Array) -> Array:
            unit = jax.nn.one_hot(index, self.space.size, dtype=self.count.dtype)
            return ravel(self._matvec(self.space.unravel(unit)))

        return jax.lax.map(column, jnp.arange(self.space.size))

    def _with(self, **fields: Any) -> Any:
        return replace(self, **fields)


def require_dense_room(size: int, dtype: Any, remedy: str) -> None:
    require_room(f"A dense matrix of {size:,} parameters", size**2 * jnp.dtype(dtype).itemsize, remedy)


def _like(tree: PyTree, leaves: Leaves) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _form(operator: Operator, v: Leaves) -> Array:
    return inner(v, _compiled("_matvec", operator, v))


_quadratic = jax.custom_jvp(_form)


@functools.partial(_quadratic.defjvp, symbolic_zeros=True)
def _quadratic_jvp(primals: tuple[Operator, Leaves], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    """F is symmetric, so the value and the gradient 2·F·v share one product. That halves the cost of EWC."""
    operator, v = primals
    if all(isinstance(t, SymbolicZero) for t in jax.tree.leaves(tangents[0])):
        product = _compiled("_matvec", operator, v)
        moving = [
            (p, t) for p, t in zip(product, tangents[1], strict=True) if not isinstance(t, SymbolicZero)
        ]
        return inner(v, product), 2 * inner(*zip(*moving, strict=True))
    zeros = jax.custom_derivatives.zero_from_primal
    tangents = jax.tree.map(lambda p, t: zeros(p) if isinstance(t, SymbolicZero) else t, primals, tangents)
    return jax.jvp(_form, primals, tangents)
