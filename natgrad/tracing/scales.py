"""Constants that multiply a parameter on its way to a site: a scale, or a mask.

Where a site reads M ∘ W, the gradient of W is M ∘ Σₚ aₚ·gₚᵀ.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from natgrad.checks import promoted
from natgrad.operators.blocks import Atoms
from natgrad.tracing.interpreter import Path, shape_of
from natgrad.tracing.views import View, entries, strides_of


class Scale(NamedTuple):
    """The equation at `path` multiplies `view`, its operand number `operand`, by a constant.

    Attributes:
        kind: The primitive: "mul", "div" or "select_n".
        constant: Equal for equations that read the same constant.
        varies: The leaf's axes along which the constant changes.
    """

    kind: str
    path: Path
    operand: int
    view: View
    constant: Any
    varies: frozenset[int]

    @property
    def key(self) -> tuple:
        """Equal for scales that multiply every entry of the leaf alike."""
        return self.kind, self.operand, self.constant, self.view.axes, self.view.start

    def changes_along(self, atoms: Atoms) -> bool:
        return any(atom.axis in self.varies and atom.size > 1 for atom in atoms)

    def at(self, operand: Array, axes: Sequence[Atoms], start: Sequence[int], leaf: Sequence[int]) -> Array:
        """The multiplier for a view of a leaf of shape `leaf`, given the equation's first other operand."""
        value = operand[(0,) * len(self.view.loops)]  # it is the same in every iteration
        value = value.astype(jnp.int32) == self.operand - 1 if self.kind == "select_n" else value
        value = value.astype(promoted(value.dtype))
        value = 1 / value if self.kind == "div" else value
        if not self.varies:
            return value.reshape((1,) * len(axes))
        shape = [size if axis in self.varies else 1 for axis, size in enumerate(leaf)]
        strides = [stride * (axis in self.varies) for axis, stride in enumerate(strides_of(shape))]
        written, read = (
            jnp.asarray(sum(map(jnp.asarray, entries(*view, strides))))
            for view in ((self.view.axes, self.view.start), (axes, start))
        )
        table = jnp.zeros(math.prod(shape), value.dtype)
        return table.at[written].set(jnp.broadcast_to(value, written.shape))[read]


def find_scale(eqn: JaxprEqn, path: Path, operand: int, view: View) -> Scale | None:
    """The scale that `eqn` applies to `view`, unless one entry of the leaf meets several numbers."""
    constant = eqn.invars[0 if operand else 1]
    changing = [axis for axis, size in enumerate(shape_of(constant)) if size > 1]
    atoms = [atom for axis in changing for atom in view.axes[axis] if atom.size > 1]
    if (changing and view.window) or any(not atom.step for atom in atoms):
        return None
    varies = frozenset(atom.axis for atom in atoms)
    if any(atom.step and atom.axis in varies for loop in view.loops for atom in loop):
        return None
    name = float(constant.val) if isinstance(constant, Literal) and not shape_of(constant) else id(constant)
    return Scale(eqn.primitive.name, path, operand, view._replace(scales=()), name, varies)
