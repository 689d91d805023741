"""Maximum likelihood, the Laplace posterior and calibration."""

from natgrad.inference.calibration import (
    TemperatureFit,
    brier_score,
    expected_calibration_error,
    fit_temperature,
    reliability,
)

__all__ = ["TemperatureFit", "brier_score", "expected_calibration_error", "fit_temperature", "reliability"]
