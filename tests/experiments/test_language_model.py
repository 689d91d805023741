"""The language-model experiment, on a tiny random GPT-2 and on a problem with a closed form."""

import json
import math
from dataclasses import replace

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file
from scipy.special import softmax

from experiments.continual import gpt2, language_model
from experiments.continual.language_model_search import Search, bracket
from experiments.continual.language_model_training import FineTuner, Settings, split

pytestmark = pytest.mark.float32

LETTERS, WIDTH, HEADS = "abcdefĠ", 8, 2  # byte-level tokenizers write a space as Ġ
TINY = Settings(steps=12, rows=4, length=6, fisher_rows=16, validation_rows=16, test_rows=16)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A GPT-2 of two blocks with a byte-level BPE tokenizer, and two texts."""
    folder, rng = tmp_path_factory.mktemp("gpt2"), np.random.default_rng(0)
    vocabulary = {token: i for i, token in enumerate([*LETTERS, "ab"])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["a b"]},
    }
    config = {"model_type": "gpt2", "n_layer": 2, "n_head": HEADS, "layer_norm_epsilon": 1e-5}
    for name, content in {"tokenizer": tokenizer, "config": config}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    block = {"ln_1": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1)}
    block |= {"ln_2": (1,), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    layers = {f"h.{i}.{name}": sides for i in range(2) for name, sides in block.items()} | {"ln_f": (1,)}
    shapes = {"wte.weight": (len(vocabulary), WIDTH), "wpe.weight": (8, WIDTH), "h.0.attn.bias": (1, 1, 8, 8)}
    for name, sides in layers.items():
        shapes |= {f"{name}.weight": [WIDTH * n for n in sides], f"{name}.bias": WIDTH * sides[-1]}
    weights = {
        f"transformer.{k}": rng.normal(0, 0.5, shape).astype(np.float32) for k, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    for name, words in {"old": ["fed", "def", "dab"], "new": ["cab", "ace", "cc"]}.items():
        (folder / f"{name}.txt").write_text(" ".join(rng.choice(words, 500)))
    return folder


def reference_logits(folder, ids):
    """GPT-2 on one row, in NumPy and by the checkpoint's own names."""
    w = {k.removeprefix("transformer."): v for k, v in load_file(folder / "model.safetensors").items()}

    def norm(x, name):
        standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return standard * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x, future = w["wte.weight"][ids] + w["wpe.weight"][: len(ids)], np.triu(np.full((len(ids),) * 2, -1e9), 1)
    for h in ("h.0", "h.1"):
        qkv = np.hsplit(dense(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn"), 3)
        heads = zip(*(np.hsplit(part, HEADS) for part in qkv), strict=True)
        mixed = [softmax(q @ k.T / math.sqrt(WIDTH / HEADS) + future, 1) @ v for q, k, v in heads]
        x = x + dense(np.hstack(mixed), f"{h}.attn.c_proj")
        z = dense(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        x = x + dense(
            z / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))), f"{h}.mlp.c_proj"
        )
    return norm(x, "ln_f") @ w["wte.weight"].T


@pytest.mark.parametrize(("blocks", "mlps"), [(1, False), (2, True), (None, True)])
def test_logits_are_gpt2s_wherever_the_model_is_cut(folder, blocks, mlps):
    ids = gpt2.tokenize(folder, "cab fed")
    assert ids.tolist() == [2, 7, 6, 5, 4, 3]
    net, weights = gpt2.load(folder)
    params, frozen = net.split(weights, blocks, mlps)
    assert ("mlp_c_fc" in params["h_1"]) == mlps
    logits = jax.jit(net.top)(params, net.bottom(frozen, ids[None]), frozen)
    np.testing.assert_allclose(logits[0], reference_logits(folder, ids), atol=1e-4)


