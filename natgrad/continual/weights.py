"""The file of a model's weights: safetensors, with a header. docs/formats.md has the format."""

import collections
import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from natgrad.continual.identity import digest, is_key, to_numpy
from natgrad.files import write_atomically

_FORMAT, VERSION = "natgrad weights", 1


def write_weights(path: Path, header: dict[str, Any], weights: Any, rest: Any) -> None:
    """Store the arrays of `weights` under their paths, and `rest` with its containers."""
    arrays = {name: to_numpy(leaf) for name, leaf in _named(weights).items()}
    text = json.dumps(header | {"rest": _encoded(rest, arrays)})
    metadata = {"format": _FORMAT, "version": str(VERSION), "header": text, "sha256": _checksum(text, arrays)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def read_weights(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray], Any]:
    """The header, the arrays by name, and `rest`."""
    if not path.is_file():
        raise FileNotFoundError(f"There are no weights at {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if (metadata.get("format"), metadata.get("version")) != (_FORMAT, str(VERSION)):
                raise ValueError(f"this natgrad reads version {VERSION} of its own weights")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata["sha256"] != _checksum(metadata["header"], arrays):
            raise ValueError("its checksum does not match")
        header = json.loads(metadata["header"])
        return header, arrays, _decoded(header.pop("rest"), arrays)
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or holds no weights of a run ({error}).") from error


def restored(like: Any, arrays: dict[str, Any], path: Path) -> Any:
    """The `weights` that were written, in the structure of `like`."""
    wanted = _named(like)
    for name in sorted({*wanted, *(name for name in arrays if not name.isdecimal())}):
        shapes = [np.shape(side[name]) if name in side else None for side in (arrays, wanted)]
        if shapes[0] != shapes[1] and not (name in arrays and is_key(wanted.get(name))):
            raise ValueError(f"{path} is for another network: its {name} is {shapes[0]}, not {shapes[1]}.")
    leaves = [
        (jax.random.wrap_key_data if is_key(leaf) else jnp.asarray)(arrays[name])
        for name, leaf in wanted.items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _named(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(p, simple=True, separator="/"): x for p, x in jax.tree.leaves_with_path(tree)
    }


def _checksum(header: str, arrays: dict[str, np.ndarray]) -> str:
    return hashlib.sha256(f"{header}{sorted(arrays)}{digest(arrays)}".encode()).hexdigest()


def _encoded(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """JSON, in which each object has one key: its kind. Any other pytree becomes the list of its leaves."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        arrays[name := str(len(arrays))] = to_numpy(value)
        return {"key" if is_key(value) else "array": name}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, dict) or hasattr(value, "_asdict"):
        kind, items = ("dict", value) if isinstance(value, dict) else ("fields", value._asdict())
        return {kind: [[key, _encoded(item, arrays)] for key, item in items.items()]}
    return [
        _encoded(item, arrays)
        for item in (value if isinstance(value, tuple | list) else jax.tree.leaves(value))
    ]


def _decoded(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, list):
        return tuple(_decoded(item, arrays) for item in value)
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in ("array", "key"):
        return arrays[content] if kind == "array" else jax.random.wrap_key_data(arrays[content])
    items = {key: _decoded(item, arrays) for key, item in content}
    return items if kind == "dict" else collections.namedtuple("Fields", list(items))(**items)
