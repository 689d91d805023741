"""kfac-jax, with the adaptive settings of its own autoencoder example, stepped from Python as it asks."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from experiments.optimizers.problems import Plan, Problem, Rows
from natgrad.likelihoods import Bernoulli, Categorical

BURN_IN = 5
PERIOD = 5  # of its inverses and its damping


def compile_kfac(task: Problem, train: Any, params: Any) -> tuple[Callable, Callable, float]:
    """The functions that begin a run and that advance it, and the seconds spent compiling.

    kfac-jax compiles each variant of its step when it first needs it. So it takes one period of steps
    twice, and the difference between the two times counts as compiling.
    """
    import kfac_jax

    likelihood = task.model.likelihood

    def objective(params: Any, batch: Rows) -> Array:
        outputs, targets = task.model.apply(params, batch[0]), batch[1]
        weight = 1.0
        if isinstance(likelihood, Categorical):
            weight = len(targets) / targets.size  # a mean over tokens too
            kfac_jax.register_softmax_cross_entropy_loss(outputs, targets, weight=weight)
        elif isinstance(likelihood, Bernoulli):
            kfac_jax.register_sigmoid_cross_entropy_loss(outputs, targets)
        else:
            kfac_jax.register_normal_predictive_distribution(outputs, targets, variance=1.0)
        return -weight * likelihood.log_prob(outputs, targets).sum() / len(targets) + task.penalty(params)

    optimizer = kfac_jax.Optimizer(
        jax.value_and_grad(objective),
        l2_reg=task.l2,
        use_adaptive_learning_rate=True,
        use_adaptive_momentum=True,
        use_adaptive_damping=True,
        initial_damping=150.0,
        min_damping=1e-5,
        max_damping=1000.0,
        damping_adaptation_decay=0.95,
        damping_adaptation_interval=PERIOD,
        inverse_update_period=PERIOD,
        num_burnin_steps=BURN_IN,
        curvature_ema=0.95,
    )
    draw = jax.jit(lambda train, key, index: task.draw(train, jax.random.fold_in(key, index)))
    step_key = jax.jit(lambda key, index: jax.random.fold_in(jax.random.fold_in(key, index), 1))

    def begin(params: Any, plan: Plan) -> Any:
        params = jax.tree.map(jnp.copy, params)  # its step donates them
        return params, optimizer.init(params, plan.key, draw(train, plan.key, 0))

    def advance(carry: Any, train: Any, plan: Plan, first: int, stop: int) -> Any:
        batches = (draw(train, plan.key, index) for index in itertools.count(first + BURN_IN if first else 0))
        for index in range(first, stop):
            key = step_key(plan.key, index)
            carry = optimizer.step(*carry, key, data_iterator=batches, global_step_int=index)[:2]
        return carry

    def rehearse() -> float:
        start, plan = time.perf_counter(), Plan(jax.random.key(0), PERIOD + 1, 1.0)
        jax.block_until_ready(advance(begin(params, plan), train, plan, 0, plan.steps))
        return time.perf_counter() - start

    return begin, advance, rehearse() - rehearse()
