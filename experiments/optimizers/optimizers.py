"""The optimizers, built from traced numbers so that one compiled step serves every rate and budget."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import natgrad
from experiments.optimizers.problems import Plan, Problem
from experiments.pde.soap import soap

SOAP_PERIOD = 10  # steps between its eigendecompositions


class Setting(NamedTuple):
    """A peak rate. Muon and SOAP add a momentum, their Adam part's rate and whether it takes the head."""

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
    if name == "soap":  # it takes the weights that Muon would
        parts = {
            "soap": optax.chain(
                soap(plan.momentum, period=SOAP_PERIOD), optax.scale_by_learning_rate(schedule)
            ),
            "adam": optax.adam(partial(warm_and_decay, plan.adam_rate, plan.steps)),
        }
        return optax.partition(
            parts,
            partial(
                jax.tree.map_with_path, lambda path, _: "soap" if _is_weight(adam_head, path) else "adam"
            ),
        )
    return optax.adam(schedule) if name == "adam" else optax.sgd(schedule, momentum=0.9)


def warm_and_decay(peak: Any, steps: Any, step: Any) -> Array:
    """A peer's rate, which rises for 5% of the steps and then falls linearly to zero."""
    warm = jnp.maximum(1, steps // 20)
    return peak * jnp.minimum((step + 1) / warm, (steps - step) / jnp.maximum(steps - warm, 1))


def _is_weight(adam_head: bool, path: Any) -> bool:
    return path[-1].key == "w" and not (adam_head and path[0] == jax.tree_util.DictKey("head"))


def _muon_axes(adam_head: bool, params: Any) -> Any:
    """Muon takes the weights, a convolution's as a matrix. Its Adam takes biases, scales and embeddings."""

    def axes(path: Any, leaf: Array) -> Any:
        if not _is_weight(adam_head, path):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    return jax.tree.map_with_path(axes, params)
