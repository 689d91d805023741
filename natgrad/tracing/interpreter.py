"""Evaluate a jaxpr, with calls inlined and a probe added to the result of chosen equations."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from natgrad.checks import PyTree

Path = tuple[int, ...]  # an equation's index, after those of the scans around it
Seen = dict[Path, list[Array]]
Probes = Mapping[Path, Array]

CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")  # never inlined, which would drop the rule
CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}


def opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Every equation, at any depth."""
    for eqn in opened(jaxpr).eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def live(jaxpr: Any, results: Sequence[Any]) -> tuple[list[tuple[int, JaxprEqn]], Counter]:
    """The equations that the results depend on, by index, and how often each variable is read.

    An equation with effects always counts, since it may write to a reference that a later one reads.
    """
    readers = Counter(v for v in results if not isinstance(v, Literal))
    found = []
    for index, eqn in reversed(list(enumerate(jaxpr.eqns))):
        if eqn.effects or any(readers[v] for v in eqn.outvars):
            found.append((index, eqn))
            readers.update(v for v in eqn.invars if not isinstance(v, Literal))
    return found[::-1], readers


def shape_of(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def scan_split(eqn: JaxprEqn) -> tuple[int, int]:
    """A scan's numbers of constants and carries, from ranks: JAX versions name them differently."""
    body = opened(eqn.params["jaxpr"])
    whole, carries = (
        sum(len(a.aval.shape) == len(b.aval.shape) for a, b in zip(outer, inner, strict=True))  # type: ignore
        for outer, inner in ((eqn.invars, body.invars), (eqn.outvars, body.outvars))
    )
    return whole - carries, carries


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changed_params: Any) -> list[Any]:
    """The equation's results for these operands."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changed_params))
    return result if eqn.primitive.multiple_results else [result]


@dataclass(frozen=True)
class Interpreter:
    """Evaluates jaxprs.

    Attributes:
        weights: For each equation to watch, which of its operands is the parameter.
        rules: Replacements for primitives, by name: `rule(*operands, params) -> result`.
    """

    weights: Mapping[Path, int] = field(default_factory=dict)
    rules: Mapping[str, Callable[..., Array]] = field(default_factory=dict)

    def __call__(self, closed: Any, args: Sequence[Any]) -> list[Any]:
        return self.probed(closed, args, {}, ())[0]

    def call(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """`function(*args)`, traced and then evaluated by this interpreter."""
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        return jax.tree.unflatten(jax.tree.structure(shapes), self(jaxpr, jax.tree.leaves(args)))

    def probed(self, closed: Any, args: Sequence[Any], probes: Probes, scans: Path) -> tuple[list[Any], Seen]:
        """The results, and the other operands of each watched equation.

        For an equation in a scan, its probe and its operands have one more leading axis, for the iterations.
        """
        jaxpr = opened(closed)
        values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
        values.update(zip(jaxpr.invars, args, strict=True))
        seen: Seen = {}

        def read(variables: Sequence[Any]) -> list[Any]:
            return [v.val if isinstance(v, Literal) else values[v] for v in variables]

        for index, eqn in enumerate(jaxpr.eqns):
            name, operands, path = eqn.primitive.name, read(eqn.invars), (*scans, index)
            if name in CALLS:
                results = self.enter(eqn, operands)
            elif name == "sharding_constraint":  # it is meant for a whole batch, and would gather one example
                results = operands
            elif name == "scan":
                inside = {key: probe for key, probe in probes.items() if key[: len(path)] == path}
                results, more = self._scan(eqn, operands, inside, path)
                seen.update(more)
            elif name in self.rules:
                results = [self.rules[name](*operands, eqn.params)]
            else:
                results = self.evaluate(eqn, operands)
            if path in probes:
                results = [results[0] + probes[path]]
            if path in self.weights:
                seen[path] = [x for i, x in enumerate(operands) if i != self.weights[path]]
            values.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars), seen

    def enter(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        """The results of a call, which is inlined."""
        return self(eqn.params[CALLS[eqn.primitive.name]], operands)

    def evaluate(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        """The results of an equation that is neither a call nor a scan, and has no rule."""
        return bind(eqn, operands)

    def _scan(self, eqn: JaxprEqn, operands: list[Any], probes: Probes, path: Path) -> tuple[list[Any], Seen]:
        constants, carries = scan_split(eqn)

        def body(carry: list[Any], step: tuple[list[Any], Probes]) -> tuple[list[Any], Any]:
            args = [*operands[:constants], *carry, *step[0]]
            results, seen = self.probed(eqn.params["jaxpr"], args, step[1], path)
            return results[:carries], (results[carries:], seen)

        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        start, scanned = operands[constants : constants + carries], operands[constants + carries :]
        carry, (stacked, seen) = jax.lax.scan(body, start, (scanned, probes), **options)
        return [*carry, *stacked], seen
