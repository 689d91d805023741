"""The software and the hardware at work, for the records of results."""

import os
import platform
from importlib import metadata

import jax

_PACKAGES = ("natgrad", "jax", "jaxlib", "optax", "flax", "numpy")


def versions(*extra: str) -> dict[str, str]:
    """Python's version, and that of natgrad, its main libraries and each of `extra` that is installed."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES + extra:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found


def usable_cores() -> int | None:
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def environment() -> dict[str, str]:
    """The versions, JAX's device and the host."""
    host = f"{platform.system()} {platform.machine()}, {usable_cores()} cores"
    return versions() | {"device": jax.local_devices()[0].device_kind, "host": host}
