"""A run's model: it predicts from raw examples, and is saved and loaded without the training data."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from natgrad.continual.learner import Examples, learner_maker, padded_size
from natgrad.continual.measuring import outputs_of
from natgrad.continual.methods import Method, from_python
from natgrad.continual.networks.pretrained import backbone_of, has_fixed_features
from natgrad.continual.records import Record, Run, as_json, read_record
from natgrad.continual.settings import Settings
from natgrad.continual.strategies.base import RunState, Strategy
from natgrad.continual.strategies.catalogue import make_strategy
from natgrad.continual.streams import Stream, Tasks, TaskView, padded, shown
from natgrad.continual.weights import read_weights, restored, write_weights


class Encoding(NamedTuple):
    """How the user's examples became the network's inputs, and the targets its outputs."""

    shape: tuple[int, ...]
    dtype: str
    input_shift: Any
    input_scale: Any
    target_shift: Any
    target_scale: Any
    own_network: bool
    backbone: Any

    @classmethod
    def of(cls, stream: Stream, own_network: bool, backbone: Any) -> "Encoding":
        scaling = (stream.input_shift, stream.input_scale, stream.target_shift, stream.target_scale)
        return cls._make(
            (stream.x.shape[1:], stream.x.dtype.name, *map(np.asarray, scaling), own_network, backbone)
        )


def output_names(stream: Stream, tasks: Tasks) -> list[dict[int, str]]:
    """For each task, the class that each of its outputs stands for."""
    if stream.regression:
        return []
    classes = (
        np.unique(stream.y[np.append(*rows)]) for rows in zip(tasks.train, tasks.validation, strict=True)
    )
    return [{int(tasks.view.labels[t, c]): stream.classes[c] for c in own} for t, own in enumerate(classes)]


class TrainedModel:
    """What a run has learnt. `load_model` gives one, and so does a callback's `Event`."""

    def __init__(
        self,
        strategy: Strategy,
        predictor: RunState,
        view: TaskView,
        names: list[dict[int, str]],
        encoding: Encoding,
    ) -> None:
        self._strategy, self._predictor, self._view = strategy, predictor, view
        self._names, self._encoding, self._settings = names, encoding, strategy.learner.settings

    @property
    def params(self) -> Any:
        """The parameters that were trained."""
        return self._predictor.params

    @property
    def network_state(self) -> Any:
        """The network's `own` state, such as BatchNorm's statistics, and its `frozen` weights."""
        return self._predictor.network

    def outputs(self, inputs: Any, task: int | None = None) -> np.ndarray:
        """The scores [n, outputs] of the classes, or the values of a regression in the user's units.

        Args:
            inputs: Examples as the data held them: unscaled rows, images or texts.
            task: The task's number, from 0. It is needed where tasks have their own heads or move pixels.
        """
        settings, count = self._settings, self._settings.tasks or 1
        needed = count > 1 and (settings.scenario == "task" or self._view.pixels is not None)
        if task not in range(count) and (needed or task is not None):
            raise ValueError(f"Say which task the examples are of: task= takes 0 to {count - 1}, not {task}.")
        x = self._encoded(inputs)
        labels = np.zeros((len(x), self._strategy.learner.width), np.float32) if settings.regression else None
        examples = Examples(x, np.zeros(len(x), np.int32) if labels is None else labels, np.int32(task or 0))
        outputs = outputs_of(self._strategy, self._predictor, examples, self._view, padded_size(x))
        return (
            outputs * self._encoding.target_scale + self._encoding.target_shift
            if settings.regression
            else outputs
        )

    def predict(self, inputs: Any, task: int | None = None) -> np.ndarray:
        """Each example's class, by name or as the whole number that it was; or a regression's values.

        Where tasks share an output and no `task` is given, its classes' names are joined by " / ".
        """
        outputs = self.outputs(inputs, task)
        if self._settings.regression:
            return outputs[:, 0] if outputs.shape[1] == 1 else outputs
        own = {} if task is None else self._names[task]
        shared = [
            dict.fromkeys(names[k] for names in self._names if k in names) for k in range(outputs.shape[1])
        ]
        labels = np.array([own.get(k) or " / ".join(names) or str(k) for k, names in enumerate(shared)])
        whole = all(
            label.removeprefix("-").isdecimal() and str(np.int64(label[:18])) == label for label in labels
        )
        return (labels.astype(np.int64) if whole else labels)[outputs.argmax(1)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which `load_model` reads."""
        learner, backbone = self._strategy.learner, self._encoding.backbone
        header = {
            "settings": as_json(self._settings),
            "method": as_json(self._strategy.method),
            "width": learner.width,
            "names": [sorted(names.items()) for names in self._names],
        }
        encoding = self._encoding._replace(backbone=backbone and backbone.checksum)
        rest = {"memory": self._predictor.memory, "view": self._view, "encoding": encoding}
        rest["example"] = np.zeros_like(learner.example)
        write_weights(
            Path(path).expanduser(), header, {"params": self.params, "network": self.network_state}, rest
        )

    def _encoded(self, inputs: Any) -> np.ndarray:
        encoding, settings = self._encoding, self._settings
        x = np.asarray(inputs, object if encoding.dtype == "object" else None)
        shape = tuple(n - 2 * settings.pad * (axis < 2) for axis, n in enumerate(encoding.shape))
        if not x.ndim or x.shape[1:] != shape or not len(x):
            raise ValueError(f"Expected one or more examples, each of shape {shape}, not an array {x.shape}.")
        if encoding.dtype == "uint8":
            if x.min() < 0 or x.max() > (1 if x.dtype.kind == "f" else 255):
                raise ValueError(
                    "The model takes images of whole numbers up to 255, or of fractions in [0, 1]."
                )
            x = x.astype(np.float32 if x.dtype.kind == "f" else np.uint8)
        elif encoding.dtype != "object":
            if not np.isfinite(x).all():
                raise ValueError("The examples hold NaN or infinity. Mend those rows.")
            x = ((x - encoding.input_shift) / encoding.input_scale).astype(encoding.dtype)
        x = padded(x, settings.pad, self._view.black)
        if encoding.backbone is None:
            return x
        x = encoding.backbone.prepare(x)
        if not has_fixed_features(settings):
            return x
        parts = np.array_split(x, -(-len(x) // settings.batch_size))
        return np.concatenate([self._backbone_features(shown(part, self._view, None)) for part in parts])

    @functools.cached_property
    def _backbone_features(self) -> Callable[[Any], jax.Array]:
        backbone = self._encoding.backbone
        return functools.partial(jax.jit(backbone.apply), jax.device_put(backbone.params))


def load_model(
    path: str | os.PathLike[str],
    method: Method | str | None = None,
    *,
    seed: int = 0,
    network: Callable[..., Any] | None = None,
) -> TrainedModel:
    """The final model of a run.

    Args:
        path: The folder that `run` wrote, or a file of weights.
        method: The method's name, unless the folder holds only one. Give the `Method` itself if it has a
            strategy of your own.
        seed: Which of the method's runs.
        network: Your own network, if `run` was given one.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        run = _final_run(read_record(path), getattr(method, "name", method), seed)
        path = path / str(run.weights)
    header, arrays, rest = read_weights(path)
    settings, stored = Settings(**header["settings"]), Method(**header["method"])
    encoding = Encoding(*rest["encoding"])
    if encoding.own_network != (network is not None):
        needs = (
            "was defined in Python: pass it as network=" if encoding.own_network else "is built in: pass none"
        )
        raise ValueError(f"The network of {path} {needs}.")
    if from_python(stored.strategy):
        if method is None or isinstance(method, str) or method.strategy is None:
            raise ValueError(
                f"The strategy of {stored.name!r} was defined in Python: pass the Method itself."
            )
        stored = dataclasses.replace(stored, strategy=method.strategy)
    backbone = backbone_of(settings)
    if backbone and backbone.checksum != encoding.backbone:
        raise ValueError(
            f"The backbone {settings.backbone} has changed since {path} was trained on it. "
            "Restore the backbone's earlier files, or run the method again with --overwrite."
        )
    learner = learner_maker(settings, header["width"], rest["example"], network, backbone)(stored)
    like = dict(zip(("params", "network"), learner.shapes, strict=True))
    predictor = RunState(**restored(like, arrays, path), optimizer=None, memory=rest["memory"])
    names = [dict(pairs) for pairs in header["names"]]
    encoding = encoding._replace(backbone=backbone)
    return TrainedModel(make_strategy(stored, learner), predictor, TaskView(*rest["view"]), names, encoding)


def _final_run(record: Record, name: Any, seed: int) -> Run:
    methods = [method for method in record.methods if name in (None, method.name)]
    if len(methods) != 1:
        raise ValueError(f"Name one of the record's methods: {[method.name for method in record.methods]}.")
    for run in record.results(methods[0]):
        if run.seed == seed and run.weights:
            return run
    raise FileNotFoundError(
        f"The folder has no weights of {methods[0].name!r} for seed {seed}. Only a finished run keeps any, "
        "unless --no-keep-weights was given: run it again with --overwrite."
    )
