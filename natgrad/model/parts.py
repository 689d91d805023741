"""Any objective as a sum of parts, each a model with one likelihood. Estimation knows only those."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array

from natgrad.checks import PyTree
from natgrad.likelihoods import Likelihood
from natgrad.model.batches import Batch
from natgrad.model.models import Composite, Model, Objective, head_batches, heads_of


class Part(NamedTuple):
    """One likelihood's share of the loss. Its `name` is a path such as "['edge']", or "" if it is alone."""

    name: str
    model: Model
    batch: Batch


def parts_of(model: Objective, data: Any, name: str = "") -> list[Part]:
    """The parts of `model` on data from `as_data`."""
    if isinstance(model, Composite):
        return [p for k, term in model.terms.items() for p in parts_of(term, data[k], f"{name}[{k!r}]")]
    if isinstance(model.likelihood, Likelihood):
        return [Part(name, model, data)]
    pairs = enumerate(zip(heads_of(model)[0], head_batches(model, data), strict=True))
    return [Part(name + path, Model(_Head(model, i), lik), batch) for i, ((path, lik), batch) in pairs]


def is_least_squares(model: Objective, data: Any) -> bool:
    """Whether the loss is a sum of squared residuals, but for a constant."""
    return all(part.model.likelihood.residual_loss == "squared" for part in parts_of(model, data))


def rebuilt(
    model: Objective, data: Any, change: Callable[[Model, Batch], tuple[Model, Batch]]
) -> tuple[Any, Any]:
    """An objective and its data whose parts are those of `model`, each put through `change`."""
    changed = {part.name: change(part.model, part.batch) for part in parts_of(model, data)}
    if list(changed) == [""]:
        return changed[""]
    return Composite({k: m for k, (m, _) in changed.items()}), {k: b for k, (_, b) in changed.items()}


@dataclass(frozen=True)
class _Head:
    """The outputs for one of a model's likelihoods."""

    model: Model
    index: int

    def __call__(self, params: PyTree, inputs: PyTree, context: PyTree = None) -> Array:
        outputs = self.model.outputs(params, Batch(inputs, context=context))
        return heads_of(self.model)[1].flatten_up_to(outputs)[self.index]
