"""Adam in the Fisher's coordinates, held to a KL budget by the true KL on kept rows.

Each step descends  loss(new rows) + λ·KL(kept rows),  and the KL that it measures steers λ and the rate.
Replayed rows are soon learnt by heart, so once they repeat, the KL that steers is measured on other rows.
Where several sets of rows are kept, each has its own λ and the whole budget, and they take turns.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from natgrad.checks import NotFiniteError
from natgrad.finetuning.coordinates import Change, Coordinates, Point, origin
from natgrad.finetuning.devices import device_count, placed
from natgrad.finetuning.measuring import (
    inverse_weights,
    kl_by_row,
    loss_by_row,
    mean_loss,
    measured,
)
from natgrad.finetuning.problem import KeptRows, TuningProblem
from natgrad.finetuning.replay import REPLAYED, Turn, turns
from natgrad.finetuning.rows import Rows, width
from natgrad.finetuning.sketch import RANK, FisherSketch
from natgrad.memory import require_memory
from natgrad.model import Batch

_ADAM = optax.scale_by_adam(b1=0.5, b2=0.99, eps=1e-15)
_RATE = 0.85  # over √steps, at which noise alone takes the entries of z to a size of about 1
_WARM_UP, _DECAY = 0.1, 0.7  # shares of the steps
_NEW_KL = 0.05  # of the first loss: the KL on new rows that counts as much as the budget does on kept ones
# The steps are sized for a budget of at most this, or this share of the KL on new rows. Longer steps would
# fill a larger budget with noise, which costs gain. Such a budget lowers λ instead.
_NOISE_KL, _NOISE_SHARE = 0.02, 0.1
_FOLLOWING = 0.25  # the share by which the smoothed KL moves to a measurement. A rarer check counts double
_RISE = 0.3  # the share of the steps in which the KL is let rise to the budget
_STEERING, _FASTEST = 0.03, 0.2  # how far log λ can fall in one turn, and rise. A few rows tell the KL poorly
_MULTIPLIERS = (0.03, 1000.0)  # the range of λ over the first λ
_PROBE = 512  # positions of each set of rows that size the coordinates


class TrainingState(NamedTuple):
    """All that changes in training.

    Attributes:
        multipliers: For each kept set, λ over the first λ.
        kls: For each kept set, the smoothed KL.
        history: Each step's loss and KL, `[steps, 2]`.
    """

    step: int
    z: Point
    moments: Any
    multipliers: np.ndarray
    kls: np.ndarray
    history: np.ndarray


class Training:
    """`steps` steps, each on about `entries` of `train`. The same arguments always give the same steps."""

    def __init__(
        self,
        problem: TuningProblem,
        train: Rows,
        kept: Sequence[KeptRows],
        fisher: FisherSketch,
        *,
        max_kl: float,
        steps: int,
        entries: int,
        seed: int,
    ) -> None:
        self.problem, self.train, self.kept = problem, train, kept
        self.max_kl, self.steps, self.entries, self.seed = max_kl, steps, entries, seed
        new, *old = (
            problem.chunks(rows.about(problem.entries(_PROBE), 2))
            for rows in (train, *(x.replayed for x in kept))
        )
        loss = _finite(mean_loss(problem.model, problem.params, new).mean, "the first loss")
        new_kl = _NEW_KL * max(abs(loss), 1)
        self._first_multiplier = new_kl / max_kl / 2
        z = origin(problem.change, jax.random.key(seed))
        old_kl = min(max_kl, max(_NOISE_KL, _NOISE_SHARE * new_kl))
        limits = [(new, new_kl), *((chunks, old_kl) for chunks in old)]
        self.coordinates = Coordinates.of(problem.change, fisher).sized(problem.change, z, limits)
        self.start = TrainingState(
            0, z, _ADAM.init(z), np.ones(len(kept)), np.zeros(len(kept)), np.zeros((steps, 2))
        )

    def run(self, state: TrainingState) -> Iterator[TrainingState]:
        """The state after each step that is left."""
        each = [turns(self.problem, rows, self.entries, self.seed) for rows in self.kept]
        batches = self.problem.batches(self.train, self.entries, self.seed)
        plan = zip(batches, map(next, itertools.cycle(each)), strict=False)
        for new, turn in itertools.islice(plan, state.step, self.steps):
            yield (state := self._step(state, new, turn))

    def _step(self, state: TrainingState, new: list[Batch], turn: Turn) -> TrainingState:
        change, own = self.problem.change, state.step % len(self.kept)
        history, kls, multipliers = state.history.copy(), state.kls.copy(), state.multipliers.copy()
        adapter = self.coordinates(state.z)
        loss, gradient = accumulated(loss_gradient, change, adapter, new, 1.0, None)
        if turn.replayed:
            multiplier = len(self.kept) * turn.weight * self._first_multiplier * multipliers[own]
            kl, gradient = accumulated(kl_gradient, change, adapter, turn.replayed, multiplier, gradient)
            kls[own] += turn.is_new * _FOLLOWING * (kl - kls[own])
        if turn.checked:
            check = measured(functools.partial(_kl_by_row, change, adapter), change.model, turn.checked)
            kls[own] += 2 * _FOLLOWING * (check.bound(len(self.kept[own].checked)) - kls[own])
        history[state.step] = [_finite(x, f"step {state.step + 1}") for x in (loss, kls.max())]

        excess = kls[own] / (self.max_kl * min(((state.step + 1) / (_RISE * self.steps)) ** 2, 1)) - 1
        steering = min(_STEERING * excess, _FASTEST)
        multipliers[own] = np.clip(multipliers[own] * math.exp(steering), *_MULTIPLIERS)
        # The curvature grows with λ, and the step that it allows shrinks with its root.
        rate = _RATE * schedule(state.step, self.steps) / math.sqrt(self.steps * max(*multipliers, 1))
        z, moments = _descended(self.coordinates, state.z, state.moments, gradient, rate)
        return TrainingState(state.step + 1, z, moments, multipliers, kls, history)


def schedule(step: int, steps: int) -> float:
    """The share of the rate: it rises, stays, and falls to 0 along a line."""
    return min(1, (step + 1) / (_WARM_UP * steps), (steps - step) / (_DECAY * steps))


def accumulated(
    function: Callable[..., Any],
    change: Change,
    adapter: Any,
    chunks: Sequence[Batch],
    weight: float,
    gradient: Any,
) -> tuple[float, Any]:
    """The mean of `function`'s value over `chunks`, and `gradient` plus `weight` times that of the mean."""
    shares, values = inverse_weights(change.model, chunks), []
    gradient = _zeros(adapter) if gradient is None else gradient
    for chunk in chunks:
        value, gradient = function(gradient, change, adapter, placed(chunk), shares, float(weight))
        values.append(value)
    return sum(map(float, values)), gradient


