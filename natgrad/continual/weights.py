"""The file of a trained model: its weights by their paths, and all else that it needs to predict."""

import collections
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.checks import is_key
from natgrad.files import Arrays, Format, from_numpy, to_numpy
from natgrad.migrations.runs import weights_checksum_1

_FORMAT = Format(
    "natgrad weights",
    2,
    writer="a run of natgrad",
    advice="Restore it, or run its method again.",
    earlier={1: weights_checksum_1},
)


def write_weights(path: Path, header: dict[str, Any], weights: Any, rest: Any) -> None:
    """Store the arrays of `weights` under their paths, and `rest` with its containers."""
    arrays = {name: to_numpy(leaf) for name, leaf in _named(weights).items()}
    _FORMAT.write(path, header | {"rest": _encoded(rest, arrays)}, arrays)


def read_weights(path: Path) -> tuple[dict[str, Any], Arrays, Any]:
    """The header, the arrays by name, and `rest`."""
    if not path.is_file():
        raise FileNotFoundError(
            f"There are no weights at {path}. Give a run's folder, or a file that `model.save` wrote."
        )
    _, header, arrays = _FORMAT.read(path)
    rest = _decoded(header.pop("rest"), arrays)
    return header, arrays, rest


def restored(like: Any, arrays: Arrays, path: Path) -> Any:
    """The `weights` that were written, in the structure of `like`."""
    wanted = _named(like)
    for name in sorted({*wanted, *(name for name in arrays if not name.isdecimal())}):
        shapes = [np.shape(side[name]) if name in side else None for side in (arrays, wanted)]
        if shapes[0] != shapes[1] and not (name in arrays and is_key(wanted.get(name))):
            raise ValueError(
                f"{path} is for another network: its {name} is {shapes[0]}, not {shapes[1]}. "
                "Pass the network= that it was trained with."
            )
    return jax.tree.unflatten(jax.tree.structure(like), [from_numpy(arrays[k], x) for k, x in wanted.items()])


def _named(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(p, simple=True, separator="/"): x for p, x in jax.tree.leaves_with_path(tree)
    }


def _encoded(value: Any, arrays: Arrays) -> Any:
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


def _decoded(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, list):
        return tuple(_decoded(item, arrays) for item in value)
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in ("array", "key"):
        return arrays[content] if kind == "array" else jax.random.wrap_key_data(jnp.asarray(arrays[content]))
    items = {key: _decoded(item, arrays) for key, item in content}
    return items if kind == "dict" else collections.namedtuple("Fields", list(items))(**items)
