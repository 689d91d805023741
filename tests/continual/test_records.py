import csv
import dataclasses
import json
import random
from pathlib import Path
from xml.etree import ElementTree

import pytest

from natgrad.continual import Method, Record, Settings, plot, read_record, summarize
from natgrad.continual.records import Run, as_json
from natgrad.continual.reports.summary import export_tables

FORMATS = Path(__file__).parent / "formats"


def record_of(name, matrices):
    runs = [
        Run(
            method=name, values={"rate": 0.1}, seed=seed, split="test", status="finished", accuracy=a, curve=a
        )
        for seed, a in enumerate(matrices)
    ]
    runs.append(Run(method=name, values={"rate": 0.1}, seed=9, split="test", status="diverged"))
    settings = Settings(tasks=2, curve_points=1, stream="split", scenario="class")
    fields = {"methods": [Method("sgd", name=name)], "chosen": {name: {"rate": 0.1}}, "runs": runs}
    return Record(settings=settings, data="digits", checksum="", seeds=len(matrices), **fields)


def test_the_table_has_mean_error_divergence_and_scenario():
    record = record_of("sgd", [[[0.9, 0.5], [0.6, 0.8]], [[0.9, 0.5], [0.2, 0.8]]])
    (row,) = summarize(record)
    assert (row["average"], row["average error"]) == pytest.approx((0.6, 0.1))
    markdown = export_tables(record)["md"]
    assert "| sgd | 60.0 ± 10.0 | 50.0 ± 20.0 | -50.0 ± 20.0 |" in markdown
    assert "class-incremental" in markdown and "2 (+1 diverged)" in markdown


def test_names_stay_plain_text(tmp_path):
    name = r"=_a|$\x$ <b>%"
    plot(record_of(name, [[[0.9, 0.5], [0.6, 0.8]]]), tmp_path, formats=["svg"])
    text = {path.suffix: path.read_text("utf-8") for path in tmp_path.glob("table.*")}
    assert list(csv.reader(text[".csv"].splitlines()))[1][0] == "'" + name
    assert r"| =\_a\|\$\\x\$ \<b\>% |" in text[".md"]
    assert r"=\_a\textbar{}\$\textbackslash{}x\$ \textless{}b\textgreater{}\% &" in text[".tex"]
    for figure in ("average", "tasks", "matrices", "memory"):
        assert name in ElementTree.parse(tmp_path / f"{figure}.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("accuracies", "rate", "warning"),
    [
        ([0.5, 0.9, None], 2, None),
        ([0.9, 0.9, 0.9], 2, None),
        ([0.5, 0.6, 0.7], 3, "edge"),
        ([None, None, None], 2, "diverged"),
    ],
)
def test_the_choice_passes_over_diverged_points_and_warns_at_an_edge(accuracies, rate, warning):
    runs = [
        Run(method="sgd", values={"rate": index + 1}, seed=0, split="validation", status="diverged")
        for index in range(3)
    ]
    for run, accuracy in zip(runs, accuracies, strict=True):
        if accuracy:
            run.status, run.accuracy = "finished", [[accuracy] * 2]
    record = dataclasses.replace(record_of("sgd", [[[1, 1]] * 2]), runs=runs)
    values, warnings = record.choose(Method("sgd", rate=(3, 1, 2)))
    assert values == {"rate": rate}
    assert [warning in message for message in warnings] == ([True] if warning else [])


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_record_of_each_version_opens_whole(version):
    def within(stored, read):
        if isinstance(stored, dict):
            return all(within(value, read[name]) for name, value in stored.items())
        return (
            all(map(within, stored, read)) and len(stored) == len(read)
            if isinstance(stored, list)
            else stored == read
        )

    path = FORMATS / f"record-{version}.json"
    stored, record = json.loads(path.read_bytes()), read_record(path)
    assert record.methods == [Method(**keywords) for keywords in stored["methods"]]
    rest = {name: value for name, value in stored.items() if name not in ("version", "revisions", "methods")}
    assert within(rest, as_json(record))
    (row,) = summarize(record)
    assert (row["seeds"], row["forward transfer"] is None) == (1, version == 1)


@pytest.mark.parametrize(("optimizer", "outdated"), [("kfac", True), ("ng", True), ("adam", False)])
def test_the_table_marks_an_earlier_records_runs_of_an_optimizer_that_has_changed(
    tmp_path, optimizer, outdated
):
    content = json.loads((FORMATS / "record-2.json").read_bytes())
    content["methods"][0]["optimizer"] = optimizer
    (tmp_path / "record.json").write_text(json.dumps(content))
    plot(read_record(tmp_path), tmp_path, formats=[])
    assert ("outdated" in (tmp_path / "table.md").read_text("utf-8")) == outdated


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\xff\x00\x01", b"[" * 100_000, b'{"version": 4}', b'{"version": 1}']
)
def test_a_file_that_is_no_record_gives_a_clear_error(tmp_path, content):
    (tmp_path / "record.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"record\.json is damaged, or is not a record"):
        read_record(tmp_path)


def mutate(content, rng):
    """Replace or delete one value, at any depth."""
    while True:
        key = rng.choice(list(content) if isinstance(content, dict) else range(len(content)))
        if not (isinstance(content[key], dict | list) and content[key] and rng.random() < 0.8):
            break
        content = content[key]
    content[key] = rng.choice(
        [None, -1, 0, 3, 1e308, 10**400, float("nan"), "x", "\ud800", [], {}, [[]], True]
    )
    if rng.random() < 0.3:
        del content[key]


@pytest.mark.slow
def test_a_mutated_record_is_refused_in_one_line_or_still_makes_a_table(tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "record.json", 0
    for _ in range(300):
        content = json.loads((FORMATS / f"record-{rng.choice([1, 2, 3])}.json").read_text("utf-8"))
        mutate(content, rng)
        path.write_text(json.dumps(content))
        try:
            record = read_record(path)
        except ValueError as error:
            refused += 1
            assert "damaged" in str(error) and "\n" not in str(error)
        else:
            assert export_tables(record)["md"].encode()
    assert refused > 150


def test_no_figure_of_an_earlier_record_is_left_in_another_format(tmp_path):
    for name in ("average.svg", "sweeps.pdf"):
        (tmp_path / name).write_text("earlier")
    plot(record_of("later", [[[0.9, 0.5], [0.6, 0.8]]]), tmp_path, formats=[])
    assert "later" in ElementTree.parse(tmp_path / "average.svg").getroot().itertext()
    assert {path.stem for path in tmp_path.iterdir()} == {"table", "average"}
