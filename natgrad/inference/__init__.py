"""Maximum likelihood, the Laplace posterior and calibration."""

from natgrad.inference.calibration import (
    TemperatureFit,
    brier_score,
    expected_calibration_error,
    fit_temperature,
    reliability,
)
from natgrad.inference.diagrams import pit_histogram, pit_values, reliability_diagram
from natgrad.inference.fit import Fit, likelihood_ratio
from natgrad.inference.laplace import Posterior, posterior
from natgrad.inference.scoring import fisher_scoring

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
