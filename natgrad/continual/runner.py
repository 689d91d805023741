"""`run`: sweeps on validation data, then the final seeds."""

import hashlib
import json
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from rich.console import Console

from natgrad.continual.folders import opened, with_heads_of
from natgrad.continual.identity import identify
from natgrad.continual.learner import Learner
from natgrad.continual.learners import backbone_of, learner_maker, scales_pixels, through_backbone
from natgrad.continual.measuring import Metrics
from natgrad.continual.methods import Method, as_method, from_python, grid, layer_weights
from natgrad.continual.records import VERSION, Record
from natgrad.continual.reports.summary import COLUMNS
from natgrad.continual.sequence import Event, Shared
from natgrad.continual.settings import Settings
from natgrad.continual.strategies.catalogue import make_strategy, revision
from natgrad.continual.streams import Stream, Task
from natgrad.continual.streams.sources import with_integer_inputs
from natgrad.continual.sweeps import choose, finals, trials
from natgrad.continual.trained import Encoding
from natgrad.continual.training import Trainer
from natgrad.continual.workers import Workers

METHODS = ("sgd", "sgd+ewc", "adam+kfac-ewc", "ng+kfac-ewc", "joint")


def run(
    settings: Settings | None = None,
    methods: Sequence[Method | str] = METHODS,
    *,
    seeds: int = 1,
    tasks: Sequence[Task] | None = None,
    network: Callable[..., Any] | None = None,
    data_dir: str | Path | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    side_by_side: int | None = None,
    progress: bool = True,
    metrics: Metrics | None = None,
    callback: Callable[[Event], None] | None = None,
    keep_weights: bool = True,
) -> Record:
    """Train each method on a sequence of tasks, with seeds 0 to `seeds` − 1, and return the record.

    Args:
        settings: The protocol.
        methods: `Method`s, or names such as "adam+ewc".
        seeds: The number of final runs of each method.
        tasks: Your own tasks, in the place of a data set.
        network: Your own model: a function from the number of outputs to a linen, NNX or Equinox module, a
            `Network` or a `StatefulNetwork`. If it has an argument `key` or `rngs`, it gets each seed's.
        data_dir: Where the data set's files are, in the place of a download.
        out: A folder for the record, the checkpoints and the weights. What it holds already is not run again,
            so the same call resumes, and a call with more seeds, methods or grid values adds them.
        overwrite: Drop what `out` holds for these methods, or all it holds if the settings differ.
        side_by_side: Runs under one `vmap`. Default: up to 8 on an accelerator, and 1 on a CPU.
        progress: Show progress on standard error.
        metrics: Your own, by name: `metric(outputs, targets)` gives a number for one task's test examples.
        callback: It gets an `Event` at each point of the learning curves, and one at a time.
        keep_weights: Save each final run's model in `out`, for `load_model`.
    """
    chosen, metrics = [as_method(method) for method in methods], dict(metrics or {})
    _check(chosen, settings or Settings(), seeds, side_by_side, metrics)
    folder = None if out is None else Path(out).expanduser()
    stream = _stream(settings or Settings(), tasks, data_dir, network, folder)
    backbone = backbone_of(stream.settings)
    encoding, stream = Encoding.of(stream, network is not None, backbone), through_backbone(stream, backbone)
    learner_of = learner_maker(stream.settings, stream.width, stream.example, network, backbone)
    for method in chosen:
        if method.emphasis:  # refuses unknown layers before any run
            layer_weights(method, learner_of(method).shapes[0])
    if seeds > 1 and learner_of(chosen[0]).network.weights:
        warnings.warn(
            "Every seed starts from the same weights, since `network` takes no key or rngs.", stacklevel=2
        )
    record = Record(
        version=VERSION,
        settings=stream.settings,
        data=stream.name,
        checksum=stream.checksum,
        network=None if network is None else _fingerprint(network, learner_of(chosen[0])),
        backbone=backbone and backbone.checksum,
        metrics={name: identify(metric) for name, metric in metrics.items()},
        whole_heads=stream.whole_heads,
        seeds=seeds,
        methods=chosen,
        revisions={method.name: revision(method) for method in chosen},
    )
    trainers = {
        m.name: Trainer(make_strategy(m, learner_of(m)), side_by_side or _width(m, record)) for m in chosen
    }
    shared = Shared(stream, encoding, folder, metrics, callback and _one_at_a_time(callback), keep_weights)
    console = Console(stderr=True, quiet=not progress, markup=False, highlight=False, emoji=False)
    with opened(folder, record, overwrite) as record:
        workers = Workers(trainers, record, shared, console)
        workers.complete([trial for method in chosen for trial in trials(method, record)], "Sweeping")
        for method in chosen:
            record.chosen[method.name], record.warnings[method.name] = choose(method, record)
            for message in record.warnings[method.name]:
                warnings.warn(message, stacklevel=2)
        workers.save()
        runs = [run for method in chosen for run in finals(method, record.chosen[method.name], seeds)]
        workers.complete(sorted(runs, key=lambda run: run.seed), "Training")
    for method in chosen:
        if skipped := sum(run.skipped for run in record.results(method)):
            warnings.warn(
                f"{method.name}: {skipped} steps were skipped because they were not finite.", stacklevel=2
            )
    return record


