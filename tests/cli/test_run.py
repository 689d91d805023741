import io
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from natgrad.cli import main
from natgrad.cli.speed import compilation_cache
from natgrad.continual import read_record, summarize
from natgrad.continual.records import write_record

pytestmark = pytest.mark.float32

TINY = ["--tasks", "2", "--steps", "4", "--hidden", "--methods", "sgd"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path_factory.getbasetemp() / name)


@pytest.fixture
def optimized():
    """The bare command trains for long enough to repay the compiler's optimizations."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_the_bare_command_shows_forgetting_and_its_cure_and_repeats_no_work(capsys):
    assert main(["run"]) == 0
    (out,) = Path("runs").iterdir()
    rows = {row["method"]: row for row in summarize(read_record(out))}
    for cure in ("sgd+ewc", "adam+kfac-ewc", "ng+kfac-ewc"):
        assert rows[cure]["average"] > rows["sgd"]["average"] + 0.1
        assert rows[cure]["forgetting"] < rows["sgd"]["forgetting"] - 0.15
    assert all((out / f"{name}.png").read_bytes()[1:4] == b"PNG" for name in ("average", "tasks", "matrices"))
    first, record = capsys.readouterr(), (out / "record.json").read_bytes()
    assert out.name == "digits-domain-51a53d"  # or the same command would not resume after an upgrade
    assert "domain-incremental" in first.out and "Training on" in first.err
    assert main(["run"]) == 0
    second = capsys.readouterr()
    assert second.out == first.out and "5 of 5 runs are in the record already" in second.err
    assert (out / "record.json").read_bytes() == record


@pytest.mark.slow
def test_flags_override_a_toml_file_a_record_repeats_its_run_and_plot_compares(capsys):
    Path("a.toml").write_text(
        'stream = "rotated"\ntasks = 2\nsteps = 99\nhidden = []\nseeds = 2\n'
        '[[methods]]\nname = "mine"\noptimizer = "sgd"\nrate = [0.001, 0.5]\n'
    )
    assert main(["run", "--config", "a.toml", "--steps", "4", "--out", "a"]) == 0
    assert "Warning: mine: the best rate, 0.5, lies at the edge" in capsys.readouterr().err
    assert main(["run", "--config", "a", "--out", "b"]) == 0
    a, b = read_record("a"), read_record("b")
    assert (a.settings.steps, a.settings.stream, len(a.runs)) == (4, "rotated", 4)
    assert [(run.accuracy, run.loss) for run in a.runs] == [(run.accuracy, run.loss) for run in b.runs]

    assert main(["plot", "a", "b", "--out", "both", "--formats", "pdf"]) == 0
    assert "b: mine" in Path("both/table.md").read_text("utf-8")
    assert Path("both/sweeps.pdf").read_bytes().startswith(b"%PDF")
    assert main(["plot", "a", "--out", "both"]) == main(["run", *TINY, "--out", "both"]) == 1
    assert main(["run", *TINY, "--out", "a"]) == 1
    assert capsys.readouterr().err.count("--overwrite") == 3
    Path("a/average.png").unlink()
    assert main(["plot", "a"]) == 0 and Path("a/average.png").exists()


@pytest.mark.slow
def test_a_csv_with_a_task_column_makes_its_own_stream():
    values = np.random.default_rng(0).normal(size=200)
    rows = [f"{v};{'cat' if v > 0 else 'dog'};{'north' if i % 2 else 'south'}" for i, v in enumerate(values)]
    Path("pets.csv").write_text("\n".join(["size;Kind;site", *rows]))
    flags = ["--data", "pets.csv", "--label", "kind", "--task-column", "site", "--rate", "3", "--out", "o"]
    assert main(["run", *TINY, *flags]) == 0
    (run,) = read_record("o").runs
    assert sorted(run.tasks) == ["north", "south"] and min(run.accuracy[-1]) > 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --methods adam+gem", "Unknown part 'gem'"),
        ("run --methods adam+si+ewc", "names its penalty twice"),
        ("run --methods frozen", "need an exact head"),
        ("run --methods frozen+ridge --shrinkage 0", "shrinkage must be above 0"),
        ("run --methods sgd --replay 5", "--replay applies to none"),
        ("run --freeze Dense_9", "the paths are Dense_0/bias"),
        ("run --lora 2", "Name some with --freeze"),
        ("run --fine-tune", "need a --backbone"),
        ("run --network resnet --hidden 5", "--channels"),
        ("run --methods sgd sgd", "name of its own"),
        ("run --methods sgd --strength 3", "applies to none"),
        ("run --methods sgd sgd+l2 --unit-trace True", "--unit-trace applies to none"),
        ("run --methods sgd --damping 1", "--damping applies to none"),
        ("run --methods adam --hidden 600000 600000", "Take a smaller network"),
        ("run --methods sgd+si --xi 0", "xi must be above 0"),
        ("run --methods sgd+si --temperature 3", "--temperature applies to none"),
        ("run --steps 0", "steps"),
        ("run --rate nan", "rate"),
        ("run --seeds 0", "at least 1"),
        ("run --stepz 3", "stepz"),
        ("run --rate 1 2 --validation 0", "needs validation"),
        ("run --dataset mnist --data-dir .", "train-images"),
        ("run --data absent.csv --label y", "absent.csv"),
        ("run --config typo.toml", "stepz: no such option"),
        ("run --config broken.json", "damaged"),
        ("plot absent", "no record"),
        ("plot broken.json --out o", "damaged"),
        ("calibrate absent.npz", "absent.npz"),
    ],
)
def test_a_mistake_gives_a_short_message_and_writes_nothing(arguments, message, capsys):
    Path("typo.toml").write_text("stepz = 3")
    Path("broken.json").write_text('{"version": 1, "sett')
    try:
        status = main(arguments.split())
    except SystemExit as stop:
        status = stop.code
    error = capsys.readouterr().err
    assert status and message in error and len(error.splitlines()) < 15
    assert len(list(Path().iterdir())) == 2


@pytest.mark.slow
def test_without_the_extra_the_command_names_it():
    script = "import sys; sys.modules['tyro'] = None; from natgrad.cli import main; sys.exit(main(['run']))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1 and "natgrad[experiments]" in done.stderr and "Traceback" not in done.stderr


def test_a_warning_of_a_reader_is_one_line(capsys):
    rows = ["2,0,cat", "0,2,dog", "1,0,dog", "3,0,cat"] * 2 + ["2,0,Cat"]
    Path("pets.csv").write_text("\n".join(["cat,dog,label", *rows]))
    assert main(["calibrate", "pets.csv"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Warning: pets.csv: row 10") and line.endswith("'Cat' is read as 'cat'.")


@pytest.mark.parametrize("fault", [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 9 bytes")])
def test_a_lack_of_memory_gives_a_short_message(fault, monkeypatch, capsys):
    def failing(*_, **__):
        raise fault

    monkeypatch.setattr("natgrad.continual.run", failing)
    assert main(["run"]) == 1
    assert "out of memory" in capsys.readouterr().err


@pytest.mark.slow
def test_a_settings_file_takes_single_values_and_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    Path("a.toml").write_text(
        'tasks = 1\nhidden = 4\nmethods = "frozen+ridge"\nformats = "svg"\nout = "~/runs"'
    )
    assert main(["run", "--config", "a.toml", "--expand", "20", "--shrinkage", "0.5"]) == 0
    record = read_record("~/runs")
    assert (record.settings.hidden, record.methods[0].expand) == ((4,), 20)
    assert record.chosen["frozen+ridge"]["shrinkage"] == 0.5
    assert Path("home/runs/memory.svg").exists() and not Path("~").exists()


def test_compiled_code_is_cached_during_the_command_alone(tmp_path_factory):
    own = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        before = dict(jax.config.values)
        with compilation_cache():
            jax.jit(lambda x: 7 * x - 3)(1.0)
        assert dict(jax.config.values) == before
    finally:
        jax.config.update("jax_compilation_cache_dir", own)
    assert list(tmp_path_factory.getbasetemp().glob("natgrad/compiled/jit__lambda*"))


def test_all_that_the_command_prints_fits_a_pipe_on_windows(monkeypatch):
    def printed(*arguments):
        pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
        monkeypatch.setattr(sys, "stdout", pipe)
        try:
            assert main(arguments) == 0
        except SystemExit as stop:
            assert stop.code == 0
        return pipe.buffer.getvalue().decode("cp1252")

    for command in ([], ["run"], ["plot"], ["calibrate"]):
        text = printed(*command, "--help")
        assert "usage" in text and "\\u" not in text
    Path("a.csv").write_text("cat,dog,λ_id,label\n" + "2.5,0,1,cat\n0.5,2,2,dog\n1,0,3,dog\n" * 2, "utf-8")
    assert "\\u03bb_id" in printed("calibrate", "a.csv")
    record = read_record(Path(__file__).parents[1] / "continual/formats/record-2.json")
    record.data = "λ"
    write_record(record, Path("record.json"))
    assert "\\u03bb" in printed("plot", "record.json", "--out", "o", "--formats")
