"""The optax transformations, and the checks of what users pass to them."""

from typing import Any

import optax

from natgrad.checks import PyTree, require_choice, require_count, require_scalar
from natgrad.estimation.fisher import STRUCTURES
from natgrad.estimation.plan import MAX_FACTOR_SIZE
from natgrad.model import Data, Objective, as_data, parts_of, shapes_of
from natgrad.optimizer import arguments
from natgrad.optimizer import update as compiled
from natgrad.optimizer.state import VERSION, State
from natgrad.optimizer.update import Method, Settings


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
    `grads`, the update adds that gradient to g and the penalty's curvature to F.

    Args:
        model: The model whose loss the gradients are of.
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
    settings = Settings(learning_rate, damping, rate, momentum, max_kl, weight_decay)
    return _transformation(model, batch, structure, max_factor_size, like, settings, direction_only=False)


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
    return _transformation(
        model, batch, structure, max_factor_size, like, Settings(damping=damping), direction_only=True
    )


def _transformation(
    model: Objective,
    example: Data,
    structure: str,
    max_factor_size: int | None,
    like: PyTree,
    settings: Settings,
    *,
    direction_only: bool,
) -> optax.GradientTransformationExtraArgs:
    require_choice("structure", structure, STRUCTURES)
    method = Method(
        structure, MAX_FACTOR_SIZE if max_factor_size is None else max_factor_size, direction_only
    )
    require_count("max_factor_size", method.max_factor_size)
    for name, value in settings._asdict().items():
        if value is not None and not callable(value):
            require_scalar(name, value)
    example = shapes_of(as_data(model, example))

    def init(params: PyTree) -> State:
        part, data = arguments.own_part(model, params, like, example)
        return compiled.init(method, part, params, data, settings.at(0).damping)

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        batch: Data | None = None,
        penalty: Any = None,
        all_params: PyTree = None,
        **others: Any,  # for the other members of a chain
    ) -> tuple[PyTree, State]:
        if batch is None or params is None:
            raise ValueError(arguments.NO_BATCH)
        arguments.require_version(state.version, VERSION)
        part, batch = arguments.own_part(model, params, all_params, as_data(model, batch))
        if not direction_only and any(own.batch.targets is None for own in parts_of(part, batch)):
            raise ValueError(
                "natural_gradient measures the loss, so it needs targets: batch=Batch(inputs, targets)."
            )
        if penalty is not None:
            arguments.require_penalty_on(params, penalty)
        return compiled.update(method, part, updates, state, params, batch, penalty, settings.at(state.step))

    return optax.GradientTransformationExtraArgs(init, update)
