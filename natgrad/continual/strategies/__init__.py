"""Strategies: the interface through which the runner knows a method, and the built-in methods."""

from natgrad.continual.learner import Examples, Learner
from natgrad.continual.strategies.base import CurrentTask, Option, RunState, Step, Strategy
from natgrad.continual.strategies.quadratic import Quadratic

__all__ = ["CurrentTask", "Examples", "Learner", "Option", "Quadratic", "RunState", "Step", "Strategy"]
