import dataclasses
import importlib.util

import pytest

from experiments import gpu
from experiments.common import read_record
from tests.tiny_language_models import write_model


def test_parts_are_done_once_and_a_failure_stops_no_other(tmp_path):
    commands = {"broken": ["json.tool", tmp_path / "absent"], "calendar": ["calendar", 2024, 2]}
    expected = {"broken": f"failed: see {tmp_path / 'broken.log'}", "calendar": "done"}
    assert gpu.advance(commands, tmp_path, 0) == dict.fromkeys(commands, "unfinished")
    assert gpu.advance(commands, tmp_path, 100) == gpu.advance(commands, tmp_path, 100) == expected
    assert (tmp_path / "calendar.log").read_text().count("February 2024") == 1


def test_a_part_that_outlasts_the_call_lets_the_others_go_first_in_the_next(tmp_path):
    commands = {"long": ["timeit", "-n", 1, "import time; time.sleep(1000)"], "short": ["calendar", 2024, 2]}
    assert gpu.advance(commands, tmp_path, 0.1) == {"long": "unfinished", "short": "unfinished"}
    assert not (tmp_path / "short.log").exists()
    gpu.advance(commands, tmp_path, 0.1)
    assert (tmp_path / "short.log").exists()


def test_the_command_asks_to_be_repeated_while_parts_remain(tmp_path, capsys):
    options = gpu.Options(size="tiny", runs=tmp_path, minutes=0)
    with pytest.raises(SystemExit, match="again"):
        gpu.main(options)
    for name in gpu.chosen_parts(options):
        (tmp_path / "tiny" / f"{name}.done").touch()
    gpu.main(options)
    assert capsys.readouterr().out.endswith("All parts are done.\n")


def test_parts_are_chosen_by_the_start_of_their_names():
    assert all(importlib.util.find_spec(module) for module, *_ in gpu.chosen_parts(gpu.Options()).values())
    chosen = gpu.chosen_parts(gpu.Options(parts=("fisher", "optimizers-vit")))
    assert list(chosen) == ["fisher-mlp", "fisher-cnn", "fisher-transformer", "optimizers-vit"]
    with pytest.raises(SystemExit, match=r"'fischer'.*fisher-mlp"):
        gpu.chosen_parts(gpu.Options(parts=("fischer",)))


@pytest.mark.slow
def test_without_a_gpu_nothing_runs_at_the_full_size(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.raises(SystemExit, match="no GPU: its backend is cpu"):
        gpu.main(gpu.Options(runs=tmp_path, out=tmp_path))
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "record"),
    [
        ("tests", None),
        ("fisher", "speed"),
        ("optimizers", "tiny-times"),
        ("finetuning", "speed"),
        ("pde", "race"),
    ],
)
def test_each_part_runs_at_the_tiny_size_and_leaves_its_record(part, record, tmp_path, monkeypatch):
    monkeypatch.chdir(gpu.ROOT)
    (tmp_path / "text").write_text("a rose is a rose; " * 400)
    options = gpu.Options(tmp_path / "text", parts=(part,), size="tiny", out=tmp_path, runs=tmp_path)
    if part == "finetuning":
        write_model(tmp_path / "model")
        options = dataclasses.replace(options, language_model=str(tmp_path / "model"))
    states = gpu.advance(gpu.chosen_parts(options), tmp_path, 300)
    assert states == {part: "done"}, (tmp_path / f"{part}.log").read_text()
    assert record is None or read_record(record, directory=tmp_path / part)["hardware"]["devices"] > 0
