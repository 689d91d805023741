"""The peers' settings: walk a grid of ratio 2 until no neighbour of the best setting is better."""

import math
from collections.abc import Callable

from experiments.optimizers.optimizers import Setting

MAX_TRIALS = 40


def neighbours(setting: Setting, has_head: bool) -> dict[str, Setting]:
    """By the move that leads there: each rate, and 1 − momentum, doubled and halved. Adam has only a rate."""
    found = {f"rate × {x}": setting._replace(rate=setting.rate * x) for x in (2, 0.5)}
    if not setting.adam_rate:
        return found
    found |= {f"Adam's rate × {x}": setting._replace(adam_rate=setting.adam_rate * x) for x in (2, 0.5)}
    for x in (2, 0.5):
        momentum = max(round(1 - x * (1 - setting.momentum), 6), 0.0)
        found[f"(1 − momentum) × {x}"] = setting._replace(momentum=momentum)
    if has_head:
        found["head"] = setting._replace(adam_head=not setting.adam_head)
    return found


def search(score: Callable[[Setting], float], guess: Setting, has_head: bool = False) -> Setting:
    """A setting whose score is no higher than any neighbour's. A score of NaN counts as the worst.

    Each kind of move is repeated while it gains, and the kinds take turns until none does.
    """
    scores: dict[Setting, float] = {}

    def tried(setting: Setting) -> float:
        if setting not in scores:
            if len(scores) == MAX_TRIALS:
                raise ValueError(f"{MAX_TRIALS} trials from {guess} found no best setting. Change the guess.")
            value = score(setting)
            scores[setting] = math.inf if math.isnan(value) else value
        return scores[setting]

    best, before = guess, None
    while tried(best) == math.inf:
        best = best._replace(rate=best.rate / 2)
    while best != before:
        before = best
        for move in neighbours(best, has_head):
            while tried(moved := neighbours(best, has_head)[move]) < tried(best):
                best = moved
    return best


def best_rate(score: Callable[[float], float], rate: float) -> float:
    """The rate alone, on the same grid."""
    return search(lambda setting: score(setting.rate), Setting(rate)).rate
