"""What is to be fine-tuned, on which rows and in what amounts, checked before any work is spent on it."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.checks import PyTree, guard, require_count
from natgrad.estimation.audit import Audit
from natgrad.finetuning.coordinates import Change
from natgrad.finetuning.full import FullChange
from natgrad.finetuning.lora import LoRA, Where, matrices_of
from natgrad.finetuning.measuring import kl_by_row
from natgrad.finetuning.rows import Rows, chunks_of, width
from natgrad.finetuning.sketch import FisherSketch, sketch_fisher
from natgrad.model import Batch, Model, data_faults, parts_of
from natgrad.operators.blocks import Block

FEWEST_KEPT = 4  # rows that can be split three ways
_FEWEST_HELD_OUT = 2

# Amounts of data, in positions: the tokens of a text, the patches of an image, or the rows of a table.
_STEP, _STEP_ROWS = 2048, (8, 128)
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1024, 4096
_FISHER, _MEASURED, _HELD_OUT = 2**13, 2**14, 2**12
_FEWEST_FOR_A_MEAN = 32  # rows, however many positions they have

_COUPLED = (
    "Fine-tuning takes rows in any number and order, but this model's outputs for a row depend on the other "
    "rows, or on their number. Run BatchNorm on its running statistics, and pass a dropout key as `context`."
)


class KeptRows(NamedTuple):
    """Rows whose predictions are to stay, split three ways.

    Attributes:
        replayed: Half of them. They give the Fisher and steer the training.
        checked: A quarter, on which the finished adapter is scaled to the budget.
        unseen: A quarter that steers nothing, and gives the KL that is reported.
    """

    replayed: Rows
    checked: Rows
    unseen: Rows

    @classmethod
    def of(cls, rows: Rows) -> "KeptRows":
        """Too few rows to split serve all three ends."""
        if len(rows) < FEWEST_KEPT:
            return cls(rows, rows, rows)
        measured, replayed = rows.split(len(rows) // 2)
        return cls(replayed, *measured.split(len(measured) // 2))


@dataclass(frozen=True, eq=False)
class TuningProblem:
    """A model and the change that it may take.

    Attributes:
        sketched: The matrices that a Fisher is estimated for. With those that are adapted by default, one
            Fisher serves any choice among them.
        position: The entries of the inputs that make one position.
    """

    model: Model
    change: Change
    sketched: dict[str, Block]
    position: float

    @classmethod
    def of(
        cls, model: Model, params: PyTree, batch: Batch, rank: int | None, where: Where
    ) -> "TuningProblem":
        """`batch` shows how the model uses its parameters."""
        matrices = matrices_of(model, params, batch)
        change: Change
        if rank is None:
            change = FullChange.of(model, params, {path: x.block for path, x in matrices.items()}, where)
        else:
            change = LoRA(model, params, batch, rank=rank, where=where)
        sketched = {
            path: x.block for path, x in matrices.items() if path in change.matrices or not x.is_table
        }
        positions = statistics.median_high([x.positions for x in matrices.values()] or [1])
        return cls(model, change, sketched, width(batch) / positions)

    @property
    def params(self) -> PyTree:
        return self.change.params

    @property
    def chunk_entries(self) -> int:
        """What one device works on at once. It changes time and memory alone."""
        return self.entries(_CPU_CHUNK if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK)

    def entries(self, positions: int) -> int:
        return round(positions * self.position)

    def step_entries(self, batch: Batch, rows: int | None) -> int:
        """What a step takes, given its number of `rows` like those of `batch`, or by default."""
        if rows is None:
            rows = int(np.clip(self.entries(_STEP) // width(batch), *_STEP_ROWS))
        require_count("batch_size", rows)
        return rows * width(batch)

    def chunks(self, rows: Rows) -> list[Batch]:
        return list(rows.chunks(self.chunk_entries))

    def batches(self, rows: Rows, entries: float, seed: int) -> Iterator[list[Batch]]:
        """Endless batches of about so many `entries`, each in chunks."""
        return (list(chunks_of(*batch, self.chunk_entries)) for batch in rows.batches(entries, seed))

    def measured(self, rows: Rows) -> list[Batch]:
        """As many of `rows` as a measurement takes."""
        return self.chunks(rows.about(self.entries(_MEASURED), _FEWEST_FOR_A_MEAN))

    def held_out_count(self, count: int, entries: int) -> int:
        """How many of `count` examples, which have so many `entries`, are not trained on: a tenth at most."""
        enough = max(count * self.entries(_HELD_OUT) // entries, _FEWEST_FOR_A_MEAN // 2)
        return min(count // 10, enough) if count // 10 >= _FEWEST_HELD_OUT else 0

    def fisher(self, rows: Rows, params: PyTree = None) -> FisherSketch:
        """At `params`, or else at the frozen parameters."""
        chunks = self.chunks(rows.about(self.entries(_FISHER), _FEWEST_FOR_A_MEAN))
        return sketch_fisher(self.model, self.params if params is None else params, self.sketched, chunks)

    def require_valid(self, train: Rows, kept: Sequence[Rows]) -> None:
        """Refuse bad targets and shapes, a likelihood with no KL, and rows that depend on each other."""
        for group in train.groups:
            guard((), _faults(self.model, self.params, group, True))
        for group in (group for rows in kept for group in rows.groups):
            guard((), _faults(self.model, self.params, group, False))
            jax.eval_shape(kl_by_row, self.model, self.params, self.params, group)
        for _, part, batch in parts_of(self.model, next(train.chunks(self.chunk_entries))):
            audit = Audit(part, self.params)
            if not audit.survey(batch).proven and any(audit.faults(batch).values()):
                raise ValueError(_COUPLED)


@jax.jit(static_argnums=3)
def _faults(model: Model, params: PyTree, batch: Batch, with_targets: bool) -> dict[str, Array]:
    faults: dict[str, Array] = {}
    for name, part, own in parts_of(model, batch):
        if with_targets and own.targets is None:
            raise ValueError(f"train needs targets{name}: pass Batch(inputs, targets).")
        outputs = jnp.zeros_like(jax.eval_shape(part.outputs, params, own))
        own = own if with_targets else own._replace(targets=None)
        faults |= data_faults(
            part.likelihood, outputs, own, f"{name} of {'train' if with_targets else 'keep'}"
        )
    return faults
