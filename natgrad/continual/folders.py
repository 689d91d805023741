"""The folder of a run: its lock, and how new work joins what it holds."""

import contextlib
import errno
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import filelock

from natgrad.continual.checkpoints import checkpoint_path, checkpoints_of
from natgrad.continual.methods import Method
from natgrad.continual.records import Record, extend, read_record, write_record
from natgrad.continual.streams import Stream
from natgrad.continual.sweeps import choose, finals, trials

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_EARLIER_RELEASES = ("0.1.0",)  # whose methods this one knows by their revisions


@contextlib.contextmanager
def opened(folder: Path | None, record: Record, overwrite: bool) -> Iterator[Record]:
    """`record` joined to what `folder` holds, which no other process may write meanwhile."""
    if folder is None:
        yield record
        return
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        old = _earlier(folder, overwrite)
        joined = extend(old, record, overwrite) if old else record
        for method in record.methods:
            _refuse_to_mix(method, record, joined, folder)
        stale = [*folder.glob(".record.json.*.partial"), *folder.glob(".*.checkpoint.*.partial")]
        stale += folder.glob("weights/.*.safetensors.*.partial")
        if joined is record:  # a checkpoint counts only under the record that it was made for
            stale += checkpoints_of(folder, weights=overwrite)
        elif overwrite:
            stale += [path for m in record.methods for path in checkpoints_of(folder, m.name, weights=True)]
        for path in stale:
            path.unlink()
        write_record(joined, folder / "record.json")
        yield joined


def with_heads_of(folder: Path, stream: Stream) -> Stream:
    """`stream`, with heads as wide as all the classes if the runs in `folder` began with such heads."""
    old = _earlier(folder, overwrite=True)  # `opened` reports a damaged record
    same = old and (old.checksum, old.settings.scenario) == (stream.checksum, stream.settings.scenario)
    if not (old and same and old.whole_heads):
        return stream
    if stream.width < len(stream.classes):
        warnings.warn(
            f"Each head in {folder} has an output for all {len(stream.classes)} classes, as in the version "
            "that began it. In a new folder, a head has only its own task's.",
            stacklevel=1,
        )
    return stream.with_whole_heads()


def _locked(folder: Path) -> contextlib.AbstractContextManager[object]:
    # A lock that is only a file would outlive a killed run, and block the run that resumes it.
    lock = filelock.FileLock(folder / ".lock", fallback_to_soft=False)
    try:
        return lock.acquire(blocking=False)
    except filelock.Timeout:
        raise OSError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    warnings.warn(f"The file system of {folder} has no locks, so start no second run in it.", stacklevel=1)
    return contextlib.nullcontext()


def _refuse_to_mix(method: Method, new: Record, joined: Record, folder: Path) -> None:
    """A method that has changed may finish what it began, but starts no run beside its earlier ones."""
    own = [run for run in joined.runs if run.method == method.name]
    releases = {run.environment["natgrad"] for run in own if "natgrad" in run.environment}
    unknown = sorted(releases - {*_EARLIER_RELEASES, metadata.version("natgrad")})
    if joined.revisions.get(method.name, 1) == new.revisions[method.name] and not unknown:
        return
    wanted = trials(method, joined) + finals(method, choose(method, joined)[0], new.seeds)
    missing = [run for run in wanted if run.key not in {known.key for known in own}]
    cause = (
        f"The runs of {method.name!r} in {folder} are from natgrad version {unknown[0]}"
        if unknown
        else f"{method.name!r} has changed since another version of natgrad ran it in {folder}"
    )
    if not all(checkpoint_path(folder, run).exists() for run in missing):
        raise FileExistsError(
            f"{cause}, so new runs cannot join them. Choose another --out, or pass --overwrite."
        )
    if missing:
        warnings.warn(f"{cause}. Its unfinished runs go on under this version.", stacklevel=1)


def _earlier(folder: Path, overwrite: bool) -> Record | None:
    """The record in `folder`, without the methods that it holds no work for."""
    try:
        old = read_record(folder)
    except FileNotFoundError:
        return None
    except ValueError as error:
        if overwrite:
            return None
        raise ValueError(f"{error} Choose another --out, or pass --overwrite.") from error
    begun = {run.method for run in old.runs}
    old.methods = [m for m in old.methods if m.name in begun or checkpoints_of(folder, m.name)]
    return old if old.methods else None
