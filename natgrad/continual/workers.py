"""Shares runs among the local devices, and enters each in the record as it ends."""

import contextlib
import dataclasses
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from rich.console import Console
from rich.progress import Progress

from natgrad.continual.checkpoints import checkpoint_path
from natgrad.continual.records import Record, Run, write_record
from natgrad.continual.sequence import Member, Shared, learn
from natgrad.continual.training import Trainer


@dataclasses.dataclass
class Workers:
    """Completes the runs that a record lacks, with one worker for each local device."""

    trainers: dict[str, Trainer]
    record: Record
    shared: Shared
    console: Console
    pools: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def save(self) -> None:
        self.record.runs.sort(key=lambda run: run.key)  # whichever device finished first
        if self.shared.folder:
            write_record(self.record, self.shared.folder / "record.json")

    def complete(self, runs: list[Run], title: str) -> None:
        known = {run.key for run in self.record.runs}
        missing = [run for run in runs if run.key not in known]
        if kept := len(runs) - len(missing):
            self.console.print(f"{title}: {kept} of {len(runs)} runs are in the record already.")
        jobs: queue.SimpleQueue[list[Run]] = queue.SimpleQueue()
        left = missing
        while left:
            method = left[0].method
            group = [run for run in left if run.method == method][: self.trainers[method].width]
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
                if self.shared.folder:
                    checkpoint_path(self.shared.folder, run).unlink(missing_ok=True)
                self.console.print(_outcome(member), soft_wrap=True)
            if stop.is_set():
                raise _Stopped

        def work(device: Any) -> None:
            try:
                with contextlib.suppress(queue.Empty, _Stopped), jax.default_device(device):
                    while not stop.is_set():
                        runs = jobs.get_nowait()
                        trainer = self.trainers[runs[0].method]
                        if device not in self.pools:
                            stream = self.shared.stream
                            self.pools[device] = jax.device_put((stream.x, stream.y))
                        members = [Member(trainer, run, self.pools[device], self.shared) for run in runs]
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


def _outcome(member: Member) -> str:
    run, regression, trains = member.run, member.stream.regression, member.strategy.method.frozen is not True
    values = ", ".join(f"{name} {value:g}" for name, value in run.values.items() if trains or name != "rate")
    name, result = f"{run.method} ({values})" if values else run.method, "diverged"
    if run.status == "finished":
        score = np.mean(run.accuracy[-1])
        result = f"{f'R² {score:.3f}' if regression else f'{score:.1%}'} on {run.split} data"
    skipped = f", {run.skipped} steps skipped as not finite" if run.skipped else ""
    return f"  {name}, seed {run.seed}: {result}, {run.seconds:.1f} s{skipped}"
