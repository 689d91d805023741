import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy import special

from natgrad.cli import main
from natgrad.finetuning import FisherSketch
from tests.tiny_language_models import CONTEXT, TEMPLATE, WORDS, logits, with_adapter, write_model

pytestmark = pytest.mark.float32

FLAGS = ["--steps", "40", "--batch-tokens", "128", "--max-kl", "0.1"]
STORED = Path(__file__).parents[1] / "formats" / "finetune-1"
# Each task is (prompt, completion). They are too few to hold any out, so the report's loss is on just these.
FIRST = [("a b", "c d e"), ("a", "c d"), ("b b a b", "c d e e")] * 6
SECOND = [("k l", "m n o"), ("l", "m n")] * 9


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def write_task(path, pairs):
    return write_lines(path, [{"prompt": f"{prompt} ", "completion": reply} for prompt, reply in pairs])


def finetune(model, data, out, *flags):
    return main(["finetune", str(model), "--data", str(data), "--out", str(out), *FLAGS, *map(str, flags)])


def result_of(out):
    return json.loads((out / "finetune.json").read_text())["result"]


def log_p(config, weights, ids):
    return special.log_softmax(logits(config, weights, ids), -1)


def loss(config, weights, texts):
    """The mean over the words in upper case. Each text is read alone."""
    terms = []
    for words in map(str.split, texts):
        ids = [WORDS.index(word.lower()) for word in words]
        each = log_p(config, weights, ids[:-1])[np.arange(len(ids) - 1), ids[1:]]
        terms += [-x for x, word in zip(each, words[1:], strict=True) if word.isupper()]
    return np.mean(terms)


def completions(pairs):
    return [f"{prompt} {reply.upper()} <END>" for prompt, reply in pairs]


def kl_on_own_text(config, weights, other):
    """Every second row starts with a token from the row before."""
    rng, terms, ids = np.random.default_rng(0), [], []
    for row in range(60):
        ids = [rng.choice(ids[1:]) if row % 2 else 0]
        while len(ids) < CONTEXT:
            ids.append(rng.choice(len(WORDS), p=np.exp(log_p(config, weights, ids)[-1])))
        terms.append(special.rel_entr(*(np.exp(log_p(config, w, ids)) for w in (weights, other))).sum(1))
    return np.mean(terms)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a model, the first task, and the user's cache."""
    folder = tmp_path_factory.mktemp("finetune")
    write_task(folder / "first.jsonl", FIRST)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        yield folder, *write_model(folder / "base", "gpt2")


@pytest.fixture
def first(home):
    """The first task's output, which is made once."""
    folder = home[0]
    if not (folder / "first").exists():
        assert finetune(folder / "base", folder / "first.jsonl", folder / "first") == 0
    return folder / "first"


@pytest.mark.slow
def test_the_adapter_scores_as_the_report_says_and_keeps_its_budget(home, first):
    _, config, weights = home
    result, tuned = result_of(first), with_adapter(weights, first)
    assert result["loss_before"] == pytest.approx(loss(config, weights, completions(FIRST)), abs=1e-4)
    assert result["loss"] == pytest.approx(loss(config, tuned, completions(FIRST)), abs=1e-4)
    assert result["loss"] < result["loss_before"] - 1
    kl = kl_on_own_text(config, weights, tuned)
    assert kl < 0.12 and result["kls"][0]["kl"] == pytest.approx(kl, rel=0.35)
    report = (first / "report.txt").read_text()
    assert f"{result['loss']:.4f} after" in report and report.count("Before:") == 3
    assert (first / "report.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_second_run_protects_the_first_task_the_base_and_more_text(home, first, tmp_path, capsys):
    _, config, weights = home
    (tmp_path / "more.txt").write_text("p o p i " * 40)
    second, out = write_task(tmp_path / "second.jsonl", SECOND), tmp_path / "second"
    capsys.readouterr()
    assert finetune(first, second, out, "--keep", tmp_path / "more.txt", "--max-kl", 0.05) == 0
    assert "once for this model" not in capsys.readouterr().err
    before, after, result = with_adapter(weights, first), with_adapter(weights, out), result_of(out)
    assert result["loss"] == pytest.approx(loss(config, after, completions(SECOND)), abs=1e-4)
    assert result["loss"] < loss(config, before, completions(SECOND)) - 0.5
    assert loss(config, after, completions(FIRST)) < loss(config, before, completions(FIRST)) + 0.2
    assert kl_on_own_text(config, weights, after) < 0.25
    assert [x["text"] for x in result["kls"]][1:3] == ["first.jsonl", "more.txt"]
    ids = [WORDS.index(word) for word in "popi" * 4]
    assert special.rel_entr(*(np.exp(log_p(config, w, ids)) for w in (before, after))).sum(1).mean() < 0.06


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_adapter(home, tmp_path, capsys):
    model, data, out, flags = (
        home[0] / "base",
        home[0] / "first.jsonl",
        tmp_path / "killed",
        ["--steps", "150"],
    )
    assert finetune(model, data, tmp_path / "whole", *flags) == 0
    command = [
        sys.executable,
        "-m",
        "natgrad.cli",
        "finetune",
        model,
        "--data",
        data,
        "--out",
        out,
        *FLAGS,
        *flags,
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (out / "checkpoint.safetensors").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (out / "adapter_model.safetensors").exists()
    assert finetune(out, data, tmp_path / "next") == 1 and "not finished" in capsys.readouterr().err
    assert finetune(model, data, out, *flags) == 0 and "Resuming after step" in capsys.readouterr().err
    resumed, whole = (load_file(x / "adapter_model.safetensors") for x in (out, tmp_path / "whole"))
    for name, values in whole.items():
        np.testing.assert_allclose(resumed[name], values, atol=1e-5)
    assert not (out / "checkpoint.safetensors").exists()


@pytest.mark.slow
def test_a_chat_model_learns_only_the_replies_in_its_template(home, tmp_path):
    config, weights = write_model(tmp_path / "chat", "qwen2", template=TEMPLATE)
    turns = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)
    ]
    lines = [{"messages": turns}, {"prompt": "e", "completion": "f g"}, {"text": "h i j"}]
    data, out = write_lines(tmp_path / "chat.jsonl", lines), tmp_path / "out"
    assert finetune(tmp_path / "chat", data, out, "--layers", "v_proj", "mlp.up_proj", "--steps", 5) == 0
    texts = [
        "<user> a <end> <bot> B <END> <user> c <end> <bot> D <END>",
        "<user> e <end> <bot> F G <END>",
        "h I J <END>",
    ]
    assert result_of(out)["loss_before"] == pytest.approx(loss(config, weights, texts), abs=1e-4)
    assert result_of(out)["loss"] == pytest.approx(loss(config, with_adapter(weights, out), texts), abs=1e-4)
    assert len(load_file(out / "adapter_model.safetensors")) == 2 * 2 * 2


