"""The protocol that every method of a run shares."""

import os
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field, PositiveInt
from pydantic.dataclasses import dataclass

STRICT = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)


def _listed(value: Any) -> Any:
    return value if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


ONE_OR_MANY = BeforeValidator(_listed)
_Path = Annotated[str | None, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]
_AS_TEXT = BeforeValidator(lambda names: tuple(map(str, _listed(names))))


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Settings:
    """The data, the tasks, the network and the training budget."""

    dataset: Literal["digits", "mnist", "fashion-mnist", "cifar10", "cifar100"] = "digits"
    """The data set, unless `data` names a file."""
    data: _Path = None
    """Your own examples: .npz, CSV, or a folder of images (train/CLASS/*.png)."""
    test_data: _Path = None
    """Test examples, in the form of `data`. Default: a fifth of `data` is held out."""
    label: str | None = None
    """The column of `data` that holds the label."""
    text_column: str | None = None
    """The column of `data` that holds text, for a `backbone` to read."""
    task_column: str | None = None
    """The column of `data` that says which task a row belongs to."""
    regression: bool = False
    """The label is a number to predict, and not a class."""
    image_size: PositiveInt | None = None
    """Scale and crop the images of a folder to squares of this side."""
    stream: Literal["permuted", "split", "rotated", "given"] | None = None
    """How tasks are made. Default: given if the data names its tasks, else permuted."""
    scenario: Literal["task", "domain", "class"] = "domain"
    """task: one head a task, known at test time. domain: one shared head. class: one output a class."""
    tasks: Annotated[int, Field(ge=1, le=1000)] | None = None
    """The number of tasks. Default: 5, or one for each pair of classes in a split stream."""
    classes_per_task: Annotated[tuple[PositiveInt, ...], ONE_OR_MANY] = ()
    """The sizes of a split stream's tasks. The last repeats: 50 10 is 50 classes, then 10 at a time."""
    class_order: Annotated[tuple[str, ...], _AS_TEXT] = ()
    """The classes of a split stream in order, by name or number. Default: drawn from the seed."""
    augment: Annotated[tuple[Literal["crop", "flip"], ...], ONE_OR_MANY] = ()
    """Random shifts of up to an eighth of the side, and mirror images, in training."""
    pad: Annotated[int, Field(ge=0, le=64)] = 0
    """Zeros added on each side of an image."""
    network: Literal["mlp", "cnn", "resnet"] = "mlp"
    """A ReLU network. The CNN has strided convolutions before its dense layers. The ResNet has BatchNorm."""
    hidden: Annotated[tuple[PositiveInt, ...], ONE_OR_MANY] = (100, 100)
    """The widths of the hidden dense layers."""
    channels: Annotated[tuple[PositiveInt, ...], ONE_OR_MANY] = ()
    """Those of the CNN's convolutions or of the ResNet's stages. Default: 16 32, and 16 32 64."""
    blocks: PositiveInt | None = None
    """Residual blocks in each stage of the ResNet. Default: 3."""
    backbone: _Path = None
    """A pretrained model under the network: its name on huggingface.co, or a folder."""
    fine_tune: bool = False
    """Train the backbone too. By default it is frozen."""
    freeze: Annotated[tuple[str, ...], ONE_OR_MANY] = ()
    """The paths of layers that are not trained, such as Dense_0."""
    lora: PositiveInt | None = None
    """Train an adapter of this rank beside each frozen dense layer."""
    max_tokens: PositiveInt | None = None
    """Cut each text to this many tokens. Default: the backbone's limit."""
    steps: PositiveInt = 500
    """Steps a task. Natural gradient takes a quarter of them."""
    batch_size: PositiveInt = 128
    """Examples a step."""
    fisher_rows: PositiveInt | None = None
    """Estimate each Fisher on at most this many of the task's training examples. Default: all."""
    validation: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share of the training examples that is held out, for sweeps and for the temperature."""
    refit: bool = False
    """Final runs train on the validation examples too, and so fit no temperature."""
    sweep_seeds: PositiveInt = 1
    """Seeds for each point of a sweep."""
    sweep_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of its steps that a method takes in a sweep."""
    curve_points: PositiveInt = 5
    """Points of the learning curves in each task."""

    def __post_init__(self) -> None:
        faults = {
            "--channels needs --network cnn or resnet.": self.channels and self.network == "mlp",
            "--blocks needs --network resnet.": self.blocks and self.network != "resnet",
            "The ResNet has no hidden dense layers: size it with --channels and --blocks.": (
                self.network == "resnet" and self.hidden not in ((), Settings.hidden)
            ),
            "A backbone gives vectors, so the network on it is an MLP.": self.backbone
            and self.network != "mlp",
            "--fine-tune and --max-tokens need a --backbone.": (
                (self.fine_tune or self.max_tokens) and not self.backbone
            ),
        }
        for message, holds in faults.items():
            if holds:
                raise ValueError(message)


def describe(error: Exception) -> str:
    """`error` in one short message; pydantic's own would run to three lines a fault."""
    if not isinstance(error, pydantic.ValidationError):
        return str(error)
    first = error.errors()[0]
    place = ".".join(str(part) for part in first["loc"])
    unknown = first["type"] == "unexpected_keyword_argument"
    cause = "no such option" if unknown else first["msg"].removeprefix("Value error, ")
    return f"{place[:100]}: {cause}" if place else cause
