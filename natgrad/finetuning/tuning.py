"""`natgrad.finetune`: estimate the Fisher, train in its coordinates, scale to the budget, and measure.

`sketch` has the Fisher, `coordinates` the change of variables, `training` the step, and `scaling` the scale.
"""

import collections
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import jax

from natgrad.checks import PyTree, require_count, require_scalar
from natgrad.estimation.closures import retraced
from natgrad.finetuning.devices import on_devices, placed_as
from natgrad.finetuning.lora import Adapter, Where
from natgrad.finetuning.measuring import mean_kl, mean_loss
from natgrad.finetuning.problem import FEWEST_KEPT, KeptRows, TuningProblem
from natgrad.finetuning.rows import Rows, batches_in, is_stream
from natgrad.finetuning.scaling import scaled_to_budget
from natgrad.finetuning.sketch import FisherSketch
from natgrad.finetuning.training import Training, require_fit
from natgrad.model import Batch, Model, row_count
from natgrad.operators.space import Space

MAX_KL, STEPS, LORA_RANK = 0.02, 200, 16
_KEPT_ROWS = 4096  # are read from a stream, or more if training replays more


@dataclass(frozen=True, eq=False)
class Tuned:
    """The result of `finetune`.

    Attributes:
        params: The tuned parameters, for the original model.
        adapter: The factors, in the form that `LoRA` has them. It is None after tuning all parameters.
        kl: The KL from the original predictions, measured on rows of `keep` that steered nothing.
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
    """Lower the loss on `train`, and move the predictions on `keep` by a KL divergence of at most `max_kl`.

    Args:
        model: A `Model`, whose rows must not depend on each other.
        params: The pretrained parameters.
        train: One batch or an iterable of batches, with targets. Its rows are shuffled and used over again.
            A tenth of them at most is held out.
        keep: One batch or an iterable of batches, of inputs on which the model is to stay as it is. It needs
            no targets. A language model can write them: see `LanguageModel.sample`.
        max_kl: The budget, in the unit of `natgrad.kl`: nats a token if the weights are `[B, T]`, and
            otherwise nats a row.
        steps: The number of steps.
        rank: The rank of the adapter. None tunes all parameters.
        where: The matrices to adapt, as `LoRA` takes them.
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
    Space.of(params)  # which refuses a leaf that is no array
    batches = batches_in(train, model)
    if (first := next(batches, None)) is None:
        raise ValueError("train is empty. An iterator that was read before has no batches left.")
    if batch_size is None and is_stream(train):
        batch_size = row_count(first)
    needed = steps * (batch_size or 1)
    new = Rows.of(model, itertools.chain([first], batches), "train", _enough(train, needed / 0.9))
    old = Rows.of(model, batches_in(keep, model), "keep", _enough(keep, max(_KEPT_ROWS, needed / 2)))
    if len(old) < FEWEST_KEPT:
        raise ValueError(
            f"keep has {len(old)} row(s), but the KL is measured on rows that steer nothing, which takes at "
            f"least {FEWEST_KEPT}. Give some hundreds."
        )

    with on_devices(params) as frozen:
        model = retraced(model, frozen, new.groups[0])
        problem, kept = TuningProblem.of(model, frozen, new.groups[0], rank, where), KeptRows.of(old)
        problem.require_valid(new, [old])
        entries = problem.step_entries(first, batch_size)
        held_out, new = new.split(problem.held_out_count(len(new), new.entries))
        held_out = held_out or new
        require_fit(problem, new, entries)
        fisher = fisher or problem.fisher(kept.replayed)
        options: Any = {"max_kl": float(max_kl), "steps": steps, "entries": entries, "seed": seed}
        training = Training(problem, new, [kept], fisher, **options)
        state = collections.deque(training.run(training.start), maxlen=1).pop()
        result = scaled_to_budget(problem, training.coordinates, state.z, held_out, [kept.checked], max_kl)
        kl = mean_kl(model, frozen, result.params, problem.measured(kept.unseen))
        before = mean_loss(model, frozen, problem.measured(held_out))
    adapter = None if rank is None else jax.tree.map(jax.numpy.asarray, jax.device_get(result.adapter))
    return Tuned(
        placed_as(result.params, params), adapter, kl.mean, kl.error, before.mean, result.loss.mean, fisher
    )


def _enough(data: Any, rows: float) -> float:
    """How many rows to read. A list is in memory already, and may be sorted. A loader may never end."""
    return math.inf if isinstance(data, list) else rows