@functools.partial(jax.jit, donate_argnums=0)
def loss_gradient(
    total: Any, change: Change, adapter: Any, chunk: Batch, shares: Array, weight: float
) -> Any:
    """A chunk's share of the loss, and `total` plus `weight` times its gradient."""
    return _plus_gradient(total, lambda x: loss_by_row(change.model, x, chunk), adapter, shares, weight)


@functools.partial(jax.jit, donate_argnums=0)
def kl_gradient(total: Any, change: Change, adapter: Any, chunk: Batch, shares: Array, weight: float) -> Any:
    """The same for the KL from the model without an adapter."""
    return _plus_gradient(total, lambda x: _kl_by_row(change, x, chunk), adapter, shares, weight)


def _plus_gradient(
    total: Any, by_row: Callable[[Any], Array], adapter: Any, shares: Array, weight: float
) -> Any:
    def share(adapter: Any) -> Array:
        sums = by_row(adapter).sum(1)
        return sums @ shares.astype(sums.dtype)

    value, gradient = jax.value_and_grad(share)(adapter)
    return value, jax.tree.map(lambda x, g: x + weight * g, total, gradient)


@jax.jit
def _kl_by_row(change: Change, adapter: Any, chunk: Batch) -> Array:
    return kl_by_row(change.model, _zeros(adapter), adapter, chunk)


@jax.jit
def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)


@jax.jit
def _descended(
    coordinates: Coordinates, z: Point, moments: Any, gradient: Any, rate: float
) -> tuple[Point, Any]:
    """One step of Adam in z, for a gradient in the adapter.

    What starts at 0 grows beyond a size of 1 only where the gradient keeps its direction, and then its steps
    grow with it. So a change that is far larger than the noise that the budget allows is still reached.
    """

    def moved(path: tuple, x: Array, direction: Array) -> Array:
        starts_at_zero = len(path) == 1 or path[-1].key == "b"
        return x - rate * direction * (
            jnp.maximum(jnp.sqrt(jnp.square(x).mean()), 1) if starts_at_zero else 1
        )

    with jax.numpy_dtype_promotion("standard"):  # optax's step counter is an integer
        direction, moments = _ADAM.update(jax.vjp(coordinates, z)[1](gradient)[0], moments)
    return jax.tree.map_with_path(moved, z, direction), moments


def _finite(value: float, when: str) -> float:
    if not math.isfinite(value):
        raise NotFiniteError(
            f"The loss or the KL is not finite at {when}. Look for NaN or infinity in the inputs and the "
            "parameters, and for ids outside the vocabulary. If there are none, lower max_kl."
        )
    return value


def require_fit(problem: TuningProblem, train: Rows, entries: int, kept: Sequence[Rows]) -> None:
    """Refuse a run that the device cannot hold. It compiles the gradient, which training then uses."""
    change = problem.change
    adapter = jax.eval_shape(change.init, jax.random.key(0))

    def activations_of(function: Any, sets: Sequence[Rows], entries: float) -> int:
        widest = Rows((max((group for rows in sets for group in rows.groups), key=width),))
        chunk = next(problem.batches(widest, entries, 0))[0]
        shares = inverse_weights(problem.model, [chunk])
        compiled = function.lower(adapter, change, adapter, placed(chunk), shares, 1.0).compile()
        return getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0)

    activations = activations_of(loss_gradient, [train], entries)
    if kept:
        activations = max(activations, activations_of(kl_gradient, kept, REPLAYED * entries))
    weights = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(change.params))
    sketch = sum(4 * x.sizes[0] * n * min(n, RANK) for x in problem.sketched.values() for n in x.sizes[1:])
    own = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(adapter))
    # The weights and their merged copy; the Fisher, its directions and roots; z, its moments and gradients.
    size = 2 * weights + (2 * len(kept) + 3) * sketch + 8 * own + 2 * activations
    remedy = "Choose a smaller model, shorter rows or a lower rank."
    require_memory("Fine-tuning" + " on each device" * (device_count() > 1), size, remedy)
