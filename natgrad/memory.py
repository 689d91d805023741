"""Refuse a request that cannot fit, before anything is allocated."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import jax

_COPIES = 4  # a result, its running sum, and the work space of a factorisation
_UNKNOWN_CAPACITY = 2**35  # on Windows, which does not say
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def readable(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def capacity() -> int:
    """The bytes that one device holds. For a CPU, the host's memory or a container's lower limit."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    if not hasattr(os, "sysconf"):
        return _UNKNOWN_CAPACITY
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's cgroup, and of each above it, in version 1 or 2.

    A container may see its own group as the root, so the folders of the whole path need not exist.
    """
    for line in _text(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, file = _CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, file = _CGROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            if (limit := _text(root / folder / file).strip()).isdecimal():  # "max" is no limit
                yield int(limit)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def require_room(what: str, size: int, remedy: str) -> None:
    """Refuse `what`, of `size` bytes, unless the device has room to work with it."""
    if _COPIES * size > capacity():
        raise ValueError(
            f"{what} takes {readable(size)}, and working with it {_COPIES} times that, but the device has "
            f"{readable(capacity())} of memory. {remedy}"
        )


def require_memory(what: str, size: float, remedy: str) -> None:
    """Refuse `what`, which takes `size` bytes at its peak, unless the device has them."""
    if size > capacity():
        raise ValueError(
            f"{what} needs about {readable(size)} of memory, but the device has {readable(capacity())}. "
            + remedy
        )
