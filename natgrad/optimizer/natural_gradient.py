"""`natural_gradient`, and its direction alone, `scale_by_fisher`.

This file checks the arguments and chooses the update. A least-squares loss under an exact structure takes the
step of `least_squares`. Any other takes that of `step_size`, along a direction from `directions`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad.checks import PyTree, require_choice, require_count
from natgrad.estimation.estimators import with_root
from natgrad.estimation.fisher import STRUCTURES
from natgrad.estimation.plan import MAX_FACTOR_SIZE
from natgrad.model import Data, Objective, as_data, is_least_squares, parts_of, rebuilt, shapes_of
from natgrad.operators.space import Space
from natgrad.optimizer import arguments, damping, gram, least_squares, step_size
from natgrad.optimizer.arguments import Hyperparameters
from natgrad.optimizer.directions import direction_of
from natgrad.optimizer.problem import Inputs, Problem
from natgrad.optimizer.updates import (
    VERSION,
    NaturalGradientState,
    StaticOptions,
    fit_residuals,
    initial_state,
    judge,
    precondition,
    propose,
)
from natgrad.sharding import auto_sharded

_CANNOT_BALANCE = (
    'balance=True weighs the terms of a least-squares fit. It needs structure="dense" and Gaussian '
    "likelihoods, and no damping, rate, momentum, max_kl, penalty or value_fn. Otherwise leave it off, and "
    "weigh the terms yourself with likelihoods.Weighted."
)


def natural_gradient(
    model: Objective,
    batch: Data,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    structure: str = "kfac",
    damping: optax.ScalarOrSchedule | None = None,
    rate: optax.ScalarOrSchedule | None = None,
    momentum: optax.ScalarOrSchedule | None = None,
    max_kl: optax.ScalarOrSchedule | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    balance: bool = False,
    max_factor_size: int | None = None,
    like: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Natural gradient: δ = −rate·(F + damping·I)⁻¹·g + momentum·(the previous δ).

    Call `tx.update(grads, state, params, batch=batch)`. With `penalty=`, an `EWC` whose gradient is not in
    `grads`, the update adds that gradient to g and the penalty's curvature to F. With `value_fn=`, the
    function of the parameters whose gradient is `grads`, each step is judged by that and not by `model.loss`.
    A leaf whose gradient is zero throughout is frozen: it stays, and the others step as if it were constant.

    Where every likelihood is Gaussian, "dense" and "implicit" take a Levenberg–Marquardt step that follows
    the bend of the residuals. Any of `damping`, `rate`, `momentum`, `max_kl`, `penalty` and `value_fn`
    selects the general step in its place.

    Args:
        model: The model whose loss the gradients are of. They may be summed or clipped, or hold other terms.
        batch: An example batch. Only its shapes are read.
        learning_rate: Multiplies the step that is applied, not the one remembered. Decay it to zero on
            noisy batches, and leave it at 1 for a close fit.
        structure: "kfac", "ekfac" or "diagonal"; "dense" and "implicit" both give the exact direction.
        damping: Fixes the damping. By default it follows the Levenberg–Marquardt rule.
        rate: Fixes the rate, and turns the safeguards off. By default it minimises a quadratic model.
        momentum: Fixes the momentum. By default it minimises the same model.
        max_kl: Shortens any step whose ½·δᵀFδ on the batch exceeds this.
        weight_decay: Adds weight_decay/2·|θ|² to the objective, with its curvature.
        balance: Weighs the terms of a least-squares `Composite` so that none dominates, at any scales.
            It suits residuals that should all vanish.
        max_factor_size: As in `natgrad.fisher`, whose default None stands for.
        like: The whole tree under `optax.masked` or `optax.partition`, where `update` takes `all_params=`.
    """
    decay = None if isinstance(weight_decay, int | float) and weight_decay == 0 else weight_decay
    given = Hyperparameters(learning_rate, damping, rate, momentum, max_kl, decay)
    limit = MAX_FACTOR_SIZE if max_factor_size is None else max_factor_size
    options = StaticOptions(structure, limit, takes_steps=True, balance=balance)
    return _transformation(model, batch, like, options, given)


