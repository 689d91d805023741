from experiments.common import read_record
from experiments.optimizers import depth


def test_the_record_has_every_round_and_the_table_the_least_of_them(tmp_path, monkeypatch, capsys):
    seconds = iter([1.0, 9.0, 6.0, 2.0, 4.0, 7.0])
    monkeypatch.setattr(depth, "compile_seconds", lambda problem, name: next(seconds))
    (text := tmp_path / "text").write_text("a rose is a rose; " * 400)
    depth.main(text, (3,), 2, tmp_path)
    assert [turn["muon"] for turn in read_record("depth", directory=tmp_path)["seconds"]["3"]] == [9, 4]
    assert capsys.readouterr().out.splitlines()[-1].replace("|", "").split() == [
        "3",
        "1.0",
        "4.0",
        "6.0",
        "1.5",
    ]
