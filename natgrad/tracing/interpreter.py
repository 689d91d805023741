"""Evaluate a jaxpr, with calls inlined and a probe added to the result of chosen equations."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

Path = tuple[int, ...]  # an equation's index, after those of the scans around it
Seen = dict[Path, list[Array]]
Probes = Mapping[Path, Array]

# Never custom_jvp_call or custom_vjp_call: inlining one would drop its rule.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}


def opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Every equation, at any depth."""
    for eqn in opened(jaxpr).eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def scan_split(eqn: JaxprEqn) -> tuple[int, int]:
    """A scan's numbers of constants and carries, from ranks: JAX versions name them differently."""
    body = opened(eqn.params["jaxpr"])
    whole, carries = (
        sum(len(a.aval.shape) == len(b.aval.shape) for a, b in zip(outer, inner, strict=True))  # type: ignore
        for outer, inner in ((eqn.invars, body.invars), (eqn.outvars, body.outvars))
    )
    return whole - carries, carries


def evaluate(
    closed: Any, args: Sequence[Any], probes: Probes, skip: Mapping[Path, int]
) -> tuple[list[Any], Seen]:
    """The results, and the operands of each probed equation but the one at index `skip[path]`.

    Inside a scan, probes and operands have one more leading axis, for the iterations.
    """
    jaxpr = opened(closed)
    values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, args, strict=True))
    seen: Seen = {}

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, Literal) else values[v] for v in variables]

    for index, eqn in enumerate(jaxpr.eqns):
        name, operands = eqn.primitive.name, read(eqn.invars)
        if name in _CALLS:
            results, _ = evaluate(eqn.params[_CALLS[name]], operands, {}, {})
        elif name == "scan":
            results, inner = _scan(eqn, operands, _below(index, probes), _below(index, skip))
            seen.update({(index, *path): x for path, x in inner.items()})
        else:
            with eqn.ctx.manager:
                result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
            if (index,) in probes:
                result = result + probes[index,]
                seen[index,] = [x for i, x in enumerate(operands) if i != skip[index,]]
            results = result if eqn.primitive.multiple_results else [result]
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars), seen


def _below(index: int, mapping: Mapping[Path, Any]) -> dict[Path, Any]:
    return {path[1:]: x for path, x in mapping.items() if path[0] == index}


def _scan(
    eqn: JaxprEqn, operands: list[Any], probes: Probes, skip: Mapping[Path, int]
) -> tuple[list[Any], Seen]:
    constants, carries = scan_split(eqn)

    def body(carry: list[Any], step: tuple[list[Any], Probes]) -> tuple[list[Any], Any]:
        results, seen = evaluate(
            eqn.params["jaxpr"], [*operands[:constants], *carry, *step[0]], step[1], skip
        )
        return results[:carries], (results[carries:], seen)

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    start, scanned = operands[constants : constants + carries], operands[constants + carries :]
    carry, (stacked, seen) = jax.lax.scan(body, start, (scanned, probes), **options)
    return [*carry, *stacked], seen
