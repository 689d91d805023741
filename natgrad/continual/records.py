"""The record of a run: its format, and reading, extending and writing it."""

import dataclasses
import json
import os
import platform
from dataclasses import field
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from natgrad.continual.methods import Method, axes
from natgrad.continual.settings import STRICT, Settings, describe
from natgrad.files import write_atomically

VERSION = 1
MAX_BYTES = 256 * 2**20
Share = Annotated[float, Field(ge=0, le=1)]


@dataclass(kw_only=True, config=STRICT)
class Run:
    """One method at one point of its grid on one seed. docs/runner.md describes each field."""

    method: str
    values: dict[str, float]
    seed: NonNegativeInt
    split: Literal["validation", "test"]
    status: Literal["running", "finished", "diverged"] = "running"
    tasks: list[str] = field(default_factory=list)
    accuracy: list[list[Share]] = field(default_factory=list)
    curve: list[list[Share]] = field(default_factory=list)
    loss: list[float] = field(default_factory=list)
    ece: list[Share] = field(default_factory=list)
    temperature: list[float] = field(default_factory=list)
    scaled_ece: list[Share] = field(default_factory=list)
    seconds: Annotated[float, Field(ge=0, le=1e12)] = 0.0
    stored_bytes: Annotated[int, Field(ge=0, le=2**60)] = 0
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """What tells this run from the others of its record."""
        return json.dumps([self.method, self.values, self.seed, self.split], sort_keys=True)


@dataclass(kw_only=True, config=STRICT)
class Record:
    """The settings, methods and results of `run`. docs/runner.md describes each field."""

    version: int = VERSION
    settings: Settings
    data: str
    checksum: str
    network: str | None = None
    seeds: PositiveInt
    methods: Annotated[list[Method], Field(min_length=1, max_length=100)]
    chosen: dict[str, dict[str, float]] = field(default_factory=dict)
    warnings: dict[str, list[str]] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)

    def __post_init__(self) -> None:
        count, points = self.settings.tasks, self.settings.curve_points
        if count is None:
            raise ValueError("the number of tasks is missing")
        for run in self.runs:
            final = run.split == "test"
            whole = (count, count * points) if final else (1, 0)
            rows = any(len(row) != count for row in run.accuracy + run.curve)
            if rows or (run.status == "finished" and (len(run.accuracy), len(run.curve)) != whole):
                raise ValueError(f"the accuracies of {run.method!r} do not fit {count} tasks")

    def results(self, method: Method) -> list[Run]:
        """The final runs of `method`, at the values chosen for it."""
        wanted = (method.name, "test", self.chosen.get(method.name))
        return [run for run in self.runs if (run.method, run.split, run.values) == wanted]

    def trials(self, method: Method, values: dict[str, float]) -> list[Run]:
        """The sweep's runs of `method` at `values`, or none if any of them diverged."""
        wanted = (method.name, "validation", values)
        runs = [run for run in self.runs if (run.method, run.split, run.values) == wanted]
        return runs if all(run.status == "finished" for run in runs) else []


def as_json(value: Any, *, exclude_defaults: bool = False) -> Any:
    """A record, or any part of one, as plain lists and dictionaries."""
    return pydantic.TypeAdapter(type(value)).dump_python(
        value, mode="json", exclude_defaults=exclude_defaults
    )


def environment() -> dict[str, str]:
    """The software and the hardware at work."""
    found = {name: metadata.version(name) for name in ("natgrad", "jax", "jaxlib", "optax", "flax", "numpy")}
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return found | {
        "python": platform.python_version(),
        "device": jax.local_devices()[0].device_kind,
        "host": f"{platform.system()} {platform.machine()}, {cores} cores",
    }


def read_record(path: str | Path) -> Record:
    """The record in the JSON file `path`, or in the folder `path` that `run` wrote."""
    path = Path(path, "record.json") if Path(path).is_dir() else Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"There is no record at {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a record.")
    try:
        content = json.loads(path.read_bytes())
        version = content.get("version") if isinstance(content, dict) else None
        if version != VERSION:
            raise ValueError(f"its version is {version!r:.20}, and this natgrad reads version {VERSION}")
        return pydantic.TypeAdapter(Record).validate_python(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not a record ({describe(error)}).") from error


def write_record(record: Record, path: Path) -> None:
    """Write `record` whole or not at all, with a line for each run."""
    content = as_json(record)
    runs = ",\n".join(json.dumps(run, separators=(",", ":")) for run in content.pop("runs"))
    write_atomically(path, f'{json.dumps(content, indent=1)[:-2]},\n "runs": [\n{runs}\n]}}\n'.encode())


def protocol(record: Record) -> dict[str, Any]:
    """What two records must share for their runs to go together. A data file may move, but not change."""
    return as_json(record.settings) | {"test_data": None, "data": record.checksum, "own network": record.network}


def extend(old: Record, new: Record, overwrite: bool) -> Record:
    """`old` with the further seeds, methods and grid values of `new`. Any other change needs `overwrite`."""
    changes = _differences(protocol(old), protocol(new))
    if changes and overwrite:
        return new
    methods = {method.name: method for method in old.methods}
    for method in new.methods:
        before, after = as_json(methods.get(method.name, method)), as_json(method)
        wider = {
            k: before[k] for k, axis in axes(method).items() if before[k] and set(before[k]) <= set(axis)
        }
        changes += [f"{method.name}: {change}" for change in _differences(before, after | wider)]
        methods[method.name] = method
    if changes and not overwrite:
        raise FileExistsError(
            f"The folder holds results for other settings ({'; '.join(changes[:3])}). "
            "Choose another --out, or pass --overwrite."
        )
    dropped = {method.name for method in new.methods if overwrite}
    return dataclasses.replace(
        old,
        settings=new.settings,
        seeds=max(old.seeds, new.seeds),
        methods=list(methods.values()),
        runs=[run for run in old.runs if run.method not in dropped],
    )


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [f"{name} was {old[name]}, not {new[name]}" for name in old if old[name] != new[name]]
