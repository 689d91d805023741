"""An optimizer's stored state in today's layout.

A state arrives as a nested dict from flax or orbax, or as a run of arrays in one of the runner's old
checkpoints. Either way its fields are read in their stored order, and then one function moves them.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from natgrad.checks import PyTree, is_key
from natgrad.files import from_numpy
from natgrad.optimizer.kfac import KfacState
from natgrad.optimizer.least_squares import LeastSquaresState
from natgrad.optimizer.preconditioner import Blocks, PreconditionerState
from natgrad.optimizer.stacks import by_leaf, joined
from natgrad.optimizer.updates import NaturalGradientState
from natgrad.optimizer.whitening import estimating_steps
from natgrad.sharding import placed_like

State = KfacState | NaturalGradientState
_Path = tuple[str, ...]
_Stored = dict[_Path, Any]

_CURVATURE_1 = ("factors", "spectra", "diagonal", "inverses", "penalty_diagonal")


def upgrade_state(stored: PyTree, *, like: PyTree) -> PyTree:
    """An optimizer's state that any release has stored, ready for `tx.update`.

    natgrad's states may lie anywhere in it, as in a chain or beside the parameters. All else is taken as it
    was stored, and so is a state of today's version.

    Args:
        stored: The nested dict that `flax.serialization.msgpack_restore` or orbax restores without a target.
        like: `tx.init(params)`, of an optimizer with the same model and options.
    """
    arrays = {_names(path): leaf for path, leaf in jax.tree.leaves_with_path(stored)}

    def upgraded(path: Any, node: Any) -> Any:
        place = _names(path)
        if not isinstance(node, State):
            return _taken(arrays, place, node)
        version = int(_taken(arrays, (*place, "version"), node.version))
        if version > node.version:
            raise ValueError(f"This state has version {version}, from a later natgrad. Upgrade natgrad.")
        if version == node.version:
            return _taken(arrays, place, node)
        return _from_version_1(_leaves_of_version_1(arrays, place, node), node)

    state = jax.tree.map_with_path(upgraded, like, is_leaf=lambda node: isinstance(node, State))
    states = [_names(path) for path, node in _nodes(like) if isinstance(node, State)]
    known = {_names(path) for path, _ in jax.tree.leaves_with_path(like)}
    for path in arrays.keys() - known:
        if not any(path[: len(place)] == place for place in states):
            raise _another(f"`like` has no {'/'.join(path)}")
    return jax.tree.unflatten(jax.tree.structure(like), placed_like(jax.tree.leaves(state), like))


def upgraded_leaves(arrays: Iterator[np.ndarray], like: PyTree) -> list[Any]:
    """The leaves of `like`, drawn from `arrays`, where natgrad's states have version 1."""
    leaves = []
    for _, node in _nodes(like):
        if isinstance(node, State):
            leaves += jax.tree.leaves(_from_version_1(_next_state(arrays), node))
        else:
            leaves += itertools.islice(arrays, 1)
    return leaves


def _nodes(tree: PyTree) -> list[tuple[Any, Any]]:
    return jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, State))


def _names(path: Any) -> _Path:
    """A field, a key and an index are alike here, since flax stores each as a key."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _another(cause: str) -> ValueError:
    return ValueError(
        f"The stored state is that of another optimizer or model: {cause}. Pass the nested dict that flax or "
        "orbax restores, and like=tx.init(params) of the optimizer that wrote it, with the same options."
    )


def _taken(arrays: _Stored, place: _Path, like: PyTree) -> PyTree:
    """What is stored at `place`, in the structure of `like`."""

    def leaf(path: Any, wanted: Any) -> Array:
        name = "/".join(names := place + _names(path))
        if names not in arrays:
            raise _another(f"it has no {name}")
        array = arrays[names] if is_key(arrays[names]) else from_numpy(arrays[names], wanted)
        if array.shape != np.shape(wanted):
            raise _another(f"its {name} has the shape {array.shape}, not {np.shape(wanted)}")
        return array

    return jax.tree.map_with_path(leaf, like)


# Version 1


def _fields_of_version_1(like: State) -> dict[str, PyTree]:
    """The fields in their order, each with its structure. That of "curvature" is not known beforehand."""
    if isinstance(like, KfacState):
        blocks, shares = _unstacked(like)
        return {
            **dict.fromkeys(("version", "step", "taken", "damping"), 0),
            "momentum": like.momentum,
            "size/shares": shares,
            "size/peaks": np.zeros(sum(map(len, like.peaks)), like.noise.dtype),
            "size/step_norm": 0,
            "whitening/fisher": blocks,
            "whitening/inverse": blocks,
            "diagnostics": like.diagnostics,
        }
    return {
        **dict.fromkeys(("version", "step"), 0),
        "curvature": None,
        "previous": like.step_size.previous if like.step_size else (),
        **dict.fromkeys(("reach", "stiffness", "fingerprint"), 0),
        "diagnostics": like.diagnostics,
    }


def _members(like: KfacState) -> list[list[int]]:
    return [np.flatnonzero(like.stacks == number).tolist() for number in range(len(like.peaks))]


def _unstacked(like: KfacState) -> tuple[Blocks, tuple[Array, ...]]:
    """Arrays in the shapes of the factors and the shares of version 1, where each layer had its own."""
    leaves, factors, shares = jax.tree.leaves(like.momentum), {}, {}
    diagonal: list[Array | None] = [None] * len(leaves)
    for stack, (members, (a, g)) in enumerate(zip(_members(like), like.whitening.fisher, strict=True)):
        groups = len(g) // len(members)
        for leaf in members:
            if a is None:
                diagonal[leaf] = leaves[leaf]
            else:
                factors[leaf], shares[leaf] = (a[:groups], g[:groups]), like.shares[stack][:groups]
    order = sorted(factors)
    return Blocks(tuple(factors[i] for i in order), tuple(diagonal)), tuple(shares[i] for i in order)


def _is_idle(like: State) -> bool:
    """Whether the state is that of a group with no parameters, which no update changes."""
    return hasattr(like.whitening if isinstance(like, KfacState) else like.direction, "dtype")


def _leaves_of_version_1(arrays: _Stored, place: _Path, like: State) -> list[Any]:
    leaves: list[Any] = []
    for name, structure in {} if _is_idle(like) else _fields_of_version_1(like).items():
        if name != "curvature":
            leaves += jax.tree.leaves(_taken(arrays, (*place, *name.split("/")), structure))
            continue
        for field in _CURVATURE_1:
            start = (*place, name, field)
            paths = [path for path in arrays if path[: len(start)] == start]
            leaves += [arrays[path] for path in sorted(paths, key=lambda p: list(map(int, p[len(start) :])))]
    return leaves


def _next_state(arrays: Iterator[np.ndarray]) -> list[np.ndarray]:
    """One state's arrays: its leading counters, then floats, then the counts of its diagnostics."""
    leaves = list(itertools.islice(arrays, 3))
    for array in arrays:
        leaves.append(array)
        if all(x.dtype.kind == "i" for x in leaves[-2:]):
            break
    return leaves


