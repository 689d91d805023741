import dataclasses

import pytest

from experiments import empirical_fisher, permuted_tasks, split_tasks
from experiments.continual import main
from natgrad.continual import read_record


@pytest.mark.float32
def test_an_experiment_gathers_methods_that_ran_at_different_times(tmp_path):
    every = split_tasks.EXPERIMENTS | permuted_tasks.EXPERIMENTS | empirical_fisher.EXPERIMENTS
    full = every["split_mnist_task"]
    toy = {
        "toy": full._replace(
            settings=dataclasses.replace(full.settings, dataset="digits", hidden=(), steps=2)
        )
    }
    flags = ["toy", "--seeds", "1", "--runs", str(tmp_path / "runs"), "--results", str(tmp_path)]
    for method in ("joint", "published-ewc"):
        main(toy, None, [*flags, "--methods", method])
    runs = read_record(tmp_path / "toy.json").runs
    assert [(run.method, run.status) for run in runs] == [
        ("joint", "finished"),
        ("published-ewc", "finished"),
    ]
    assert (tmp_path / "toy.png").exists()
