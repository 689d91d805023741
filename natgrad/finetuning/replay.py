"""Which kept rows a step replays, and which it measures the KL on."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from natgrad.finetuning.measuring import weights_by_row
from natgrad.finetuning.problem import KeptRows, TuningProblem
from natgrad.model import Batch

REPLAYED = 0.18  # kept positions for each new one. Each costs one and a half times as much
_CHECK_EVERY = 5  # turns
_CHECKED, _FEWEST_CHECKED = 0.2, 256  # positions of a check for each new one in a step, and at least


class Turn(NamedTuple):
    """One step's work on one kept set.

    Attributes:
        replayed: The chunks whose KL is descended. Rows longer than a step's share come every few turns.
        weight: How many turns they stand for.
        is_new: Whether they are replayed for the first time, and so tell the KL without bias.
        checked: Chunks that tell it instead, now and then, once the replayed rows repeat.
    """

    replayed: list[Batch]
    weight: int
    is_new: bool
    checked: list[Batch]


def turns(problem: TuningProblem, rows: KeptRows, entries: int, seed: int) -> Iterator[Turn]:
    """The endless turns of one kept set, for steps on so many new `entries`."""
    share, unread = REPLAYED * entries, len(rows.replayed)
    every = max(int(rows.replayed.entries / unread / share), 1)
    replays = problem.batches(rows.replayed, share, seed)
    checks = problem.batches(rows.checked, max(_CHECKED * entries, problem.entries(_FEWEST_CHECKED)), seed)
    for number in itertools.count(1):
        replayed = [] if number % every else next(replays)
        is_new, is_due = unread > 0, number % (every * _CHECK_EVERY) == 0
        yield Turn(replayed, every, is_new, next(checks) if is_due and not is_new else [])
        unread -= int(weights_by_row(problem.model, replayed).any(0).sum()) if replayed else 0
