import math

import numpy as np
import pytest

from experiments.common import read_record
from experiments.optimizers import problems, speed_up


def test_the_speed_up_counts_compiling_and_only_the_chosen_settings_at_their_full_length():
    def run(name, steps, loss, rate=1.0):
        return {"tokens": 512, "optimizer": name, "steps": steps, "setting": [rate], "test_loss": loss}

    runs = [run("kfac", 50, 4.0), run("kfac", 200, 1.0), run("muon", 100, 2.0), run("muon", 25, 3.0)]
    runs += [run("muon", 100, None, rate=2.0), run("soap", 100, 0.5)]
    steps = {"kfac": 0.04, "muon": 0.2, "soap": 0.7}
    record = {
        "size": {"budget": 51_200},
        "settings": {name: {"512": [1.0]} for name in steps},
        "times": {"512": {name: {"step": x, "refresh": 0, "compile": 10} for name, x in steps.items()}},
        "runs": runs,
    }
    lines = speed_up.table(record).splitlines()[2:]
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines] == [
        ["512", "muon", "100", "2.000", "30", f"{30 / (12 * 18) ** 0.5:.2f}", "5.00"],
        ["512", "soap", "100", "0.500", "80", "under 4.44", "under 8.75"],
    ]
    with pytest.raises(ValueError, match="no tuned muon at 64 tokens"):
        speed_up.ladder(record, "muon", 64)


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.free_promotion
def test_the_sweep_trains_every_optimizer_resumes_and_refuses_another_size(tmp_path, monkeypatch):
    monkeypatch.setattr(problems, "rotary", lambda *args: problems.bigrams(False, args[4]))
    monkeypatch.setattr(speed_up, "FIRST_SETTINGS", {"soap": speed_up.Setting(0.25, 0.9, 0.25)})
    (text := tmp_path / "text").write_text("a rose is a rose; " * 400)
    size = speed_up.Size(length=8, budget=800)
    speed_up.main(text, (32,), size, 1, ("soap", "kfac"), tmp_path)
    record = read_record("speed_up", directory=tmp_path)
    assert all(np.mean(speed_up.ladder(record, x, 32)[-1].values) < math.log(8) / 2 for x in ("kfac", "soap"))
    assert speed_up.ladder(record, "kfac", 32)[0].seconds > 0
    speed_up.main(text, (32,), size, 2, ("soap", "kfac"), tmp_path)
    runs = read_record("speed_up", directory=tmp_path)["runs"]
    assert runs[: len(record["runs"])] == record["runs"]
    assert {run["optimizer"] for run in runs if run["seed"] == 1} == {"kfac", "soap"}
    with pytest.raises(ValueError, match="another size"):
        speed_up.main(text, (32,), speed_up.Size(length=8, budget=1600), 1, out=tmp_path)
