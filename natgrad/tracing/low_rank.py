"""The one way to attach an adapter: run any JAX function with W + A·B in the place of a weight W.

A product takes it as x·W + (x·A)·B, so W + A·B and its gradient are never formed. Any other use, such as a
convolution or a lookup, gets the sum itself. So the result is always that of the merged weight.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from natgrad.checks import PyTree
from natgrad.operators.pytrees import pytree, static
from natgrad.tracing.interpreter import Interpreter, Path, Probes, Seen, bind, scan_split


@pytree
class LowRank:
    """weight + a·b.

    Attributes:
        a: `[*stack, *rows, rank]`, where the stack is the weight's other axes, in their order.
        b: `[*stack, rank, *columns]`.
        rows, columns: The weight's axes that `a` and `b` run along. They count from the end, so that they
            still hold in a slice of the stack.
    """

    weight: Array
    a: Array
    b: Array
    rows: tuple[int, ...] = static()
    columns: tuple[int, ...] = static()

    @property
    def stack(self) -> list[int]:
        return [axis for axis in range(-self.weight.ndim, 0) if axis not in self.rows + self.columns]

    def merged(self) -> Array:
        n = self.weight.ndim  # the label of the rank
        stack, rows, columns = ([axis + n for axis in x] for x in (self.stack, self.rows, self.columns))
        change = jnp.einsum(self.a, [*stack, *rows, n], self.b, [*stack, n, *columns], list(range(n)))
        return (self.weight.astype(change.dtype) + change).astype(self.weight.dtype)

    def transposed(self, permutation: Sequence[int]) -> "LowRank":
        n = self.weight.ndim
        rows, columns = (
            tuple(permutation.index(axis + n) - n for axis in x) for x in (self.rows, self.columns)
        )
        return LowRank(self.weight.transpose(permutation), self.a, self.b, rows, columns)

    def change_of_product(self, x: Array, x_axes: Sequence[int], axes: Sequence[int]) -> Array | None:
        """(x·a)·b for a product of `x_axes` with the weight's `axes`. None unless those are a whole side."""
        axes = [axis - self.weight.ndim for axis in axes]
        sides = [(self.rows, self.a, -1), (self.columns, self.b, 0)]  # each with the place of its rank
        if sorted(axes) == sorted(self.columns):
            sides.reverse()
        (near_axes, near, near_rank), (far_axes, far, far_rank) = sides
        if self.stack or sorted(axes) != sorted(near_axes):
            return None
        near, far = jnp.moveaxis(near, near_rank, -1), jnp.moveaxis(far, far_rank, 0)
        hidden = jnp.tensordot(x.astype(near.dtype), near, (x_axes, [near_axes.index(i) for i in axes]))
        return jnp.tensordot(hidden, far.transpose(0, *(1 + far_axes.index(i) for i in sorted(far_axes))), 1)


def with_low_rank(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`function(*args)`, where any weight among the leaves of `args` may be a `LowRank`."""
    leaves, structure = jax.tree.flatten(args, is_leaf=_is_low_rank)
    plain = [x.weight if _is_low_rank(x) else x for x in leaves]
    traced = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)  # JAX keeps a known one's trace
    jaxpr, shapes = traced(*jax.tree.unflatten(structure, plain))
    return jax.tree.unflatten(jax.tree.structure(shapes), _Adapting()(jaxpr, leaves))


def _is_low_rank(x: Any) -> bool:
    return isinstance(x, LowRank)


def _merged(x: Any) -> Any:
    return x.merged() if _is_low_rank(x) else x


class _Adapting(Interpreter):
    """Carries a `LowRank` through casts, transposes, calls and scans, as far as a product."""

    def probed(self, closed: Any, args: Sequence[Any], probes: Probes, scans: Path) -> tuple[list[Any], Seen]:
        results, seen = super().probed(closed, args, probes, scans)
        return list(map(_merged, results)), seen

    def enter(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        """What the user recomputes to save memory is still recomputed."""
        inlined = super().enter
        if eqn.primitive.name != "remat2":
            return inlined(eqn, operands)
        options = {name: eqn.params[name] for name in ("prevent_cse", "policy")}
        options["prevent_cse"] = bool(options["prevent_cse"])
        return jax.checkpoint(lambda operands: inlined(eqn, operands), **options)(operands)

    def evaluate(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        name, params = eqn.primitive.name, eqn.params
        adapted = [i for i, x in enumerate(operands) if _is_low_rank(x)]
        if len(adapted) == 1:
            side, weight = adapted[0], operands[adapted[0]]
            if name == "convert_element_type" and jnp.issubdtype(params["new_dtype"], jnp.floating):
                return [replace(weight, weight=bind(eqn, [weight.weight])[0])]
            if name == "transpose" and not weight.stack:
                return [weight.transposed(params["permutation"])]
            if name == "dot_general" and (product := _product(eqn, operands, side)) is not None:
                return [product]
        return bind(eqn, list(map(_merged, operands)))

    def _scan(self, eqn: JaxprEqn, operands: list[Any], probes: Probes, path: Path) -> tuple[list[Any], Seen]:
        constants, carries = scan_split(eqn)

        def stays_apart(i: int, x: Any) -> bool:
            sliced = i >= constants + carries and _is_low_rank(x) and -x.weight.ndim in x.stack
            return i < constants or sliced

        operands = [x if stays_apart(i, x) else _merged(x) for i, x in enumerate(operands)]
        return super()._scan(eqn, operands, probes, path)


def _product(eqn: JaxprEqn, operands: Sequence[Any], side: int) -> Array | None:
    """x·W + (x·A)·B, where W is operand number `side`. None if the product does not have that form."""
    contracted, batched = eqn.params["dimension_numbers"]
    weight, x = operands[side], jnp.asarray(operands[1 - side])
    change = None if batched[0] else weight.change_of_product(x, contracted[1 - side], contracted[side])
    if change is None:
        return None
    (result,) = bind(eqn, [x, weight.weight] if side else [weight.weight, x])
    if side == 0:  # the result has the weight's axes first
        count = weight.weight.ndim - len(contracted[0])
        change = jnp.moveaxis(change, range(-count, 0), range(count))
    return result + change.astype(result.dtype)
