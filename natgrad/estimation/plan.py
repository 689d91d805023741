"""Which block each parameter gets, and why."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from natgrad.checks import PyTree, is_float, require_count
from natgrad.estimation.examples import PerExample, as_one_example, separately
from natgrad.estimation.layers import Layer, Term, Use, masks_of, output_scales_of
from natgrad.memory import readable
from natgrad.model import Data, Objective, Part, as_data, parts_of, shapes_of
from natgrad.operators.blocks import Atom, Block, extent
from natgrad.operators.space import working_dtype
from natgrad.tracing.sites import Site
from natgrad.tracing.uses import Trace
from natgrad.tracing.views import offsets, strides_of

MAX_FACTOR_SIZE = 8192


@dataclass(frozen=True)
class Entry:
    """One parameter's `block` ("kronecker" or "diagonal"), the `reason`, and its K-FAC `memory` in bytes."""

    block: str
    reason: str
    memory: int


class Plan(Mapping[str, Entry]):
    """Maps each parameter's path to its `Entry`, and prints as a table."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, path: str) -> Entry:
        return self._entries[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        rows = [("parameter", "block", "memory", "reason")]
        rows += [(path or "params", e.block, readable(e.memory), e.reason) for path, e in self.items()]
        rows += [("total", "", readable(sum(e.memory for e in self.values())), "")]
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{a:<{width}}  {b:<9}  {c:>8}  {d}".rstrip() for a, b, c, d in rows)


def explain(
    model: Objective,
    params: PyTree,
    batch: Data,
    *,
    max_factor_size: int = MAX_FACTOR_SIZE,
    strict: bool = False,
) -> Plan:
    """The block that each parameter gets, by `jax.tree_util.keystr` of its path. Only shapes are read.

    The options are those of `natgrad.fisher`.
    """
    batch = shapes_of(as_data(model, batch))
    entries: list[Entry] = []

    def traced(part: Part, params: PyTree) -> PerExample:
        whole, example = as_one_example(part.model, part.batch)
        return separately(part.model, params, part.batch) or PerExample(whole, params, example)

    def plan(params: PyTree, data: Any) -> None:
        parts = [traced(part, params) for part in parts_of(model, data)]
        (layers, *_), reasons = find_layers(parts, max_factor_size, strict=strict)
        sizes = {leaf: 0 for layer in layers for leaf in layer.block.leaves}
        sizes |= {layer.block.weight: sum(map(math.prod, layer.factor_shapes)) for layer in layers}
        for i, leaf in enumerate(parts[0].leaves):
            memory = sizes.get(i, leaf.size) * working_dtype(params).itemsize
            entries.append(Entry("kronecker" if i in sizes else "diagonal", reasons[i], memory))

    jax.eval_shape(plan, params, batch)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(params)]
    return Plan(dict(zip(paths, entries, strict=True)))


class LayerPlan(NamedTuple):
    """Each part's Kronecker layers, which have the same blocks, and the reason for every leaf's block."""

    by_part: list[list[Layer]]
    reasons: dict[int, str]


def find_layers(parts: Sequence[PerExample], max_factor_size: int, *, strict: bool = False) -> LayerPlan:
    """The layers of an objective's parts."""
    require_count("max_factor_size", max_factor_size)
    traces, space, leaves = [examples.trace for examples in parts], parts[0].space, parts[0].leaves
    layers: dict[int, list[Layer]] = {}
    joined: dict[int, int] = {}  # each bias, and its weight
    reasons, fallbacks = {}, []
    # Tables come last, since one that is a layer's bias is joined to that instead.
    for i in sorted(range(len(leaves)), key=lambda i: any(trace.tables[i] for trace in traces)):
        others = [use for trace in traces for use in trace.others[i]]
        tabular = i not in joined and len(others) == sum(len(trace.tables[i]) for trace in traces)
        sites = [trace.sites[i] + trace.tables[i] * tabular for trace in traces]
        used = [site for own in sites for site in own]
        if not used and not others:
            reasons[i] = f"{'unused' if is_float(leaves[i]) else 'not floating-point'}, so its Fisher is 0"
        elif others and not tabular:
            names = ", ".join(sorted({name for name, _ in others}))
            reasons[i] = f"used by {names}, not as the one parameter of a product, convolution or lookup"
        elif leaves[i].ndim == 1 and all(site.kind == "lookup" for site in used):
            reasons[i] = "a vector that is looked up"
            continue
        elif isinstance(found := _arrange(traces, sites, space.shapes, max_factor_size), str):
            reasons[i] = found
        else:
            layers[i], reasons[i] = found, _describe(found, max_factor_size)
            joined |= {} if found[0].block.bias is None else {found[0].block.bias: i}
            continue
        if any(trace.sites[i] for trace in traces) or any(traces[0].is_matrix(view) for _, view in others):
            fallbacks.append(i)
    paths = space.paths
    reasons |= {bias: f"bias, joined to params{paths[weight]}" for bias, weight in joined.items()}
    if strict and (listed := [f"\n  params{paths[i]}: {reasons[i]}" for i in fallbacks if i not in joined]):
        raise ValueError(
            f"With strict=True, no matrix may fall back to a diagonal block, but these do:{''.join(listed)}\n"
            "Their diagonals are exact: accept them with strict=False, or move them from params to `context`."
        )
    return LayerPlan([[layers[i][part] for i in sorted(layers)] for part in range(len(parts))], reasons)


