"""JAX's persistent compilation cache, for the command alone: the library changes no setting."""

import contextlib
import os
from collections.abc import Iterator

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache as cache

_MAX_BYTES = 2**30  # beyond it, JAX drops the code that was used longest ago


@contextlib.contextmanager
def compilation_cache() -> Iterator[None]:
    """Keep compiled code in the user's cache folder, unless the user has set up or turned off JAX's cache."""
    now = jax.config.values
    if now["jax_compilation_cache_dir"] or not now["jax_enable_compilation_cache"]:
        yield
        return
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
