"""`natgrad run`: options from flags, a TOML file or a record, handed to `natgrad.continual.run`.

What each method computes is in `continual/strategies/catalogue.py`.
"""

import argparse
import dataclasses
import hashlib
import json
import tomllib
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import pydantic
import tyro

from natgrad import continual
from natgrad.checks import require_count
from natgrad.cli.plot import Formats, show
from natgrad.cli.speed import compilation_cache, quick_compiler
from natgrad.continual import Method, Record, Settings
from natgrad.continual.methods import as_method, axes
from natgrad.continual.records import as_json
from natgrad.continual.runner import METHODS
from natgrad.continual.settings import Described, describe
from natgrad.continual.strategies.catalogue import BUILT_IN, OPTIONS, PENALTIES, PRESETS, declared
from natgrad.continual.strategies.optimizers import OPTIMIZERS, takes
from natgrad.migrations.records import in_order_of_version_2

_METHODS_HELP = (
    f"The methods to compare. A name is an optimizer ({', '.join(OPTIMIZERS)}) followed by any of "
    f"+{', +'.join(BUILT_IN)}, as in adam+ewc. The word frozen in the optimizer's place trains no network, "
    f"as in frozen+mean. You can also name a preset ({', '.join(PRESETS)}), or a method from --config."
)
_SWEEP_HELP = "Give several values to choose among them on validation data."
_RATE_HELP = (
    f"The learning rate, for each method that trains. {_SWEEP_HELP} "
    f"Default: {', '.join(f'{recipe.rate:g} for {name}' for name, recipe in OPTIMIZERS.items())}."
)
_STRENGTH_HELP = (
    f"The strength of the penalty, for each method that has one. {_SWEEP_HELP} "
    f"Default: {', '.join(f'{penalty.strength:g} for {name}' for name, penalty in PENALTIES.items())}."
)


@dataclasses.dataclass(frozen=True)
class _CommonFlags:
    """Train methods on a sequence of tasks, and report what each remembers."""

    settings: tyro.conf.OmitArgPrefixes[Annotated[Settings, tyro.conf.arg(name="")]]
    methods: Annotated[tuple[str, ...], tyro.conf.arg(help=_METHODS_HELP)] = METHODS
    seeds: int = 1
    """The number of seeds on which each method is trained and tested."""
    rate: Described[Annotated[tuple[float, ...], tyro.conf.arg(help=_RATE_HELP)]] = ()
    strength: Described[Annotated[tuple[float, ...], tyro.conf.arg(help=_STRENGTH_HELP)]] = ()
    damping: Described[tuple[float, ...]] = ()
    """The damping that the optimizers kfac and ng add to the Fisher.
    Give several values to choose among them on validation data.
    Default: 0.1 of a factor's mean eigenvalue for kfac, while ng adapts its damping as it trains."""
    loss: Described[Literal["cross-entropy", "squared"] | None] = None
    """The loss that each method trains on; squared fits one-hot targets. Default: cross-entropy."""
    config: Described[Path | None] = None
    """Read the options from this TOML file, or from an earlier run's folder or record to repeat that run.
    Flags override the file. Default: only the flags count."""
    data_dir: Described[Path | None] = None
    """The folder that holds the files of --dataset. Default: the files are downloaded into your cache."""
    out: Described[Path | None] = None
    """The folder for the results, in which an unfinished run resumes.
    Default: a folder under runs/ that is named after the options."""
    overwrite: bool = False
    """Train the named methods again even if --out holds their runs. The runs of other methods are kept."""
    keep_weights: bool = True
    """Save the trained model of each method and seed in --out."""
    formats: Formats = ("png",)
    """The file formats in which the figures are saved."""
    side_by_side: Described[int | None] = None
    """The number of a method's runs that train at once on one device, under vmap.
    Default: up to 8 on an accelerator. It is 1 on a CPU, for the ResNet, and with a backbone."""


def _flag(option: Any) -> Any:
    """The type of a strategy's flag. Left out, it is None, and each method keeps its own value."""
    kind = get_args(option.kind)[0] if get_origin(option.kind) is Annotated else option.kind
    default = "" if "Default: " in option.help else f" Default: {option.default}."
    return Described[Annotated[kind | None, tyro.conf.arg(help=option.help + default)]]  # type: ignore


def _hyperparameter_flag(name: str) -> Any:
    owners = {word: part for word, part in BUILT_IN.items() if name in declared([part], "hyperparameters")}
    defaults = (f"{declared([part], 'hyperparameters')[name]:g} for +{word}" for word, part in owners.items())
    meaning = declared(list(owners.values()), "hyperparameter_help").get(name, f"The method's {name}.")
    text = f"{meaning} {_SWEEP_HELP} Default: {', '.join(defaults)}."
    return Described[Annotated[tuple[float, ...], tyro.conf.arg(help=text)]]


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
    require_count("--seeds", options.seeds)
    if options.side_by_side is not None:
        require_count("--side-by-side", options.side_by_side)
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
                raise ValueError(
                    f"--{name.replace('_', '-')} applies to none of these methods. Leave it out."
                )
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
    options = [as_json(settings, exclude_defaults=True)]
    options += [in_order_of_version_2(as_json(method, exclude_defaults=True)) for method in methods]
    digest = hashlib.sha256(json.dumps(options).encode()).hexdigest()[:6]
    return Path("runs", f"{'data' if settings.data else settings.dataset}-{settings.scenario}-{digest}")