def _check(
    methods: list[Method], settings: Settings, seeds: int, side_by_side: int | None, metrics: Metrics
) -> None:
    names = [method.name for method in methods]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"Give one or more methods, each with a name of its own, not {names}.")
    if seeds < 1 or (side_by_side is not None and side_by_side < 1):
        raise ValueError("The numbers of seeds and of runs side by side must be at least 1.")
    for method in methods:
        if any(map(from_python, (method.optimizer, method.penalty, method.strategy))):
            raise ValueError(f"{method.name!r} was defined in Python: pass the same functions to `run`.")
        if len(grid(method)) > 1 and not settings.validation:
            raise ValueError(f"The sweep of {method.name!r} needs validation examples: see --validation.")
    taken = {*COLUMNS, *(name for method in methods for name in method.hyperparameters)}
    for name, metric in metrics.items():
        if not callable(metric) or name.removesuffix(" error") in taken:
            raise ValueError(
                f"The metric {name!r} must be a function, with a name that no column of the table has."
            )


def _stream(
    settings: Settings,
    tasks: Sequence[Task] | None,
    data_dir: str | Path | None,
    network: Callable[..., Any] | None,
    folder: Path | None,
) -> Stream:
    """The stream, with the pixels that `network` was written for, and the heads that `folder` began with."""
    stream = Stream(settings, tasks, data_dir)
    stream.draw(0)  # refuses empty tasks before anything is written
    if scales_pixels(stream, network):
        outcome = "but it gets them in [0, 1]. If it divides by 255, take that out."
        if tasks is not None:
            stream = Stream(settings, [with_integer_inputs(task) for task in tasks], data_dir)
            outcome = "so it gets them as int32. One that takes [0, 1] would let them stay bytes."
        warnings.warn(f"The network seems written for pixels from 0 to 255, {outcome}", stacklevel=3)
    return with_heads_of(folder, stream) if folder else stream


def _fingerprint(network: Callable[..., Any], learner: Learner) -> str:
    shapes = json.dumps([leaf.shape for leaf in jax.tree.leaves(learner.shapes)])
    return (
        f"{identify(network)}:{hashlib.sha256((shapes + learner.network.weights).encode()).hexdigest()[:8]}"
    )


def _width(method: Method, record: Record) -> int:
    """`vmap` pays where one small run leaves the device idle."""
    if jax.default_backend() == "cpu" or record.settings.network == "resnet" or record.settings.backbone:
        return 1
    return min(8, -(-max(record.seeds, len(trials(method, record))) // jax.local_device_count()))


def _one_at_a_time(callback: Callable[[Event], None]) -> Callable[[Event], None]:
    lock = threading.Lock()

    def locked(event: Event) -> None:
        with lock:
            callback(event)

    return locked
