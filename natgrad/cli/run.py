"""`natgrad run`: options from flags, a TOML file or a record, handed to `natgrad.continual.run`."""

import argparse
import dataclasses
import hashlib
import json
import tomllib
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import tyro

from natgrad import continual
from natgrad.cli.plot import Formats, refuse_to_replace, show
from natgrad.cli.speed import compilation_cache, quick_compiler
from natgrad.continual import Method, Record, Settings
from natgrad.continual.methods import as_method
from natgrad.continual.records import as_json
from natgrad.continual.runner import METHODS
from natgrad.continual.settings import describe


@dataclasses.dataclass(frozen=True)
class Options:
    """Train methods on a sequence of tasks, and report what each remembers."""

    settings: tyro.conf.OmitArgPrefixes[Annotated[Settings, tyro.conf.arg(name="")]]
    methods: tuple[str, ...] = METHODS
    """An optimizer (sgd, adam, muon, kfac, ng) with any of a penalty (+l2, +ewc, +kfac-ewc, +si, +mas, +lwf),
    +replay and a head (+mean, +ridge, +gaussian); frozen with a head; fisher-ridge; joint; or a name in
    --config."""
    seeds: int = 1
    """Final runs of each method."""
    rate: tuple[float, ...] = ()
    """The learning rate of every method. Several values make a sweep."""
    strength: tuple[float, ...] = ()
    """That of every penalty. Several values make a sweep."""
    damping: tuple[float, ...] = ()
    """A fixed damping for natural gradient. Several values make a sweep."""
    estimator: Literal["exact", "sampled", "empirical"] | None = None
    """That of every penalty's Fisher. Default: exact."""
    loss: Literal["cross-entropy", "squared"] | None = None
    """That of every method. Default: cross-entropy."""
    online: bool | None = None
    """False keeps one term a task in every penalty. Default: True."""
    unit_trace: bool | None = None
    """True divides each task's Fisher by its trace, in ewc and kfac-ewc. Default: False."""
    replay: int | None = None
    """The examples that each method with replay stores. Default: 1000."""
    mask_unseen: bool | None = None
    """True leaves the classes of later tasks out of the softmax. Default: only with replay."""
    expand: int | None = None
    """Random ReLU features for every exact head. Default: 4000 in frozen+ridge, and else 0."""
    skip: int | None = None
    """Random ReLU features of the inputs, for every ridge head. Default: 2700 in fisher-ridge, and else 0."""
    shrinkage: tuple[float, ...] = ()
    """That of every ridge and Gaussian head. Several values make a sweep."""
    covariance: Literal["pooled", "per-class"] | None = None
    """That of every Gaussian head. Default: pooled."""
    config: Path | None = None
    """A TOML file of options, or a record or its folder, to repeat that run. Flags override it."""
    data_dir: Path | None = None
    """Where the data set's files are, in the place of a download."""
    out: Path | None = None
    """The folder for the results. Default: one under runs/ that is named after the options."""
    overwrite: bool = False
    """Run these methods afresh, whatever the folder holds."""
    keep_weights: bool = True
    """Save each final run's model."""
    formats: Formats = ("png",)
    """Those of the figures."""
    side_by_side: int | None = None
    """Runs under one vmap. Default: up to 8 on an accelerator."""


def run(arguments: list[str]) -> int:
    """Train methods on a sequence of tasks, and report what each remembers."""
    early = argparse.ArgumentParser("natgrad run", add_help=False, allow_abbrev=False)
    early.add_argument("--config", type=Path)
    defaults, defined, repeated = _read_config(early.parse_known_args(arguments)[0].config)
    options = tyro.cli(Options, args=arguments, default=defaults, prog="natgrad run")
    methods = _with_flags([defined.get(name) or as_method(name) for name in options.methods], options)
    out = options.out.expanduser() if options.out else _default_folder(options.settings, methods)
    if not (options.overwrite or (out / "record.json").exists()):
        refuse_to_replace(out)
    passed = ("seeds", "data_dir", "overwrite", "side_by_side", "keep_weights")
    with compilation_cache(), quick_compiler():
        record = continual.run(options.settings, methods, out=out, **{k: getattr(options, k) for k in passed})
    if repeated and repeated.checksum != record.checksum:
        warnings.warn("The data differs from that of the record in --config.", stacklevel=1)
    show(record, out, options.formats)
    return 0


