"""Another path to `natgrad.continual.reports.metrics`."""

from natgrad.continual.reports.metrics import calibration_error, mean_and_error, scores, shared_temperature

__all__ = ["calibration_error", "mean_and_error", "scores", "shared_temperature"]
