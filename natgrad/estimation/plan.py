"""Which block each parameter gets, and why."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax

from natgrad.checks import PyTree, is_float, require_count
from natgrad.estimation.examples import Examples, as_one_example, separately
from natgrad.memory import readable
from natgrad.model import Batch, Model, as_batch, shapes_of
from natgrad.operators.blocks import Block
from natgrad.operators.space import working_dtype
from natgrad.tracing.sites import Site

MAX_FACTOR_SIZE = 8192


class Term(NamedTuple):
    """Sites that read a block the same way round. In a `swapped` term, the inputs run along the columns."""

    sites: tuple[Site, ...]
    swapped: bool


class Layer(NamedTuple):
    """A Kronecker block, and whether the factors of its rows and of its columns are `full` or diagonal."""

    block: Block
    terms: tuple[Term, ...]
    full: tuple[bool, bool]

    @property
    def sites(self) -> list[Site]:
        return [site for term in self.terms for site in term.sites]

    @property
    def factor_shapes(self) -> list[tuple[int, ...]]:
        groups, *sizes = self.block.sizes
        return [(groups, n, n) if full else (groups, n) for n, full in zip(sizes, self.full, strict=True)]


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
    model: Model,
    params: PyTree,
    batch: Batch | tuple,
    *,
    max_factor_size: int = MAX_FACTOR_SIZE,
    strict: bool = False,
) -> Plan:
    """The block that each parameter gets, by `jax.tree_util.keystr` of its path. Only shapes are read.

    The options are those of `natgrad.fisher`.
    """
    batch = shapes_of(as_batch(batch))
    entries: list[Entry] = []

    def plan(params: PyTree, batch: Batch) -> None:
        examples = separately(model, params, batch) or Examples(*as_one_example(model, params, batch))
        layers, reasons = find_layers(examples, max_factor_size, strict)
        sizes = {leaf: 0 for layer in layers for leaf in layer.block.leaves}
        sizes |= {layer.block.weight: sum(map(math.prod, layer.factor_shapes)) for layer in layers}
        for i, leaf in enumerate(examples.leaves):
            memory = sizes.get(i, leaf.size) * working_dtype(params).itemsize
            entries.append(Entry("kronecker" if i in sizes else "diagonal", reasons[i], memory))

    jax.eval_shape(plan, params, batch)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(params)]
    return Plan(dict(zip(paths, entries, strict=True)))


def find_layers(
    examples: Examples, max_factor_size: int, strict: bool = False
) -> tuple[list[Layer], dict[int, str]]:
    """The Kronecker layers, and the reason for every leaf's block."""
    require_count("max_factor_size", max_factor_size)
    trace, paths = examples.trace, examples.space.paths
    layers, reasons, fallbacks = [], {}, []
    for i, leaf in enumerate(examples.leaves):
        sites, others = trace.sites[i], trace.others[i]
        if not sites and not others:
            reasons[i] = (
                "unused, so its Fisher is 0" if is_float(leaf) else "not floating-point, so its Fisher is 0"
            )
        elif others:
            names = ", ".join(sorted({name for name, _ in others}))
            reasons[i] = f"used by {names}, not as the one parameter of a product, convolution or lookup"
        elif leaf.ndim == 1 and all(site.kind == "lookup" for site in sites):
            reasons[i] = "a vector that is looked up"
            continue
        elif layer := _layer(examples, i, max_factor_size):
            layers.append(layer)
            reasons[i] = _describe(layer, max_factor_size)
            continue
        else:
            reasons[i] = "its uses disagree on which axes are inputs and which are outputs"
        if sites or any(view.is_matrix for _, view in others):
            fallbacks.append(i)
    joined = {layer.block.bias: layer.block.weight for layer in layers if layer.block.bias is not None}
    reasons |= {bias: f"bias, joined to params{paths[weight]}" for bias, weight in joined.items()}
    if strict and (listed := [f"\n  params{paths[i]}: {reasons[i]}" for i in fallbacks if i not in joined]):
        raise ValueError(
            f"With strict=True, no matrix may fall back to a diagonal block, but these do:{''.join(listed)}\n"
            "Their diagonals are exact: accept them with strict=False, or move them from params to `context`."
        )
    return layers, reasons


def _layer(examples: Examples, leaf: int, limit: int) -> Layer | None:
    trace, shapes = examples.trace, examples.space.shapes
    sites = sorted(trace.sites[leaf], key=lambda site: site.kind != "lookup")
    block = Block(leaf, shapes[leaf], sites[0].roles)
    terms: dict[tuple[bool, bool], list[Site]] = {}
    for site in sites:
        groups, rows, cols = site.roles
        swapped = block._replace(roles=site.roles).key != block.key
        if swapped and (site.kind == "lookup" or block._replace(roles=(groups, cols, rows)).key != block.key):
            return None
        terms.setdefault((swapped, site.kind == "lookup"), []).append(site)
    # A bias is one more input only if it is added after every use of the weight, and nowhere else.
    bias = sites[0].bias
    if bias is not None and len(terms) == 1 and all(site.bias == bias for site in sites):
        exclusive = not trace.sites[bias] and len(trace.others[bias]) == len(sites)
        if exclusive and math.prod(shapes[bias]) == block.sizes[0] * block.sizes[2]:
            block = block._replace(bias=bias, bias_shape=shapes[bias])
    full = (sites[0].kind != "lookup" and block.sizes[1] <= limit, block.sizes[2] <= limit)
    return Layer(block, tuple(Term(tuple(group), swapped) for (swapped, _), group in terms.items()), full)


def _describe(layer: Layer, limit: int) -> str:
    (groups, rows, cols), sites = layer.block.sizes, layer.sites
    notes = [f"{' and '.join(dict.fromkeys(site.kind for site in sites))}, {rows} → {cols}"]
    if groups > 1:
        notes.append(f"{groups} groups")
    if len(sites) > 1:
        notes.append(f"{len(sites)} uses")
    if (positions := sum(site.positions for site in sites)) > len(sites):
        notes.append(f"shared over {positions} positions")
    for side, size, full in zip(("input", "output"), (rows, cols), layer.full, strict=True):
        if not full:
            one_hot = side == "input" and sites[0].kind == "lookup"
            notes.append(
                f"{side} factor diagonal" + ("" if one_hot else f" ({size} exceeds max_factor_size={limit})")
            )
    return "; ".join(notes)
