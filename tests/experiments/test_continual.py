import dataclasses

import pytest

from experiments.common import RESULTS
from experiments.continual import empirical_fisher, full_sweeps, permuted_tasks, split_tasks
from experiments.continual.publishing import main
from natgrad.continual import read_record

EVERY = split_tasks.EXPERIMENTS | permuted_tasks.EXPERIMENTS | empirical_fisher.EXPERIMENTS
EVERY |= full_sweeps.EXPERIMENTS


@pytest.mark.parametrize(
    "name", [name for name in EVERY if (RESULTS / "continual" / f"{name}.json").exists()]
)
def test_a_published_record_holds_the_methods_of_its_script(name):
    record, script = read_record(RESULTS / "continual" / f"{name}.json"), EVERY[name]
    assert record.settings.sweep_fraction == script.settings.sweep_fraction
    assert [method for method in record.methods if method not in script.methods] == []
    assert {len(record.results(method)) for method in record.methods} == {record.seeds}


@pytest.mark.float32
def test_an_experiment_gathers_methods_that_ran_at_different_times(tmp_path):
    full = EVERY["split_mnist_task"]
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
