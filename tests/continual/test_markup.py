import csv
from pathlib import Path
from xml.etree import ElementTree

import pytest

from natgrad.continual import plot, read_record
from natgrad.continual.reports.markup import as_csv, as_latex, as_markdown

CELLS = [["method", "a|b %"], ["1e3", "0.50"], [r"[x]_*$\<", "-1.0 ± 0.1"]]


def test_markdown_keeps_names_and_figures_as_they_are_spelled():
    title, _, heading, rule, *rows = as_markdown(CELLS, "# pets_1").splitlines()
    assert (title, heading) == (r"\# pets\_1", r"| method | a\|b % |")
    assert rule.replace("-", "") == "|:|:|"
    assert rows == ["| 1e3 | 0.50 |", r"| \[x\]\_\*\$\\\< | -1.0 ± 0.1 |"]


def test_latex_has_no_command_of_a_users():
    assert [line.strip() for line in as_latex(CELLS, "R&D").splitlines()] == [
        r"\begin{tabular}{lr}",
        r"\multicolumn{2}{l}{R\&D} \\",
        r"\hline",
        r"method & a\textbar{}b \% \\",
        r"\hline",
        r"1e3 & 0.50 \\",
        r"{[}x{]}\_{*}\$\textbackslash{}\textless{} & -1.0 $\pm$ 0.1 \\",
        r"\hline",
        r"\end{tabular}",
    ]


def test_a_spreadsheet_runs_no_name_or_heading():
    text = as_csv([{"method": '=1,"2"', "score": -0.5}, {"method": "b", "@own": 1}])
    expected = [["method", "score", "'@own"], ['\'=1,"2"', "-0.5", ""], ["b", "", "1"]]
    assert list(csv.reader(text.splitlines())) == expected


@pytest.mark.slow
def test_a_legend_shows_a_name_that_starts_with_an_underscore(tmp_path):
    record = read_record(Path(__file__).parent / "formats/record-2.json")
    plot({"_old": record}, tmp_path, formats=["svg"])
    for figure in ("average", "memory"):
        assert (
            f"_old: {record.methods[0].name}"
            in ElementTree.parse(tmp_path / f"{figure}.svg").getroot().itertext()
        )