def scale_by_fisher(
    model: Objective,
    batch: Data,
    *,
    structure: str = "kfac",
    damping: optax.ScalarOrSchedule = 1e-2,
    max_factor_size: int | None = None,
    like: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """The preconditioner alone: g becomes (F + damping·I)⁻¹·g, to be chained with a momentum and a rate.

    The arguments, `update` and frozen leaves are as in `natural_gradient`. The batches need no targets.
    """
    if damping is None:
        raise ValueError(
            "scale_by_fisher takes no step, so it cannot adapt the damping. Pass a number or a schedule."
        )
    limit = MAX_FACTOR_SIZE if max_factor_size is None else max_factor_size
    options = StaticOptions(structure, limit, takes_steps=False)
    return _transformation(model, batch, like, options, Hyperparameters(damping=damping))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(
    function: Callable[..., Any], static: tuple, inputs: Inputs, state: NaturalGradientState, *args: Any
) -> Any:
    """Each phase returns a vector and then the state, which keep the sharding of those that it was given."""
    inputs = inputs._replace(
        given=jax.tree.map(lambda x: jnp.asarray(x, state.damping.value.dtype), inputs.given)
    )
    return auto_sharded(
        functools.partial(function, *static), inputs, state, *args, like=(inputs.grads, state)
    )


def _transformation(
    model: Objective, example: Data, like: PyTree, options: StaticOptions, given: Hyperparameters
) -> optax.GradientTransformationExtraArgs:
    require_choice("structure", options.structure, STRUCTURES)
    require_count("max_factor_size", options.max_factor_size)
    given.require_valid()
    example = shapes_of(as_data(model, example))
    fits_residuals = options.exact and given.is_automatic and is_least_squares(model, example)
    if options.balance and not fits_residuals:
        raise ValueError(_CANNOT_BALANCE)

    def init(params: PyTree) -> NaturalGradientState:
        if not jax.tree.leaves(params):
            # An empty group of a partition, or optax.tree_map_params, where a leaf stands for any subtree.
            return initial_state(options, given, params, jnp.zeros(()), jnp.zeros(()))
        part, data = arguments.for_init(model, params, like, example)

        def direction(params: PyTree, data: Any) -> Any:
            problem = Problem(Inputs(part, params, params, data), options.max_factor_size)
            return direction_of(options.structure, problem, jnp.zeros(())).init()

        shapes = jax.eval_shape(functools.partial(auto_sharded, direction), params, data)
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return initial_state(
            options, given, params, zeros, step_size.init(params) if options.takes_steps else ()
        )

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        batch: Data | None = None,
        penalty: Any = None,
        all_params: PyTree = None,
        value_fn: Callable[..., Array] | None = None,
        **others: Any,  # for `value_fn`, and the other members of a chain
    ) -> tuple[PyTree, NaturalGradientState]:
        arguments.require_version(state, VERSION)
        if (checked := arguments.for_update(model, params, all_params, batch, penalty)) is None:
            return updates, state
        part, data = checked
        if options.exact:
            part, data = rebuilt(part, data, lambda own, rows: (with_root(own), rows))
        inputs = Inputs(part, updates, params, data, penalty, given.at(state.step))
        if not options.takes_steps:
            return _compiled(precondition, (options,), inputs, state)

        targets = [own.batch.targets for own in parts_of(part, data)]
        if any(x is None for x in targets):
            raise ValueError(
                "natural_gradient measures the loss, so it needs targets: batch=Batch(inputs, targets)."
            )
        shape = sum(x.size for x in targets), Space.of(params).size
        affordable = options.balance or least_squares.is_affordable(*shape)
        if fits_residuals and penalty is None and value_fn is None and affordable:
            gram.require_room_for(*shape)
            return _compiled(fit_residuals, (options,), inputs, state)
        if options.balance:
            raise ValueError(_CANNOT_BALANCE)
        step, state, trial = _compiled(propose, (options, value_fn is None), inputs, state)
        if value_fn is not None:
            value_fn = arguments.own_function(value_fn, all_params, {"batch": batch, **others})
            trial = trial._replace(departure=damping.departure_of(value_fn, params, updates, step))
        return _compiled(judge, (options,), inputs._replace(data=None, penalty=None), state, step, trial)

    return optax.GradientTransformationExtraArgs(init, update)
