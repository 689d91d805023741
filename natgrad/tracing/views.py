"""Follow a parameter through the operations that only move its entries."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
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
    """

    leaf: int
    axes: tuple[Atoms, ...]
    loops: tuple[Atoms, ...] = ()
    window: tuple[int, int] | None = None

    @classmethod
    def whole(cls, leaf: int, shape: Sequence[int]) -> "View":
        return cls(leaf, tuple((Atom(axis, size, 1),) for axis, size in enumerate(shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(extent, self.axes))

    @property
    def is_matrix(self) -> bool:
        return sum(any(atom.step and atom.size > 1 for atom in axis) for axis in self.axes) > 1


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
        return _moved(view, dict(enumerate(params["permutation"])), after.shape)
    if name == "broadcast_in_dim":
        sources = {int(new): old for old, new in enumerate(params["broadcast_dimensions"])}
        return _moved(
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
    return _moved(view, dict(zip(new, old, strict=True)), after.shape)


def _moved(view: View, sources: dict[int, int], shape: Sequence[int]) -> View:
    """Axis i of the result is axis `sources[i]` of the view. The other axes repeat."""
    axes = tuple(view.axes[sources[i]] if i in sources else repeated(size) for i, size in enumerate(shape))
    window = view.window and next((i, view.window[1]) for i in sources if sources[i] == view.window[0])
    return view._replace(axes=axes, window=window)


def signature(view: View, leaf_shape: Sequence[int], shape: Sequence[int]) -> tuple:
    """Equal for views that, broadcast to `shape`, read the same flat index of their leaves everywhere."""
    axes = [
        axis if extent(axis) == size else repeated(size)
        for axis, size in zip(view.axes or [()] * len(shape), shape, strict=True)
    ]
    result = []
    for axis in (*view.loops, *axes):
        runs: list[tuple[int, int]] = []
        for atom in (atom for atom in axis if atom.size > 1):
            size, step = atom.size, atom.step * math.prod(leaf_shape[atom.axis + 1 :])
            if runs and runs[-1][1] == size * step:
                size *= runs.pop()[0]
            runs.append((size, step))
        result.append(tuple(runs))
    return view.window, tuple(result)
