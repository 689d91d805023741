"""A model's folder in Hugging Face's format: find or download it, and read its settings and weights."""

import contextlib
import functools
import glob
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SETTINGS = ("*config*.json", "modules.json", "tokenizer.json", "special_tokens_map.json", "*.jinja", _INDEX)
_FLOATS = ("F16", "BF16", "F32", "F64")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}  # of layer norms, in models converted from TensorFlow


class Config(dict[str, Any]):
    """The settings in one JSON file. Its errors name the file and the setting."""

    def __init__(self, file: str, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self.file = file

    def __missing__(self, name: str) -> Any:
        raise ValueError(f"the settings in {self.file} lack {name!r}. Get the model again")

    def require(self, **supported: Any) -> None:
        """Refuse any of these settings that has another value, unless it is absent or null."""
        for name, value in supported.items():
            found = self.get(name)
            if found is not None and found != value and (found or value):
                rest = f"only {value!r} is supported" if value else "that is not supported"
                raise ValueError(
                    f"{self.file} sets {name} to {found!r:.100}, and {rest}. Choose another model"
                )


class ModelFiles:
    """The files of the folder or hub model `name`. Weights are fetched only when they are asked for."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name, self.folder = str(name), Path(name).expanduser()
        self._local = self.folder.is_dir()
        if not self._local:
            if not isinstance(name, str) or name.startswith(("/", ".", "~")) or self.folder.exists():
                raise FileNotFoundError(f"{name}: no such folder. Give the one that holds config.json.")
            self.folder = _download(self.name, _SETTINGS)

    @functools.cached_property
    def config(self) -> Config:
        """The settings of a whole model."""
        config = self.settings("config.json")
        config.require(
            quantization_config=None, compression_config=None, transformers_weights=_WEIGHTS, auto_map=None
        )
        if self.has("adapter_config.json"):
            raise ValueError("adapter_config.json adds a peft adapter. Merge it in with merge_and_unload")
        return config

    @property
    def address(self) -> str:
        """What finds this model from any working directory."""
        return str(self.folder.resolve()) if self._local else self.name

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def json(self, file: str) -> Any:
        """The content of a file that the model must have."""
        content = self._path(file).read_bytes()
        try:
            return json.loads(content)
        except ValueError as error:
            raise ValueError(f"{file} is not JSON ({error}). Get it again") from None

    def settings(self, file: str, *, optional: bool = False) -> Config:
        """The settings in `file`. An `optional` file that is absent has none."""
        return Config(file, {} if optional and not self.has(file) else self.json(file))

    def weights(self, prefix: str, name: str = _WEIGHTS) -> "Checkpoint":
        """The tensors of the file `name` if it is there, or else of the shards that the index names.

        `prefix` is what their names start with in a model that was saved with a head.
        """
        self._fetch([name])
        if self.has(name) or not self.has(_INDEX):
            with _opened(self._path(name)) as file:
                places = dict.fromkeys(file.keys(), name)
        else:
            places = self.settings(_INDEX)["weight_map"]
            self._fetch(sorted(set(places.values())))
        return Checkpoint({key: self._path(file) for key, file in places.items()}, prefix)

    def _fetch(self, files: Sequence[str]) -> None:
        if not self._local:
            _download(self.name, [glob.escape(file) for file in files])

    def _path(self, file: str) -> Path:
        if not self.has(file):
            offline = "" if self._local else ", or go online if its download is incomplete"
            raise ValueError(
                f"no {file}. Save the model and its tokenizer or processor with save_pretrained{offline}"
            )
        return self.folder / file


class Checkpoint:
    """PyTorch's tensors by name, read as float32 when they are asked for, in the layout of Flax's layers."""

    def __init__(self, paths: Mapping[str, Path], prefix: str) -> None:
        self._places = {}
        for key, path in paths.items():
            *module, last = key.removeprefix(prefix).split(".")
            self._places[".".join([*module, _OLD_NAMES.get(last, last)])] = path, key

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._places:
            raise ValueError(f"the weights lack {name}, which config.json calls for. Get the model again")
        path, key = self._places[name]
        with _opened(path) as file:
            if (dtype := file.get_slice(key).get_dtype()) not in _FLOATS:
                raise ValueError(f"{key} is quantized ({dtype}). Use the model's unquantized weights")
            return file.get_tensor(key).astype(np.float32, copy=False)

    def dense(self, name: str, *, bias: bool = True) -> dict[str, np.ndarray]:
        """A kernel [in, out], and a bias [out] if the layer has one."""
        layer = {"kernel": np.ascontiguousarray(self[f"{name}.weight"].T)}
        if bias and f"{name}.bias" in self._places:
            layer["bias"] = self[f"{name}.bias"]
        return layer

    def norm(self, name: str) -> dict[str, np.ndarray]:
        """A layer norm's scale and bias."""
        return {"scale": self[f"{name}.weight"], "bias": self[f"{name}.bias"]}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "np") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path.name} is damaged or cut short ({error}). Get it again") from None


def _download(name: str, patterns: Sequence[str]) -> Path:
    """The folder in the hub's cache that holds the model's files of these patterns."""
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # those of its HTTP client pass through, and share no base class with its own
        raise OSError(f"{name} is no folder, and {_why_not_fetched(name, error)}") from error


def _why_not_fetched(name: str, error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # it stands in for the failure of the request
        error = error.__cause__ or error
    log_in = "log in with `hf auth login` or HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"the model is gated. Ask for access at https://huggingface.co/{name}, and {log_in}."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"no model of that name was found on the hub. Check the spelling; for a private one, {log_in}."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not in the hub's cache, and HF_HUB_OFFLINE forbids a download. Unset that."
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
        return f"the hub denies access (HTTP {error.response.status_code}). Check the name, and {log_in}."
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"its download failed ({cause}). Check the network connection, or give a folder that holds it."
