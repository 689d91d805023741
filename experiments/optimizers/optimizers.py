"""The optimizers, built from traced numbers so that one compiled step serves every rate and budget."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import natgrad
from experiments.optimizers.problems import Plan, Problem


class Setting(NamedTuple):
    """A peak rate and, for Muon, its momentum, its Adam part's rate and whether that part takes the head."""

    rate: float = 1.0
    momentum: float = 0.0
    adam_rate: float = 0.0
    adam_head: bool = False


def build(
    name: str, task: Problem, plan: Plan, adam_head: bool, **options: Any
) -> optax.GradientTransformation:
    """`options` go to natgrad's optimizers."""
    if name in ("kfac", "natural_gradient"):
        batch = jax.eval_shape(task.draw, task.data, plan.key)
        # The exact direction of the whole data leaves no noise for a decay to average.
        exact = options.get("structure") == "dense"
        rate = plan.rate if exact else lambda step: plan.rate * (1 - step / plan.steps)
        return getattr(natgrad, name)(task.model, batch, rate, **options)
    schedule = partial(warm_and_decay, plan.rate, plan.steps)
    if name == "muon":
        return optax.contrib.muon(
            schedule,
            beta=plan.momentum,
            adam_learning_rate=partial(warm_and_decay, plan.adam_rate, plan.steps),
            muon_weight_dimension_numbers=partial(_muon_axes, adam_head),
        )
    return optax.adam(schedule) if name == "adam" else optax.sgd(schedule, momentum=0.9)


def warm_and_decay(peak: Any, steps: Any, step: Any) -> Array:
    """A peer's rate, which rises for 5% of the steps and then falls linearly to zero."""
    warm = jnp.maximum(1, steps // 20)
    return peak * jnp.minimum((step + 1) / warm, (steps - step) / jnp.maximum(steps - warm, 1))


def _muon_axes(adam_head: bool, params: Any) -> Any:
    """Muon takes the weights, a convolution's as a matrix. Its Adam takes biases, scales and embeddings."""

    def axes(path: Any, leaf: Array) -> Any:
        if path[-1].key != "w" or (adam_head and path[0] == jax.tree_util.DictKey("head")):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    return jax.tree.map_with_path(axes, params)
