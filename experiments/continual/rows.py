"""The rows that every table of split tasks has."""

from typing import Any

from natgrad.continual import Method

Grids = dict[str, Any]  # by row: its rates or, under a penalty, its rates and its strengths
DECAY: dict[str, Any] = {"schedule": "linear", "fresh": True}


def rows(grids: Grids, equal_bytes: int, estimator: Any = "exact") -> list[Method]:
    """The baselines that `grids` names."""
    methods = [Method("sgd", rate=grids["sgd"], **DECAY)]
    for penalty in (name for name in ("ewc", "si", "mas", "lwf") if name in grids):
        rate, strength = grids[penalty]
        own = {"estimator": estimator} if penalty == "ewc" else {}
        methods.append(Method("adam", penalty, rate=rate, strength=strength, **own, **DECAY))
    for name, count in (("replay, 1,000", 1000), ("replay, equal bytes", equal_bytes)):
        methods.append(Method("adam", name=name, replay=count, rate=grids[name], **DECAY))
    return [*methods, Method("adam", joint=True, rate=grids["joint"], schedule="linear")]