def test_the_rounded_output_layer_keeps_the_gradient(folder):
    net, weights = gpt2.load(folder)
    params, x = {"ln_f": weights["ln_f"]}, weights["wpe"][None]
    gradient = jax.jit(
        jax.grad(lambda x, frozen: jax.nn.log_softmax(net.top(params, x, frozen))[..., 0].sum())
    )
    exact, rounded = gradient(x, weights), gradient(x, gpt2.with_rounded_output(weights))
    assert 0 < np.linalg.norm(rounded - exact) < 0.01 * np.linalg.norm(exact)


def test_training_validation_and_test_text_are_apart():
    parts = split("new", np.arange(1400), 100, TINY)
    assert parts["train"].max() < parts["validation"].min() <= parts["validation"].max() < parts["test"].min()
    with pytest.raises(ValueError, match="new text has 700 tokens, which give 10 validation rows of the 16"):
        split("new", np.arange(700), 10, TINY)


def closed_form(run):
    """Forgetting is gain² times a cost, which is least at a rate of 0.1 on validation and 0.01 on test."""
    decades = math.log10(run.rate)
    gain = math.exp(-((decades + 2) ** 2) / 40) / (1 + run.strength)
    costs = {"validation": 1 + (decades + 1) ** 2, "test": 1 + (decades + 2) ** 2}
    return run._asdict() | {part: {"gain": gain, "forgetting": c * gain**2} for part, c in costs.items()}


@pytest.mark.parametrize(("rate", "strength"), [(1e-4, 1e-4), (1.0, 100.0)])
def test_the_search_chooses_on_validation_and_inside_its_grid(rate, strength):
    tuned = Search(closed_form, rate, share=0.8, halvings=6).penalty("kfac", strength)
    assert tuned["rate"] == 0.1
    assert tuned["rates"][0]["rate"] < 0.1 < tuned["rates"][-1]["rate"]
    assert tuned["validation"]["forgetting"] == pytest.approx(0.8**2, abs=1e-3)
    assert tuned["test"]["forgetting"] == pytest.approx(2 * 0.8**2, abs=1e-3)


def test_a_bracket_lies_past_the_curves_peak_or_is_none():
    def curve(position):
        return {"test": {"gain": 1 - (position - 3) ** 2 / 10}}

    assert bracket(curve, 0.5, "test", 0) == bracket(curve, 0.5, "test", 9) == 5
    assert bracket(curve, 1.1, "test", 0) is None


@pytest.mark.slow
def test_the_script_runs_in_parts_and_resumes(folder, tmp_path, capsys, monkeypatch):
    def run(settings=TINY, **options):
        texts, tuning = (
            (folder / "new.txt", folder / "old.txt"),
            language_model.Tuning(rate=0.1, diagonal=1.0),
        )
        language_model.main(*texts, str(folder), tmp_path, settings=settings, tuning=tuning, **options)
        return json.loads((tmp_path / "language_model.json").read_text())

    first = run(minutes=0)["runs"]
    assert len(first) == 1
    assert "Run the same command again" in capsys.readouterr().out

    record = run()
    assert record["runs"][0] == first[0]
    assert list(record["tuned"]) == ["plain", "l2", "diagonal", "kfac"]
    for tuned in record["tuned"].values():
        assert tuned["test"]["gain"] == pytest.approx(record["target_gain"]["test"], abs=2e-4)
    forgetting = {(r["method"], r["rate"]): r["test"]["forgetting"] for r in record["runs"]}
    assert forgetting["replay", record["peak_rate"]] < forgetting["plain", record["peak_rate"]] - 0.3
    assert f"{record['tuned']['kfac']['test']['forgetting']:.3f} ±" in capsys.readouterr().out
    with Image.open(tmp_path / "language_model.png") as image:
        assert image.size == (1280, 760)

    monkeypatch.delattr(FineTuner, "measure")  # nothing is left to train
    assert run() == record
    with pytest.raises(ValueError, match="differs in its settings"):
        run(replace(TINY, seed=1))
