"""Continual learning: task streams, methods, the runner, its records and its figures."""

from natgrad.continual.active_run import Event
from natgrad.continual.methods import Method
from natgrad.continual.networks import Network, StatefulNetwork
from natgrad.continual.records import Record, read_record
from natgrad.continual.reports.plots import plot
from natgrad.continual.reports.summary import summarize
from natgrad.continual.runner import run
from natgrad.continual.settings import Settings
from natgrad.continual.strategies import Strategy
from natgrad.continual.streams import Task
from natgrad.continual.trained import TrainedModel, load_model

__all__ = [
    "Event",
    "Method",
    "Network",
    "Record",
    "Settings",
    "StatefulNetwork",
    "Strategy",
    "Task",
    "TrainedModel",
    "load_model",
    "plot",
    "read_record",
    "run",
    "summarize",
]
