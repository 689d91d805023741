"""Walk a jaxpr and account for every use of every parameter."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from natgrad.checks import PyTree, is_float
from natgrad.tracing.derivatives import convolve
from natgrad.tracing.derived_views import Given, Results, derive
from natgrad.tracing.interpreter import (
    Interpreter,
    Path,
    Probes,
    Seen,
    equations,
    live,
    opened,
    scan_split,
    shape_of,
)
from natgrad.tracing.sites import Site, find_site
from natgrad.tracing.views import View, broadcast, entries, follow, repeated, strides_of

Pending = list[tuple[Site, View]]  # sites whose result has the same cotangent as a variable, and how


@dataclass
class _Scope:
    """What is known of a jaxpr's variables.

    Attributes:
        views: The views that a variable is made of.
        constant: Those that depend on neither the parameters nor the example.
        varying: Those that depend on the example.
    """

    views: dict[Any, list[View]] = field(default_factory=dict)
    constant: set[Any] = field(default_factory=set)
    varying: set[Any] = field(default_factory=set)

    def operands(self, eqn: JaxprEqn) -> tuple[Given, list[int], list[int]]:
        """The equation's operands that are views, constant and varying, by index."""
        variables = {i: v for i, v in enumerate(eqn.invars) if not isinstance(v, Literal)}
        return (
            {i: self.views[v] for i, v in variables.items() if self.views.get(v)},
            [i for i in range(len(eqn.invars)) if i not in variables or variables[i] in self.constant],
            [i for i, v in variables.items() if v in self.varying],
        )


