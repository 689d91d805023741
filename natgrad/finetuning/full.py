"""A change of every parameter, with the methods that `LoRA` has for a change of low rank."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import PyTree, is_float, promoted
from natgrad.finetuning.lora import Where, picked
from natgrad.model import Model
from natgrad.operators.blocks import Block
from natgrad.operators.pytrees import pytree, static
from natgrad.operators.space import Space


@pytree
class FullChange:
    """An adapter maps the path of each parameter in `paths` to what is added to it."""

    params: PyTree
    base: Model = static()
    paths: tuple[str, ...] = static()
    blocks: tuple[tuple[str, Block], ...] = static()

    @classmethod
    def of(cls, model: Model, params: PyTree, matrices: Mapping[str, Block], where: Where) -> "FullChange":
        """For the floating-point parameters that `where` picks. Running statistics are none by default."""
        pairs = zip(Space.of(params).paths, jax.tree.leaves(params), strict=True)
        floats = [path for path, x in pairs if is_float(x) and x.size]
        paths = picked(floats, where, [path for path in floats if "['batch_stats']" not in path])
        return cls(params, model, tuple(paths), tuple(x for x in matrices.items() if x[0] in paths))

    @property
    def matrices(self) -> dict[str, Block]:
        return dict(self.blocks)

    @property
    def model(self) -> Model:
        return replace(self.base, apply=lambda adapter, *args: self.base.apply(self.merge(adapter), *args))

    def init(self, key: Array) -> dict[str, Array]:
        pairs = zip(Space.of(self.params).paths, jax.tree.leaves(self.params), strict=True)
        return {path: jnp.zeros(x.shape, promoted(x.dtype)) for path, x in pairs if path in self.paths}

    def merge(self, adapter: Mapping[str, Array]) -> PyTree:
        def changed(path: str, x: Any) -> Any:
            return (x.astype(adapter[path].dtype) + adapter[path]).astype(x.dtype) if path in adapter else x

        space = Space.of(self.params)
        return space.unflatten(list(map(changed, space.paths, jax.tree.leaves(self.params))))
