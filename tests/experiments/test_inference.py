import numpy as np
import pytest

from experiments.common import read_record
from experiments.inference import (
    calibration,
    influence,
    laplace,
    merging,
    nist,
    noise_models,
    parameterisations,
    scoring_speed,
)

pytestmark = [pytest.mark.float32, pytest.mark.slow, pytest.mark.free_promotion]


def blobs(seed):
    """Training and test images of 4 × 4 pixels, around one pattern for each class."""
    rng = np.random.default_rng(seed)
    labels = np.arange(400, dtype=np.int32) % 10
    images = np.float32(rng.normal(size=(10, 4, 4))[labels] + 0.3 * rng.normal(size=(400, 4, 4)))
    return (images[:300], labels[:300]), (images[300:], labels[300:])


def test_laplace(tmp_path):
    options = {"hidden": (), "steps": 200, "held_out": 100, "seeds": 1, "priors": (1.0,)}
    (run,) = laplace.study(blobs(0), blobs(1)[1][0], tmp_path, **options)
    alone, evidence = (run["methods"][name] for name in ("The network alone", "All layers, evidence"))
    assert all(scores["accuracy"] > 0.9 for scores in run["methods"].values())
    assert evidence["loss"] > alone["loss"]  # every answer is right, so doubt can only raise it
    assert evidence["auroc"] > 0.7
    assert (tmp_path / "laplace.png").exists()


def test_merging(tmp_path):
    """The two data sets light different pixels, so the Fisher can tell which task each weight serves."""
    rows = np.arange(8)[:, None] < 4
    digits, clothes = (
        [(np.kron(x, np.ones((2, 2), np.float32)) * lit, y) for x, y in blobs(seed)]
        for seed, lit in enumerate([rows, ~rows])
    )
    options = {"hidden": (), "size": 100, "steps": 1000, "seeds": 1, "dampings": (1e3, 1e-4)}
    (run,) = merging.study(digits, clothes, tmp_path, **options)
    accuracy = {name: np.mean(tasks) for name, tasks in run["accuracy"].items()}
    assert accuracy["Average"] + 0.2 < accuracy["Diagonal"] < accuracy["Kronecker"]
    assert accuracy["Kronecker"] < accuracy["Joint training"]
    assert (tmp_path / "merging.png").exists()


def test_influence(tmp_path):
    options = {"hidden": (), "size": 100, "lengths": (1500,), "seeds": 1, "dampings": (0.1,)}
    assert (
        influence.study(blobs(0)[0], tmp_path, **options)[1500]["found"]["EKFAC"][0] > 0.6
        and (tmp_path / "influence.png").exists()
    )
    record = influence.speed(blobs(0)[0], tmp_path, hidden=(), size=100, chunk=5)
    assert record["largest_relative_difference"] < 1e-3


def test_nist_reads_the_layout_of_its_files(tmp_path):
    rows = "\n".join(f"{2 * x**1.5!r} {x}" for x in range(1, 6))
    table = "  b1 = 1 0.7 2.0 0.1\n  b2 = 5 4 1.5 0.1"
    (tmp_path / "DanWood.dat").write_text(f"Data: 1 Response\n{table}\nData: y x\n{rows}\n")
    nist.main(tmp_path, out=tmp_path)
    record = read_record("nist", directory=tmp_path)
    assert record["solved"] == {"natgrad": 2, "scipy": 2}
    assert record["random_starts"]["natgrad"] == {"certified": 4}


def test_calibration(tmp_path):
    rng = np.random.default_rng(0)
    honest = 2 * rng.normal(size=(2000, 5))
    sources = {"overconfident": (3 * honest, (honest + rng.gumbel(size=honest.shape)).argmax(1))}
    record = calibration.compare(sources | {"trained": calibration.trained_logits(*blobs(0), 50)}, tmp_path)
    assert record["overconfident"]["temperature"] == pytest.approx(3, rel=0.1)
    assert record["trained"]["after"]["accuracy"] > 0.9 and (tmp_path / "calibration.png").exists()


def test_noise_models(tmp_path):
    noise_models.main(outlier_repeats=3, coverage_repeats=3, out=tmp_path)
    errors = read_record("noise_models", directory=tmp_path)["outliers"]
    robust, plain = (np.mean(errors[name]["slope_rmse"][2:]) for name in ("Absolute error", "Squared error"))
    assert robust < min(0.15, plain / 1.5)  # from 5% of outliers on


def test_parameterisations(tmp_path):
    parameterisations.main(duration=1, out=tmp_path)
    gaps = read_record("parameterisations", directory=tmp_path)["gap"]
    assert gaps["Natural gradient"][-1] < gaps["Gradient descent"][-1] / 100


def test_scoring_speed(tmp_path):
    scoring_speed.main(rows=40, columns=3, out=tmp_path)
    assert (
        max(read_record("scoring_speed", directory=tmp_path)["largest_relative_difference"].values()) < 1e-6
    )
