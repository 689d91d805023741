"""The public surface as plain data: each name's parameters, with their kinds and defaults."""

import dataclasses
import importlib
import inspect

MODULES = ["natgrad", "natgrad.likelihoods", "natgrad.operators", "natgrad.inference", "natgrad.continual"]
RETURNED = [  # users meet these without importing them
    "natgrad.optimizer.state:Diagnostics",
    "natgrad.estimation.plan:Entry",
    "natgrad.ewc:PenaltySum",
    "natgrad.continual.records:Run",
]


def resolve(name):
    module, _, attributes = name.partition(":")
    value = importlib.import_module(module)
    for attribute in attributes.split("."):
        value = getattr(value, attribute)
    return value


def parameters(value):
    """ "name KIND default" for each parameter; nothing for a property or a constant."""
    if not callable(value):
        return []

    def default(parameter):
        given = parameter.default
        plain = isinstance(given, bool | int | float | str | tuple | None)
        return "" if given is parameter.empty else repr(given) if plain else "optional"

    return [
        f"{p.name} {p.kind.name} {default(p)}".strip() for p in inspect.signature(value).parameters.values()
    ]


def surface():
    names = [f"{module}:{name}" for module in MODULES for name in importlib.import_module(module).__all__]
    names = [name for name in names + RETURNED if not inspect.ismodule(resolve(name))]
    for name in [name for name in names if inspect.isclass(resolve(name))]:
        cls = resolve(name)
        fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
        own = {key for base in cls.__mro__ if base.__module__.startswith("natgrad") for key in vars(base)}
        names += [f"{name}.{key}" for key in sorted(own) if not key.startswith("_") and key not in fields]
    return {name: parameters(resolve(name)) for name in names}
