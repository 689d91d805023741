"""Maximum likelihood, the Laplace posterior and calibration."""

from natgrad.inference.calibration import (
    TemperatureFit,
    brier_score,
    expected_calibration_error,
    fit_temperature,
    pit_histogram,
    pit_values,
    reliability,
    reliability_diagram,
)
from natgrad.inference.laplace import Posterior, posterior
from natgrad.inference.scoring.fisher_scoring import fisher_scoring
from natgrad.inference.scoring.fit import Fit, likelihood_ratio

__all__ = [
    "Fit",
    "Posterior",
    "TemperatureFit",
    "brier_score",
    "expected_calibration_error",
    "fisher_scoring",
    "fit_temperature",
    "likelihood_ratio",
    "pit_histogram",
    "pit_values",
    "posterior",
    "reliability",
    "reliability_diagram",
]
