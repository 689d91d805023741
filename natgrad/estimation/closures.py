"""Keep compiled code from outliving the values that a model closes over.

JAX reuses a trace for as long as the function is the same object, even if a global that it reads has changed.
So each public function passes its model through `retraced` before it hands it to a compiled one.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax

from natgrad.checks import PyTree
from natgrad.likelihoods import Likelihood
from natgrad.model import Batch, Composite, Model, Objective, data_faults, parts_of, shapes_of
from natgrad.sharding import auto_sharded
from natgrad.tracing.digest import digest


def retraced(model: Objective, params: PyTree, data: Any) -> Any:
    """The same model, equal to an earlier result only if it still computes the same on data from `as_data`.

    It costs one trace of `apply`, and of a likelihood that holds the user's code or arrays.
    """
    if isinstance(model, Composite):
        return Composite({name: retraced(term, params, data[name]) for name, term in model.terms.items()})
    function = functools.partial(auto_sharded, functools.partial(_all_that_is_read, model))
    return replace(model, apply=_Digested(model, digest(function, params, shapes_of(data))))


def _all_that_is_read(model: Model, params: PyTree, batch: Batch) -> list[Any]:
    """The outputs, and what the likelihoods make of them."""
    outputs = jax.tree.leaves(model.outputs(params, batch))
    results = list(outputs)
    for (name, part, own), f in zip(parts_of(model, batch), outputs, strict=True):
        likelihood = part.likelihood
        if _compares_by_value(likelihood):
            continue
        if own.targets is not None:
            data_faults(likelihood, f, own, name)  # which names a wrong shape before `log_prob` meets it
            results.append(likelihood.log_prob(f, own.targets))
        if likelihood.has_root:
            results.append(likelihood.root(f, f))
        elif likelihood.provides("sample"):
            results.append(likelihood.sampled_score(jax.random.key(0), f))
    return results


def _compares_by_value(likelihood: Likelihood) -> bool:
    """Whether it is one of natgrad's own and holds only numbers, so that `==` tells all that it computes."""
    return type(likelihood).__module__.startswith("natgrad.likelihoods.") and all(
        isinstance(x, int | float | None) for x in vars(likelihood).values()
    )


@dataclass(frozen=True)
class _Digested:
    """A model's `apply`, which compares by the digest too."""

    model: Model
    digest: str

    def __call__(self, *args: Any) -> Any:
        return self.model.apply(*args)
