"""A model's folder in Hugging Face's format: find or download it, and read its settings and weights."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")
_SETTINGS = (
    "config.json",
    "tokenizer.json",
    "preprocessor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "*Pooling/config.json",
)
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}  # of layer norms, in models converted from TensorFlow


class ModelFiles:
    """The files of the folder or hub model `name`. Weights are fetched once the settings are accepted."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name, self.folder = str(name), Path(name).expanduser()
        self.local = self.folder.is_dir()
        if not self.local:
            if not isinstance(name, str) or name.startswith(("/", ".", "~")) or self.folder.exists():
                raise FileNotFoundError(f"{name}: no such folder. Give the one that holds config.json.")
            self._download(_SETTINGS)
        self.config: dict[str, Any] = self.json("config.json")

    def _download(self, patterns: tuple[str, ...]) -> None:
        from huggingface_hub import snapshot_download

        try:
            self.folder = Path(snapshot_download(self.name, allow_patterns=list(patterns)))
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise OSError(
                f"{self.name} is no folder, and could not be fetched from huggingface.co ({cause}). "
                "Check the name and the network, or give --backbone a folder that holds the model."
            ) from error

    def path(self, file: str) -> Path:
        """The path of a file that the model must have."""
        if not (self.folder / file).is_file():
            raise ValueError(f"no {file}. Save the model and its tokenizer or processor with save_pretrained")
        return self.folder / file

    def json(self, file: str, default: Any = None) -> Any:
        """The content of `file`, which may be absent if there is a `default`."""
        if default is not None and not (self.folder / file).exists():
            return default
        content = self.path(file).read_bytes()
        try:
            return json.loads(content)
        except ValueError as error:
            raise ValueError(f"{file} is not JSON ({error}). Get it again") from None

    def require(self, option: str, value: Any) -> None:
        """Refuse a variant of the architecture in which `option` is not `value`."""
        if self.config.get(option, value) != value:
            raise ValueError(f"{option} is {self.config[option]!r}, and only {value!r} is supported")

    def weights(self) -> "Weights":
        """All tensors, by the names that they have in a model with no head."""
        if not self.local:
            self._download(_WEIGHTS)
        paths = sorted(path for pattern in _WEIGHTS for path in self.folder.glob(pattern))
        prefix, tensors = f"{self.config['model_type'].removeprefix('xlm-')}.", Weights()
        for path in paths or [self.path(_WEIGHTS[0])]:
            try:
                with safe_open(path, "np") as file:
                    for key in file.offset_keys():
                        *module, last = key.removeprefix(prefix).split(".")
                        name = ".".join([*module, _OLD_NAMES.get(last, last)])
                        tensors[name] = file.get_tensor(key).astype(np.float32, copy=False)
            except SafetensorError as error:
                raise ValueError(f"{path.name} is damaged or cut short ({error}). Get it again") from None
        return tensors


class Weights(dict[str, np.ndarray]):
    """PyTorch's tensors by name, handed out in the layout of Flax's layers."""

    def __missing__(self, name: str) -> np.ndarray:
        raise ValueError(f"the weights lack {name}, which config.json calls for")

    def dense(self, name: str) -> dict[str, np.ndarray]:
        """A kernel [in, out], and a bias [out] if the layer has one."""
        bias = {"bias": self[f"{name}.bias"]} if f"{name}.bias" in self else {}
        return {"kernel": np.ascontiguousarray(self[f"{name}.weight"].T), **bias}

    def norm(self, name: str) -> dict[str, np.ndarray]:
        """A layer norm's scale and bias."""
        return {"scale": self[f"{name}.weight"], "bias": self[f"{name}.bias"]}

    def block(self, prefix: str, names: dict[str, str]) -> dict[str, Any]:
        """A transformer block, whose layers `names` maps from our names to the checkpoint's."""
        return {
            ours: (self.norm if ours.endswith("norm") else self.dense)(prefix + theirs)
            for ours, theirs in names.items()
        }
