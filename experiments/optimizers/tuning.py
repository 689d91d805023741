"""The peers' rates: walk a grid of ratio 2 until the best rate has a worse one on each side."""

import math
from typing import Any

PEERS = ("sgd", "adam", "muon")

# For each problem: the figure that chooses, the share of the steps that a trial takes, and each peer's guess.
SEARCH = {
    "autoencoder": ("train_error", 1.0, {"sgd": 0.02, "adam": 0.008, "muon": 0.03}),
    "cnn": ("validation_loss", 0.3, {"sgd": 0.2, "adam": 0.008, "muon": 0.02}),
    "transformer": ("validation_loss", 0.28, {"sgd": 0.4, "adam": 0.008, "muon": 0.02}),
    "poisson": ("train_loss", 1.0, {"sgd": 0.002, "adam": 0.02, "muon": 0.004}),
    "logistic": ("train_loss", 1.0, {"sgd": 32.0, "adam": 1.0, "muon": 1.0}),
}
MAX_TRIALS = 16

Trial = dict[str, Any]  # its "rate" and its "score", which is None if it diverged


def best_rate(trials: list[Trial]) -> float:
    """The rate of the lowest score; among equals, the smallest."""
    return min(trials, key=lambda t: (math.inf if t["score"] is None else t["score"], t["rate"]))["rate"]


def next_rate(trials: list[Trial], guess: float) -> float | None:
    """The rate to try next, or None once the best lies strictly inside those tried."""
    if not trials:
        return guess
    rates, best = [trial["rate"] for trial in trials], best_rate(trials)
    if min(rates) < best < max(rates):
        return None
    if len(trials) >= MAX_TRIALS:
        raise RuntimeError(
            f"The best rate is still at the grid's edge: {trials}. Change the guess in SEARCH."
        )
    return best / 2 if best == min(rates) else best * 2
