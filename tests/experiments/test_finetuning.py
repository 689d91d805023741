import pytest

from experiments.common import read_record
from experiments.finetuning import frontier, tables
from tests.tiny_language_models import write_model


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.free_promotion
def test_the_frontier_compares_methods_at_equal_gain_and_resumes(tmp_path, capsys):
    write_model(tmp_path / "tiny", "gpt2")
    (tmp_path / "news").mkdir()
    (tmp_path / "news" / "lee_background.txt").write_text(("k l m n o p " * 3 + "\n") * 4)
    (tmp_path / "tinyshakespeare.txt").write_text("a b c " * 400)
    sizes = {"length": 16, "samples": 32, "test_rows": 2}
    options = frontier.Options(
        tmp_path, str(tmp_path / "tiny"), out=tmp_path, work=tmp_path / "work", **sizes
    )
    runs = tuple(f"shakespeare,{x},steps=30" for x in ("plain,rate=0.02", "replay,rate=0.02,strength=0.2"))
    bench = frontier.Bench(options)
    frontier.extend(bench, runs)
    record = read_record("frontier_tiny", directory=tmp_path)
    plain, replay = record["runs"].values()
    aim = 0.95 * max(point["gain"] for point in plain["points"])
    assert [run["at_aim"]["gain"] for run in (plain, replay)] == pytest.approx([aim, aim], rel=0.01)
    assert replay["at_aim"]["kl"] < plain["at_aim"]["kl"]
    frontier.extend(bench, runs)
    assert read_record("frontier_tiny", directory=tmp_path) == record
    tables.main(tmp_path)
    assert f"| self-replay | {replay['at_aim']['kl']:.4f}" in capsys.readouterr().out
