"""Every threshold and period of `natural_gradient`. The table in docs/optimizer.md gives their reasons."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DampingRule:
    """The constants of the Levenberg–Marquardt rule that depend on how good the direction is."""

    initial: float
    period: int
    factor: float
    rejection: float
    floor: float


@dataclass(frozen=True)
class Policy:
    # The direction. A schedule is pairs of a step and the period from there on.
    estimate_weight: float = 0.2
    estimate_schedule: tuple[tuple[int, int], ...] = ((0, 1), (10, 5), (100, 10))
    inverse_schedule: tuple[tuple[int, int], ...] = ((0, 1), (3, 5), (10, 10), (40, 20), (200, 40))
    rounding_margin: float = 100.0
    max_side: int = 2048
    max_entries: int = 2**27
    cg_steps: int = 200
    # The damping
    approximate: DampingRule = DampingRule(initial=0.1, period=5, factor=0.95**5, rejection=2.0, floor=1e-3)
    exact: DampingRule = DampingRule(initial=1.0, period=1, factor=0.5, rejection=4.0, floor=1e-15)
    ratio_bounds: tuple[float, float, float] = (0.25, 0.75, 1.25)
    max_damping: float = 1e10
    classifier_floor: float = 1e-2
    many_parameters: int = 10_000
    least_spread: float = 1e-6
    masked_output: float = 1e4
    # The step's length
    output_cap: float = 0.5
    spread_cap: float = 0.3
    alignment: float = 0.9
    growth: float = 2.0
    shortening: float = 4.0
    # Large batches
    large_batch: int = 256
    tilt: float = 2.5
    sacrifice: float = 0.5
    sacrifice_ramp: tuple[int, int] = (30, 90)
    max_momentum: float = 0.9


POLICY = Policy()
