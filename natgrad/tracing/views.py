"""Follow a parameter through the operations that only move its entries."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from natgrad.operators.blocks import Atom, Atoms, extent

_IDENTITIES = {"convert_element_type", "copy", "name", "reshard", "reduce_precision"}


class View(NamedTuple):
    """Where each entry of a value lies in `leaf`.

    Attributes:
        axes: The atoms of each axis of the value.
        loops: The atoms of each scan around it. A stack of layers runs through the leaf; a recurrent
            weight repeats.
        window: `(axis, start)`, if the view is one piece of a concatenation.
        spans: For each loop, the iteration at which the view starts, and the scan's length.
        start: The lowest index that the view reads along each axis of the leaf.
        scales: The constants that have multiplied it, as `derived_views.Scale`.
        derived: Whether it came through an operation of `derived_views`, or was added as a table.
    """

    leaf: int
    axes: tuple[Atoms, ...]
    loops: tuple[Atoms, ...] = ()
    window: tuple[int, int] | None = None
    spans: tuple[tuple[int, int], ...] = ()
    start: tuple[int, ...] = ()
    scales: tuple[Any, ...] = ()
    derived: bool = False

    @classmethod
    def whole(cls, leaf: int, shape: Sequence[int]) -> "View":
        return cls(
            leaf, tuple((Atom(axis, size, 1),) for axis, size in enumerate(shape)), start=(0,) * len(shape)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(extent, self.axes))

    @property
    def is_matrix(self) -> bool:
        return sum(any(atom.step and atom.size > 1 for atom in axis) for axis in self.axes) > 1

    def is_slice_of(self, leaf_shape: Sequence[int]) -> bool:
        """Whether it leaves out some entries of its leaf."""
        atoms = [atom for axis in self.loops + self.axes for atom in axis if atom.step]
        return extent(atoms) < math.prod(leaf_shape)


def repeated(size: int) -> Atoms:
    return (Atom(0, size, 0),) if size > 1 else ()


def regroup(atoms: Sequence[Atom], shape: Sequence[int]) -> tuple[Atoms, ...] | None:
    """Deal atoms out to the axes of a reshape, splitting where needed. None if they do not divide."""
    left, axes = list(atoms), []
    for size in shape:
        axis = [left.pop(0)] if size == 1 and left and left[0].size == 1 else []
        while size > 1:
            atom = left.pop(0)
            if size % atom.size:
                if atom.size % size:
                    return None
                left.insert(0, atom._replace(size=atom.size // size))
                atom = Atom(atom.axis, size, atom.step * left[0].size)
            axis.append(atom)
            size //= atom.size
        axes.append(tuple(axis))
    return tuple(axes)


def follow(eqn: JaxprEqn, view: View) -> View | None:
    """The view of the equation's result, given that of its one operand. None if it is no view."""
    name, params = eqn.primitive.name, eqn.params
    if len(eqn.invars) != 1 or len(eqn.outvars) != 1:
        return None
    before: Any = eqn.invars[0].aval
    after: Any = eqn.outvars[0].aval
    if name in _IDENTITIES:
        return view if jnp.issubdtype(after.dtype, jnp.floating) else None
    if name == "transpose":
        return moved(view, dict(enumerate(params["permutation"])), after.shape)
    if name == "broadcast_in_dim":
        sources = {int(new): old for old, new in enumerate(params["broadcast_dimensions"])}
        return moved(
            view, {n: o for n, o in sources.items() if before.shape[o] == after.shape[n]}, after.shape
        )
    if name == "rev" and not view.window:
        flipped = [tuple(atom._replace(step=-atom.step) for atom in axis) for axis in view.axes]
        return view._replace(
            axes=tuple(flipped[i] if i in params["dimensions"] else x for i, x in enumerate(view.axes))
        )
    if name not in ("reshape", "squeeze") or (params.get("dimensions") and name == "reshape"):
        return None
    if not view.window:
        axes = regroup(sum(view.axes, ()), after.shape)
        return None if axes is None else view._replace(axes=axes)
    old, new = ([i for i, size in enumerate(aval.shape) if size > 1] for aval in (before, after))
    if [before.shape[i] for i in old] != [after.shape[i] for i in new]:
        return None
    return moved(view, dict(zip(new, old, strict=True)), after.shape)


def moved(view: View, sources: dict[int, int], shape: Sequence[int]) -> View:
    """Axis i of the result is axis `sources[i]` of the view. The other axes repeat."""
    axes = tuple(view.axes[sources[i]] if i in sources else repeated(size) for i, size in enumerate(shape))
    window = view.window and next((i, view.window[1]) for i in sources if sources[i] == view.window[0])
    return view._replace(axes=axes, window=window)


def broadcast(view: View, shape: Sequence[int]) -> View:
    """The view as an elementwise operation with a result of `shape` reads it."""
    window = view.window[0] if view.window else None
    kept = {i: i for i, size in enumerate(view.shape) if size == shape[i] or i == window}
    return moved(view, kept, shape)


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def offsets(atoms: Atoms, strides: Sequence[int]) -> np.ndarray:
    """How far each entry of an axis lies from the view's start, where the leaf's axes have these strides."""
    result = np.zeros(1, int)
    for atom in atoms:
        run = np.arange(atom.size) * abs(atom.step) * (strides[atom.axis] if atom.step else 0)
        result = np.add.outer(result, run[::-1] if atom.step < 0 else run).ravel()
    return result


def entries(axes: Sequence[Atoms], start: Sequence[int], strides: Sequence[int]) -> list[np.ndarray]:
    """Arrays that add up to the flat index of each entry. An axis along which it stays has length 1."""
    runs = (offsets(atoms, strides) for atoms in axes)
    grids = np.ix_(*(run if run.any() else run[:1] for run in runs))
    return [np.asarray(sum(map(math.prod, zip(start, strides, strict=False)))), *grids]
