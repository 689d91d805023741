"""`natgrad.finetune`: estimate the Fisher, train in its coordinates, scale to the budget, and measure.

`sketch` has the Fisher, `coordinates` the change of variables, `training` the step, and `scaling` the scale.
"""

import collections
import functools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from natgrad.checks import PyTree, require_count, require_scalar
from natgrad.estimation.closures import retraced
from natgrad.finetuning.devices import on_devices, placed_as
from natgrad.finetuning.lora import Adapter, Where
from natgrad.finetuning.problem import KeptRows, TuningProblem
from natgrad.finetuning.reading import read_keep, read_train
from natgrad.finetuning.scaling import scaled_to_budget
from natgrad.finetuning.sketch import FisherSketch
from natgrad.finetuning.training import Training, require_fit
from natgrad.model import Batch, Model
from natgrad.operators.space import Space

MAX_KL, STEPS, LORA_RANK = 0.02, 200, 16


@dataclass(frozen=True, eq=False)
class Tuned:
    """The result of `finetune`.

    Attributes:
        params: The tuned parameters, for the original model.
        adapter: The factors, in the form that `LoRA` has them. It is None after tuning all parameters.
        kl: The KL from the original predictions, measured on rows of `keep` that steered nothing.
            Of several sets, it is the largest.
        kl_error: Its standard error.
        loss_before, loss: The loss on held-out rows of `train`, or on all of them if there are under 20.
        fisher: The Fisher, which another run from the same parameters and `keep` can take.
    """

    params: PyTree = field(repr=False)
    adapter: Adapter | None = field(repr=False)
    kl: float
    kl_error: float
    loss_before: float
    loss: float
    fisher: FisherSketch = field(repr=False)


def finetune(
    model: Model,
    params: PyTree,
    train: Batch | tuple | Iterable,
    *,
    keep: Batch | tuple | Iterable,
    max_kl: float = MAX_KL,
    steps: int = STEPS,
    rank: int | None = LORA_RANK,
    where: Where = None,
    batch_size: int | None = None,
    fisher: FisherSketch | None = None,
    seed: int = 0,
) -> Tuned:
    """Lower the loss on `train`, and move the predictions on `keep` by a mean KL within the budget `max_kl`.

    Args:
        model: A `Model`, whose rows must not depend on each other.
        params: The pretrained parameters.
        train: One batch or an iterable of batches, with targets. Its rows are shuffled and used over again.
            A tenth of them at most is held out.
        keep: One batch or an iterable of batches, of inputs on which the model is to stay as it is. It needs
            no targets. A language model can write them: see `LanguageModel.sample`. A dict of
            these names several sets, each of which has the whole budget.
        max_kl: The budget, in the unit of `natgrad.kl`: nats a token if the weights are `[B, T]`, and
            otherwise nats a row.
        steps: The number of steps.
        rank: The rank of the adapter. None tunes all parameters.
        where: The matrices to adapt, as `LoRA` takes them. With `rank=None` it picks among all parameters,
            and by default leaves out only Flax's "batch_stats".
        batch_size: The rows of a step. Default: those of a stream's first batch, or else about 2,048 tokens
            or patches, in 8 to 128 rows.
        fisher: That of an earlier result, which saves estimating it again.
        seed: It sets the adapter's start and the order of the rows.
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"finetune takes a natgrad.Model(apply, likelihood); got {type(model).__name__}. "
            "For a Composite, train a natgrad.LoRA in a loop of your own."
        )
    require_scalar("max_kl", max_kl, positive=True)
    require_count("steps", steps)
    require_count("batch_size", 1 if batch_size is None else batch_size)
    if not isinstance(fisher, FisherSketch | None):
        raise TypeError(
            f"fisher= takes the `fisher` of an earlier result; got {type(fisher).__name__}. Leave it out."
        )
    Space.of(params)  # which refuses a leaf that is no array
    new, batch_size = read_train(model, train, steps, batch_size)
    named = (
        {f"keep[{k!r}]": x for k, x in keep.items()} if isinstance(keep, Mapping) and keep else {"keep": keep}
    )
    old = [read_keep(model, data, name) for name, data in named.items()]

    with on_devices(params) as frozen:
        first, kept = new.groups[0], list(map(KeptRows.of, old))
        problem = TuningProblem.of(retraced(model, frozen, first), frozen, first, rank, where)
        problem.require_valid(new, old)
        entries = problem.step_entries(first, batch_size)
        held_out, new = new.split(problem.held_out_count(len(new), new.entries))
        require_fit(problem, new, entries, old)
        fisher = fisher or functools.reduce(operator.add, (problem.fisher(x.replayed) for x in kept))
        training = Training(
            problem, new, kept, fisher, max_kl=float(max_kl), steps=steps, entries=entries, seed=seed
        )
        state = collections.deque(training.run(training.start), maxlen=1).pop()
        result = scaled_to_budget(training, state, held_out or new)
    adapter = None if rank is None else jax.tree.map(jnp.asarray, jax.device_get(result.adapter))
    kl, error, _ = max(result.kls)
    return Tuned(
        placed_as(result.params, params), adapter, kl, error, result.loss_before, result.loss, fisher
    )
