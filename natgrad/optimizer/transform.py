"""The optax transformations, and the checks of what users pass to them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad.checks import PyTree, require_choice, require_count, require_scalar
from natgrad.estimation.fisher import STRUCTURES
from natgrad.estimation.plan import MAX_FACTOR_SIZE
from natgrad.model import Data, Objective, as_data, shapes_of
from natgrad.operators.space import Space, working_dtype
from natgrad.optimizer import arguments
from natgrad.optimizer.state import VERSION, State, initial_state, packed, unpacked
from natgrad.optimizer.step import natural_step
from natgrad.optimizer.update import Hyperparameters, Inputs, Layout, initial_direction, precondition
from natgrad.sharding import placed_like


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
    max_factor_size: int | None = None,
    like: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Natural gradient: δ = −rate·(F + damping·I)⁻¹·g + momentum·(the previous δ).

    Call `tx.update(grads, state, params, batch=batch)`. With `penalty=`, an `EWC` whose gradient is not in
    `grads`, the update adds that gradient to g and the penalty's curvature to F. With `value_fn=`, the
    function of the parameters whose gradient is `grads`, each step is judged by that and not by `model.loss`.

    Args:
        model: The model whose loss the gradients are of. They may be summed or clipped, or hold other terms.
        batch: An example batch. Only its shapes are read.
        learning_rate: Multiplies the step that is applied, not the one remembered. Decay it to zero.
        structure: "kfac", "ekfac" or "diagonal"; "dense" and "implicit" both give the exact direction.
        damping: Fixes the damping. By default it follows the Levenberg–Marquardt rule.
        rate: Fixes the rate, and turns the safeguards off. By default it minimises a quadratic model.
        momentum: Fixes the momentum. By default it minimises the same model.
        max_kl: Shortens any step whose ½·δᵀFδ on the batch exceeds this.
        weight_decay: Adds weight_decay/2·|θ|² to the objective, with its curvature.
        max_factor_size: As in `natgrad.fisher`, whose default None stands for.
        like: The whole parameter tree, under `optax.masked` or `optax.partition`. There `update` also
            takes `all_params=`.
    """
    decay = None if isinstance(weight_decay, int | float) and weight_decay == 0 else weight_decay
    given = Hyperparameters(learning_rate, damping, rate, momentum, max_kl, decay)
    return _transformation(model, batch, _layout(structure, max_factor_size), like, given, takes_steps=True)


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

    The arguments, and those of `update`, are as in `natural_gradient`. The batches need no targets.
    """
    if damping is None:
        raise ValueError(
            "scale_by_fisher takes no step, so it cannot adapt the damping. Pass a number or a schedule."
        )
    given = Hyperparameters(damping=damping)
    return _transformation(model, batch, _layout(structure, max_factor_size), like, given, takes_steps=False)


def _layout(structure: str, max_factor_size: int | None) -> Layout:
    layout = Layout(structure, MAX_FACTOR_SIZE if max_factor_size is None else max_factor_size)
    require_choice("structure", structure, STRUCTURES)
    require_count("max_factor_size", layout.max_factor_size)
    return layout


def _transformation(
    model: Objective,
    example: Data,
    layout: Layout,
    like: PyTree,
    given: Hyperparameters,
    *,
    takes_steps: bool,
) -> optax.GradientTransformationExtraArgs:
    for name, value in given._asdict().items():
        if value is not None and not callable(value):
            require_scalar(name, value)
    example = shapes_of(as_data(model, example))

    def init(params: PyTree) -> State:
        dtype, damping = working_dtype(params), given.at(0).damping
        damping = layout.rule.initial if damping is None else damping
        if not jax.tree.leaves(params):
            # An empty group of a partition, or optax.tree_map_params, where a leaf stands for any subtree.
            state = initial_state((), (), damping, dtype)
            return state._replace(curvature=jnp.zeros(0, dtype), previous=jnp.zeros(0, dtype))
        part, data = arguments.own_part(model, params, like, example)
        shapes = Space.of(params).shapes if takes_steps else ()
        previous = placed_like([jnp.zeros(shape, dtype) for shape in shapes], params)
        return initial_state(initial_direction(layout, part, params, data), previous, damping, dtype)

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
    ) -> tuple[PyTree, State]:
        if batch is None or params is None:
            raise ValueError(arguments.NO_BATCH)
        arguments.require_version(state.version, VERSION)
        if not jax.tree.leaves(params):
            return updates, state
        part, data = arguments.own_part(model, params, all_params, as_data(model, batch))
        if penalty is not None:
            arguments.require_penalty_on(params, penalty)
        inputs = Inputs(part, updates, params, data, penalty, given.at(state.step))
        parts = unpacked(state, layout.structure)
        if takes_steps:
            if value_fn is not None:
                value_fn = arguments.own_function(value_fn, all_params, {"batch": batch, **others})
            updates, parts, report = natural_step(layout, inputs, parts, value_fn)
        else:
            updates, parts, report = precondition(layout, inputs, parts)
        return updates, packed(parts, report)

    return optax.GradientTransformationExtraArgs(init, update)
