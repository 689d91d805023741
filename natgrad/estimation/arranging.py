"""Arrange the sites of one weight, in every part of an objective, as one Kronecker block."""

import math
from collections.abc import Sequence

import numpy as np

from natgrad.estimation.layers import Layer, Term, Use, masks_of, output_scales_of
from natgrad.operators.blocks import Atom, Block, extent
from natgrad.tracing.sites import Site
from natgrad.tracing.uses import Trace
from natgrad.tracing.views import offsets, strides_of

_DISAGREE = "its uses disagree on which axes are inputs and which are outputs"


def arrange(
    traces: Sequence[Trace], sites: Sequence[list[Site]], shapes: Sequence[tuple[int, ...]], limit: int
) -> list[Layer] | str:
    """The weight's layer in each part, given its `sites` there, or the reason that it has none."""
    everywhere = sorted((site for own in sites for site in own), key=lambda site: site.kind != "lookup")
    leaf = everywhere[0].view.leaf
    sliced = any(site.view.is_slice_of(shapes[leaf]) for site in everywhere)
    found = (_sliced if sliced else _whole)(everywhere, Block(leaf, shapes[leaf], everywhere[0].roles))
    if found is None:
        return _DISAGREE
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
        lanes = terms.setdefault((swaps[use.site], use.site.kind == "lookup"), [])
        lane = next((lane for lane in lanes if all(_share_positions(use, other) for other in lane)), None)
        if lane is None:
            lanes.append([use])
        else:
            lane.append(use)
    return tuple(Term(tuple(map(tuple, lanes)), swapped) for (swapped, _), lanes in terms.items())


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