def _read_config(path: Path | None) -> tuple[Options, dict[str, Method], Record | None]:
    """The options in `path`, the methods that it defines, and the record if it is one."""
    if path is None:
        return Options(Settings()), {}, None
    path = path.expanduser()
    if path.is_dir() or path.suffix == ".json":
        record = continual.read_record(path)
        if record.network or record.metrics:
            raise ValueError(
                f"The network or the metrics of {path} were defined in Python: repeat the run there."
            )
        defined = {method.name: method for method in record.methods}
        return Options(record.settings, tuple(defined), record.seeds), defined, record
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
        entries = content.pop("methods", list(METHODS))
        entries = [entries] if isinstance(entries, str | dict) else entries
        if not isinstance(entries, list) or not all(isinstance(entry, str | dict) for entry in entries):
            raise ValueError("methods must be a list of names or of tables")
        methods = [as_method(entry) if isinstance(entry, str) else Method(**entry) for entry in entries]
        own = {f.name: content.pop(f.name) for f in dataclasses.fields(Options)[2:] if f.name in content}
        own |= {"settings": Settings(**content), "methods": [method.name for method in methods]}
        lists = ("rate", "strength", "damping", "shrinkage", "formats")
        own |= {k: [own[k]] for k in lists if isinstance(own.get(k), int | float | str)}
        return pydantic.TypeAdapter(Options).validate_python(own), {m.name: m for m in methods}, None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {describe(error)}") from error


def _with_flags(methods: list[Method], options: Options) -> list[Method]:
    """`methods` with each flag applied to those that it concerns."""
    concerns: dict[str, Any] = {
        "rate": lambda method: method.frozen is not True,
        "loss": lambda method: method.frozen is not True,
        "strength": lambda method: method.penalty,
        "online": lambda method: method.penalty not in (None, "si", "lwf"),
        "unit_trace": lambda method: method.penalty in ("ewc", "kfac-ewc"),
        "estimator": lambda method: method.penalty in ("ewc", "kfac-ewc") and method.head == "linear",
        "damping": lambda method: method.optimizer == "ng",
        "replay": lambda method: method.replay,
        "mask_unseen": lambda method: not (method.joint or method.frozen),
        "expand": lambda method: method.head != "linear",
        "skip": lambda method: method.head == "ridge",
        "shrinkage": lambda method: "shrinkage" in method.hyperparameters,
        "covariance": lambda method: method.head == "gaussian",
    }
    for name, applies in concerns.items():
        if (value := getattr(options, name)) not in (None, ()):
            if not any(map(applies, methods)):
                raise ValueError(f"--{name.replace('_', '-')} applies to none of these methods.")
            methods = [_with(m, name, value) if applies(m) else m for m in methods]
    return methods


def _with(method: Method, name: str, value: Any) -> Method:
    if name in method.hyperparameters:
        name, value = "hyperparameters", method.hyperparameters | {name: value}
    return dataclasses.replace(method, **{name: value})


def _default_folder(settings: Settings, methods: list[Method]) -> Path:
    """The same options give the same folder, and so resume; others leave it alone.

    Defaults are left out of the name, so that a new option does not move the folder.
    """
    parts = [as_json(part, exclude_defaults=True) for part in (settings, *methods)]
    # pydantic keeps the default of a field with a serializer of its own.
    parts = [{name: value for name, value in part.items() if value is not None} for part in parts]
    digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
    return Path("runs", f"{'data' if settings.data else settings.dataset}-{settings.scenario}-{digest[:6]}")
