"""Settings of the whole process that save time. They are for the command alone: the library changes none."""

import contextlib
import gc
import os
import time
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache as cache

_MAX_BYTES = 2**30  # of compiled code that is kept when a command starts
_CLOCK_SLACK = 2  # seconds by which a file system may round a time down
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

    folder = platformdirs.user_cache_path("natgrad") / "compiled"
    with contextlib.suppress(OSError):  # the folder is read-only, or another command is pruning it
        _prune(folder)
    ours = {
        "jax_compilation_cache_dir": os.fspath(folder),
        "jax_compilation_cache_max_size": -1,  # under a limit, JAX reads the whole folder at each write
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }
    before = {name: now[name] for name in ours}
    try:
        _use(ours)
        yield
    finally:
        _use(before)


def _prune(folder: Path) -> None:
    """Delete the entries that a kill cut short, which JAX never replaces, and the oldest beyond the limit.

    An entry is read only if it was written since the last pass, whose time a file beside `folder` has.
    """
    stamp, began = folder.with_suffix(".checked"), time.time() - _CLOCK_SLACK
    checked = stamp.stat().st_mtime if stamp.exists() else 0
    entries = {path: path.stat() for path in folder.glob("*-cache")}  # XLA keeps other files there
    room = _MAX_BYTES
    for path in sorted(entries, key=lambda p: max(entries[p].st_atime, entries[p].st_mtime), reverse=True):
        room -= entries[path].st_size
        if room < 0 or (entries[path].st_mtime >= checked and not _is_whole(path)):
            path.unlink()
    folder.mkdir(parents=True, exist_ok=True)
    stamp.touch()
    os.utime(stamp, (began, began))


def _is_whole(entry: Path) -> bool:
    try:  # the name is private, so a JAX without it must cost only the cache
        from jax._src.compilation_cache import decompress_executable

        return bool(decompress_executable(entry.read_bytes()))
    except Exception:  # JAX chooses among three compressors, each with errors of its own
        return False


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
