"""Whether `natgrad.finetune` keeps its budget on samples that it was never given."""

from pathlib import Path

import jax
import tyro

import natgrad
from experiments.common import RESULTS, write_record
from experiments.finetuning.bench import Bench, Setup
from natgrad.finetuning.measuring import mean_kl
from natgrad.finetuning.rows import Rows


def main(
    setup: Setup,
    task: str = "e2e",
    budgets: tuple[float, ...] = (0.005, 0.2),
    steps: int = 60,
    out: Path = RESULTS / "finetuning",
) -> None:
    """Fine-tune on `task` within each budget, and measure the KL on fresh samples."""
    bench = Bench(setup)
    lm, runs = bench.lm, []
    fresh = lm.sample(jax.random.key(1), setup.samples // 2, setup.length)
    chunks = bench.problem.chunks(Rows.of(lm.model, [fresh], "the fresh samples"))
    options = {"keep": bench.samples, "steps": steps, "batch_size": 2, "fisher": bench.fisher()}
    for budget in budgets:
        tuned = natgrad.finetune(lm.model, lm.params, list(bench.rows(task).groups), max_kl=budget, **options)
        kl = mean_kl(lm.model, lm.params, tuned.params, chunks)
        found = {"reported": tuned.kl, "fresh": kl.mean, "error": kl.error}
        runs.append({"max_kl": budget, "gain": tuned.loss_before - tuned.loss} | found)
        record = {"model": Path(setup.model).name, "task": task, "steps": steps, "runs": runs}
        write_record("budgets", record, directory=out)
        print(runs[-1], flush=True)


if __name__ == "__main__":
    tyro.cli(main, config=(tyro.conf.OmitArgPrefixes,))
