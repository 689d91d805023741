"""The protocol that every method of a run shares."""

import os
from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

import pydantic
import tyro
from pydantic import BeforeValidator, Field, PositiveInt
from pydantic.dataclasses import dataclass

STRICT = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)


def _listed(value: Any) -> Any:
    return value if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


ONE_OR_MANY = BeforeValidator(_listed)
_Path = Annotated[str | None, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]
_AS_TEXT = BeforeValidator(lambda names: tuple(map(str, _listed(names))))


def _default_in_help(default: str) -> str:
    return "" if default in ("None", "") else f"(default: {default})"


_Kind = TypeVar("_Kind")
Described = Annotated[_Kind, tyro.conf.arg(help_behavior_hint=_default_in_help)]
"""An option whose help says in words what leaving it out does, so that --help shows no "(default: None)"."""


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Settings:
    """The data, the tasks, the network and the training budget."""

    dataset: Literal["digits", "mnist", "fashion-mnist", "cifar10", "cifar100"] = "digits"
    """The built-in data set to train on, unless --data names your own."""
    data: Described[_Path] = None
    """Your own examples, as a CSV file, an .npz file or a folder of images (train/CLASS/*.png).
    Default: the built-in --dataset."""
    test_data: Described[_Path] = None
    """Your test examples, in the same form as --data.
    Default: the test part of --data, or else a fifth of its examples."""
    label: Described[str | None] = None
    """The column or array of --data that holds the labels.
    Default: the one named label or labels, or in an .npz file also y, target or targets."""
    text_column: Described[str | None] = None
    """The column of --data that holds text for a --backbone to read. Default: the features are numbers."""
    task_column: Described[str | None] = None
    """The column or array of --data that assigns each row to a task.
    Default: the one named task or tasks, if there is one."""
    regression: bool = False
    """Treat the label as a number to predict, and not as a class."""
    image_size: Described[PositiveInt | None] = None
    """Scale and crop the images of a --data folder to squares with this many pixels a side.
    Default: the images keep their size, which must be the same for all."""
    stream: Described[Literal["permuted", "split", "rotated", "given"] | None] = None
    """How the data are cut into tasks.
    Tasks can differ in the order of the pixels, the classes, the rotation, or the value of a task column.
    Default: given if the data name their tasks, split for text or if a flag groups classes, else permuted."""
    scenario: Literal["task", "domain", "class"] = "domain"
    """Which outputs the network has.
    With task, each task has its own outputs, and the task of a test example is known.
    With domain, all tasks share the same outputs. With class, every class of every task has an output."""
    tasks: Described[Annotated[int, Field(ge=1, le=1000)] | None] = None
    """The number of tasks to learn in turn.
    Default: 5, or one for each pair of classes in a split stream, or as many as the data name."""
    classes_per_task: Described[Annotated[tuple[PositiveInt, ...], ONE_OR_MANY]] = ()
    """The number of classes in each task of a split stream.
    The last number repeats, so 50 10 means 50 classes and then 10 at a time. Default: equal numbers."""
    class_order: Described[Annotated[tuple[str, ...], _AS_TEXT]] = ()
    """The order in which a split stream presents the classes, by name or by number.
    Default: each seed draws an order."""
    augment: Described[Annotated[tuple[Literal["crop", "flip"], ...], ONE_OR_MANY]] = ()
    """The random changes that are made to the training images.
    crop shifts each by up to an eighth of its side, and flip mirrors half of them. Default: neither."""
    pad: Annotated[int, Field(ge=0, le=64)] = 0
    """The number of black pixels to add on each side of every image."""
    network: Literal["mlp", "cnn", "resnet"] = "mlp"
    """The kind of network to train.
    An mlp has dense layers, a cnn has convolutions before those, and a resnet has residual blocks."""
    hidden: Annotated[tuple[PositiveInt, ...], ONE_OR_MANY] = (100, 100)
    """The width of each hidden dense layer of the MLP or the CNN."""
    channels: Described[Annotated[tuple[PositiveInt, ...], ONE_OR_MANY]] = ()
    """The number of channels in each convolution of the CNN, or in each stage of the ResNet.
    Default: 16 32 for the CNN, and 16 32 64 for the ResNet."""
    blocks: Described[PositiveInt | None] = None
    """The number of residual blocks in each stage of the ResNet. Default: 3."""
    backbone: Described[_Path] = None
    """A pretrained encoder whose features the network reads, as a name on huggingface.co or a folder.
    Default: the network reads the inputs themselves."""
    fine_tune: bool = False
    """Train the weights of the --backbone too, which are otherwise frozen."""
    freeze: Described[Annotated[tuple[str, ...], ONE_OR_MANY]] = ()
    """The paths of the layers to keep out of training, such as Dense_0. Default: none."""
    lora: Described[PositiveInt | None] = None
    """Train a LoRA adapter of this rank on each frozen dense layer. Default: no adapters."""
    max_tokens: Described[PositiveInt | None] = None
    """Cut each text to this many tokens. Default: the most that the --backbone takes."""
    steps: PositiveInt = 500
    """The number of training steps in each task. Methods with the optimizer ng take a quarter as many."""
    batch_size: PositiveInt = 128
    """The number of the task's examples in each training step."""
    fisher_rows: Described[PositiveInt | None] = None
    """Estimate each task's Fisher on at most this many of its training examples. Default: all of them."""
    validation: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share of the training examples to hold out, for scoring sweeps and for calibrating predictions."""
    refit: bool = False
    """Train the final runs on the validation examples too. They then report no scaled calibration error."""
    sweep_seeds: PositiveInt = 1
    """The number of seeds on which a sweep scores each combination of values."""
    sweep_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of its usual training steps that a method takes in a sweep."""
    curve_points: PositiveInt = 5
    """The number of times in each task that accuracy and loss are recorded for the learning curves."""

    def __post_init__(self) -> None:
        faults = {
            "--channels needs --network cnn or resnet.": self.channels and self.network == "mlp",
            "--blocks needs --network resnet.": self.blocks and self.network != "resnet",
            "The ResNet has no hidden dense layers: size it with --channels and --blocks.": (
                self.network == "resnet" and self.hidden not in ((), Settings.hidden)
            ),
            "A backbone gives vectors, so the network on it is an MLP. Leave out --network.": (
                self.backbone and self.network != "mlp"
            ),
            "--fine-tune and --max-tokens need a --backbone.": (
                (self.fine_tune or self.max_tokens) and not self.backbone
            ),
        }
        for message, holds in faults.items():
            if holds:
                raise ValueError(message)


def head_count(settings: Settings) -> int:
    """One head a task in the task scenario, and else one."""
    return (settings.tasks or 1) if settings.scenario == "task" else 1


def describe(error: Exception) -> str:
    """`error` in one short message; pydantic's own would run to three lines a fault."""
    if not isinstance(error, pydantic.ValidationError):
        return str(error)
    first = error.errors()[0]
    place = ".".join(str(part) for part in first["loc"])
    unknown = first["type"] == "unexpected_keyword_argument"
    cause = "no such option" if unknown else first["msg"].removeprefix("Value error, ")
    return f"{place[:100]}: {cause}" if place else cause
