"""Continual learning: task streams, methods, the runner, its records and its figures."""

from natgrad.continual.methods import Method
from natgrad.continual.networks import Network
from natgrad.continual.plots import plot
from natgrad.continual.records import Record, read_record
from natgrad.continual.runner import run
from natgrad.continual.settings import Settings
from natgrad.continual.streams import Task
from natgrad.continual.summary import summarize

__all__ = ["Method", "Network", "Record", "Settings", "Task", "plot", "read_record", "run", "summarize"]
