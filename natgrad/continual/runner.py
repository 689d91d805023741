"""`run`: sweeps on validation data, then the final seeds, shared among the local devices."""

import contextlib
import dataclasses
import hashlib
import json
import queue
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
from rich.console import Console
from rich.progress import Progress

from natgrad.continual.checkpoints import checkpoint_path, checkpoints_of
from natgrad.continual.methods import Method, as_method, axes, grid, identify, layer_weights
from natgrad.continual.networks import make_network
from natgrad.continual.records import Record, Run, extend, read_record, write_record
from natgrad.continual.sequence import Member, learn
from natgrad.continual.settings import Settings
from natgrad.continual.streams import Stream, Task
from natgrad.continual.training import Learner, Trainer

METHODS = ("sgd", "sgd+ewc", "adam+kfac-ewc", "ng+kfac-ewc", "joint")


def run(
    settings: Settings | None = None,
    methods: Sequence[Method | str] = METHODS,
    *,
    seeds: int = 1,
    tasks: Sequence[Task] | None = None,
    network: Callable[[int], Any] | None = None,
    data_dir: str | Path | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    side_by_side: int | None = None,
    progress: bool = True,
) -> Record:
    """Train each method on a sequence of tasks, with seeds 0 to `seeds` − 1, and return the record.

    Args:
        settings: The protocol.
        methods: `Method`s, or names such as "adam+ewc".
        seeds: The number of final runs of each method.
        tasks: Your own tasks, in the place of a data set.
        network: Your own model: a function from the number of outputs to a `Network` or a linen module.
        data_dir: Where the data set's files are, in the place of a download.
        out: A folder for the record and the checkpoints. What it holds already is not run again, so the
            same call resumes, and a call with more seeds, methods or grid values adds them.
        overwrite: Drop what `out` holds for these methods, or all it holds if the settings differ.
        side_by_side: Runs under one `vmap`. Default: up to 8 on an accelerator, and 1 on a CPU.
        progress: Show progress on standard error.
    """
    chosen = [as_method(method) for method in methods]
    _check(chosen, settings or Settings(), seeds, side_by_side)
    stream = Stream(settings or Settings(), tasks, data_dir)
    stream.draw(0)  # refuses empty tasks before anything is written
    learner = Learner(stream, make_network(stream.settings, stream.heads * stream.width, network))
    for method in chosen:
        if method.emphasis:
            layer_weights(method, jax.eval_shape(learner.init, 0))  # refuses unknown layers before any run
    record = Record(
        settings=stream.settings,
        data=stream.name,
        checksum=stream.checksum,
        network=network and _fingerprint(network, learner),  # type: ignore[arg-type]
        seeds=seeds,
        methods=chosen,
    )
    trainers = {m.name: Trainer(learner, m, side_by_side or _width(m, record)) for m in chosen}
    folder = None if out is None else Path(out)
    console = Console(stderr=True, quiet=not progress, markup=False, highlight=False, emoji=False)
    with _opened(folder, record, overwrite) as record:
        work = _Work(trainers, record, folder, console)
        work.complete([trial for method in chosen for trial in _sweep(method, record)], "Sweeping")
        for method in chosen:
            record.chosen[method.name], record.warnings[method.name] = choose(method, record)
            for message in record.warnings[method.name]:
                warnings.warn(message, stacklevel=2)
        work.save()
        finals = [(method.name, seed) for seed in range(seeds) for method in chosen]
        runs = [
            Run(method=name, values=record.chosen[name], seed=seed, split="test") for name, seed in finals
        ]
        work.complete(runs, "Training")
    return record


def _check(methods: list[Method], settings: Settings, seeds: int, side_by_side: int | None) -> None:
    names = [method.name for method in methods]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"Give one or more methods, each with a name of its own, not {names}.")
    if seeds < 1 or (side_by_side is not None and side_by_side < 1):
        raise ValueError("The numbers of seeds and of runs side by side must be at least 1.")
    for method in methods:
        if any(str(part).startswith("python:") for part in (method.optimizer, method.penalty)):
            raise ValueError(f"{method.name!r} was defined in Python: pass the same functions to `run`.")
        if len(grid(method)) > 1 and not settings.validation:
            raise ValueError(f"The sweep of {method.name!r} needs validation examples: see --validation.")


def _fingerprint(network: Callable[[int], Any], learner: Learner) -> str:
    shapes = [leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(learner.init, 0))]
    return f"{identify(network)}:{hashlib.sha256(json.dumps(shapes).encode()).hexdigest()[:8]}"


