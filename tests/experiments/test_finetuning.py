import numpy as np
import pytest

from experiments.common import read_record, walked
from experiments.finetuning import frontier, tables
from experiments.finetuning.bench import Bench, Setup
from tests.tiny_language_models import write_model


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.free_promotion
def test_the_frontier_compares_methods_at_equal_gain_and_resumes(tmp_path, capsys, monkeypatch):
    write_model(tmp_path / "tiny", "gpt2")
    (tmp_path / "news").mkdir()
    (tmp_path / "news" / "lee_background.txt").write_text(("k l m n o p " * 3 + "\n") * 4)
    (tmp_path / "tinyshakespeare.txt").write_text("a b c " * 400)
    sizes = {"length": 16, "samples": 32, "test_rows": 2}
    bench = Bench(Setup(tmp_path, str(tmp_path / "tiny"), work=tmp_path / "work", **sizes))
    monkeypatch.setitem(frontier._FIRST, "plain", {"rate": 0.01})
    monkeypatch.setitem(frontier._FIRST, "replay", {"strength": 0.2})
    plan = frontier.Plan(("shakespeare",), ("plain", "replay"), (), 30, 1, (), tmp_path)
    frontier.Frontier(bench, plan).extend()
    record = read_record("frontier_tiny", directory=tmp_path)
    plain, replay = (run["test"] for run in record["runs"].values())
    aim = 0.95 * max(plain["gains"])
    assert [run["at_aim"]["gain"] for run in (plain, replay)] == pytest.approx([aim, aim], rel=0.01)
    assert replay["at_aim"]["kl"] < plain["at_aim"]["kl"]
    frontier.Frontier(bench, plan).extend()
    assert read_record("frontier_tiny", directory=tmp_path)["runs"] == record["runs"]
    tables.main(tmp_path)
    assert f"| self-replay | {replay['at_aim']['kl']:.4f}" in capsys.readouterr().out


def test_tuning_ends_at_the_best_point_of_the_grid_and_tries_each_point_once():
    tried = []

    def badness(setting):
        tried.append((round(np.log2(setting["a"])), round(np.log10(setting["b"]))))
        return (tried[-1][0] - 3) ** 2 + (tried[-1][1] + 2) ** 2

    assert walked(badness, {"a": 1.0, "b": 1.0}, {"a": 2, "b": 10}) == pytest.approx({"a": 8, "b": 0.01})
    assert len(set(tried)) == len(tried) and {(4, 0), (3, -3)} <= set(tried)
