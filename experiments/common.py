"""What the experiments share: a record that says which software and hardware gave its numbers."""

import json
import math
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from natgrad.environment import usable_cores, versions
from natgrad.files import write_atomically

RESULTS = Path(__file__).resolve().parent.parent / "results"
RECORD_VERSION = 1


def hardware() -> dict[str, Any]:
    """The device that JAX uses, the processor, and the number of cores that this process may use."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "processor": names[0] if names else platform.machine(),
        "cores": usable_cores(),
    }


def clock() -> float:
    """CPU seconds, so that waiting for the core does not count. On an accelerator the wall clock."""
    return time.process_time() if jax.default_backend() == "cpu" else time.perf_counter()


def peak_memory() -> int:
    """The most bytes that this process has held so far: on the accelerator, or else in main memory."""
    if statistics := jax.devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"]
    import resource  # absent on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def write_record(
    name: str, record: dict[str, Any], *, directory: Path = RESULTS, packages: tuple[str, ...] = ()
) -> Path:
    """Write `record` to `directory`/`name`.json, whole or not at all, with the versions and the hardware.

    Arrays become lists, NaN and infinities become null, and a path keeps only its last part.
    `packages` names further distributions whose versions matter to this result.
    """
    header = {"version": RECORD_VERSION, "versions": versions(*packages), "hardware": hardware()}
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{name}.json"
    write_atomically(path, f"{json.dumps(_plain(header | record), indent=1, allow_nan=False)}\n".encode())
    return path


def read_record(name: str, *, directory: Path = RESULTS) -> dict[str, Any] | None:
    """The record that `write_record` wrote under `name`, or None if there is none."""
    path = directory / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def walked(
    badness: Callable[[dict[str, float]], Any], start: dict[str, float], ratios: dict[str, float]
) -> dict[str, float]:
    """The best setting found from `start`. Each field in turn walks its grid until both sides are worse."""
    best, seen = start, {}

    def judged(setting: dict[str, float]) -> Any:
        if (key := tuple(f"{x:g}" for x in setting.values())) not in seen:
            seen[key] = badness(setting)
        return seen[key]

    for field, ratio in ratios.items():
        for factor in (ratio, 1 / ratio):
            while judged(best) > judged(other := best | {field: float(f"{best[field] * factor:.12g}")}):
                best = other
    return best


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value.name if isinstance(value, Path) else value