def _from_version_1(leaves: list[Any], like: State) -> State:
    if _is_idle(like):
        return jax.tree.map(jnp.array, like)
    fields = _fields_of_version_1(like)
    unknown = len(leaves) - len(jax.tree.leaves(fields))  # those of "curvature"
    if unknown < 0 or (unknown and "curvature" not in fields):
        raise _another("it has another number of arrays")
    fields |= {"curvature": [0] * unknown} if "curvature" in fields else {}
    structure = jax.tree.structure(list(fields.values()))
    old = dict(zip(fields, jax.tree.unflatten(structure, map(jnp.asarray, leaves)), strict=True))
    return _kfac(old, like) if isinstance(like, KfacState) else _natural_gradient(old, like)


def _kfac(old: dict[str, Any], like: KfacState) -> KfacState:
    stacks = _members(like)
    layers = sorted(leaf for members in stacks[: len(like.shares)] for leaf in members)
    outside = sorted(leaf for members in stacks[len(like.shares) :] for leaf in members)
    groups = {
        leaf: len(x) // len(members)
        for members, x in zip(stacks, like.peaks, strict=True)
        for leaf in members
    }
    peaks = jnp.split(old["size/peaks"], np.cumsum([groups[leaf] for leaf in layers + outside])[:-1])
    whitening = like.whitening._replace(
        fisher=joined(stacks, by_leaf(old["whitening/fisher"], layers)),
        inverse=joined(stacks, by_leaf(old["whitening/inverse"], layers)),
        estimates=jnp.int32(len(estimating_steps(int(old["taken"])))),
        damping=old["damping"],
        data_shares=jax.tree.map(jnp.ones_like, like.whitening.data_shares),
    )
    same = {name: old[name] for name in ("step", "taken", "momentum", "diagnostics")}
    return like._replace(
        noise=optax.tree.norm(old["momentum"]),  # as if the gradients so far had been unrelated
        whitening=whitening,
        shares=joined(stacks[: len(like.shares)], dict(zip(layers, old["size/shares"], strict=True))),
        peaks=joined(stacks, dict(zip(layers + outside, peaks, strict=True))),
        **same,
    )


def _natural_gradient(old: dict[str, Any], like: NaturalGradientState) -> NaturalGradientState:
    report = old["diagnostics"]
    state = like._replace(
        step=old["step"],
        damping=like.damping._replace(
            value=jnp.array(report.damping), ratio=jnp.array(report.reduction_ratio)
        ),
        diagnostics=report,
    )
    if like.step_size:
        carried = {"previous": old["previous"], "scale": old["reach"], "penalty_curvature": old["stiffness"]}
        state = state._replace(step_size=like.step_size._replace(**carried))
    direction = _direction(old["curvature"], like.direction, report.damping)
    if direction is None:
        return state  # with `batches` at 0, the running mean starts again from the next batch
    return state._replace(direction=direction, batches=old["step"] - report.skipped)


def _direction(curvature: list[Array], like: Any, damping: Array) -> Any:
    """The running factors and their inverses, or None if the blocks differ.

    They do where a weight is sliced, stacked or scaled, to which version 1 gave no Kronecker block.
    """
    if isinstance(like, LeastSquaresState):
        return like
    kronecker = isinstance(like, PreconditionerState)
    spectra, inverses = ((), like.inverse.factors) if kronecker else (like.spectra, like.penalty_spectra)
    wanted, structure = jax.tree.flatten(
        (like.fisher.factors, spectra, like.fisher.diagonal, inverses, like.fisher.diagonal)
    )
    if [x.shape for x in curvature] != [x.shape for x in wanted]:
        return None
    factors, spectra, diagonal, inverses, penalty = jax.tree.unflatten(structure, curvature)
    fisher = like.fisher._replace(factors=factors, diagonal=diagonal)
    if not kronecker:
        return like._replace(
            fisher=fisher, spectra=spectra, penalty_spectra=inverses, penalty_diagonal=penalty
        )
    shift = jnp.maximum(damping, jnp.finfo(damping.dtype).tiny)
    quotients = jax.tree.map(lambda own, added: 1 / (own + added + shift), diagonal, penalty)
    return PreconditionerState(fisher, fisher._replace(factors=inverses, diagonal=quotients))
