"""A batch or a stream as rows in host memory, to be split, shuffled and cut into chunks of one shape."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.checks import is_key
from natgrad.finetuning.devices import device_count
from natgrad.model import Batch, Model, as_data, map_rows, row_count


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows that all have weight.

    Amounts are counted in entries of the inputs, such as tokens, so that they mean the same for any length.

    Attributes:
        groups: Batches that differ in the shape of a row, or in their context.
    """

    groups: tuple[Batch, ...]

    @classmethod
    def of(cls, model: Model, batches: Iterable[Any], name: str) -> "Rows":
        """The rows of `batches` that have weight. Errors call them `name`."""
        alike: dict[tuple, list[Batch]] = {}
        for item in batches:
            batch = _with_weights(model, as_data(model, item))
            leaves, structure = jax.tree.flatten(batch[:3])
            context, layout = jax.tree.flatten(batch.context)
            kind = (structure, layout, *((x.shape[1:], x.dtype) for x in leaves), *map(id, context))
            alike.setdefault(kind, []).append(batch)
        groups = []
        for own in alike.values():
            whole = Batch(*jax.tree.map(_joined, *(batch[:3] for batch in own)))
            whole = whole._replace(context=own[0].context)
            weights = np.hstack([w.reshape(len(w), -1) for w in jax.tree.leaves(whole.weights)])
            if not (np.isfinite(weights) & (weights >= 0)).all():
                raise ValueError(
                    f"The weights of {name} hold a negative or non-finite value; each must be at least 0."
                )
            groups.append(_taken(whole, np.flatnonzero(weights.any(1))))
        rows = cls(tuple(filter(row_count, groups)))
        if not len(rows):
            raise ValueError(
                f"{name} has no row with weight. An iterator that was read before has none left."
            )
        return rows

    def __len__(self) -> int:
        return sum(map(row_count, self.groups))

    @property
    def entries(self) -> int:
        return sum(row_count(group) * width(group) for group in self.groups)

    def split(self, count: int) -> tuple["Rows", "Rows"]:
        """`count` rows at random, and the others. The same rows always split in the same way."""
        chosen = np.random.default_rng(len(self)).permutation(len(self)) < count
        masks = np.split(chosen, np.cumsum([row_count(group) for group in self.groups])[:-1])
        pairs = list(zip(self.groups, masks, strict=True))

        def part(side: bool) -> Rows:
            return Rows(tuple(_taken(x, np.flatnonzero(mask == side)) for x, mask in pairs if side in mask))

        return part(True), part(False)

    def about(self, entries: float, least: int = 1) -> "Rows":
        """Random rows with about so many `entries`, and at `least` so many rows if there are that many."""
        return self.split(max(least, math.ceil(len(self) * entries / self.entries)))[0]

    def batches(self, entries: float, seed: int) -> Iterator[tuple[Batch, int]]:
        """Endless shuffled passes, in batches of about so many `entries`.

        Each comes with the rows that a full batch of its group has, which the last of a pass may lack.
        """
        most = self._most_rows()
        for number in itertools.count():
            rng, plan = np.random.default_rng([seed, number]), []
            for group in self.groups:
                n = row_count(group)
                size = min(max(round(entries / width(group)), 1), most[width(group)])
                plan += [(group, rows, size) for rows in np.array_split(rng.permutation(n), -(-n // size))]
            for i in rng.permutation(len(plan)):
                yield _taken(*plan[i][:2]), plan[i][2]

    def chunks(self, entries: int) -> Iterator[Batch]:
        """Every row once, in chunks of at most about so many `entries`."""
        most = self._most_rows()
        for group in self.groups:
            yield from chunks_of(group, most[width(group)], entries)

    def _most_rows(self) -> dict[int, int]:
        """For each width, the rows of its largest group. Groups that differ only in context compile once."""
        return {width(group): row_count(group) for group in sorted(self.groups, key=row_count)}


def chunks_of(batch: Batch, full: int, entries: int) -> Iterator[Batch]:
    """`batch` in chunks whose shape depends on `full` and not on its own rows, so that they compile once.

    Each device gets at most about `entries` of a chunk. Rows of weight 0 fill the last.
    """
    devices, n = device_count(), row_count(batch)
    pieces = -(-full // (devices * max(entries // width(batch), 1)))
    size = devices * -(-full // (pieces * devices))
    for start in range(0, n, size):
        rows = np.arange(start, start + size)
        chunk = _taken(batch, np.where(rows < n, rows, start))
        for weights in jax.tree.leaves(chunk.weights):
            weights[rows >= n] = 0
        yield chunk


def width(batch: Batch) -> int:
    """The entries of one row of the inputs' first array."""
    return max(math.prod(jax.tree.leaves(batch.inputs)[0].shape[1:]), 1)


def _with_weights(model: Model, batch: Batch) -> Batch:
    def filled(weights: Any) -> np.ndarray:
        return np.ones(row_count(batch), np.float32) if weights is None else np.asarray(weights)

    return as_data(
        model, batch._replace(weights=jax.tree.map(filled, batch.weights, is_leaf=lambda x: x is None))
    )


def _joined(*arrays: Sequence[Any]) -> Any:
    return (jnp if is_key(arrays[0]) else np).concatenate(arrays)


def _taken(batch: Batch, rows: np.ndarray) -> Batch:
    return map_rows(lambda x: x[rows], batch)
