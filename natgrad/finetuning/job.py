"""Fine-tuning a language model on a file of text: the work of `natgrad finetune`, without its folder."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from natgrad.data.texts import TextRecord
from natgrad.finetuning.kept_text import ModelCache, Say, checksum
from natgrad.finetuning.lora import Adapter
from natgrad.finetuning.measuring import mean_kl
from natgrad.finetuning.packing import Tokens, pack, tokenize
from natgrad.finetuning.problem import FEWEST_KEPT, KeptRows, TuningProblem
from natgrad.finetuning.rows import Rows, width
from natgrad.finetuning.scaling import scaled_to_budget
from natgrad.finetuning.sketch import FisherSketch
from natgrad.finetuning.training import Training, TrainingState, require_fit
from natgrad.pretrained import LanguageModel
from natgrad.pretrained.peft import kernel_paths

OWN_TEXT = "the model's own text"
_LENGTH = 256
_HANDED_ON = 2**15  # tokens of each text, which a later run protects
_PROMPT, _COMPLETION = 16, 48  # tokens of the samples in the report


@dataclass(frozen=True)
class JobSettings:
    """The numbers that `natgrad finetune` takes as flags."""

    max_kl: float
    steps: int
    rank: int
    layers: tuple[str, ...]
    batch_tokens: int
    length: int | None
    seed: int


class TextJob:
    """Making one checks all of the input, and does no other work.

    Args:
        lm: The model to start from.
        data, keep: The records of the file to learn, and of each file to protect, by a name for the report.
        earlier: What the runs that made `lm` handed on. With none, the samples are of `lm` itself, and
            otherwise of the model beneath it.
        cache: The folder for each model's samples and Fisher.
    """

    def __init__(
        self,
        lm: LanguageModel,
        data: tuple[str, Sequence[TextRecord]],
        keep: Sequence[tuple[str, Sequence[TextRecord]]],
        earlier: Mapping[str, Rows],
        settings: JobSettings,
        cache: Path,
        say: Say,
    ) -> None:
        self.lm, self.settings, self._say, self._name = lm, settings, say, data[0]
        self._length = min(_LENGTH, lm.decoder.context) if settings.length is None else settings.length
        if self._length > lm.decoder.context:
            raise ValueError(
                f"--length is {self._length:,}, but the model reads at most {lm.decoder.context:,} tokens. "
                "Lower it."
            )
        texts = self._tokens(data[1])
        self.texts = dict(earlier)
        for name, records in keep:
            self.texts[_unused(name, self.texts)] = self._rows(self._tokens(records))

        paths = kernel_paths(lm.params)
        where = _paths_of(settings.layers, paths)
        problem = TuningProblem.of(lm.model, lm.params, self._rows(texts[:1]).groups[0], settings.rank, where)
        self.problem = replace(problem, sketched={path: problem.sketched[path] for path in paths.values()})
        count = problem.held_out_count(len(texts), sum(text.size for text in texts))
        shuffled = [texts[i] for i in np.random.default_rng(0).permutation(len(texts))]
        distinct = {text.ids.tobytes(): text for text in shuffled[: count or None]}
        self._shown = sorted(distinct.values(), key=lambda text: text.size)[:2]  # the quickest
        self.train = self._rows(shuffled[count:])
        self.held_out = self._rows(shuffled[:count]) if count else self.train
        self._counts = {"texts": len(texts), "held_out_texts": count, "tokens": _learnt(self.train)}

        self._source = lm.base if lm.base and earlier else lm
        self._cache = ModelCache(self._source, cache, say)
        groups = [rows.groups for rows in (self.train, self.held_out, *self.texts.values())]
        self.checksum = checksum(self._cache.checksum, lm.adapter, groups)
        require_fit(self.problem, self.train, settings.batch_tokens, list(self.texts.values()))

    @functools.cached_property
    def kept(self) -> dict[str, KeptRows]:
        samples = self._cache.samples(max(map(width, self.train.groups)))
        return {name: KeptRows.of(rows) for name, rows in ({OWN_TEXT: samples} | self.texts).items()}

    @functools.cached_property
    def fisher(self) -> FisherSketch:
        """That of the model's own text, which is cached, plus that of each other text."""
        fisher = self._cache.fisher(self.problem, self.kept[OWN_TEXT].replayed)
        for name in self.texts:
            self._say(f"Estimating the Fisher on {name}.")
            fisher += self.problem.fisher(self.kept[name].replayed)
        return fisher

    def training(self) -> Training:
        own, kept = self.settings, list(self.kept.values())
        return Training(
            self.problem,
            self.train,
            kept,
            self.fisher,
            max_kl=own.max_kl,
            steps=own.steps,
            entries=own.batch_tokens,
            seed=own.seed,
        )

    def finished(self, training: Training, state: TrainingState) -> tuple[Adapter, dict[str, Any]]:
        """The adapter at its measured scale, and what the report says of it."""
        tuned, problem = scaled_to_budget(training, state, self.held_out), self.problem
        kls = dict(zip(self.kept, tuned.kls, strict=True))
        if self._source is not self.lm:
            chunks = problem.measured(self.kept[OWN_TEXT].unseen)
            kls[f"{OWN_TEXT}, all runs together"] = mean_kl(
                problem.model, self._source.params, tuned.params, chunks
            )
        unsplit = [name for name, rows in self.texts.items() if len(rows) < FEWEST_KEPT]
        return tuned.adapter, self._counts | {
            "data": self._name,
            "loss_before": tuned.loss_before,
            "loss": tuned.loss,
            "kls": [
                {"text": name, "kl": x.mean, "error": x.error, "unseen": name not in unsplit}
                for name, x in kls.items()
            ],
            "scale": tuned.scale,
            "samples": self._samples(tuned.params),
            "history": {"loss": state.history[:, 0].tolist(), "kl": state.history[:, 1].tolist()},
        }

    def handed_on(self) -> dict[str, Rows]:
        """What a run from this one's result protects, beside the model's own text."""
        texts = self.texts | {_unused(self._name, self.texts): self.train}
        return {name: rows.about(_HANDED_ON, FEWEST_KEPT) for name, rows in texts.items()}

    def _tokens(self, records: Sequence[TextRecord]) -> list[Tokens]:
        return tokenize(records, self.lm.tokenizer, self._length, self.lm.decoder.context)

    def _rows(self, texts: Sequence[Tokens]) -> Rows:
        return Rows.of(self.lm.model, pack(texts, self._length, self.lm.decoder.context), "the text")

    def _samples(self, params: Any) -> list[dict[str, str]]:
        """How the model goes on from two of the new texts and one of its own, before and after."""
        prompts = [
            x.ids[: min(_PROMPT, len(x.ids) // 2) if x.learnt[1:].all() else x.learnt.argmax()]
            for x in self._shown
        ]
        own = self.kept[OWN_TEXT].unseen.groups[0]
        prompts.append(own.inputs[own.weights[:, 0].argmax(), :_PROMPT])
        before, after = (
            self.lm.complete(prompts, _COMPLETION, params=x) for x in (self.problem.params, params)
        )
        texts = zip(map(self.lm.tokenizer.decode, prompts), before, after, strict=True)
        return [dict(zip(("prompt", "before", "after"), three, strict=True)) for three in texts]


def _paths_of(layers: Sequence[str], paths: Mapping[str, str]) -> list[str]:
    """The layers of each block that are named in full or by their last part, as in peft. Default: all."""
    for layer in layers:
        if not any(f".{name}".endswith(f".{layer}") for name in paths):
            raise ValueError(f"--layers names {layer!r}, but this model's layers are {', '.join(paths)}.")
    endings = tuple(f".{layer}" for layer in layers) or ""
    return [path for name, path in paths.items() if f".{name}".endswith(endings)]


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    return f"{name} ({len(taken) + 1})" if name in taken else name


def _learnt(rows: Rows) -> int:
    return sum(int(group.weights.sum(dtype=float)) for group in rows.groups)
