"""Every option's line in `--help` can be read alone."""

import re

import pytest

from natgrad.cli import main


@pytest.mark.parametrize("command", ["run", "finetune", "plot", "calibrate"])
def test_each_option_has_a_sentence_and_one_default(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit):
        main([command, "--help"])
    options = re.split(r"^\W --", capsys.readouterr().out, flags=re.M)[1:]
    assert len(options) >= 3
    for option in options:
        assert re.search(r"\s[A-Z]\w*( \S+){4,}\.", option), option
        option = option.replace("(required)", "Default: there is none.")
        assert len(re.findall(r"[Dd]efault: (?!None|\))", option)) == option.lower().count("default:") == 1, (
            option
        )
