"""Prove from a jaxpr that a function treats each row of a batch alike and alone.

The function is traced on a prime number of rows, so an axis holds rows just if the prime divides its length.
Every value then either has no such axis and knows nothing of the rows, or has one, along which each entry
depends on its own row only. An equation that is not known to keep that so mixes its results. So the proof
fails for some functions whose rows are separate, but holds for none whose rows are not.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from natgrad.checks import PyTree, is_key
from natgrad.tracing.interpreter import CALLS, live, opened, scan_split, shape_of

# A value's state. A positive one is a stride: entry i of its axis of rows belongs to row i // stride % prime.
_ANY, _MIXED = 0, -1  # it is the same for every row, or independent noise; it may depend on several rows

# These act on no axis without changing its length.
_PLAIN = """abs acos acosh add add_any and asin asinh atan atan2 atanh argmax argmin bessel_i0e bessel_i1e
bitcast_convert_type broadcast_in_dim cbrt ceil clamp clz complex concatenate conj convert_element_type copy
cos cosh device_put digamma div dot_general dynamic_slice eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge
gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p logistic lt lt_to max min mul name ne
neg nextafter not or polygamma population_count pow random_bits random_fold_in random_seed random_split
random_unwrap random_wrap real reduce_and reduce_max reduce_min reduce_or reduce_precision reduce_prod
reduce_sum reduce_xor rem reshard round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic
shift_right_logical sign sin sinh slice split sqrt square squeeze stack stop_gradient sub tan tanh tile
transpose unstack xor"""
_SOURCES = {"broadcast_in_dim", "iota", "random_bits", "random_split"}  # these may make an axis of rows
# Never custom_vjp_call: its backward rule is not in the jaxpr.
_CALLS = CALLS | {"custom_jvp_call": "call_jaxpr"}


def on_prime_rows(function: Callable[[PyTree, PyTree], Any], shared: PyTree, rows: PyTree) -> tuple[Any, int]:
    """The jaxpr of `function(shared, rows)` on a prime number of rows that divides no other size, and it."""
    sizes = [n for x in jax.tree.leaves(shared) for n in jnp.shape(x)]
    sizes += [n for x in jax.tree.leaves(rows) for n in x.shape]
    primes = (n for n in itertools.count(101) if all(n % k for k in range(2, n)))
    prime = next(n for n in primes if all(size % n for size in sizes if size))
    return _traced(function, shared, rows, prime), prime


def _traced(function: Callable[[PyTree, PyTree], Any], shared: PyTree, rows: PyTree, count: int) -> Any:
    return jax.make_jaxpr(function)(
        shared, jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), rows)
    )


def sources_of_row_noise(jaxpr: Any, prime: int) -> set[int]:
    """The arguments, by index, that key the draws which a jaxpr from `on_prime_rows` makes for each row.

    There are none if any such draw has a key that the function closes over.
    """

    def draws(jaxpr: Any, given: Sequence[set[int]]) -> Iterator[set[int]]:
        sources = dict(zip(opened(jaxpr).invars, given, strict=True))
        for eqn in opened(jaxpr).eqns:
            each = [set() if isinstance(v, Literal) else sources.get(v, set()) for v in eqn.invars]
            union = set().union(*each)
            sources.update(dict.fromkeys(eqn.outvars, union))
            if eqn.primitive.name == "random_bits" and _row_axes(eqn.outvars[0], prime):
                yield union
            for inner in jaxprs_in_params(eqn.params):
                count = len(opened(inner).invars)
                yield from draws(inner, each if count == len(each) else [union] * count)

    found = list(draws(jaxpr, [{i} for i in range(len(opened(jaxpr).invars))]))
    return set().union(*found) if all(found) else set()


def rows_are_separate(function: Callable[[PyTree, PyTree], Any], shared: PyTree, rows: PyTree) -> bool:
    """Whether the jaxpr proves that row i of `function(shared, rows)` depends on row i of `rows` alone.

    A second trace, on the rows as given, shows any constant that depends on their number.
    """
    count = max(2, len(jax.tree.leaves(rows)[0]))
    try:
        jaxpr, prime = on_prime_rows(function, shared, rows)
        twin = _traced(function, shared, rows, count)
    except Exception:  # whatever the function raises at a number of rows that it does not take
        return False
    states = [_ANY] * len(jax.tree.leaves(shared)) + [1] * len(jax.tree.leaves(rows))
    return _MIXED not in _Proof(prime, count).results(jaxpr, twin, states)


def _row_axes(variable: Any, prime: int) -> list[int]:
    return [axis for axis, size in enumerate(shape_of(variable)) if size and size % prime == 0]


def _merged(states: Iterable[int]) -> int:
    strides = set(states) - {_ANY}
    return _ANY if not strides else strides.pop() if len(strides) == 1 else _MIXED


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    unreadable = any(isinstance(x, jax.core.Tracer) or is_key(x) for x in (first, second))
    return not unreadable and np.array_equal(first, second, equal_nan=True)


class _Proof:
    def __init__(self, prime: int, count: int) -> None:
        self.prime, self.count, self.plain = prime, count, set(_PLAIN.split())

    def results(self, closed: Any, twin: Any, arguments: Sequence[int]) -> list[int]:
        """The states of a jaxpr's results, given those of its arguments. `twin` is its second trace."""
        jaxpr, other = opened(closed), opened(twin)
        outlines = [
            [len(j.invars), len(j.constvars), *((e.primitive, len(e.invars)) for e in j.eqns)]
            for j in (jaxpr, other)
        ]
        if outlines[0] != outlines[1]:
            return [_MIXED] * len(jaxpr.outvars)
        states = dict(zip(jaxpr.invars, arguments, strict=True))
        constants = zip(
            jaxpr.constvars, getattr(closed, "consts", ()), getattr(twin, "consts", ()), strict=True
        )
        states |= {
            v: _ANY if _same(x, y) and not _row_axes(v, self.prime) else _MIXED for v, x, y in constants
        }

        def read(variable: Any, counterpart: Any) -> int:
            if not isinstance(variable, Literal):
                return states[variable]
            same = isinstance(counterpart, Literal) and _same(variable.val, counterpart.val)
            return _ANY if same and not _row_axes(variable, self.prime) else _MIXED

        for index, eqn in live(jaxpr, jaxpr.outvars)[0]:
            if any(isinstance(v.aval, jax.ref.AbstractRef) for v in eqn.invars):  # a write changes it later
                return [_MIXED] * len(jaxpr.outvars)
            operands = list(map(read, eqn.invars, other.eqns[index].invars))
            states.update(zip(eqn.outvars, self._step(eqn, other.eqns[index], operands), strict=True))
        return list(map(read, jaxpr.outvars, other.outvars))

    def _step(self, eqn: JaxprEqn, twin: JaxprEqn, operands: list[int]) -> list[int]:
        name = eqn.primitive.name
        if name in _CALLS:
            return self.results(eqn.params[_CALLS[name]], twin.params[_CALLS[name]], operands)
        if name == "cond" and operands[0] == _ANY:
            pairs = zip(eqn.params["branches"], twin.params["branches"], strict=True)
            return [_merged(x) for x in zip(*(self.results(*p, operands[1:]) for p in pairs), strict=True)]
        if name == "scan":
            return self._scan(eqn, twin, operands)
        return [self._primitive(eqn, twin, operands)] * len(eqn.outvars)

    def _scan(self, eqn: JaxprEqn, twin: JaxprEqn, operands: list[int]) -> list[int]:
        constants, carries = scan_split(eqn)
        bodies = eqn.params["jaxpr"], twin.params["jaxpr"]
        if eqn.params["length"] % self.prime == 0:  # over the rows: sound only as a map
            shared = not any(
                _row_axes(v, self.prime) for v in opened(bodies[0]).invars + opened(bodies[0]).outvars
            )
            inside = self.results(*bodies, [_ANY] * len(operands))
            return [_merged(operands + inside) if shared and not carries else _MIXED] * len(eqn.outvars)
        if eqn.params["length"] != twin.params["length"]:
            return [_MIXED] * len(eqn.outvars)
        while True:
            results, before = self.results(*bodies, operands), operands[constants : constants + carries]
            after = [_merged(pair) for pair in zip(before, results, strict=False)]
            if after == before:
                return after + results[carries:]
            operands = operands[:constants] + after + operands[constants + carries :]

    def _primitive(self, eqn: JaxprEqn, twin: JaxprEqn, operands: list[int]) -> int:
        name, state = eqn.primitive.name, _merged(operands)
        given, made = ([_row_axes(v, self.prime) for v in side] for side in (eqn.invars, eqn.outvars))
        if list(map(self._twin_shape, eqn.outvars)) != list(map(shape_of, twin.outvars)):
            return _MIXED
        if not any(given + made):
            return state
        if state == _MIXED or any(len(axes) > 1 for axes in given) or any(len(axes) != 1 for axes in made):
            return _MIXED
        if not any(given):
            counts = name == "iota" and made[0] == [eqn.params["dimension"]]
            return _ANY if name in _SOURCES and not counts else _MIXED
        if name == "reshape":
            return self._reshaped(eqn, given[0][0], made[0][0], state)
        variables = zip([*eqn.invars, *eqn.outvars], given + made, strict=True)
        lengths = {shape_of(v)[axes[0]] for v, axes in variables if axes}
        keeps = name in self.plain or _keeps_rows(eqn, [axes[0] if axes else None for axes in given])
        return state if keeps and len(lengths) == 1 else _MIXED

    def _twin_shape(self, variable: Any) -> tuple[int, ...]:
        return tuple(n if n % self.prime else n // self.prime * self.count for n in shape_of(variable))

    def _reshaped(self, eqn: JaxprEqn, old: int, new: int, state: int) -> int:
        """A reshape keeps the number of entries that lie between one row and the next."""
        before, after = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
        entries = (state or before[old] // self.prime) * math.prod(before[old + 1 :])
        stride, rest = divmod(entries, max(1, math.prod(after[new + 1 :])))
        whole = stride and not rest and after[new] % (stride * self.prime) == 0
        return stride if whole and not eqn.params.get("dimensions") else _MIXED


def _keeps_rows(eqn: JaxprEqn, axes: list[int | None]) -> bool:
    """Whether a primitive that can move entries along an axis leaves each operand's axis of rows alone."""
    name, params = eqn.primitive.name, eqn.params
    axis, rank = next(axis for axis in axes if axis is not None), len(shape_of(eqn.invars[0]))
    numbers: Any = params.get("dimension_numbers")
    if name in ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "top_k"):
        return axis != params.get("axis", rank - 1) % rank
    if name == "sort":
        return axis != params["dimension"]
    if name == "rev":
        return axis not in params["dimensions"]
    if name == "fft":
        return axis < rank - len(params["fft_lengths"])
    if name == "pad":
        return not any(params["padding_config"][axis])
    if name in ("reduce_window_max", "reduce_window_min", "reduce_window_sum", "select_and_gather_add"):
        steps = (params[key][axis] for key in ("window_dimensions", "window_strides", "base_dilation"))
        return set(steps) == {1} and not any(params["padding"][axis])
    if name == "conv_general_dilated":
        return axes == [numbers.lhs_spec[0], None] and params["batch_group_count"] == 1
    if name == "dynamic_update_slice":
        return axes[0] == axes[1]
    if name == "gather":
        whole = params["slice_sizes"][axis] == shape_of(eqn.invars[0])[axis] if axes[0] is not None else False
        return axes[0] is None or whole or axis in numbers.operand_batching_dims
    if name in ("scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max"):
        windows = axes[1] is None and axis not in numbers.inserted_window_dims
        return None not in (axes[0], axes[2]) and (windows or axis in numbers.operand_batching_dims)
    return False
