"""Tune every method in one way: for the least forgetting at a given gain.

At a fixed rate, the strength trades gain for forgetting, and so traces a curve. The search finds two runs on
that curve with the target gain between them, and reads the forgetting off the line that joins them. It moves
the rate until both neighbouring rates do worse on the validation text, so the best lies inside the grid.
With no penalty there is one curve, which the rate traces.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

Result = dict[str, Any]  # a run's fields, and its gain and forgetting under "validation" and "test"
Curve = Callable[[float], Result]  # from a position on a logarithmic ladder, where rising loses gain

RATE_FACTOR, STRENGTH_FACTOR = 10**0.5, 10.0
PLATEAU = 0.002  # nats a token. A move that adds less gain than this ends the search for more.


class Run(NamedTuple):
    method: str
    """plain, l2, diagonal, kfac or replay."""
    rate: float
    """Adam's highest rate."""
    strength: float
    """λ, or the weight of the replayed text's loss."""


def _rung(start: float, factor: float, position: float) -> float:
    """Rounded, so that a run has one name however the search came to it."""
    return float(f"{start * factor**position:.3g}")


def descend(cost: Callable[[int], float], start: int = 0) -> int:
    """The integer at which a walk from `start` ends, where neither neighbour costs less."""
    for step in (1, -1):
        while cost(start) > cost(start + step):
            start += step
    return start


def bracket(curve: Curve, target: float, part: str, start: int) -> int | None:
    """A position whose gain reaches `target` while the next one's does not. None if the curve stays below."""

    def gain(position: int) -> float:
        return curve(position)[part]["gain"]

    for step in (-1, 1):  # at a high rate, a stronger penalty may add gain
        while gain(start) < target and gain(start + step) >= min(gain(start) + PLATEAU, target):
            start += step
    if gain(start) < target:
        return None
    while gain(start + 1) >= target:
        start += 1
    return start


def crossing(curve: Curve, target: float, part: str, low: float, halvings: int = 0) -> dict[str, Any]:
    """The figures at the `target` gain, interpolated in the bracket at `low` once it has been halved."""
    high = low + 1
    for _ in range(halvings):
        middle = (low + high) / 2
        low, high = (middle, high) if curve(middle)[part]["gain"] >= target else (low, middle)
    above, below = curve(low), curve(high)
    weight = (target - below[part]["gain"]) / (above[part]["gain"] - below[part]["gain"])
    figures = {name: weight * x + (1 - weight) * below[part][name] for name, x in above[part].items()}
    between = {name: sorted({above[name], below[name]}) for name in ("rate", "strength")}
    return {name: round(x, 4) for name, x in figures.items()} | between


class Search:
    """The target is `share` of the most that plain fine-tuning gains. `measure` must remember its runs."""

    def __init__(self, measure: Callable[[Run], Result], rate: float, share: float, halvings: int) -> None:
        self.measure, self.first_rate, self.halvings = measure, rate, halvings
        self.peak = descend(lambda i: -self.plain(i)["validation"]["gain"])
        self.targets = {part: share * self.plain(self.peak)[part]["gain"] for part in ("validation", "test")}
        if min(self.targets.values()) <= 0:
            raise ValueError(
                "Fine-tuning gains nothing on the new text. Try more --steps, or another --rate."
            )

    def rate(self, position: float) -> float:
        return _rung(self.first_rate, RATE_FACTOR, -position)

    def plain(self, position: float) -> Result:
        return self.measure(Run("plain", self.rate(position), 0.0))

    def read(self, curve: Curve, start: int) -> dict[str, Any]:
        """A chosen curve's figures on each held-out part, or None where it does not reach the target."""
        figures = {}
        for part, target in self.targets.items():
            low = bracket(curve, target, part, start)
            figures[part] = None if low is None else crossing(curve, target, part, low, self.halvings)
        return figures

    def lower_rate(self) -> dict[str, Any]:
        return self.read(self.plain, self.peak)

    def penalty(self, method: str, first_strength: float) -> dict[str, Any]:
        """The figures at the best rate, and under "rates" the validation forgetting of each rate tried."""
        target = self.targets["validation"]
        lows: dict[int, int] = {}  # by the rate's position: that of its bracket
        tried: dict[int, float] = {}

        def curve(i: int) -> Curve:
            return lambda j: self.measure(
                Run(method, self.rate(i), _rung(first_strength, STRENGTH_FACTOR, j))
            )

        def tune(i: int) -> float:
            if i > self.peak and self.plain(i)["validation"]["gain"] < target:
                return math.inf  # too slow even with no penalty
            start = lows[min(lows, key=lambda known: abs(known - i))] if lows else 0
            if (low := bracket(curve(i), target, "validation", start)) is None:
                return math.inf
            lows[i] = low
            return crossing(curve(i), target, "validation", low)["forgetting"]

        def forgetting(i: int) -> float:
            if i not in tried:
                tried[i] = tune(i)
            return tried[i]

        best = descend(forgetting, self.peak)
        rates = [{"rate": self.rate(i), "forgetting": tried[i]} for i in sorted(tried, reverse=True)]
        return self.read(curve(best), lows.get(best, 0)) | {"rate": self.rate(best), "rates": rates}
