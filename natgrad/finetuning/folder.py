"""The folder that `natgrad finetune` writes: its record, its checkpoint, and the finished adapter."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from natgrad.files import Format, to_numpy, write_atomically
from natgrad.finetuning.job import TextJob
from natgrad.finetuning.kept_text import read_kept, write_kept
from natgrad.finetuning.lora import Adapter
from natgrad.finetuning.rows import Rows
from natgrad.finetuning.training import TrainingState
from natgrad.pretrained.chat import TOKENIZER_FILES
from natgrad.pretrained.peft import write_adapter

_RECORD, _CHECKPOINT, _KEPT = "finetune.json", "checkpoint.safetensors", "kept.safetensors"
_RECORD_FORMAT, _RECORD_VERSION = "natgrad finetune record", 1
_FORMAT = Format("natgrad finetune checkpoint", 1, "natgrad finetune", "Delete it to start the run again.")


@dataclasses.dataclass(frozen=True)
class OutputFolder:
    """The record is written first and last. A run is finished once its record has a result."""

    path: Path

    def record(self) -> dict[str, Any] | None:
        """The record, or None if the folder has none."""
        path = self.path / _RECORD
        if not path.is_file():
            return None
        try:
            record = json.loads(path.read_bytes())
            ours, version = record["format"] == _RECORD_FORMAT, record["version"]
            ours &= {"model", "settings", "checksum", "result"} <= record.keys()
        except (ValueError, KeyError, TypeError):
            ours = False
        if not ours:
            raise ValueError(
                f"{path} is damaged, or was not written by natgrad. Restore it, or choose another folder."
            )
        if version != _RECORD_VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this natgrad reads up to {_RECORD_VERSION}. "
                "Upgrade natgrad to read it."
            )
        return record

    def require_usable(self) -> None:
        """Refuse a folder that holds anything but a run of `natgrad finetune`."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"--out {self.path} is a file. Name a folder.")
        if self.record() is None and (found := next(self.path.glob("[!.]*"), None)):
            raise ValueError(
                f"--out {self.path} is in use: it holds {found.name}. Choose a new or empty folder."
            )

    def begin(self, job: TextJob, model: str) -> dict[str, Any]:
        """The record of `job`, which is that of the folder if the same job was begun there."""
        settings = dataclasses.asdict(job.settings) | {"layers": list(job.settings.layers)}
        record = self.record()
        if record is None or not (record["result"] or (self.path / _CHECKPOINT).exists()):  # no work is lost
            record = {"format": _RECORD_FORMAT, "version": _RECORD_VERSION, "model": model}
            record |= {"settings": settings, "checksum": job.checksum, "result": None}
            self._write(record)
        stored = record["settings"]
        others = [
            f"--{k.replace('_', '-')} {stored.get(k)}" for k in settings if stored.get(k) != settings[k]
        ]
        if others or record["checksum"] != job.checksum:
            difference = ", ".join(others) or "another model or other text"
            raise ValueError(
                f"--out {self.path} is in use by a run with {difference}. "
                "Choose another folder, or repeat that run's command to resume it."
            )
        for partial in self.path.glob(".*.partial"):  # of a write that was killed
            partial.unlink()
        return record

    def resumed(self, start: TrainingState) -> TrainingState:
        """The stored state, or `start` if there is none."""
        if not (path := self.path / _CHECKPOINT).exists():
            return start
        arrays, (leaves, structure) = _FORMAT.read(path).arrays, jax.tree.flatten(start)
        stored = [arrays.get(str(i)) for i in range(len(leaves))]
        if [getattr(x, "shape", None) for x in stored] != list(map(np.shape, leaves)):
            raise _FORMAT.damaged(path, "it is of another run")
        state = jax.tree.unflatten(structure, stored)
        return state._replace(step=int(state.step))

    def store(self, state: TrainingState) -> None:
        arrays = {str(i): to_numpy(leaf) for i, leaf in enumerate(jax.tree.leaves(state))}
        _FORMAT.write(self.path / _CHECKPOINT, {"step": state.step}, arrays)

    def finish(self, job: TextJob, adapter: Adapter, record: dict[str, Any]) -> None:
        """Write the adapter, which includes any that the job started from, and then the `record`."""
        lm = job.lm
        write_kept(self.path / _KEPT, job.handed_on())
        write_adapter(self.path, lm.files.address, lm.decoder, lm.params, lm.adapter, adapter)
        for name in TOKENIZER_FILES:
            if lm.adapter_files and lm.adapter_files.has(name):
                write_atomically(self.path / name, (lm.adapter_files.folder / name).read_bytes())
        self._write(record)
        (self.path / _CHECKPOINT).unlink(missing_ok=True)

    def handed_on(self) -> dict[str, Rows]:
        """What a run that starts from this folder is to protect. A folder that is not ours has nothing."""
        if (record := self.record()) is None:
            return {}
        if record["result"] is None:
            raise ValueError(f"The run in {self.path} is not finished. Repeat its command first.")
        return read_kept(self.path / _KEPT)

    def _write(self, record: dict[str, Any]) -> None:
        write_atomically(self.path / _RECORD, json.dumps(record, indent=1).encode() + b"\n")
