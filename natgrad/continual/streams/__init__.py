"""Task streams. A task is a set of rows of one pool of examples, a map of labels and a map of pixels.

No task holds a copy of its inputs: batches are scaled, permuted or rotated on the device as they are drawn.
"""

from natgrad.continual.streams.sources import Task
from natgrad.continual.streams.stream import Stream, Tasks
from natgrad.continual.streams.views import TaskView, augment, padded, shown, targets_of

__all__ = ["Stream", "Task", "TaskView", "Tasks", "augment", "padded", "shown", "targets_of"]
