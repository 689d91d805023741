"""Settings of the whole process that save time. They are for the command alone: the library changes none."""

import contextlib
import gc
import os
from collections.abc import Iterator

import jax
from jax.experimental.compilation_cache import compilation_cache as cache

_MAX_BYTES = 2**30  # beyond it, JAX drops the code that was used longest ago
_ALLOCATIONS = 200_000  # between two collections of garbage; Python's default is 700 or 2,000
_OLDER_EMITTERS = "--xla_cpu_use_fusion_emitters=false"


@contextlib.contextmanager
def compilation_cache() -> Iterator[None]:
    """Keep compiled code in the user's cache folder, unless the user has set up or turned off JAX's cache."""
    now = jax.config.values
    if now["jax_compilation_cache_dir"] or not now["jax_enable_compilation_cache"]:
        yield
        return
    import platformdirs  # here, so that a missing extra can be named

    ours = {
        "jax_compilation_cache_dir": os.fspath(platformdirs.user_cache_path("natgrad") / "compiled"),
        "jax_compilation_cache_max_size": _MAX_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }
    before = {name: now[name] for name in ours}
    try:
        _use(ours)
        yield
    finally:
        _use(before)


def _use(options: dict[str, object]) -> None:
    for name, value in options.items():
        jax.config.update(name, value)
    cache.reset_cache()


@contextlib.contextmanager
def quick_compiler() -> Iterator[None]:
    """JAX 0.10 compiles for a CPU a third sooner with its older code generator. Later versions lack it."""
    ours = jax.__version_info__ < (0, 11) and "XLA_FLAGS" not in os.environ
    if ours:
        os.environ["XLA_FLAGS"] = _OLDER_EMITTERS
    try:
        yield
    finally:
        if ours:
            del os.environ["XLA_FLAGS"]


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Importing and tracing make many objects that live on, and each collection would walk them again."""
    before = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)
