"""The rows that every table of split tasks has."""

import dataclasses
from typing import Any

from natgrad.continual import Method
from natgrad.continual.methods import as_method

Grids = dict[str, Any]  # by row: its rates or, under a penalty, its rates and its strengths
DECAY: dict[str, Any] = {"schedule": "linear", "fresh": True}
FISHER_RIDGE = as_method("fisher-ridge")


def baselines(grids: Grids, equal_bytes: int, estimator: Any = "exact") -> list[Method]:
    """Plain descent, the penalties that `grids` names, replay and joint training."""
    methods = [Method("sgd", rate=grids["sgd"], **DECAY)]
    for penalty in (name for name in ("ewc", "si", "mas", "lwf") if name in grids):
        rate, strength = grids[penalty]
        own = {"estimator": estimator} if penalty == "ewc" else {}
        methods.append(Method("adam", penalty, rate=rate, strength=strength, **own, **DECAY))
    for name, count in (("replay, 1,000", 1000), ("replay, equal bytes", equal_bytes)):
        methods.append(Method("adam", name=name, replay=count, rate=grids[name], **DECAY))
    return [*methods, Method("adam", joint=True, rate=grids["joint"], schedule="linear")]


def heads() -> list[Method]:
    """fisher-ridge at its defaults, after the same head on features that have no Fisher to protect them."""
    head: dict[str, Any] = {"head": "ridge", "skip": FISHER_RIDGE.skip}
    return [
        Method("kfac", name="never trained", frozen=True, **head),
        Method("kfac", name="frozen after task 1", frozen="after-first", **head),
        dataclasses.replace(FISHER_RIDGE, name="no penalty", penalty=None, strength=()),
        FISHER_RIDGE,
    ]