@pytest.mark.slow
def test_a_finished_folder_is_never_changed(home, first, tmp_path, capsys):
    def files():
        return {path.name: path.read_bytes() for path in first.iterdir()}

    before, model, data = files(), home[0] / "base", home[0] / "first.jsonl"
    capsys.readouterr()
    assert finetune(model, data, first) == 0 and "finished already" in capsys.readouterr().err
    assert finetune(model, data, first, "--steps", 41) == 1 and "with --steps 40" in capsys.readouterr().err
    other = write_task(tmp_path / "first.jsonl", [*FIRST[:-1], ("a", "b")])
    assert finetune(model, other, first) == 1 and "other text" in capsys.readouterr().err
    assert finetune(first, data, first) == 1 and "model to start from" in capsys.readouterr().err
    with filelock.FileLock(first / ".lock"):
        assert finetune(model, data, first) == 1 and "Another run" in capsys.readouterr().err
    assert files() == before


@pytest.mark.parametrize(
    ("line", "flags", "cause"),
    [
        ({"text": "a " * 17}, [], "data.jsonl, line 2: it has 17 tokens, but the model's context is 16"),
        ({"prompt": "a"}, [], 'data.jsonl, line 2: the field "completion" is missing'),
        (
            {"messages": [{"role": x, "content": "a"} for x in ("user", "assistant")]},
            [],
            "line 2: the model has no chat",
        ),
        ({"text": "a"}, ["--length", 17], "at most 16 tokens"),
        ({"text": "a"}, ["--layers", "q_proj"], "layers are attn.c_attn"),
        ({"text": "a"}, ["--max-kl", 0], "--max-kl must be"),
        ({"text": "a"}, ["--keep", "absent.txt"], "absent.txt"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_folder(home, line, flags, cause, tmp_path, capsys):
    data = write_lines(tmp_path / "data.jsonl", [{"text": "a b"}, line])
    assert finetune(home[0] / "base", data, tmp_path / "out", *flags) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message and not (tmp_path / "out").exists()


def test_a_folder_with_other_files_is_refused(home, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert finetune(home[0] / "base", home[0] / "first.jsonl", tmp_path) == 1
    assert "in use: it holds notes.txt" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.slow
def test_version_1_of_each_file_opens(home, tmp_path, monkeypatch, capsys):
    """A run of rank 1 that was stopped after its last step, and the same run when finished."""
    folder, config, weights = home
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    shutil.copytree(folder / "base", tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    flags = ["--rank", 1, "--layers", "attn.c_proj"]
    assert finetune("base", folder / "first.jsonl", "stopped", *flags) == 0
    assert "Resuming after step 40" in capsys.readouterr().err
    assert result_of(tmp_path / "stopped")["loss"] == pytest.approx(
        result_of(STORED / "finished")["loss"], abs=0.02
    )
    assert finetune("finished", write_task(tmp_path / "second.jsonl", SECOND), "next", *flags) == 0
    expected = loss(config, with_adapter(weights, STORED / "finished"), completions(SECOND))
    assert result_of(tmp_path / "next")["loss_before"] == pytest.approx(expected, abs=1e-4)
    (factors,) = FisherSketch.load(STORED / "fisher.safetensors").factors.values()
    np.testing.assert_allclose((factors[0].root ** 2).sum(2), factors[0].diagonal, rtol=1e-3)
