"""The three tasks, and the news on which forgetting is measured."""

import csv
import json
from pathlib import Path

import numpy as np

from natgrad import Batch
from natgrad.data.texts import TextRecord
from natgrad.finetuning.packing import pack, tokenize
from natgrad.finetuning.rows import Rows
from natgrad.pretrained import LanguageModel

TASKS = ("shakespeare", "gsm8k", "e2e")
_MOST_RECORDS = 2000


def records(folder: Path, task: str, *, test: bool = False) -> list[TextRecord]:
    """A task's texts for training or for testing, which share no problem, restaurant or passage."""
    if task == "shakespeare":
        text = (folder / "tinyshakespeare.txt").read_text("utf-8")
        cut = len(text) * 9 // 10
        return [TextRecord(task, text[cut:] if test else text[:cut], is_file=True)]
    if task == "gsm8k":
        lines = (folder / "gsm8k" / ("test.jsonl" if test else "train.jsonl")).read_bytes().splitlines()
        pairs = [(line["question"], line["answer"]) for line in map(json.loads, lines)]
    else:
        with (folder / "e2e" / ("testset_w_refs.csv" if test else "devset.csv")).open(
            encoding="utf-8"
        ) as file:
            pairs = [(row["mr"], row["ref"]) for row in csv.DictReader(file)]
    chosen = np.random.default_rng(0).permutation(len(pairs))[:_MOST_RECORDS]
    return [TextRecord(task, pairs[i][1], pairs[i][0] + "\n") for i in chosen]


def rows_of(lm: LanguageModel, texts: list[TextRecord], length: int) -> Rows:
    """Packed rows of `length` tokens, with weight on the completions. A longer text is left out."""
    tokens = [x for x in tokenize(texts, lm.tokenizer, length, lm.decoder.context) if x.size <= length]
    return Rows.of(lm.model, pack(tokens, length, length), "the task")


def news(lm: LanguageModel, folder: Path, stories: int, length: int) -> Batch:
    """The first `length` tokens of some stories that are long enough."""
    lines = (folder / "news" / "lee_background.txt").read_text("utf-8").splitlines()
    ids = [x[: length + 1] for x in map(lm.tokenizer.encode, lines) if len(x) > length]
    chosen = np.stack(ids)[np.random.default_rng(0).permutation(len(ids))[:stories]]
    return Batch(chosen[:, :-1], chosen[:, 1:], np.ones((len(chosen), length), np.float32))
