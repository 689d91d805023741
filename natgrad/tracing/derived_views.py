"""Follow a parameter through slices, stacks, sums and constant scales.

Where a site reads M ∘ W for a constant M, the gradient of W is M ∘ Σₚ aₚ·gₚᵀ.
"""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from natgrad.checks import promoted
from natgrad.operators.blocks import Atoms, extent
from natgrad.tracing.interpreter import Path, shape_of
from natgrad.tracing.views import View, broadcast, entries, moved, strides_of

Given = dict[int, list[View]]  # by operand: one view, or the pieces of a concatenation or a sum
Results = list[list[View]]  # by result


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


def derive(eqn: JaxprEqn, path: Path, given: Given, constants: Collection[int]) -> Results | None:
    """The views of the equation's results, or None. `constants` are the operands that no example changes."""
    name, others = eqn.primitive.name, set(range(len(eqn.invars))) - set(given)
    results: Results | None = None
    if name in ("device_put", "optimization_barrier"):
        results = [given.get(i, []) for i in range(len(eqn.outvars))]
    elif name in _CUTS and list(given) == [0]:
        results = _CUTS[name](eqn, given[0])
    elif name == "stack" and not others:
        results = _stacked(eqn, given)
    elif others <= set(constants) and (name == "add" or (name == "sub" and list(given) == [0])):
        results = [[broadcast(view, shape_of(eqn.outvars[0])) for views in given.values() for view in views]]
    elif others <= set(constants) and len(given) == 1:
        results = _scaled(eqn, path, *next(iter(given.items())))
    return results and [[view._replace(derived=True) for view in views] for views in results]


def _scaled(eqn: JaxprEqn, path: Path, operand: int, views: list[View]) -> Results | None:
    name = eqn.primitive.name
    if not (name == "mul" or (name, operand) == ("div", 0) or (name, len(eqn.invars)) == ("select_n", 3)):
        return None
    views = [broadcast(view, shape_of(eqn.outvars[0])) for view in views]
    scales = [_scale_of(eqn, path, operand, view) for view in views]
    if None in scales:
        return None
    return [[view._replace(scales=(*view.scales, s)) for view, s in zip(views, scales, strict=True)]]


def _scale_of(eqn: JaxprEqn, path: Path, operand: int, view: View) -> Scale | None:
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


def _stacked(eqn: JaxprEqn, given: Given) -> Results | None:
    axis, shape = eqn.params["axis"], shape_of(eqn.invars[0])
    if any(view.window for views in given.values() for view in views):
        return None
    sources, piece = {i + (i >= axis): i for i in range(len(shape))}, (*shape[:axis], 1, *shape[axis:])
    return [
        [moved(v, sources, piece)._replace(window=(axis, i)) for i, views in given.items() for v in views]
    ]


def _slice(eqn: JaxprEqn, views: list[View]) -> Results | None:
    starts, limits, strides = (eqn.params[key] for key in ("start_indices", "limit_indices", "strides"))
    return _cut(views, [dict(enumerate(map(range, starts, limits, strides or [1] * len(starts))))])


def _dynamic_slice(eqn: JaxprEqn, views: list[View]) -> Results | None:
    """With fixed indices it is a slice. One of single rows is a lookup, and so no view."""
    pairs = list(zip(eqn.params["slice_sizes"], shape_of(eqn.invars[0]), strict=True))
    indices = [int(v.val) for v in eqn.invars[1:] if isinstance(v, Literal)]
    if len(indices) < len(pairs) or (
        all(n in (1, size) for n, size in pairs) and any(n < s for n, s in pairs)
    ):
        return None
    starts = [min(max(index, 0), size - n) for index, (n, size) in zip(indices, pairs, strict=True)]
    return _cut(views, [{i: range(start, start + pairs[i][0]) for i, start in enumerate(starts)}])


def _split(eqn: JaxprEqn, views: list[View]) -> Results | None:
    edges = itertools.pairwise(itertools.accumulate(map(int, eqn.params["sizes"]), initial=0))
    return _cut(views, [{eqn.params["axis"]: range(*pair)} for pair in edges])


def _unstack(eqn: JaxprEqn, views: list[View]) -> Results | None:
    axis, shape = eqn.params["axis"], shape_of(eqn.outvars[0])
    sources = {i: i + (i >= axis) for i in range(len(shape))}
    results = _cut(views, [{axis: range(i, i + 1)} for i in range(len(eqn.outvars))])
    return results and [[moved(view, sources, shape) for view in pieces] for pieces in results]


def _cut(views: list[View], cuts: Sequence[dict[int, range]]) -> Results | None:
    """For each cut, which gives the indices that it keeps along some axes, what is left of the views."""
    results = []
    for cut in cuts:
        left = views
        for axis, kept in cut.items():
            pieces = [_piece(view, axis, kept) for view in left]
            narrowed = [_narrowed(view, axis, own) for view, own in pieces if own]
            left = [view for view in narrowed if view is not None]
            if len(left) < len(narrowed):
                return None
        results.append(left)
    return results


def _piece(view: View, axis: int, kept: range) -> tuple[View, range]:
    """A piece of a concatenation with its place among the `kept` indices, and those of its own that are."""
    if not view.window or view.window[0] != axis:
        return view, kept
    first = view.window[1]
    low, high = (
        len(range(kept.start, min(edge, kept.stop), kept.step)) for edge in (first, first + view.shape[axis])
    )
    inside = kept[low:high]
    own = range(inside.start - first, inside.stop - first, inside.step)
    return view._replace(window=None if len(own) == len(kept) else (axis, low)), own


def _narrowed(view: View, axis: int, kept: range) -> View | None:
    """The view with only the indices `kept` along `axis`, if atoms can say so."""
    if len(kept) == view.shape[axis]:
        return view
    outer, *inner = (atom for atom in view.axes[axis] if atom.size > 1)
    run = extent(inner)
    within = run > 1 and kept[0] // run == kept[-1] // run
    if not within and run > 1 and (kept.step > 1 or kept[0] % run or len(kept) % run):
        return None
    taken = range(kept[0] // run, kept[-1] // run + 1, 1 if run > 1 else kept.step)
    lowest = taken[0] if outer.step > 0 else outer.size - 1 - taken[-1]
    start = tuple(n + abs(outer.step) * lowest * (i == outer.axis) for i, n in enumerate(view.start))
    atoms = (outer._replace(size=len(taken), step=outer.step * taken.step), *inner)
    view = view._replace(axes=(*view.axes[:axis], atoms, *view.axes[axis + 1 :]), start=start)
    return _narrowed(view, axis, range(kept[0] % run, kept[-1] % run + 1, kept.step)) if within else view


_CUTS: dict[str, Callable[[JaxprEqn, list[View]], Results | None]] = {
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "split": _split,
    "unstack": _unstack,
}
