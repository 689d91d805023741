import math

import numpy as np
import pytest

from experiments.common import read_record
from experiments.optimizers import problems, speed_up


def test_the_speed_up_counts_compiling_and_only_the_chosen_settings():
    def run(name, steps, loss, seconds, rate=1.0):
        key = {"tokens": 512, "optimizer": name, "steps": steps, "setting": [rate]}
        return key | {"test_loss": loss, "seconds": seconds, "compile_seconds": 10}

    runs = [run("kfac", 50, 4.0, 2), run("kfac", 100, 1.0, 8), run("muon", 100, 2.0, 20)]
    runs += [run("muon", 100, None, 20, rate=2.0), run("soap", 100, 0.5, 70)]
    settings = {f"{name} 512": [1.0] for name in ("kfac", "muon", "soap")}
    record = {"size": {"steps": 100}, "text": {"bytes": 102_400}, "settings": settings, "runs": runs}
    cells = [cell.strip() for cell in speed_up.table(record).splitlines()[-1].split("|")[1:-1]]
    assert cells == [
        "512",
        "100",
        "2.000 in 30 s",
        f"{30 / (12 * 18) ** 0.5:.2f}",
        "5.00",
        "0.500 in 80 s",
        "under 4.44",
        "under 8.75",
    ]


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.free_promotion
def test_the_sweep_trains_every_optimizer_resumes_and_refuses_another_size(tmp_path, monkeypatch):
    monkeypatch.setattr(problems, "rotary", lambda *args: problems.bigrams(False, args[-1]))
    monkeypatch.setattr(speed_up, "FIRST_SETTINGS", {"soap": speed_up.Setting(0.25, 0.9, 0.25)})
    (text := tmp_path / "text").write_text("a rose is a rose; " * 400)
    size = speed_up.Size(length=8, steps=25)
    speed_up.main(text, (32,), size, 1, tmp_path)
    record = read_record("speed_up", directory=tmp_path)
    assert all(np.mean(speed_up.ladder(record, x, 32)[-1].values) < math.log(8) / 2 for x in ("kfac", "soap"))
    speed_up.main(text, (32,), size, 2, tmp_path)
    runs = read_record("speed_up", directory=tmp_path)["runs"]
    assert runs[: len(record["runs"])] == record["runs"]
    assert {run["optimizer"] for run in runs if run["seed"] == 1} == {"kfac", "soap"}
    with pytest.raises(ValueError, match="another size"):
        speed_up.main(text, (32,), speed_up.Size(length=8, steps=50), 1, tmp_path)
