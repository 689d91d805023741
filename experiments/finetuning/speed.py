"""The time and memory of a step: plain LoRA, natgrad's, and peft's. Each has a process of its own."""

import contextlib
import multiprocessing
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

import natgrad
from experiments.common import RESULTS, clock, peak_memory, read_record, write_record
from experiments.finetuning.methods import peer
from natgrad.finetuning.problem import KeptRows, TuningProblem
from natgrad.finetuning.rows import Rows
from natgrad.finetuning.training import Training
from natgrad.pretrained.peft import kernel_paths

_RUN: list[Iterator[Any]] = []  # that of this process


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
    # Every fifth step also checks the KL, so starting with one of those compiles everything.
    return map(jax.block_until_ready, training.run(training.start._replace(step=4)))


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


def _begin(method: str, name: str, tokens: int, length: int) -> None:
    """Set this process's run up, and take a first step, which compiles."""
    _RUN.append(
        _peft_steps(name, tokens, length) if method == "peft" else _our_steps(method, name, tokens, length)
    )
    next(_RUN[0])


def _timed_step() -> float:
    start = clock()
    next(_RUN[0])
    return clock() - start


def main(
    model: str = "distilbert/distilgpt2",
    methods: tuple[str, ...] = ("plain", "natgrad", "peft"),
    tokens: int = 2048,
    length: int = 256,
    steps: int = 5,
    out: Path = RESULTS / "finetuning",
) -> None:
    """Add `methods` on `model` to the record. A CPU's seconds are those of all threads.

    The methods take their steps in turn, so that a machine whose speed drifts treats them alike. Memory is
    each process's peak, set-up included.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the processes share a GPU
    with contextlib.ExitStack() as stack:
        pools = {x: stack.enter_context(multiprocessing.get_context("spawn").Pool(1)) for x in methods}
        for method, pool in pools.items():
            pool.apply(_begin, (method, model, tokens, length))
        seconds = np.array([[pool.apply(_timed_step) for pool in pools.values()] for _ in range(steps)])
        found = {
            method: {
                "seconds": own.tolist(),
                "memory": pool.apply(peak_memory),
                "tokens": tokens,
                "length": length,
            }
            for (method, pool), own in zip(pools.items(), seconds.T, strict=True)
        }
    runs = (read_record("speed", directory=out) or {}).get("runs", {}) | {Path(model).name: found}
    write_record("speed", {"runs": runs}, directory=out, packages=("torch", "transformers", "peft"))
    print(found)


if __name__ == "__main__":
    tyro.cli(main)
