import importlib.util
from pathlib import Path

import pytest

from experiments import gpu


def test_parts_are_done_once_and_a_failure_stops_no_other(tmp_path):
    commands = {"broken": ["json.tool", tmp_path / "absent"], "calendar": ["calendar", 2024, 2]}
    expected = {"broken": f"failed: see {tmp_path / 'broken.log'}", "calendar": "done"}
    assert gpu.advance(commands, tmp_path, 0) == dict.fromkeys(commands, "unfinished")
    assert gpu.advance(commands, tmp_path, 100) == gpu.advance(commands, tmp_path, 100) == expected
    assert (tmp_path / "calendar.log").read_text().count("February 2024") == 1


def test_a_part_that_outlasts_the_call_is_left_for_the_next(tmp_path):
    endless = ["timeit", "-n", 1, "import time; time.sleep(1000)"]
    assert gpu.advance({"long": endless}, tmp_path, 0.2) == {"long": "unfinished"}


def test_the_command_asks_to_be_repeated_while_parts_remain(tmp_path, capsys):
    options = gpu.Options(Path("input.txt"), runs=tmp_path, minutes=0)
    assert all(importlib.util.find_spec(module) for module, *_ in gpu.parts(options).values())
    with pytest.raises(SystemExit, match="again"):
        gpu.main(options)
    for name in gpu.parts(options):
        (tmp_path / f"{name}.done").touch()
    gpu.main(options)
    assert capsys.readouterr().out.endswith("All parts are done.\n")
