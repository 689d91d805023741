"""Processes that share a machine take turns, so that nothing is timed while something else runs."""

import contextlib
import fcntl
import tempfile
from collections.abc import Iterator
from pathlib import Path

LOCKS = Path(tempfile.gettempdir())


@contextlib.contextmanager
def turn(*, alone: bool = True) -> Iterator[None]:
    """Wait for the machine. Those that need not be `alone` share a turn."""
    with open(LOCKS / "natgrad-turn.lock", "a") as machine:
        with open(LOCKS / "natgrad-queue.lock", "a") as queue:  # or the last holder would be the next
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(machine, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
