"""What every operator offers, and the sum of two.

The public methods take pytrees, check them, and run compiled. A structure supplies the hooks behind them,
which start with an underscore and work on flat lists of leaves. A structure that supplies only the abstract
ones is solved iteratively.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from natgrad.checks import PyTree, Scalar, all_finite, guard, promoted, require_count, require_scalar
from natgrad.memory import require_room
from natgrad.operators import iterative
from natgrad.operators.blocks import Block, Factors, in_form
from natgrad.operators.pytrees import precise, pytree, static
from natgrad.operators.space import Leaves, Space, inner, ravel
from natgrad.sharding import auto_sharded

Faults = dict[str, Array]
SINGULAR = "F + damping·I is singular, or the vector is not finite. Pass a positive damping."


@functools.partial(jax.jit, static_argnums=0)
@precise
def _compiled(hook: str, operator: Any, *args: Any) -> Any:
    like = args[0] if args else jax.tree.leaves(operator)[1:]  # a vector's sharding, or a diagonal's own
    return auto_sharded(lambda operator, *args: getattr(operator, hook)(*args), operator, *args, like=like)


@pytree
class Operator(ABC):
    """A symmetric positive semi-definite matrix F that acts on pytrees shaped like the parameters.

    `F + G` is the exact sum, and `c * F` scales. For an approximation, F is the approximation itself.

    Attributes:
        count: The total weight Σ w of the data behind F. Counts add under `+`.
        is_sum: Whether F came from `+` or `merge`, or is a penalty's. It may then be a sum of means, for
            which count·F is not the information in the data.
    """

    space: Space = static()
    count: Array
    is_sum: bool = field(default=False, kw_only=True, metadata={"static": True})
    __array_ufunc__ = None  # so that a NumPy scalar times F reaches __rmul__

    def matvec(self, v: PyTree) -> PyTree:
        """F·v."""
        return _like(v, _compiled("_matvec", self, self.space.flatten(v)))

    def quadratic(self, v: PyTree) -> Array:
        """vᵀ·F·v."""
        return _quadratic(self, self.space.flatten(v))

    def solve(self, v: PyTree, damping: Scalar = 0.0) -> PyTree:
        """(F + damping·I)⁻¹·v."""
        return Solver(self, damping).solve(v)

    def factorize(self, damping: Scalar = 0.0) -> "Solver":
        """F + damping·I, decomposed once for many solves."""
        require_scalar("damping", damping)
        return Solver(self._factorized(damping), damping)

    def eigenvalues(self, k: int) -> Array:
        """The k largest eigenvalues, falling. An implicit operator or a sum finds them by Lanczos."""
        require_count("k", k)
        if k > self.space.size:
            raise ValueError(f"F has {self.space.size:,} eigenvalues, so k cannot be {k:,}.")
        return guard(*_eigenvalues(self, k))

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
        return Solver(self, damping).logdet()

    def sample(self, key: Array, damping: Scalar = 0.0) -> PyTree:
        """One draw from N(0, (F + damping·I)⁻¹). Use `jax.vmap` over keys for many."""
        return Solver(self, damping).sample(key)

    def apply_function(self, f: Callable[[Array], Array], v: PyTree) -> PyTree:
        """f(F)·v, where `f` maps each eigenvalue: `jnp.sqrt` gives the square root of F."""
        leaves = self.space.flatten(v)
        apply = precise(lambda operator, leaves: operator._function(f, leaves))
        return _like(v, auto_sharded(apply, self, leaves, like=leaves))

    @precise
    def partial_traces(self, block: Block) -> Factors:
        """F's part for a Kronecker `block`, summed over its columns and over its rows.

        For A ⊗ G they are tr G·A and tr A·G. An operator without that block takes them from its diagonal.
        """
        diagonal = block.gather(self._diagonal())
        return Factors(diagonal.sum(2), diagonal.sum(1))

    def merge(self, other: "Operator") -> "Operator":
        """F + `other` at the size of F, for two operators of one explicit structure.

        Two Kronecker products do not add up to one, so each block becomes the product that has both
        partial traces of the sum.
        """
        self.space.require(other.space)
        if type(other) is not type(self):
            raise ValueError(
                f"Only two Fishers of one explicit structure merge, but these are {type(self).__name__} and "
                f"{type(other).__name__}. Estimate both with one `structure`, or keep both terms with +."
            )
        return replace(_compiled_merge(self, other), is_sum=True)

    def grow(self, params: PyTree) -> "Operator":
        """F for `params` with new or widened leaves, with zeros for the new entries.

        Leaves are matched by path, and padded at the end of each axis.
        """
        space = Space.of(params)
        self.space.require_within(space)
        return replace(self._grown(space), is_sum=self.is_sum)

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
        if not isinstance(other, Operator):
            return NotImplemented
        self.space.require(other.space)
        return replace(self._plus(other) or Sum.of(self, other), is_sum=True)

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
    def _scaled(self, factor: Array) -> "Operator": ...

    def _factorized(self, damping: Scalar) -> Any:
        """Whatever answers `_solve`, `_logdet` and `_inverse_root` at this damping with no decomposition."""
        return self

    def _solve(self, v: Leaves, damping: Scalar) -> tuple[Leaves, Faults]:
        """The solution, and any faults of the solver."""
        target = ravel(v)
        target = target.astype(promoted(target.dtype, self.count.dtype))
        x, faults = iterative.solve(
            lambda x: (self._flat_product(x) + damping * x).astype(x.dtype), target, self.count.dtype
        )
        return self.space.unravel(x), faults

    def _largest(self, k: int) -> tuple[Array, Faults]:
        size, dtype, vectors = self.space.size, self.count.dtype, iterative.lanczos_vectors(k)
        require_room(
            f"The basis for {k:,} eigenvalues", min(vectors, size) * size * dtype.itemsize, "Lower k."
        )
        if size <= vectors:
            return jnp.linalg.eigvalsh(self._to_dense())[::-1][:k], {}
        return iterative.lanczos(self._flat_product, size, k, dtype)

    def _logdet(self, damping: Scalar) -> Array:
        raise _not_explicit("logdet")

    def _inverse_root(self, noise: Leaves, damping: Scalar) -> Leaves:
        """W·noise, for some W with W·Wᵀ = (F + damping·I)⁻¹."""
        raise _not_explicit("sample")

    def _function(self, f: Callable[[Array], Array], v: Leaves) -> Leaves:
        raise _not_explicit("apply_function")

    def _weighted(self, weights: Leaves) -> "Operator":
        raise _not_explicit("weighted")

    def _grown(self, space: Space) -> "Operator":
        raise _not_explicit("grow")

    def _plus(self, other: "Operator") -> "Operator | None":
        """The exact sum in this structure, where there is one."""
        return None

    def _merged(self, other: Any) -> "Operator":
        if total := self._plus(other):
            return total
        raise _not_explicit("To merge or consolidate")

    def _flat_product(self, x: Array) -> Array:
        return ravel(self._matvec(self.space.unravel(x))).astype(x.dtype)

    def _to_dense(self) -> Array:
        size, dtype = self.space.size, self.count.dtype
        return jax.lax.map(
            lambda i: self._flat_product(jax.nn.one_hot(i, size, dtype=dtype)), jnp.arange(size)
        )


@pytree
class Solver:
    """F + damping·I, from `F.factorize(damping)`. It is a pytree, so a compiled function can take it."""

    form: Any
    damping: Scalar

    def solve(self, v: PyTree) -> PyTree:
        """(F + damping·I)⁻¹·v."""
        solution, faults = self._run("_solve", self.form.space.flatten(v))
        return _like(v, guard(solution, faults or {SINGULAR: ~all_finite(solution)}))

    def logdet(self) -> Array:
        """log det(F + damping·I)."""
        return self._run("_logdet")

    def sample(self, key: Array) -> PyTree:
        """One draw from N(0, (F + damping·I)⁻¹)."""
        space = self.form.space
        noise = space.unravel(jax.random.normal(key, (space.size,), self.form.count.dtype))
        draw = self._run("_inverse_root", noise)
        return space.unflatten(guard(draw, {SINGULAR: ~all_finite(draw)}))

    def _run(self, hook: str, *args: Any) -> Any:
        require_scalar("damping", self.damping)
        return _compiled(hook, self.form, *args, self.damping)


@pytree
class Sum(Operator):
    """A sum that keeps its terms, because two Kronecker products do not add up to one."""

    terms: tuple[Operator, ...]

    @classmethod
    def of(cls, first: Operator, second: Operator) -> "Sum":
        terms = (term for x in (first, second) for term in (x.terms if isinstance(x, Sum) else (x,)))
        return cls(first.space, first.count + second.count, tuple(terms))

    def _matvec(self, v: Leaves) -> Leaves:
        return _add([term._matvec(v) for term in self.terms])

    def _diagonal(self) -> Leaves:
        return _add([term._diagonal() for term in self.terms])

    def _to_dense(self) -> Array:
        return jnp.asarray(sum(term._to_dense() for term in self.terms))

    def partial_traces(self, block: Block) -> Factors:
        sides = zip(*(term.partial_traces(block) for term in self.terms), strict=True)
        return Factors(*(jnp.asarray(sum(in_form(x, max(map(jnp.ndim, s))) for x in s)) for s in sides))

    def _scaled(self, factor: Array) -> Operator:
        return replace(self, terms=tuple(term._scaled(factor) for term in self.terms))

    def _weighted(self, weights: Leaves) -> Operator:
        return replace(self, terms=tuple(term._weighted(weights) for term in self.terms))

    def _grown(self, space: Space) -> Operator:
        return Sum(space, self.count, tuple(term._grown(space) for term in self.terms))


def _add(vectors: list[Leaves]) -> Leaves:
    return [jnp.asarray(sum(leaves)) for leaves in zip(*vectors, strict=True)]


def _not_explicit(what: str) -> ValueError:
    return ValueError(
        f"{what} needs an explicit structure, which a sum that keeps its terms or an implicit operator "
        'is not. Use one Fisher with structure="dense", "diagonal", "kfac" or "ekfac".'
    )


@functools.partial(jax.jit, static_argnums=1)
@precise
def _eigenvalues(operator: Operator, k: int) -> tuple[Array, Faults]:
    values, faults = auto_sharded(lambda operator: operator._largest(k), operator)
    return jnp.maximum(values, 0), faults  # rounding can take them below


@jax.jit
@precise
def _compiled_merge(first: Operator, second: Operator) -> Operator:
    return first._merged(second)


def require_dense_room(size: int, dtype: Any, remedy: str) -> None:
    require_room(f"A dense matrix of {size:,} parameters", size**2 * jnp.dtype(dtype).itemsize, remedy)


def _like(tree: PyTree, leaves: Leaves) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _quadratic_form(operator: Operator, v: Leaves) -> Array:
    return inner(v, _compiled("_matvec", operator, v))


_quadratic = jax.custom_jvp(_quadratic_form)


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
    return jax.jvp(_quadratic_form, primals, tangents)
