"""Continual learning: task streams, methods, the runner, records and figures."""