def _width(method: Method, record: Record) -> int:
    """`vmap` pays where one small run leaves the device idle."""
    if jax.default_backend() == "cpu":
        return 1
    return min(8, -(-max(record.seeds, len(_sweep(method, record))) // jax.local_device_count()))


def _sweep(method: Method, record: Record) -> list[Run]:
    points, seeds = grid(method), range(record.settings.sweep_seeds)
    runs = [
        Run(method=method.name, values=v, seed=seed, split="validation") for v in points for seed in seeds
    ]
    return runs if len(points) > 1 else []


def choose(method: Method, record: Record) -> tuple[dict[str, float], list[str]]:
    """The point of the grid with the best final validation accuracy, and any warnings about it."""

    def edges(values: dict[str, float]) -> list[str]:
        return [k for k, axis in axes(method).items() if len(axis) > 1 and values[k] in (axis[0], axis[-1])]

    def score(values: dict[str, float]) -> float:
        runs = record.trials(method, values)
        return float(np.mean([run.accuracy for run in runs])) if runs else -1.0

    best = max(grid(method), key=lambda values: (score(values), -len(edges(values))))
    if len(grid(method)) > 1 and score(best) < 0:
        return best, [f"{method.name}: every point of the sweep diverged. Try lower rates or strengths."]
    advice = "lies at the edge of its grid. Add values beyond it."
    return best, [f"{method.name}: the best {name}, {best[name]:g}, {advice}" for name in edges(best)]


@contextlib.contextmanager
def _opened(folder: Path | None, record: Record, overwrite: bool) -> Iterator[Record]:
    """`record` joined to what `folder` holds, which no other process may write meanwhile."""
    if folder is None:
        yield record
        return
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise OSError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from None
    with lock:
        old = _earlier(folder, overwrite)
        joined = extend(old, record, overwrite) if old else record
        stale = [*folder.glob(".record.json.*.partial"), *folder.glob(".*.checkpoint.*.partial")]
        if joined is record:  # a checkpoint counts only under the record that it was made for
            stale += checkpoints_of(folder)
        elif overwrite:
            stale += [path for method in record.methods for path in checkpoints_of(folder, method.name)]
        for path in stale:
            path.unlink()
        write_record(joined, folder / "record.json")
        yield joined


def _earlier(folder: Path, overwrite: bool) -> Record | None:
    """The record in `folder`, without the methods that it holds no work for."""
    try:
        old = read_record(folder)
    except FileNotFoundError:
        return None
    except ValueError as error:
        if overwrite:
            return None
        raise ValueError(f"{error} Choose another --out, or pass --overwrite.") from error
    begun = {run.method for run in old.runs}
    old.methods = [m for m in old.methods if m.name in begun or checkpoints_of(folder, m.name)]
    return old if old.methods else None


@dataclasses.dataclass
class _Work:
    """Completes the runs that a record lacks, with one worker for each local device."""

    trainers: dict[str, Trainer]
    record: Record
    folder: Path | None
    console: Console
    pools: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def save(self) -> None:
        self.record.runs.sort(key=lambda run: run.key)  # whichever device finished first
        if self.folder:
            write_record(self.record, self.folder / "record.json")

    def complete(self, runs: list[Run], title: str) -> None:
        known = {run.key for run in self.record.runs}
        missing = [run for run in runs if run.key not in known]
        if kept := len(runs) - len(missing):
            self.console.print(f"{title}: {kept} of {len(runs)} runs are in the record already.")
        jobs: queue.SimpleQueue[list[Run]] = queue.SimpleQueue()
        left = missing
        while left:
            group = [run for run in left if run.method == left[0].method][
                : self.trainers[left[0].method].width
            ]
            left = [run for run in left if run not in group]
            jobs.put(group)
        if devices := jax.local_devices()[: jobs.qsize()]:
            self.console.print(f"{title} on {len(devices)} × {devices[0].device_kind}")
            with Progress(console=self.console, transient=True) as bar:
                self._share(jobs, devices, bar, bar.add_task(title, total=len(missing)))

    def _share(
        self, jobs: "queue.SimpleQueue[list[Run]]", devices: list[Any], bar: Progress, line: Any
    ) -> None:
        lock, stop = threading.Lock(), threading.Event()

        def report(member: Member) -> None:
            run = member.run
            bar.advance(line, 1 / member.stream.count)
            if run.status != "running":
                with lock:
                    self.record.runs.append(run)
                    self.save()
                if self.folder:
                    checkpoint_path(self.folder, run).unlink(missing_ok=True)
                self.console.print(_outcome(run), soft_wrap=True)
            if stop.is_set():
                raise _Stopped

        def work(device: Any) -> None:
            try:
                with contextlib.suppress(queue.Empty, _Stopped), jax.default_device(device):
                    while not stop.is_set():
                        runs = jobs.get_nowait()
                        trainer = self.trainers[runs[0].method]
                        if device not in self.pools:
                            stream = trainer.learner.stream
                            self.pools[device] = jax.device_put((stream.x, stream.y))
                        members = [Member(trainer, run, self.pools[device], self.folder) for run in runs]
                        bar.advance(line, sum(member.done / member.stream.count for member in members))
                        learn(trainer, members, report)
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


class _Stopped(Exception):
    """Another worker has failed, or the user has interrupted."""


def _outcome(run: Run) -> str:
    values = ", ".join(f"{name} {value:g}" for name, value in run.values.items())
    result = (
        f"{np.mean(run.accuracy[-1]):.1%} on {run.split} data" if run.status == "finished" else "diverged"
    )
    return f"  {run.method} ({values}), seed {run.seed}: {result}, {run.seconds:.1f} s"