def _describe(parts: list[Layer], limit: int) -> str:
    layer, sites = parts[0], [site for layer in parts for site in layer.sites]
    groups, rows, cols = layer.matrix.sizes
    notes = [f"{' and '.join(dict.fromkeys(site.kind for site in sites))}, {rows} -> {cols}"]
    if groups > 1:
        notes.append(f"{groups} groups")
    if len(sites) > 1:
        notes.append(f"{len(sites)} uses")
    if (positions := sum(site.positions for site in sites)) > len(sites):
        notes.append(f"shared over {positions} positions")
    if layer.masked:
        return "; ".join([*notes, "masked, so each output has an input factor of its own"])
    for side, size, full in zip(("input", "output"), (rows, cols), layer.full, strict=True):
        if not full:
            one_hot = side == "input" and any(site.kind == "lookup" for site in sites)
            notes.append(
                f"{side} factor diagonal" + ("" if one_hot else f" ({size} exceeds max_factor_size={limit})")
            )
    return "; ".join(notes)


def _arrange(
    traces: Sequence[Trace], sites: Sequence[list[Site]], shapes: Sequence[tuple[int, ...]], limit: int
) -> list[Layer] | str:
    """The weight's layer in each part, given its `sites` there, or the reason that it has none."""
    everywhere = sorted((site for own in sites for site in own), key=lambda site: site.kind != "lookup")
    leaf = everywhere[0].view.leaf
    sliced = any(site.view.is_slice_of(shapes[leaf]) for site in everywhere)
    found = (_sliced if sliced else _whole)(everywhere, Block(leaf, shapes[leaf], everywhere[0].roles))
    if found is None:
        return "its uses disagree on which axes are inputs and which are outputs"
    block, uses, swaps = found
    masked = any(map(masks_of, everywhere))
    if masked:
        keys = [{tuple(mask.key for mask in masks_of(site)) for site in own} for own in sites]
        if any(swaps.values()) or any(len(own) > 1 for own in keys):
            return "its uses have different masks"
    terms = [_terms([uses[site] for site in everywhere if site in own], swaps) for own in sites]
    if not any(swaps.values()) and _has_own_bias(traces, list(uses.values()), block, shapes):
        block = block._replace(bias=everywhere[0].bias, bias_shape=shapes[everywhere[0].bias])  # type: ignore[index]
    groups, rows, cols = block.sizes
    full = (everywhere[0].kind != "lookup" and (rows <= limit or masked), cols <= limit and not masked)
    if masked and full[0] and groups * cols * rows**2 > limit**2:
        needed = math.ceil(rows * math.sqrt(groups * cols))
        return (
            f"masked, so each output needs an input factor of its own; max_factor_size={needed} allows that"
        )
    return [Layer(block, own, full, masked) for own in terms]


