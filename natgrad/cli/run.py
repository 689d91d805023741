"""`natgrad run`: options from flags, a TOML file or a record, handed to `natgrad.continual.run`."""

import argparse
import dataclasses
import tomllib
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import pydantic
import tyro

from natgrad import continual
from natgrad.cli.plot import Formats, show
from natgrad.cli.speed import compilation_cache, quick_compiler
from natgrad.continual import Method, Record, Settings
from natgrad.continual.methods import as_method, axes
from natgrad.continual.records import as_json
from natgrad.continual.runner import METHODS
from natgrad.continual.settings import describe
from natgrad.continual.strategies.catalogue import BUILT_IN, OPTIONS, PRESETS, declared
from natgrad.continual.strategies.optimizers import OPTIMIZERS, takes
from natgrad.migrations.records import folder_digest

_METHODS_HELP = (
    f"An optimizer ({', '.join(OPTIMIZERS)}) with any of +{', +'.join(BUILT_IN)}; frozen with a head; "
    f"{'; '.join(PRESETS)}; or a name in --config."
)


@dataclasses.dataclass(frozen=True)
class _CommonFlags:
    """Train methods on a sequence of tasks, and report what each remembers."""

    settings: tyro.conf.OmitArgPrefixes[Annotated[Settings, tyro.conf.arg(name="")]]
    methods: Annotated[tuple[str, ...], tyro.conf.arg(help=_METHODS_HELP)] = METHODS
    seeds: int = 1
    """Final runs of each method."""
    rate: tuple[float, ...] = ()
    """The learning rate of every method. Several values make a sweep."""
    strength: tuple[float, ...] = ()
    """The strength of the penalty, for each method that has one. Several values make a sweep."""
    damping: tuple[float, ...] = ()
    """The damping of kfac, and a fixed damping for ng. Several values make a sweep."""
    loss: Literal["cross-entropy", "squared"] | None = None
    """The loss that every method trains on. Default: cross-entropy."""
    config: Path | None = None
    """A TOML file of options, or a record or its folder, to repeat that run. Flags override it."""
    data_dir: Path | None = None
    """Where the data set's files are, in the place of a download."""
    out: Path | None = None
    """The folder for the results. Default: one under runs/ that is named after the options."""
    overwrite: bool = False
    """Run these methods afresh. The runs of other methods in the folder are kept."""
    keep_weights: bool = True
    """Save each final run's model."""
    formats: Formats = ("png",)
    """The file formats of the figures."""
    side_by_side: int | None = None
    """Runs under one vmap. Default: up to 8 on an accelerator."""


def _flag(option: Any) -> Any:
    """The type of a strategy's flag. Left out, it is None, and each method keeps its own value."""
    kind = get_args(option.kind)[0] if get_origin(option.kind) is Annotated else option.kind
    default = "" if option.default is None else f" Default: {option.default}."
    return Annotated[kind | None, tyro.conf.arg(help=option.help + default)]


def _hyperparameter_flag(name: str) -> Any:
    owners = [word for word, strategy in BUILT_IN.items() if name in declared([strategy], "hyperparameters")]
    text = f"The {name} of each method with +{' or +'.join(owners)}. Several values make a sweep."
    return Annotated[tuple[float, ...], tyro.conf.arg(help=text)]


_HYPERPARAMETERS = list(declared(list(BUILT_IN.values()), "hyperparameters"))
_SWEPT = ("rate", "strength", "damping", *_HYPERPARAMETERS)
_STRATEGY_FLAGS = {name: option for name, option in OPTIONS.items() if option.flag}
_Flags: Any = dataclasses.make_dataclass(
    "Flags",
    [
        *((name, _flag(option), None) for name, option in _STRATEGY_FLAGS.items()),
        *((name, _hyperparameter_flag(name), ()) for name in _HYPERPARAMETERS),
    ],
    bases=(_CommonFlags,),
    namespace={"__doc__": _CommonFlags.__doc__, "__module__": __name__},
    frozen=True,
)


def run(arguments: list[str]) -> int:
    """Train methods on a sequence of tasks, and report what each remembers."""
    early = argparse.ArgumentParser("natgrad run", add_help=False, allow_abbrev=False)
    early.add_argument("--config", type=Path)
    defaults, defined, repeated = _read_config(early.parse_known_args(arguments)[0].config)
    options = tyro.cli(_Flags, args=arguments, default=defaults, prog="natgrad run")
    methods = _with_flags([defined.get(name) or as_method(name) for name in options.methods], options)
    out = options.out.expanduser() if options.out else _default_folder(options.settings, methods)
    passed = ("seeds", "data_dir", "overwrite", "side_by_side", "keep_weights")
    with compilation_cache(), quick_compiler():
        record = continual.run(options.settings, methods, out=out, **{k: getattr(options, k) for k in passed})
    if repeated and repeated.checksum != record.checksum:
        warnings.warn("The data differs from that of the record in --config.", stacklevel=1)
    show(record, out, options.formats)
    return 0


def _read_config(path: Path | None) -> tuple[Any, dict[str, Method], Record | None]:
    """The options in `path`, the methods that it defines, and the record if it is one."""
    if path is None:
        return _Flags(Settings()), {}, None
    path = path.expanduser()
    if path.is_dir() or path.suffix == ".json":
        record = continual.read_record(path)
        if record.network or record.metrics:
            raise ValueError(
                f"The network or the metrics of {path} were defined in Python: repeat the run there."
            )
        defined = {method.name: method for method in record.methods}
        return _Flags(record.settings, tuple(defined), record.seeds), defined, record
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
        entries = content.pop("methods", list(METHODS))
        entries = [entries] if isinstance(entries, str | dict) else entries
        if not isinstance(entries, list) or not all(isinstance(entry, str | dict) for entry in entries):
            raise ValueError("methods must be a list of names or of tables")
        methods = [as_method(entry) if isinstance(entry, str) else Method(**entry) for entry in entries]
        own = {f.name: content.pop(f.name) for f in dataclasses.fields(_Flags)[2:] if f.name in content}
        own |= {"settings": Settings(**content), "methods": [method.name for method in methods]}
        own |= {k: [own[k]] for k in (*_SWEPT, "formats") if isinstance(own.get(k), int | float | str)}
        return pydantic.TypeAdapter(_Flags).validate_python(own), {m.name: m for m in methods}, None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {describe(error)}") from error


def _with_flags(methods: list[Method], flags: Any) -> list[Method]:
    """`methods` with each flag applied to those that it concerns."""
    for name in ("loss", *_SWEPT, *_STRATEGY_FLAGS):
        if (value := getattr(flags, name)) not in (None, ()):
            if not any(_concerns(name, method) for method in methods):
                raise ValueError(f"--{name.replace('_', '-')} applies to none of these methods.")
            methods = [dataclasses.replace(m, **{name: value}) if _concerns(name, m) else m for m in methods]
    return methods


def _concerns(flag: str, method: Method) -> bool:
    if option := _STRATEGY_FLAGS.get(flag):
        return (
            option.flag(method) if callable(option.flag) else flag in declared(method.parts, "method_options")
        )
    if flag in ("rate", "loss"):
        return method.frozen is not True
    return takes(method, flag) if flag == "damping" else flag in axes(method)


def _default_folder(settings: Settings, methods: list[Method]) -> Path:
    """The same options give the same folder, and so resume; others leave it alone.

    Defaults are left out of the name, so that a new option does not move the folder.
    """
    digest = folder_digest(*(as_json(part, exclude_defaults=True) for part in (settings, *methods)))
    return Path("runs", f"{'data' if settings.data else settings.dataset}-{settings.scenario}-{digest}")
