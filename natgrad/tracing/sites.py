"""A site is a product, convolution or lookup with a parameter as one operand.

Whatever its kind, the site's share of the parameter's gradient is Σₚ aₚ·gₚᵀ over positions p, for inputs
a `[groups, positions, rows]` and output cotangents g `[groups, positions, cols]`. A lookup's inputs are
one-hot, and are given as their indices, `[groups, positions]`. A table that is added to the activations is
a lookup of fixed rows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from natgrad.operators.blocks import Atom, Atoms, extent
from natgrad.tracing.interpreter import Path, shape_of
from natgrad.tracing.views import View, broadcast, regroup, repeated

Axes = tuple[list[int], list[int], list[int]]  # an array's axes of groups, of positions and of features


@dataclass(eq=False)
class Site:
    """One use of a leaf.

    Attributes:
        operand: Which operand of the equation at `path` the leaf is.
        probe: The shape of the equation's result, after an axis for each scan around it.
        roles: The leaf's atoms that make the groups, the rows and the columns.
        inputs: Maps the other operands to a.
        cotangents: Maps the result's cotangent to g.
        output: The result, as a view of a bias `[groups · cols]` that would be added to it.
        view: The leaf, as the equation receives it.
        source: Equal for sites that have the same inputs a.
        bias: The leaf that is added to the result in that way, if there is one.
        bias_entries: The entry of that leaf for each of the site's `[groups · cols]`.
    """

    kind: str
    path: Path
    operand: int
    probe: jax.ShapeDtypeStruct
    roles: tuple[Atoms, Atoms, Atoms]
    positions: int
    inputs: Callable[..., Array]
    cotangents: Callable[[Array], Array]
    output: View
    view: View
    source: tuple
    bias: int | None = None
    bias_entries: np.ndarray | None = None


@dataclass
class _Reading:
    """What a primitive says about its axes, in one iteration of the scans around it."""

    kind: str
    roles: tuple[Atoms, Atoms, Atoms]
    prepare: Callable[..., Array]
    input_axes: Axes
    output_axes: Axes
    output_shape: tuple[int, ...]  # what `output_axes` count along: the result, with any group axis split off
    window: tuple[int, int] | None = None  # the piece of the result that this parameter makes


def find_site(eqn: JaxprEqn, path: Path, operand: int, view: View) -> Site | None:
    """The site that `eqn` is for `view`, its operand number `operand`, if it is one."""
    reader = _READERS.get(eqn.primitive.name)
    reading = reader and reader(eqn, operand, view)
    if view.window and eqn.primitive.name == "dot_general":
        batched = eqn.params["dimension_numbers"][1][operand]
        view = view._replace(derived=view.derived or view.window[0] in batched)
    if not reading or any(not atom.step for role in reading.roles for atom in role):
        return None
    loops = tuple(map(extent, view.loops))
    split = _split_batch(view.loops)
    result: Any = eqn.outvars[0].aval
    if split is None or not jnp.issubdtype(result.dtype, jnp.floating):
        return None
    shape, window = loops + reading.output_shape, reading.window

    def with_loops(axes: Axes) -> Axes:
        groups, positions, features = ([len(loops) + axis for axis in role] for role in axes)
        return split[0] + groups, split[1] + positions, features

    def own_iterations(x: Array) -> Array:
        return x[tuple(slice(first, first + n) for (first, _), n in zip(view.spans, loops, strict=True))]

    def inputs(*operands: Array) -> Array:
        prepare, operands = reading.prepare, tuple(map(own_iterations, operands))
        for _ in loops:
            prepare = jax.vmap(prepare)
        a = _arranged(prepare(*operands), with_loops(reading.input_axes))
        return a[..., 0] if reading.kind == "lookup" else a

    def cotangents(g: Array) -> Array:
        g = own_iterations(g)
        if window:
            axis = len(loops) + window[0]
            g = lax.slice_in_dim(g, window[1], window[1] + shape[axis], axis=axis)
        return _arranged(g.reshape(shape), output_axes)

    output_axes = with_loops(reading.output_axes)
    bias, step = [repeated(size) for size in shape], 1
    for axis in reversed(output_axes[0] + output_axes[2]):
        bias[axis], step = (Atom(0, shape[axis], step),), step * shape[axis]
    piece = reading.output_shape if window else result.shape
    axes = regroup(sum(bias[len(loops) :], ()), piece) or ()
    output = View(-1, axes, tuple(bias[: len(loops)]), window, view.spans)
    roles = (_atoms(view.loops, split[0]) + reading.roles[0], *reading.roles[1:])
    positions = math.prod(shape[axis] for axis in output_axes[1])
    probe = jax.ShapeDtypeStruct((*(length for _, length in view.spans), *result.shape), result.dtype)
    others = [id(v) for i, v in enumerate(eqn.invars) if i != operand]
    source: tuple = (reading.kind, others, reading.input_axes, view.window, view.spans)
    source += () if reading.kind == "dense" else (path,)
    return Site(
        reading.kind, path, operand, probe, roles, positions, inputs, cotangents, output, view, source
    )


def _arranged(x: Array, axes: Axes) -> Array:
    sizes = [math.prod(x.shape[axis] for axis in role) for role in axes]
    return x.transpose([axis for role in axes for axis in role]).reshape(sizes)


def _atoms(axes: Sequence[Atoms], chosen: Sequence[int]) -> Atoms:
    return tuple(atom for axis in chosen for atom in axes[axis])


def _others(count: int, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(count) if not any(axis in axes for axes in taken)]


def _split_batch(axes: Sequence[Atoms]) -> tuple[list[int], list[int]] | None:
    """Which batch axes run through the leaf (groups), and which repeat it (positions)."""
    groups = [i for i, axis in enumerate(axes) if any(atom.step for atom in axis)]
    return (
        None if any(not atom.step for atom in _atoms(axes, groups)) else (groups, _others(len(axes), groups))
    )


def _dot(eqn: JaxprEqn, operand: int, view: View) -> _Reading | None:
    contracted, batched = (
        [list(map(int, axes)) for axes in pair] for pair in eqn.params["dimension_numbers"]
    )
    other, window = 1 - operand, view.window
    x_shape = eqn.invars[other].aval.shape  # type: ignore[attr-defined]
    split = _split_batch([view.axes[axis] for axis in batched[operand]])
    if split is None:
        return None
    free = _others(len(view.axes), contracted[operand], batched[operand])
    x_free = _others(len(x_shape), contracted[other], batched[other])
    # The result's axes are the batch, the free axes of the left operand, then those of the right.
    after = iter(range(len(batched[0]), len(batched[0]) + len(free) + len(x_free)))
    places = {side: [next(after) for _ in (free if side == operand else x_free)] for side in (0, 1)}
    shape = list(eqn.outvars[0].aval.shape)  # type: ignore[attr-defined]
    own_places = dict(zip(batched[operand] + free, [*range(len(batched[0])), *places[operand]], strict=True))
    for axis, place in own_places.items():
        shape[place] = view.shape[axis]

    def prepare(x: Array) -> Array:
        if not window or window[0] in free:
            return x
        axis = (contracted[other] + batched[other])[(contracted[operand] + batched[operand]).index(window[0])]
        return lax.slice_in_dim(x, window[1], window[1] + view.shape[window[0]], axis=axis)

    groups = [batched[operand][i] for i in split[0]]
    x_groups, x_shared = ([batched[other][i] for i in role] for role in split)
    return _Reading(
        "dense",
        (_atoms(view.axes, groups), _atoms(view.axes, contracted[operand]), _atoms(view.axes, free)),
        prepare,
        (x_groups, x_shared + x_free, contracted[other]),
        (split[0], split[1] + places[other], places[operand]),
        tuple(shape),
        (own_places[window[0]], window[1]) if window and window[0] in own_places else None,
    )


def _convolution(eqn: JaxprEqn, operand: int, view: View) -> _Reading | None:
    params, groups = eqn.params, eqn.params["feature_group_count"]
    x_spec, (out_axis, in_axis, *kernel_axes), y_spec = params["dimension_numbers"]
    split = regroup(view.axes[out_axis], (groups, view.shape[out_axis] // groups))
    if operand != 1 or params["batch_group_count"] != 1 or view.window or split is None:
        return None
    y_shape = eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
    n = len(kernel_axes)

    def patches(x: Array) -> Array:
        """`[batch, position₁, offset₁, ..., groups, channels]`."""
        x = x.transpose([x_spec[0], *x_spec[2:], x_spec[1]])
        edges = [
            (*edge, gap - 1) for edge, gap in zip(params["padding"], params["lhs_dilation"], strict=True)
        ]
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
        for i in reversed(range(n)):
            starts = np.arange(y_shape[y_spec[2 + i]]) * params["window_strides"][i]
            offsets = np.arange(view.shape[kernel_axes[i]]) * params["rhs_dilation"][i]
            x = jnp.take(x, starts[:, None] + offsets, axis=1 + i, mode="clip")
        return x.reshape(*x.shape[:-1], groups, -1)

    channel = y_spec[1]
    positions = [axis + (axis > channel) for axis in (y_spec[0], *y_spec[2:])]
    return _Reading(
        "convolution",
        (
            split[0] if groups > 1 else (),
            _atoms(view.axes, [*kernel_axes, in_axis]),
            split[1] if groups > 1 else view.axes[out_axis],
        ),
        patches,
        ([2 * n + 1], [0, *range(1, 2 * n, 2)], [*range(2, 2 * n + 1, 2), 2 * n + 2]),
        ([channel], positions, [channel + 1]),
        (*y_shape[:channel], groups, y_shape[channel] // groups, *y_shape[channel + 1 :]),
    )


def _lookup(eqn: JaxprEqn, operand: int, view: View) -> _Reading | None:
    """The rows that a lookup reads come from the same lookup in a table of row numbers."""
    params, sizes = eqn.params, eqn.params["slice_sizes"]
    numbers = params.get("dimension_numbers")  # a dynamic_slice has none
    whole = [axis for axis, size in enumerate(sizes) if size == view.shape[axis]]
    indexed = _others(len(sizes), whole)
    if view.window or not indexed or any(sizes[axis] != 1 for axis in indexed):
        return None
    if numbers and numbers.operand_batching_dims:
        return None
    table = [1 if axis in whole else size for axis, size in enumerate(view.shape)]

    def rows(*indices: Array) -> Array:
        ids, ones = jnp.arange(math.prod(table), dtype=jnp.int32).reshape(table), (1,) * len(table)
        if numbers is None:
            return lax.dynamic_slice(ids, indices, ones, allow_negative_indices=False)
        # A row that is out of range gets no gradient, unless the lookup clips.
        mode = "clip" if params["mode"] == lax.GatherScatterMode.CLIP else "fill"
        return lax.gather(ids, indices[0], numbers, ones, mode=mode, fill_value=ids.size)

    kept = _others(len(sizes), numbers.collapsed_slice_dims if numbers else ())
    places = zip(kept, numbers.offset_dims if numbers else kept, strict=True)
    shape = eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
    features = [place for axis, place in places if axis in whole]
    axes: Axes = ([], _others(len(shape), features), features)
    return _Reading(
        "lookup", ((), _atoms(view.axes, indexed), _atoms(view.axes, whole)), rows, axes, axes, shape
    )


def _table(eqn: JaxprEqn, operand: int, view: View) -> _Reading | None:
    """The leaf's last axis holds the features, and its others number the rows."""
    shape, last = shape_of(eqn.outvars[0]), len(view.start) - 1
    atoms = [[atom for atom in axis if atom.size > 1] for axis in broadcast(view, shape).axes]
    features = [i for i, axis in enumerate(atoms) if axis and all(a.step and a.axis == last for a in axis)]
    positions = _others(len(shape), features)
    indexed = [i for i in positions if any(atom.step for atom in atoms[i])]
    if view.window or not features:
        return None

    def rows(*_: Array) -> Array:
        table = [size if axis in indexed else 1 for axis, size in enumerate(shape)]
        ids = jnp.arange(math.prod(table), dtype=jnp.int32).reshape(table)
        return jnp.broadcast_to(ids, [1 if axis in features else size for axis, size in enumerate(shape)])

    axes: Axes = ([], positions, features)
    return _Reading(
        "lookup", ((), _atoms(view.axes, indexed), _atoms(view.axes, features)), rows, axes, axes, shape
    )


_READERS = {
    "add": _table,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "gather": _lookup,
    "dynamic_slice": _lookup,
}
