"""The time and memory of a step: plain LoRA, natgrad's, and peft's. Each has a process of its own."""

import itertools
import multiprocessing
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

import natgrad
from experiments.common import RESULTS, peak_memory, read_record, write_record
from experiments.finetuning.methods import peer
from natgrad.finetuning.problem import KeptRows, TuningProblem
from natgrad.finetuning.rows import Rows
from natgrad.finetuning.training import Training
from natgrad.pretrained.peft import kernel_paths


def _rows(count: int, length: int) -> natgrad.Batch:
    """Any tokens take the same time."""
    ids = np.random.default_rng(count).integers(20, size=(count, length + 1), dtype=np.int32)
    return natgrad.Batch(ids[:, :-1], ids[:, 1:], np.ones((count, length), np.float32))


def _our_steps(method: str, name: str, tokens: int, length: int) -> Iterator[Any]:
    lm, batch = natgrad.pretrained.language_model(name), _rows(tokens // length, length)
    problem = TuningProblem.of(lm.model, lm.params, batch, 16, list(kernel_paths(lm.params).values()))
    train, options = Rows.of(lm.model, [batch], "train"), {"steps": 200, "entries": tokens, "seed": 0}
    if method == "plain":
        return peer(problem, train, rate=1e-4, **options)
    kept = KeptRows.of(
        Rows.of(lm.model, [_rows(4, length)], "keep")
    )  # so few that they repeat, and are checked
    training = Training(problem, train, [kept], problem.fisher(kept.replayed), max_kl=0.02, **options)
    return map(jax.block_until_ready, training.run(training.start))


def _peft_steps(name: str, tokens: int, length: int) -> Iterator[None]:
    """In two halves, as natgrad takes the step on a CPU."""
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=16, target_modules="all-linear")
    ).eval()  # no dropout
    adam = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 1e-4)
    while True:
        for ids in torch.tensor(_rows(tokens // length, length).inputs).long().chunk(2):
            model(ids, labels=ids, use_cache=False).loss.backward()
        adam.step()
        adam.zero_grad()
        yield


def measure(method: str, name: str, tokens: int, length: int, steps: int) -> dict[str, Any]:
    """The seconds of each step after the first, and the process's peak memory, set-up included."""
    run = _peft_steps(name, tokens, length) if method == "peft" else _our_steps(method, name, tokens, length)
    clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter
    times = [clock() for _ in itertools.islice(run, steps + 1)]
    return {"seconds": np.diff(times).tolist(), "memory": peak_memory()}


def main(
    model: str = "distilbert/distilgpt2",
    methods: tuple[str, ...] = ("plain", "natgrad", "peft"),
    tokens: int = 2048,
    length: int = 256,
    steps: int = 5,
    out: Path = RESULTS / "finetuning",
) -> None:
    """Add each of `methods` on `model` to the record. A CPU's seconds are those of all threads."""
    runs = (read_record("speed", directory=out) or {}).get("runs", {})
    for method in methods:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            result = pool.apply(measure, (method, model, tokens, length, steps))
        runs.setdefault(Path(model).name, {})[method] = result | {"tokens": tokens, "length": length}
        write_record("speed", {"runs": runs}, directory=out, packages=("torch", "transformers", "peft"))
        print(method, result, flush=True)


if __name__ == "__main__":
    tyro.cli(main)
