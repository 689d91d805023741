import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy import special, stats

from natgrad import Batch
from natgrad.pretrained import language_model
from tests.tiny_backbones import write_json
from tests.tiny_language_models import CONTEXT, TEMPLATE, VARIANTS, WORDS, logits, with_adapter, write_model

pytestmark = pytest.mark.float32

IDS = np.random.default_rng(0).integers(len(WORDS), size=(2, CONTEXT), dtype=np.int32)
KEY = jax.random.key(0)


def outputs(lm, inputs):
    return jax.jit(lm.model.outputs)(lm.params, Batch(inputs))


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_follow_the_definition(variant, tmp_path):
    config, weights = write_model(tmp_path, **VARIANTS[variant])
    (tmp_path / "tokenizer.json").unlink()  # which the logits do not need
    expected = [logits(config, weights, row) for row in IDS]
    np.testing.assert_allclose(outputs(language_model(tmp_path), IDS), expected, atol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_texts_in_one_row_do_not_see_each_other(family, tmp_path):
    config, weights = write_model(tmp_path, family)
    positions = np.r_[0:5, 0:11][None].astype(np.int32)
    expected = np.vstack([logits(config, weights, text) for text in np.split(IDS[0], [5])])
    np.testing.assert_allclose(
        outputs(language_model(tmp_path), (IDS[:1], positions))[0], expected, atol=1e-4
    )


@pytest.mark.parametrize("variant", ["gpt2", "qwen3 with yarn"])
def test_the_cache_gives_the_likeliest_tokens(variant, tmp_path):
    config, weights = write_model(tmp_path, **VARIANTS[variant])
    lm, expected = language_model(tmp_path), []
    prompts = [IDS[0, :2], IDS[1, :5]]
    for prompt in prompts:
        ids = list(prompt)
        while len(ids) < len(prompt) + 8 and (word := logits(config, weights, ids)[-1].argmax()):
            ids.append(word)
        expected.append(" ".join(WORDS[i] for i in ids[len(prompt) :] if i > 2))
    assert lm.complete(prompts, 8) == expected and any(expected)


def test_samples_have_the_models_distribution(tmp_path):
    config, weights = write_model(tmp_path)
    inputs, targets, counts, _ = language_model(tmp_path).sample(KEY, count=601, length=3)
    assert inputs.shape == counts.shape == (601, 3) and (counts == 1).all()
    np.testing.assert_array_equal(inputs[:, 1:], targets[:, :-1])
    assert (inputs[::2, 0] == 0).all() and len(set(inputs[1::2, 0])) > 10
    p = special.softmax([logits(config, weights, row) for row in inputs], -1).reshape(-1, len(WORDS))
    assert stats.chisquare(np.bincount(targets.ravel(), minlength=len(WORDS)), p.sum(0)).pvalue > 0.001
    surprise = -np.log(p[np.arange(len(p)), targets.ravel()])
    assert surprise.mean() == pytest.approx(stats.entropy(p, axis=1).mean(), abs=3 * stats.sem(surprise))


@pytest.mark.slow
def test_a_chat_model_also_samples_dialogues(tmp_path):
    write_model(tmp_path, template=TEMPLATE)
    ids = language_model(tmp_path).sample(KEY, count=8, length=CONTEXT).inputs
    for row in ids[1::2].tolist():
        assert row[0] == WORDS.index("<user>") and row[row.index(0) + 1] == WORDS.index("<bot>")
    assert (ids[::4, 0] == 0).all()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "gemma"}, "'gemma'.*gpt2, llama"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type.*'longrope'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"family": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"family": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_attention_heads": 2}, "heads that config.json gives"),
        ({"num_hidden_layers": 3}, "lack layers.2"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(settings, cause, tmp_path):
    write_model(tmp_path, **settings)
    with pytest.raises(ValueError, match=cause):
        language_model(tmp_path)


def test_a_row_beyond_the_context_is_refused(tmp_path):
    write_model(tmp_path, "gpt2")
    lm = language_model(tmp_path)
    with pytest.raises(ValueError, match=r"17 tokens.*at most 16"):
        lm.model.outputs(lm.params, Batch(np.zeros((1, 17), int)))
    with pytest.raises(ValueError, match=r"128 tokens.*at most 16"):
        lm.sample(KEY)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(family, tmp_path):
    write_model(tmp_path, family, vocab_size=10**10, tie_word_embeddings=True)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"needs about 1\.3 TB.*smaller model"):
        language_model(tmp_path)


def write_adapter(folder, base, **settings):
    """One of rank 2 on the second block's values, as peft writes it."""
    name, rng = "base_model.model.model.layers.1.self_attn.v_proj.lora_{}.weight", np.random.default_rng(1)
    config = {
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 6,
        "target_modules": ["v_proj"],
        "fan_in_fan_out": False,
    }
    write_json(folder, "adapter_config.json", config | {"base_model_name_or_path": str(base)} | settings)
    tensors = {name.format("A"): rng.normal(size=(2, 16)), name.format("B"): rng.normal(size=(8, 2))}
    save_file({k: x.astype(np.float32) / 4 for k, x in tensors.items()}, folder / "adapter_model.safetensors")


def test_an_adapter_is_merged_into_its_base(tmp_path):
    config, weights = write_model(tmp_path / "base")
    write_adapter(tmp_path / "tuned", tmp_path / "base")
    expected = [logits(config, with_adapter(weights, tmp_path / "tuned"), row) for row in IDS]
    np.testing.assert_allclose(outputs(language_model(tmp_path / "tuned"), IDS), expected, atol=1e-4)
    assert np.abs(expected[0] - logits(config, weights, IDS[0])).max() > 0.1
    (tmp_path / "tuned" / "chat_template.jinja").write_text(
        "{{ messages[0].content }}, {{ strftime_now('%Y') }}"
    )
    assert language_model(tmp_path / "tuned").tokenizer.chat([{"content": "a"}]) == "a, 2025"


@pytest.mark.parametrize(
    "setting", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"alpha_pattern": {"v": 1}}]
)
def test_another_kind_of_adapter_is_refused_by_name(setting, tmp_path):
    write_model(tmp_path / "base")
    write_adapter(tmp_path / "tuned", tmp_path / "base", **setting)
    with pytest.raises(ValueError, match=next(iter(setting))):
        language_model(tmp_path / "tuned")
