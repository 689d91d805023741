"""Walk a jaxpr and account for every use of every parameter."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from natgrad.checks import PyTree, is_float
from natgrad.tracing.convolution import convolve
from natgrad.tracing.interpreter import Interpreter, Path, Probes, Seen, equations, opened, scan_split
from natgrad.tracing.sites import Site, find_site
from natgrad.tracing.views import View, follow, repeated, signature

Views = dict[Any, list[View]]  # a variable is one view, or a concatenation of several
Outputs = dict[Any, list[tuple[Site, View]]]  # variables that have the same cotangent as a site's result


class Trace:
    """`function(leaves, *args) -> array`, traced, with what it does to each leaf.

    Attributes:
        sites: For each leaf, its sites.
        others: For each leaf, its other uses: the primitive's name, and the view that it receives.
    """

    def __init__(self, function: Callable[..., Array], leaves: Sequence[Any], *args: PyTree) -> None:
        nested = jax.make_jaxpr(function)(leaves, *args)
        flat = jax.tree.leaves((leaves, args))
        self.jaxpr = jax.make_jaxpr(lambda *x: Interpreter()(nested, x))(*flat)
        self.output: Any = self.jaxpr.out_avals[0]
        self.sites: dict[int, list[Site]] = defaultdict(list)
        self.others: dict[int, list[tuple[str, View]]] = defaultdict(list)
        self._shapes = [leaf.shape for leaf in leaves]
        jaxpr = opened(self.jaxpr)
        floats = [i for i, leaf in enumerate(leaves) if is_float(leaf) and math.prod(leaf.shape)]
        self._walk(
            jaxpr, {jaxpr.invars[i]: [View.whole(i, leaves[i].shape)] for i in floats}, (), jaxpr.outvars
        )

    def run(self, sites: Sequence[Site], probes: Probes, *args: PyTree) -> tuple[Array, Seen]:
        """The function's result with `probes` added to the sites' results, and the sites' other operands."""
        interpreter = Interpreter(
            {site.path: site.operand for site in sites}, {"conv_general_dilated": convolve}
        )
        results, seen = interpreter.probed(self.jaxpr, jax.tree.leaves(args), probes, ())
        return results[0], seen

    def values(self) -> list[Any]:
        """The shape and dtype of everything that the function computes."""
        return [v.aval for eqn in equations(self.jaxpr) for v in eqn.outvars if hasattr(v.aval, "shape")]

    def _walk(self, jaxpr: Any, views: Views, path: Path, results: Sequence[Any]) -> None:
        live, readers = _live(jaxpr, results)
        outputs: Outputs = {}
        for index, eqn in live:
            name, result = eqn.primitive.name, eqn.outvars[0]
            variables = {i: v for i, v in enumerate(eqn.invars) if not isinstance(v, Literal)}
            given = {i: views[v] for i, v in variables.items() if v in views}
            pending = {i: outputs[v] for i, v in variables.items() if v in outputs and readers[v] == 1}
            if pending:
                outputs[result] = self._carry_outputs(eqn, pending, given)
            if not given:
                continue
            if name == "scan":
                self._enter(eqn, given, (*path, index), readers)
            elif moved := _as_view(eqn, given):
                views[result] = moved
            else:
                for operand, view in ((i, view) for i, pieces in given.items() for view in pieces):
                    if len(given) == 1 and (site := find_site(eqn, (*path, index), operand, view)):
                        self.sites[view.leaf].append(site)
                        outputs.setdefault(result, []).append((site, site.output))
                    else:
                        self.others[view.leaf].append((name, view))
        for result in results:
            for view in [] if isinstance(result, Literal) else views.get(result, []):
                self.others[view.leaf].append(("scan" if path else "return", view))

    def _enter(self, eqn: JaxprEqn, given: dict[int, list[View]], path: Path, readers: Counter) -> None:
        body, (constants, carries) = opened(eqn.params["jaxpr"]), scan_split(eqn)
        inside: Views = {}
        for operand, pieces in given.items():
            if operand < constants:
                loop = repeated(eqn.params["length"])
                inside[body.invars[operand]] = [view._replace(loops=(*view.loops, loop)) for view in pieces]
            elif operand >= constants + carries and not any(view.window for view in pieces):
                inside[body.invars[operand]] = [
                    View(v.leaf, v.axes[1:], (*v.loops, v.axes[0])) for v in pieces
                ]
            else:
                for view in pieces:
                    self.others[view.leaf].append(("scan", view))
        needed = [v for i, v in enumerate(body.outvars) if i < carries or readers[eqn.outvars[i]]]
        self._walk(body, inside, path, needed)

    def _carry_outputs(
        self, eqn: JaxprEqn, pending: dict[int, list[tuple[Site, View]]], given: dict[int, list[View]]
    ) -> list[tuple[Site, View]]:
        """Follow sites' results through views and sums, and join each bias that is added to one."""
        size = math.prod(eqn.outvars[0].aval.shape)  # type: ignore[attr-defined]
        pairs = [p for i in pending if math.prod(eqn.invars[i].aval.shape) == size for p in pending[i]]  # type: ignore
        if eqn.primitive.name != "add":
            return [(site, moved) for site, view in pairs if (moved := follow(eqn, view))]
        pairs = [(site, view) for site, view in pairs if len(view.axes) == len(eqn.outvars[0].aval.shape)]  # type: ignore
        for bias in (view for pieces in given.values() for view in pieces):
            for site, view in pairs:
                same = signature(bias, self._shapes[bias.leaf], view.shape) == signature(view, (), view.shape)
                if same and site.bias is None and site.kind != "lookup":
                    site.bias = bias.leaf
                    break
        return pairs


def _live(jaxpr: Any, results: Sequence[Any]) -> tuple[list[tuple[int, JaxprEqn]], Counter]:
    """The equations that the results depend on, and how often each variable is read."""
    readers = Counter(v for v in results if not isinstance(v, Literal))
    live = []
    for index, eqn in reversed(list(enumerate(jaxpr.eqns))):
        if any(readers[v] for v in eqn.outvars):
            live.append((index, eqn))
            readers.update(v for v in eqn.invars if not isinstance(v, Literal))
    return live[::-1], readers


def _as_view(eqn: JaxprEqn, given: dict[int, list[View]]) -> list[View] | None:
    pieces = [view for views in given.values() for view in views]
    if eqn.primitive.name != "concatenate":
        moved = [view for piece in pieces if (view := follow(eqn, piece))]
        return moved if len(moved) == len(pieces) else None
    if len(given) < len(eqn.invars) or any(view.window for view in pieces):
        return None
    axis = eqn.params["dimension"]
    starts = [sum(view.shape[axis] for view in pieces[:i]) for i in range(len(pieces))]
    return [view._replace(window=(axis, start)) for view, start in zip(pieces, starts, strict=True)]
