"""The record of a run: its format, the runs that it needs, and reading and writing it."""

import functools
import json
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from natgrad.continual.methods import Method, axes, grid
from natgrad.continual.settings import STRICT, Settings, describe
from natgrad.files import write_atomically
from natgrad.migrations.records import upgraded

VERSION = 3
MAX_BYTES = 256 * 2**20
Share = Annotated[float, Field(ge=0, le=1)]
Score = Annotated[float, Field(ge=-1e100, le=1)]  # an accuracy, or the R² of a regression


@dataclass(kw_only=True, config=STRICT)
class Run:
    """One method at one point of its grid on one seed. docs/formats.md describes each field."""

    method: str
    values: dict[str, float]
    seed: NonNegativeInt
    split: Literal["validation", "test"]
    status: Literal["running", "finished", "diverged"] = "running"
    tasks: list[str] = field(default_factory=list)
    accuracy: list[list[Score]] = field(default_factory=list)
    curve: list[list[Score]] = field(default_factory=list)
    loss: list[float | None] = field(default_factory=list)
    ece: list[Share] = field(default_factory=list)
    temperature: list[float] = field(default_factory=list)
    scaled_ece: list[Share] = field(default_factory=list)
    seconds: Annotated[float, Field(ge=0, le=1e12)] = 0.0
    stored_bytes: Annotated[int, Field(ge=0, le=2**60)] = 0
    environment: dict[str, str] = field(default_factory=dict)
    initial: list[Score] = field(default_factory=list)
    sizes: list[Annotated[int, Field(gt=0, le=2**60)]] = field(default_factory=list)
    metrics: dict[str, list[list[float | None]]] = field(default_factory=dict)
    skipped: NonNegativeInt = 0
    weights: Annotated[str, Field(pattern=r"^weights/[0-9a-f-]+\.safetensors$")] | None = None

    @property
    def key(self) -> str:
        """What tells this run from the others of its record."""
        return json.dumps([self.method, self.values, self.seed, self.split], sort_keys=True)


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Identity:
    """Digests of what a method computes. docs/formats.md describes each field."""

    step: str
    code: str
    network: str
    metrics: str
    software: str
    backend: str


@dataclass(kw_only=True, config=STRICT)
class Record:
    """The settings, methods and results of `run`. docs/formats.md describes each field."""

    version: int = VERSION
    settings: Settings
    data: str
    checksum: str
    network: str | None = None
    backbone: str | None = None
    metrics: dict[str, str] = field(default_factory=dict)
    whole_heads: bool = False
    seeds: PositiveInt
    methods: Annotated[list[Method], Field(min_length=1, max_length=100)]
    identities: dict[str, Identity] = field(default_factory=dict)
    outdated: list[str] = field(default_factory=list)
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
            optional = [row for row in (run.initial, run.sizes) if row]
            own = [row for matrix in run.metrics.values() for row in matrix or [[]]]
            rows = any(len(row) != count for row in run.accuracy + run.curve + optional + own)
            if not self.settings.regression and any(x < 0 for row in run.accuracy + run.curve for x in row):
                raise ValueError(f"an accuracy of {run.method!r} is negative")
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

    def sweep(self, method: Method) -> list[Run]:
        """The runs that choose among the method's values, still to be made; none if its grid is one point."""
        points, seeds = grid(method), range(self.settings.sweep_seeds)
        if len(points) == 1:
            return []
        return [Run(method=method.name, values=v, seed=s, split="validation") for v in points for s in seeds]

    def choose(self, method: Method) -> tuple[dict[str, float], list[str]]:
        """The point of the grid with the best final validation accuracy, and any warnings about it."""

        def edges(values: dict[str, float]) -> list[str]:
            return [k for k, axis in axes(method).items() if axis[1:] and values[k] in (axis[0], axis[-1])]

        def score(values: dict[str, float]) -> float:
            runs = self.trials(method, values)
            return float(np.mean([run.accuracy for run in runs])) if runs else -np.inf

        best = max(grid(method), key=lambda values: (score(values), -len(edges(values))))
        if len(grid(method)) > 1 and score(best) == -np.inf:
            return best, [f"{method.name}: every point of the sweep diverged. Try lower rates or strengths."]
        advice = "lies at the edge of its grid. Add values beyond it."
        return best, [f"{method.name}: the best {name}, {best[name]:g}, {advice}" for name in edges(best)]

    def finals(self, method: Method, seeds: int) -> list[Run]:
        """The runs at the best point of the method's sweep, still to be made."""
        values, _ = self.choose(method)
        return [Run(method=method.name, values=values, seed=seed, split="test") for seed in range(seeds)]

    def missing(self, runs: list[Run]) -> list[Run]:
        """Those of `runs` that the record lacks."""
        known = {run.key for run in self.runs}
        return [run for run in runs if run.key not in known]


_adapter: Any = functools.cache(pydantic.TypeAdapter)


def as_json(value: Any, *, exclude_defaults: bool = False) -> Any:
    """A record, or any part of one, as plain lists and dictionaries."""
    return _adapter(type(value)).dump_python(value, mode="json", exclude_defaults=exclude_defaults)


def read_record(path: str | Path) -> Record:
    """The record in the JSON file `path`, or in the folder `path` that `run` wrote."""
    path = Path(path).expanduser()
    path = path / "record.json" if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(f"There is no record at {path}. Give a folder that `natgrad run` wrote.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a record.")
    try:
        content = json.loads(path.read_bytes())
        version = content.get("version") if isinstance(content, dict) else None
        if version not in range(1, VERSION + 1):
            raise ValueError(
                f"its version is {version!r:.20}, and this natgrad reads 1 to {VERSION}; "
                "upgrade natgrad for a later one"
            )
        return _adapter(Record).validate_python(content if version == VERSION else upgraded(content))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not a record ({describe(error)}).") from error


def write_record(record: Record, path: Path) -> None:
    """Write `record` whole or not at all, with a line for each run."""
    content = as_json(record) | {"version": VERSION}
    runs = ",\n".join(json.dumps(run, separators=(",", ":")) for run in content.pop("runs"))
    write_atomically(path, f'{json.dumps(content, indent=1)[:-2]},\n "runs": [\n{runs}\n]}}\n'.encode())