class Trace:
    """`function(leaves, shared, *args) -> array`, traced, with what it does to each leaf.

    `args` are the example, and `shared` is the same for every example.

    Attributes:
        sites: For each leaf, its sites.
        others: For each leaf, its other uses: the primitive's name, and the view that it receives.
        tables: For each leaf, those of its other uses that add it to the activations, as sites.
    """

    def __init__(
        self, function: Callable[..., Array], leaves: Sequence[Any], shared: PyTree, *args: PyTree
    ) -> None:
        self.jaxpr = jax.make_jaxpr(lambda *x: Interpreter().call(function, *x))(leaves, shared, *args)
        self.output: Any = self.jaxpr.out_avals[0]
        self.sites: dict[int, list[Site]] = defaultdict(list)
        self.others: dict[int, list[tuple[str, View]]] = defaultdict(list)
        self.tables: dict[int, list[Site]] = defaultdict(list)
        self._shapes = [leaf.shape for leaf in leaves]
        jaxpr, first = opened(self.jaxpr), len(jax.tree.leaves((leaves, shared)))
        floats = [i for i, leaf in enumerate(leaves) if is_float(leaf) and math.prod(leaf.shape)]
        views = {jaxpr.invars[i]: [View.whole(i, leaves[i].shape)] for i in floats}
        constant = {v for v in jaxpr.invars[:first] if v not in views}
        self._walk(jaxpr, _Scope(views, constant, set(jaxpr.invars[first:])), (), jaxpr.outvars)

    def run(self, sites: Sequence[Site], probes: Probes, *args: PyTree) -> tuple[Array, Seen]:
        """The function's result with `probes` added to the sites' results, and the other operands of the
        sites and of their scales."""
        watched = [*sites, *(scale for site in sites for scale in site.view.scales)]
        interpreter = Interpreter({x.path: x.operand for x in watched}, {"conv_general_dilated": convolve})
        results, seen = interpreter.probed(self.jaxpr, jax.tree.leaves(args), probes, ())
        return results[0], seen

    def values(self) -> list[Any]:
        """The shape and dtype of everything that the function computes."""
        return [v.aval for eqn in equations(self.jaxpr) for v in eqn.outvars if hasattr(v.aval, "shape")]

    def _walk(self, jaxpr: Any, scope: _Scope, scans: Path, results: Sequence[Any]) -> None:
        used, readers = live(jaxpr, results)
        outputs: dict[Any, Pending] = defaultdict(list)
        scope.constant.update(jaxpr.constvars)
        for index, eqn in used:
            path, (given, constant, varying) = (*scans, index), scope.operands(eqn)
            if varying:
                scope.varying.update(eqn.outvars)
            elif len(constant) == len(eqn.invars) and not eqn.effects:
                scope.constant.update(eqn.outvars)
            read_once = {
                i: v for i, v in enumerate(eqn.invars) if not isinstance(v, Literal) and readers[v] == 1
            }
            pending = {i: outputs[v] for i, v in read_once.items() if outputs[v]}
            if pending and len(eqn.outvars) == 1:
                outputs[eqn.outvars[0]] = self._carry_outputs(eqn, pending, given)
            if not given:
                continue
            if eqn.primitive.name == "scan":
                self._enter(eqn, scope, path, readers)
            elif views := _rearranged(eqn, given) or derive(eqn, path, given, constant):
                scope.views.update(zip(eqn.outvars, views, strict=True))
            else:
                for site in self._use(eqn, path, given, adds_to_data=bool(varying or pending)):
                    outputs[eqn.outvars[0]].append((site, site.output))
        for result in results:
            for view in [] if isinstance(result, Literal) else scope.views.get(result, []):
                self.others[view.leaf].append(("scan" if scans else "return", view))

    def _use(self, eqn: JaxprEqn, path: Path, given: Given, *, adds_to_data: bool) -> list[Site]:
        """Record each view's use, and return those that are sites.

        Of two operands that are views, a derived one counts as the other's input.
        """
        name, found = eqn.primitive.name, []
        weights = [i for i, views in given.items() if not all(view.derived for view in views)] or list(given)
        for operand, view in ((i, view) for i, views in given.items() for view in views):
            if name != "add" and weights == [operand] and (site := find_site(eqn, path, operand, view)):
                self.sites[view.leaf].append(site)
                found.append(site)
                continue
            self.others[view.leaf].append((name, view))
            tabular = name == "add" and adds_to_data and self.is_matrix(view)
            if tabular and (table := find_site(eqn, path, operand, view._replace(derived=True))):
                self.tables[view.leaf].append(table)
        return found

    def is_matrix(self, view: View) -> bool:
        """Whether the view is a matrix, or a slice of one."""
        shape = self._shapes[view.leaf]
        return view.is_matrix or (view.is_slice_of(shape) and sum(size > 1 for size in shape) > 1)

    def _enter(self, eqn: JaxprEqn, outer: _Scope, path: Path, readers: Counter) -> None:
        body, (constants, carries) = opened(eqn.params["jaxpr"]), scan_split(eqn)
        given, constant, varying = outer.operands(eqn)
        scope = _Scope(
            constant={body.invars[i] for i in constant if i < constants},
            varying={v for i, v in enumerate(body.invars) if i in varying or (varying and i >= constants)},
        )
        length = eqn.params["length"]
        for operand, views in given.items():
            if constants <= operand < constants + carries:
                for view in views:
                    self.others[view.leaf].append(("scan", view))
            elif operand < constants:
                scope.views[body.invars[operand]] = [
                    v._replace(loops=(*v.loops, repeated(length)), spans=(*v.spans, (0, length)))
                    for v in views
                ]
            else:
                scope.views[body.invars[operand]] = [_iterated(view, length) for view in views]
        needed = [v for i, v in enumerate(body.outvars) if i < carries or readers[eqn.outvars[i]]]
        self._walk(body, scope, path, needed)

    def _carry_outputs(self, eqn: JaxprEqn, pending: dict[int, Pending], given: Given) -> Pending:
        """Follow sites' results through views and sums, and join each bias that is added to one."""
        shape = shape_of(eqn.outvars[0])
        pairs = [
            p for i in pending if math.prod(shape_of(eqn.invars[i])) == math.prod(shape) for p in pending[i]
        ]
        if eqn.primitive.name != "add":
            return [(site, moved) for site, view in pairs if (moved := follow(eqn, view))]
        pairs = [(site, view) for site, view in pairs if len(view.axes) == len(shape)]
        for bias in (view for views in given.values() for view in views):
            for site, output in sorted(pairs, key=lambda pair: pair[0].view.derived):
                if site.bias is None and site.kind != "lookup" and self._join(site, output, bias):
                    break
        return pairs

    def _join(self, site: Site, output: View, bias: View) -> bool:
        """Make `bias` the site's, if it adds one entry to each of the site's columns in each group."""
        if bias.scales or (bias.window, bias.spans) != (output.window, output.spans):
            return False
        strides = strides_of(self._shapes[bias.leaf])
        theirs = sum(entries(bias.loops + broadcast(bias, output.shape).axes, bias.start, strides))
        ours = sum(entries(output.loops + output.axes, (), [1]))
        if np.shape(theirs) != np.shape(ours):
            return False
        found = np.ravel(theirs)[np.argsort(np.ravel(ours))]
        if not site.view.derived and (bias.derived or (found != np.arange(len(found))).any()):
            return False
        site.bias, site.bias_entries = bias.leaf, found
        return True


def _iterated(view: View, length: int) -> View:
    """A view inside a scan along its first axis. A piece of a stack is there for only some iterations."""
    axis, start = view.window or (-1, 0)
    return view._replace(
        axes=view.axes[1:],
        loops=(*view.loops, view.axes[0]),
        spans=(*view.spans, (start if axis == 0 else 0, length)),
        window=(axis - 1, start) if axis > 0 else None,
        derived=view.derived or axis >= 0,
    )


def _rearranged(eqn: JaxprEqn, given: Given) -> Results | None:
    """The views of an equation that only moves its operands' entries."""
    pieces = [view for views in given.values() for view in views]
    if eqn.primitive.name != "concatenate":
        moved = [view for piece in pieces if (view := follow(eqn, piece))]
        return [moved] if len(moved) == len(pieces) else None
    if len(given) < len(eqn.invars) or any(view.window for view in pieces):
        return None
    axis, derived = eqn.params["dimension"], any(view.derived for view in pieces)
    starts = np.cumsum([0, *(shape_of(v)[axis] for v in eqn.invars)]).tolist()
    return [
        [v._replace(window=(axis, starts[i]), derived=derived) for i, views in given.items() for v in views]
    ]
