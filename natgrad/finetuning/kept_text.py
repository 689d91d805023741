"""The text that protects a language model: its own samples, which are cached, and what earlier runs kept."""

import contextlib
import hashlib
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from natgrad.files import Format
from natgrad.finetuning.problem import TuningProblem
from natgrad.finetuning.rows import Rows
from natgrad.finetuning.sketch import FisherSketch
from natgrad.model import Batch
from natgrad.pretrained import LanguageModel

T = TypeVar("T")
Say = Callable[[str], None]

_TOKENS, _FEWEST_SAMPLES = 2**15, 64
_SAMPLE_LENGTHS = (256, 1024)
_FORMAT = Format(
    "natgrad kept text", 1, "natgrad finetune", "Restore it, or run again the job that wrote it."
)


def write_kept(path: Path, sets: Mapping[str, Rows]) -> None:
    """Store named sets of rows, of ids or of ids with their positions."""
    header, arrays = [], dict[str, np.ndarray]()
    for i, (name, rows) in enumerate(sets.items()):
        header.append({"name": name, "groups": len(rows.groups)})
        for j, (inputs, targets, weights, _) in enumerate(rows.groups):
            ids = dict(zip(("ids", "positions"), jax.tree.leaves(inputs), strict=False))
            arrays |= {f"{i}.{j}.{k}": x for k, x in (ids | {"targets": targets, "weights": weights}).items()}
    _FORMAT.write(path, header, {name: np.ascontiguousarray(x) for name, x in arrays.items()})


def read_kept(path: Path) -> dict[str, Rows]:
    """What `write_kept` stored."""
    _, header, arrays = _FORMAT.read(path)

    def group(prefix: str) -> Batch:
        ids, positions = arrays[f"{prefix}.ids"], arrays.get(f"{prefix}.positions")
        inputs = ids if positions is None else (ids, positions)
        return Batch(inputs, arrays[f"{prefix}.targets"], arrays[f"{prefix}.weights"])

    return {
        x["name"]: Rows(tuple(group(f"{i}.{j}") for j in range(x["groups"]))) for i, x in enumerate(header)
    }


def checksum(description: Any, *trees: Any) -> str:
    """A SHA-256 of `description` as text, and of the arrays in `trees`."""
    digest = hashlib.sha256(str(description).encode())
    for leaf in map(np.ascontiguousarray, jax.tree.leaves(trees)):
        digest.update(f"{leaf.dtype} {leaf.shape}".encode())
        digest.update(leaf.data)
    return digest.hexdigest()


class ModelCache:
    """A model's own samples and its Fisher on them, each computed once and kept in `folder`."""

    def __init__(self, lm: LanguageModel, folder: Path, say: Say) -> None:
        self._lm, self._say = lm, say
        settings = sorted(lm.files.config.items()), lm.tokenizer.encode("").tolist(), lm.tokenizer.template
        self.checksum = checksum(settings, lm.params)
        self._folder = folder / self.checksum[:32]

    def samples(self, trained: int) -> Rows:
        """As long as the rows that are `trained` on, within limits: the KL is not held beyond their end."""
        lm = self._lm
        length = min(int(np.clip(trained, *_SAMPLE_LENGTHS)), lm.decoder.context)
        count = int(np.clip(_TOKENS // length, _FEWEST_SAMPLES, 4 * _FEWEST_SAMPLES))

        def sample() -> dict[str, Rows]:
            return {"": Rows.of(lm.model, [lm.sample(jax.random.key(0), count, length)], "the samples")}

        return self._kept(f"samples-{length}", "Sampling text", sample, read_kept, write_kept)[""]

    def fisher(self, problem: TuningProblem, rows: Rows) -> FisherSketch:
        """The model's on some of its samples, for the matrices of `problem`."""
        name = f"fisher-{checksum('', rows.groups)[:16]}"
        return self._kept(
            name,
            "Estimating the Fisher",
            lambda: problem.fisher(rows, self._lm.params),
            FisherSketch.load,
            lambda path, x: x.save(path),
        )

    def _kept(
        self,
        name: str,
        work: str,
        compute: Callable[[], T],
        read: Callable[[Path], T],
        write: Callable[[Path, T], None],
    ) -> T:
        path = self._folder / f"{name}.safetensors"
        with contextlib.suppress(OSError, ValueError):  # it is not there, is damaged or has another version
            return read(path)
        self._say(f"{work}, once for this model.")
        value = compute()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write(path, value)
        except OSError as error:
            warnings.warn(
                f"The cache cannot be written ({error}), so the next run repeats this.", stacklevel=1
            )
        return value
