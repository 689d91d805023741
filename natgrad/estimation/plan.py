"""Which block each parameter gets, and why."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from natgrad.checks import PyTree, is_float, require_count
from natgrad.estimation.arranging import arrange
from natgrad.estimation.examples import PerExample, as_one_example, separately
from natgrad.estimation.layers import Layer
from natgrad.memory import readable
from natgrad.model import Data, Objective, as_data, parts_of, shapes_of
from natgrad.operators.space import working_dtype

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

    def plan(params: PyTree, data: Any) -> None:
        each = [(part.model, params, part.batch) for part in parts_of(model, data)]
        parts = [separately(*part) or PerExample(*as_one_example(*part)) for part in each]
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


def find_layers(
    parts: Sequence[PerExample], max_factor_size: int, *, strict: bool = False, derived: bool = True
) -> LayerPlan:
    """The layers of an objective's parts.

    Without `derived`, a weight that is sliced, stacked, scaled or added as a table gets a diagonal block.
    That is the layout of version 1 of `natural_gradient`'s state.
    """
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
        elif not derived and any(site.view.derived for site in used):
            reasons[i] = "sliced, stacked, scaled or added as a table"
        elif isinstance(found := arrange(traces, sites, space.shapes, max_factor_size), str):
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
