"""Refuse a request that cannot fit, before anything is allocated."""

import os

import jax

_COPIES = 4  # a result, its running sum, and the work space of a factorisation


def readable(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def capacity() -> int:
    """The bytes that one device holds."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit is None and hasattr(os, "sysconf"):
        limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return limit or 2**35  # Windows does not say


def require_room(what: str, size: int, remedy: str) -> None:
    if _COPIES * size > capacity():
        raise ValueError(
            f"{what} takes {readable(size)}, and working with it {_COPIES} times that, but the device has "
            f"{readable(capacity())} of memory. {remedy}"
        )
