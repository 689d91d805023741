import dataclasses

import numpy as np
import pytest
from PIL import Image

from experiments.common import RESULTS
from experiments.continual import (
    from_scratch,
    permuted_tasks,
    pretrained,
    published_ewc,
    shrinking,
    split_tasks,
)
from experiments.continual.publishing import Experiment, main
from natgrad.continual import Method, Settings, read_record
from natgrad.continual.identity import identify
from natgrad.continual.methods import axes
from tests.tiny_backbones import write_backbone

SCRIPTS = (split_tasks, permuted_tasks, published_ewc, pretrained, from_scratch)
EVERY = {name: experiment for script in SCRIPTS for name, experiment in script.EXPERIMENTS.items()}


def publish(folder, experiment, *flags):
    folders = ["--runs", str(folder / "runs"), "--results", str(folder)]
    main({"toy": experiment}, None, ["toy", "--seeds", "1", *folders, *map(str, flags)])
    return read_record(folder / "toy.json")


def write_images(folder):
    """Four classes of 32×32 images, each of its own brightness."""
    rng = np.random.default_rng(0)
    for part in ("train", "test"):
        for label in range(4):
            (folder / part / str(label)).mkdir(parents=True)
            for i in range(10):
                pixels = np.uint8(60 * label + rng.integers(20, size=(32, 32, 3)))
                Image.fromarray(pixels).save(folder / part / str(label) / f"{i}.png")
    return folder


@pytest.mark.parametrize("name", [name for name in EVERY if not name.endswith("_gpu")])
def test_a_published_record_is_that_of_its_script_with_each_best_value_inside_the_grid(name):
    record, script = read_record(RESULTS / "continual" / f"{name}.json"), EVERY[name]
    free = {key: getattr(record.settings, key) for key in ("data", "test_data", "backbone", "tasks")}
    assert record.settings == dataclasses.replace(script.settings, **free)
    for method, wanted in zip(record.methods, script.methods, strict=True):
        stored = dataclasses.replace(wanted, strategy=identify(wanted.strategy))
        assert dataclasses.replace(method, rate=wanted.rate, strength=wanted.strength) == stored
        assert len(record.results(method)) == script.seeds
        for key, axis in axes(method).items():
            assert len(axis) == 1 or axis[0] < record.chosen[method.name][key] < axis[-1]


@pytest.mark.slow
@pytest.mark.float32
def test_an_experiment_trains_widens_its_grid_and_gathers_methods_that_ran_apart(tmp_path):
    settings = Settings(stream="split", tasks=1, hidden=(), steps=5, curve_points=1)
    toy = Experiment(settings, [Method("sgd", rate=(0.01, 0.1)), Method("adam")], figure="average")
    publish(tmp_path, toy, "--methods", "adam")
    record = publish(tmp_path, toy, "--methods", "sgd")
    assert [method.name for method in record.methods] == ["sgd", "adam"]
    assert 0.1 < record.chosen["sgd"]["rate"] < record.methods[0].rate[-1]
    assert (tmp_path / "toy.png").exists()


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("split_mnist_class", "never trained"),
        ("permuted_mnist", "sgd"),
        ("published_ewc_task", "published-ewc"),
        ("cifar100_probe", "linear probe"),
    ],
)
def test_each_script_learns_at_a_tiny_size(name, method, tmp_path):
    full = EVERY[name]
    (chosen,) = (m for m in full.methods if m.name == method)
    rate = 0.5 if method == "sgd" else 0.05
    tiny = dataclasses.replace(chosen, rate=rate, strength=chosen.strength[:1], skip=min(chosen.skip, 20))
    settings = dataclasses.replace(full.settings, dataset="digits", tasks=2, hidden=(20,), steps=100)
    (run,) = publish(tmp_path, Experiment(settings, [tiny])).runs
    assert run.accuracy[0][0] > 0.6


@pytest.mark.slow
@pytest.mark.float32
def test_the_resnet_learns_from_a_smaller_copy_of_an_image_folder(tmp_path):
    images, full = write_images(tmp_path / "images"), EVERY["cifar100_resnet"]
    settings = dataclasses.replace(full.settings, tasks=2, channels=(4,), steps=2, batch_size=4)
    record = publish(
        tmp_path, full._replace(settings=settings), "--methods", "never trained", "--data-dir", images
    )
    assert record.settings.data == "cifar100-16px-500-100.npz"
    assert min(record.runs[0].accuracy[-1]) > 0.9

    with np.load(shrinking.smaller_cifar100(images, tmp_path, pool=32, per_class=(3, 1))) as copy:
        assert copy["y_train"].tolist() == np.repeat(range(4), 3).tolist()
        np.testing.assert_allclose(copy["x_test"][:, 0, 0].mean(-1), 60 * np.arange(4) + 9.5, atol=1)


@pytest.mark.slow
@pytest.mark.float32
def test_a_backbone_reads_the_texts_and_the_images_of_its_script(tmp_path, monkeypatch):
    for name in ("bert", "dinov2"):
        write_backbone(tmp_path / name, name)
    for part in ("train", "test"):
        (tmp_path / f"{part}.csv").write_text("text,category\n" + "a cat,0\na dog,1\nsat,2\nran,3\n" * 10)
    monkeypatch.setattr(pretrained, "IMAGE_MODEL", str(tmp_path / "dinov2"))
    monkeypatch.setattr(pretrained, "SIDE", 4)
    for name, data in (("banking77", tmp_path), ("cifar100_pretrained", write_images(tmp_path / "images"))):
        full = EVERY[name]
        settings = dataclasses.replace(full.settings, tasks=2, backbone=tmp_path / "bert")
        toy = full._replace(settings=settings, methods=[Method("adam", frozen=True, head="mean")])
        record = publish(tmp_path / name, toy, "--data-dir", data)
        assert record.settings.backbone in ("bert", "dinov2-4")
        assert min(record.runs[0].accuracy[-1]) > 0.9
