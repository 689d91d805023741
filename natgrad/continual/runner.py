"""`run`: sweeps on validation data, then the final seeds, shared among the local devices."""

import contextlib
import dataclasses
import functools
import queue
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from rich.console import Console
from rich.progress import Progress

from natgrad.continual.active_run import ActiveRun, Event, Shared
from natgrad.continual.checkpoints import checkpoint_path
from natgrad.continual.folders import discard_reports, opened, stored_record
from natgrad.continual.identity import identify
from natgrad.continual.learner import learner_maker
from natgrad.continual.matching import identity_of, repeats
from natgrad.continual.measuring import Metrics
from natgrad.continual.methods import CODE, Method, as_method, from_python, grid
from natgrad.continual.networks.pretrained import backbone_of, through_backbone
from natgrad.continual.records import Record, Run, write_record
from natgrad.continual.reports.summary import COLUMNS
from natgrad.continual.settings import Settings
from natgrad.continual.strategies.catalogue import make_strategy
from natgrad.continual.streams import Stream, Task
from natgrad.continual.trained import Encoding
from natgrad.continual.training import Trainer
from natgrad.migrations.streams import stream_as_in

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
        overwrite: Run these methods afresh. The runs of other methods in `out` are never dropped.
        side_by_side: Runs under one `vmap`. Default: up to 8 on an accelerator, and 1 on a CPU.
        progress: Show progress on standard error.
        metrics: Your own, by name: `metric(outputs, targets)` gives a number for one task's test examples.
        callback: It gets an `Event` at each point of the learning curves, and one at a time.
        keep_weights: Save each final run's model in `out`, for `load_model`.
    """
    chosen, metrics = [as_method(method) for method in methods], dict(metrics or {})
    _check(chosen, settings or Settings(), seeds, side_by_side, metrics)
    folder = None if out is None else Path(out).expanduser()
    stream = Stream(settings or Settings(), tasks, data_dir)
    stream.draw(0)  # refuses empty tasks before anything is written
    if folder and (stored := stored_record(folder, [method.name for method in chosen if overwrite])):
        new_stream = functools.partial(Stream, stream.settings, data_dir=data_dir)
        stream = stream_as_in(folder, stored, stream, tasks, new_stream)
    backbone = backbone_of(stream.settings)
    encoding, stream = Encoding.of(stream, network is not None, backbone), through_backbone(stream, backbone)
    learner_of = learner_maker(stream.settings, stream.width, stream.example, network, backbone)
    if seeds > 1 and learner_of(chosen[0]).network.brings_weights:
        warnings.warn(
            "Every seed starts from the same weights, since `network` takes no key or rngs.", stacklevel=2
        )
    record = Record(
        settings=stream.settings,
        data=stream.name,
        checksum=stream.checksum,
        network=identify(network),
        backbone=backbone.checksum if backbone else None,
        metrics={name: identify(metric) for name, metric in metrics.items()},
        whole_heads=stream.whole_heads,
        seeds=seeds,
        methods=chosen,
    )

    def new_trainer(method: Method) -> Trainer:
        return Trainer(make_strategy(method, learner_of(method)), side_by_side or _lanes(method, record))

    trainers = {method.name: new_trainer(method) for method in chosen}
    for trainer in trainers.values():
        trainer.require_room(stream)
    shared = Shared(stream, encoding, folder, metrics, callback and _one_at_a_time(callback), keep_weights)
    console = Console(stderr=True, quiet=not progress, markup=False, highlight=False, emoji=False)
    workers = _Workers(trainers, new_trainer, shared, console)
    if folder:
        record.identities = {name: identity_of(t, shared, workers.pool()) for name, t in trainers.items()}
    with opened(folder, record, overwrite, workers.repeats) as record:
        workers.complete(record, [trial for method in chosen for trial in record.sweep(method)], "Sweeping")
        for method in chosen:
            record.chosen[method.name], record.warnings[method.name] = record.choose(method)
            for message in record.warnings[method.name]:
                warnings.warn(message, stacklevel=2)
        workers.save(record)
        finals = [run for method in chosen for run in record.finals(method, seeds)]
        workers.complete(record, sorted(finals, key=lambda run: run.seed), "Training")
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
        raise ValueError(f"seeds and side_by_side must each be at least 1; got {seeds} and {side_by_side}.")
    for method in methods:
        if any(from_python(getattr(method, name)) for name in CODE):
            raise ValueError(f"{method.name!r} was defined in Python: pass the same functions to `run`.")
        if len(grid(method)) > 1 and not settings.validation:
            raise ValueError(
                f"The sweep of {method.name!r} needs validation examples. "
                "Set --validation above 0, or give a single value of each number."
            )
    taken = {*COLUMNS, *(name for method in methods for name in method.hyperparameters)}
    for name, metric in metrics.items():
        if not callable(metric) or name.removesuffix(" error") in taken:
            raise ValueError(
                f"The metric {name!r} must be a function, with a name that no column of the table has."
            )


def _lanes(method: Method, record: Record) -> int:
    """`vmap` pays where one small run leaves the device idle."""
    if jax.default_backend() == "cpu" or record.settings.network == "resnet" or record.settings.backbone:
        return 1
    return min(8, -(-max(record.seeds, len(record.sweep(method))) // jax.local_device_count()))


def _one_at_a_time(callback: Callable[[Event], None]) -> Callable[[Event], None]:
    lock = threading.Lock()

    def locked(event: Event) -> None:
        with lock:
            callback(event)

    return locked


@dataclasses.dataclass
class _Workers:
    """Completes the runs that a record lacks, with one worker for each local device."""

    trainers: dict[str, Trainer]
    new_trainer: Callable[[Method], Trainer]
    shared: Shared
    console: Console
    _pools: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def pool(self, device: Any = None) -> Any:
        """The inputs and the labels of the data set, on `device` or the first."""
        device = device or jax.local_devices()[0]
        if device not in self._pools:
            with jax.default_device(device):
                self._pools[device] = jax.device_put((self.shared.stream.x, self.shared.stream.y))
        return self._pools[device]

    def repeats(self, method: Method, record: Record, tasks: int) -> bool:
        self.console.print(f"Repeating a stored run of {method.name}, to see whether anything has changed")
        trainer = self.trainers.get(method.name) or self.new_trainer(method)
        return repeats(trainer, record, self.shared, self.pool(), tasks)

    def save(self, record: Record) -> None:
        record.runs.sort(key=lambda run: run.key)  # whichever device finished first
        if self.shared.folder:
            write_record(record, self.shared.folder / "record.json")

    def complete(self, record: Record, runs: list[Run], title: str) -> None:
        missing = left = record.missing(runs)
        if kept := len(runs) - len(missing):
            self.console.print(f"{title}: {kept} of {len(runs)} runs are in the record already.")
        jobs: queue.SimpleQueue[list[Run]] = queue.SimpleQueue()
        while left:
            method = left[0].method
            group = [run for run in left if run.method == method][: self.trainers[method].lanes]
            left = [run for run in left if run not in group]
            jobs.put(group)
        if devices := jax.local_devices()[: jobs.qsize()]:
            self.console.print(f"{title} on {len(devices)} × {devices[0].device_kind}")
            with Progress(console=self.console, transient=True) as bar:
                advance = functools.partial(bar.advance, bar.add_task(title, total=len(missing)))
                self._share(record, jobs, devices, advance)

    def _share(
        self, record: Record, jobs: queue.SimpleQueue[list[Run]], devices: list[Any], advance: Any
    ) -> None:
        lock, stop, tasks = threading.Lock(), threading.Event(), self.shared.stream.count

        def report(active: ActiveRun) -> None:
            advance(1 / tasks)
            if active.run.status != "running":
                with lock:
                    self._enter(record, active)
            if stop.is_set():
                raise _Stopped

        def work(device: Any) -> None:
            try:
                with contextlib.suppress(queue.Empty, _Stopped), jax.default_device(device):
                    while not stop.is_set():
                        runs = jobs.get_nowait()
                        trainer = self.trainers[runs[0].method]
                        group = [trainer.begin(run, self.pool(device), self.shared) for run in runs]
                        advance(sum(active.done for active in group) / tasks)
                        trainer.learn(group, report)
            except BaseException:
                stop.set()
                raise

        with ThreadPoolExecutor(len(devices)) as threads:
            others = [threads.submit(work, device) for device in devices[1:]]
            try:
                work(devices[0])
                for other in others:
                    other.result()
            finally:
                stop.set()

    def _enter(self, record: Record, active: ActiveRun) -> None:
        """Add a run that has ended to the record."""
        record.runs.append(active.run)
        if folder := self.shared.folder:
            discard_reports(folder)
        self.save(record)
        if folder:
            checkpoint_path(folder, active.run).unlink(missing_ok=True)
        self.console.print(_outcome(active), soft_wrap=True)


class _Stopped(Exception):
    """Another worker has failed, or the user has interrupted."""


def _outcome(active: ActiveRun) -> str:
    run, trains = active.run, active.strategy.method.frozen is not True
    values = ", ".join(f"{name} {value:g}" for name, value in run.values.items() if trains or name != "rate")
    name, result = f"{run.method} ({values})" if values else run.method, "diverged"
    if run.status == "finished":
        score = np.mean(run.accuracy[-1])
        result = f"{f'R² {score:.3f}' if active.stream.regression else f'{score:.1%}'} on {run.split} data"
    skipped = f", {run.skipped} steps skipped as not finite" if run.skipped else ""
    return f"  {name}, seed {run.seed}: {result}, {run.seconds:.1f} s{skipped}"