_Arrangement = tuple[Block, dict[Site, Use], dict[Site, bool]]  # the block, and each site's use and direction


def _whole(sites: list[Site], block: Block) -> _Arrangement | None:
    """Every site must read the leaf as the first does, or transposed."""
    swaps = {}
    for site in sites:
        groups, rows, cols = site.roles
        swaps[site] = block._replace(roles=site.roles).key != block.key
        if swaps[site] and (
            site.kind == "lookup" or block._replace(roles=(groups, cols, rows)).key != block.key
        ):
            return None
    return (
        block,
        {site: Use(site, *(np.arange(extent(role)) for role in site.roles)) for site in sites},
        swaps,
    )


def _sliced(sites: list[Site], block: Block) -> _Arrangement | None:
    """Each axis of the leaf takes one role. One that is only ever indexed, as in `W[i]`, makes groups."""
    roles: dict[int, int] = {}
    swaps = {}
    for site in sites:
        own = [(atom.axis, role) for role, atoms in enumerate(site.roles) for atom in atoms if atom.size > 1]
        turned = [(axis, role and 3 - role) for axis, role in own]
        swaps[site] = any(roles.get(axis, role) != role for axis, role in own)
        if swaps[site] and site.kind == "lookup":
            return None
        for axis, role in turned if swaps[site] else own:
            if roles.setdefault(axis, role) != role:
                return None
    indexed = 1 if sites[0].kind == "lookup" else 0  # a table's indexed axes number its rows
    axes = [[a for a in range(len(block.shape)) if roles.get(a, indexed) == role] for role in range(3)]

    def places(site: Site, role: int) -> np.ndarray:
        own = axes[role and 3 - role if swaps[site] else role]
        strides = np.zeros(len(block.shape), int)
        strides[own] = strides_of([block.shape[axis] for axis in own])
        return strides @ site.view.start + offsets(site.roles[role], strides.tolist())

    groups, rows, cols = (tuple(Atom(axis, block.shape[axis], 1) for axis in own) for own in axes)
    uses = {site: Use(site, *(places(site, role) for role in range(3))) for site in sites}
    return block._replace(roles=(groups, rows, cols)), uses, swaps


def _terms(uses: list[Use], swaps: dict[Site, bool]) -> tuple[Term, ...]:
    terms: dict[tuple[bool, bool], list[list[Use]]] = {}
    for use in uses:
        segments = terms.setdefault((swaps[use.site], use.site.kind == "lookup"), [])
        segment = next(
            (segment for segment in segments if all(_share_positions(use, other) for other in segment)), None
        )
        if segment is None:
            segments.append([use])
        else:
            segment.append(use)
    return tuple(Term(tuple(map(tuple, segments)), swapped) for (swapped, _), segments in terms.items())


def _share_positions(first: Use, second: Use) -> bool:
    if first.site.positions != second.site.positions:
        return False
    if not np.isin(first.groups, second.groups).any():
        return True
    scales = [[scale.key for scale in use.site.view.scales] for use in (first, second)]
    same_inputs = (first.site.source, scales[0]) == (second.site.source, scales[1])
    same_places = np.array_equal(first.groups, second.groups) and np.array_equal(first.inputs, second.inputs)
    return same_inputs and same_places and not np.isin(first.outputs, second.outputs).any()


def _has_own_bias(
    traces: Sequence[Trace], uses: list[Use], block: Block, shapes: Sequence[tuple[int, ...]]
) -> bool:
    """A bias is one more input only if it is added after every use of the weight, and nowhere else."""
    bias, (groups, _, cols) = uses[0].site.bias, block.sizes
    if bias is None or math.prod(shapes[bias]) != groups * cols or any(t.sites[bias] for t in traces):
        return False
    return sum(len(trace.others[bias]) for trace in traces) == len(uses) and all(
        site.bias == bias
        and not output_scales_of(site)
        and np.array_equal(site.bias_entries, np.add.outer(cols * own_groups, outputs).ravel())  # type: ignore[arg-type]
        for site, own_groups, _, outputs in uses
    )
