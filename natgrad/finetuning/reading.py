"""How much of a user's batch or stream is read into memory."""

import itertools
import warnings
from collections.abc import Iterator, Sized
from typing import Any

import jax
import numpy as np

from natgrad.estimation.reading import is_stream
from natgrad.finetuning.problem import FEWEST_KEPT
from natgrad.finetuning.rows import Rows
from natgrad.model import Batch, Model, as_data, row_count

_KEPT_ROWS, _KEPT_BYTES = 2**17, 2**31


def read_train(model: Model, train: Any, steps: int, batch_size: int | None) -> tuple[Rows, int | None]:
    """As many rows as the steps take and a tenth to hold out, and a step's rows if those are known."""
    first, batches = _batches(model, train, "train")
    if not is_stream(train):
        return Rows.of(model, batches, "train"), batch_size
    batch_size = batch_size or row_count(first)
    wanted = int(steps * batch_size / row_count(first) / 0.9) + 1
    return Rows.of(model, _some(train, batches, wanted), "train"), batch_size


def read_keep(model: Model, keep: Any, name: str) -> Rows:
    first, batches = _batches(model, keep, name)
    size = sum(x.nbytes for x in jax.tree.leaves(first[:3]))
    wanted = max(min(_KEPT_ROWS // row_count(first), _KEPT_BYTES // size), 1)
    rows = Rows.of(model, _some(keep, batches, wanted), name)
    if next(batches, None) is not None:
        warnings.warn(
            f"The budget is held on the first {len(rows):,} rows of {name}, which goes on and has no length. "
            "If its later rows are of another kind, pass a list.",
            stacklevel=3,
        )
    if len(rows) < FEWEST_KEPT:
        raise ValueError(
            f"{name} has {len(rows)} row(s), but the KL is measured on rows that steer nothing, which takes "
            f"at least {FEWEST_KEPT}. Give some hundreds."
        )
    return rows


def _batches(model: Model, data: Any, name: str) -> tuple[Batch, Iterator[Batch]]:
    """The first batch, and all of them."""
    batches = (as_data(model, item) for item in (data if is_stream(data) else [data]))
    if (first := next(batches, None)) is None:
        raise ValueError(f"{name} is empty. An iterator that was read before has no batches left.")
    return first, itertools.chain([first], batches)


def _some(data: Any, batches: Iterator[Batch], wanted: int) -> Iterator[Batch]:
    """`wanted` batches of a loader, from all along it if it has a length, since it may be sorted.

    A list is in memory already, and is taken whole.
    """
    if isinstance(data, list) or not is_stream(data):
        return batches
    if not isinstance(data, Sized):
        return itertools.islice(batches, wanted)
    chosen = np.random.default_rng(0).permutation(len(data)) < wanted
    return itertools.compress(batches, itertools.chain(chosen, itertools.repeat(False)))
