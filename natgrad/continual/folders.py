"""The folder of a run: its lock, and how new work joins what it holds."""

import contextlib
import dataclasses
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from natgrad.continual.checkpoints import checkpoints_of
from natgrad.continual.matching import Repeats, Verdict, shared_code_changes, verdict_on
from natgrad.continual.methods import CODE, Method, axes, from_python
from natgrad.continual.records import Record, as_json, read_record, write_record
from natgrad.continual.reports.plots import refuse_to_replace, reports_in
from natgrad.files import locked

_WAY_OUT = "Choose another --out, or pass --overwrite."


@contextlib.contextmanager
def opened(folder: Path | None, new: Record, overwrite: bool, repeats: Repeats) -> Iterator[Record]:
    """`new` joined to what `folder` holds, which no other process may write meanwhile."""
    if folder is None:
        yield new
        return
    if not (overwrite or (folder / "record.json").exists()):
        refuse_to_replace(folder)  # they are someone else's, and would go with the record's first change
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        names = [method.name for method in new.methods]
        old = stored_record(folder, names if overwrite else ())
        record = _joined(old, new, folder, overwrite, repeats) if old else new
        if overwrite or (old and (old.methods, old.outdated) != (record.methods, record.outdated)):
            discard_reports(folder)
        stale = [*folder.glob(".record.json.*.partial"), *folder.glob(".*.checkpoint.*.partial")]
        stale += folder.glob("weights/.*.safetensors.*.partial")
        if overwrite:
            stale += [path for name in names for path in checkpoints_of(folder, name, weights=True)]
        if not old:  # a checkpoint counts only under the record that it was made for
            stale += checkpoints_of(folder)
        for path in stale:
            path.unlink(missing_ok=True)
        write_record(record, folder / "record.json")
        yield record


def discard_reports(folder: Path) -> None:
    """Delete the tables and figures in `folder`. Call it before their record changes."""
    for path in reports_in(folder):
        path.unlink()


def stored_record(folder: Path, dropped: Collection[str]) -> Record | None:
    """The record in `folder`, without the `dropped` methods and those that it holds no work for."""
    try:
        old = read_record(folder)
    except FileNotFoundError:
        return None
    except ValueError as error:  # nothing can tell which runs --overwrite would lose with it
        raise ValueError(f"{error} Choose another --out, or delete that file.") from error
    begun = {run.method for run in old.runs} | {m.name for m in old.methods if checkpoints_of(folder, m.name)}
    kept = begun.difference(dropped)
    old.methods = [method for method in old.methods if method.name in kept]
    old.runs = [run for run in old.runs if run.method in kept]
    old.outdated = [name for name in old.outdated if name in kept]
    for by_name in (old.identities, old.chosen, old.warnings):
        for name in by_name.keys() - kept:
            del by_name[name]
    return old if old.methods else None


def _joined(old: Record, new: Record, folder: Path, overwrite: bool, repeats: Repeats) -> Record:
    """`old` with the further seeds, methods and grid values of `new`. Any other change is an error."""
    changes = _protocol_changes(old, new) or shared_code_changes(old, new, repeats)
    stored = {method.name: method for method in old.methods}
    if changes and overwrite:
        raise FileExistsError(
            f"{folder} also holds the runs of {', '.join(stored)}, which other settings would lose "
            f"({changes[0]}). Choose another --out, or name those methods too."
        )
    known = [method for method in new.methods if method.name in stored]
    changes += [change for method in known for change in _option_changes(stored[method.name], method)]
    if changes:
        raise FileExistsError(
            f"The folder holds results for other settings ({'; '.join(changes[:3])}). {_WAY_OUT}"
        )
    record = dataclasses.replace(
        old,
        settings=new.settings,
        network=new.network,
        metrics=new.metrics,
        seeds=max(old.seeds, new.seeds),
        methods=list((stored | {method.name: method for method in new.methods}).values()),
        identities=old.identities | new.identities,
        outdated=[name for name in old.outdated if name not in new.identities],
    )
    for method in known:
        verdict = verdict_on(method, stored[method.name], old, new, repeats)
        if verdict is Verdict.CHANGED:
            raise FileExistsError(
                f"The folder holds results of another {method.name!r}: your code, or a value that it reads, "
                f"has changed. {_WAY_OUT}"
            )
        if verdict is Verdict.OUTDATED:
            _keep_as_outdated(method, stored[method.name], old, record, folder, new.seeds)
    return record


def _protocol_changes(old: Record, new: Record) -> list[str]:
    """What keeps the runs of two records from going together. Files may move, but not change."""

    def protocol(record: Record) -> dict[str, Any]:
        return as_json(record.settings) | {
            "test_data": None,
            "data": record.checksum,
            "backbone": record.backbone,
            "own network": record.network is not None,
            "metrics": sorted(record.metrics),
        }

    return _differences(protocol(old), protocol(new))


def _option_changes(stored: Method, method: Method) -> list[str]:
    """How the keywords of two methods differ. A grid may grow, and a user's code is compared apart."""

    def options(method: Method) -> dict[str, Any]:
        keywords = as_json(method)
        own = {name: "your own" for name in CODE if from_python(keywords[name])}
        return keywords.pop("hyperparameters") | keywords | own

    before, after = options(stored), options(method)
    wider = {
        k: before[k] for k, axis in axes(method).items() if before.get(k) and set(before[k]) <= set(axis)
    }
    return [f"{method.name}: {change}" for change in _differences(before, after | wider)]


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [
        f"{name} was {old.get(name, 'the default')}, not {new.get(name, 'the default')}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def _keep_as_outdated(
    method: Method, stored: Method, old: Record, record: Record, folder: Path, seeds: int
) -> None:
    """A method that computes something else may finish the call that began its runs, but no other."""
    missing = record.missing(record.sweep(method) + record.finals(method, seeds))
    cause = (
        f"The runs of {method.name!r} in {folder} come from another version of natgrad or JAX, or another "
        "device, and this one gives other results"
    )
    if seeds > old.seeds or axes(method) != axes(stored):
        raise FileExistsError(f"{cause}, so new runs cannot join them. {_WAY_OUT}")
    outcome = "The rest are run here, and all" if missing else "They"
    warnings.warn(f"{cause}. {outcome} are marked as outdated. --overwrite replaces them.", stacklevel=1)
    record.outdated = sorted({*record.outdated, method.name})
    del record.identities[method.name]
    if method.name in old.identities and not missing:  # the software that made them still knows them
        record.identities[method.name] = old.identities[method.name]
