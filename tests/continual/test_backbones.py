import jax
import numpy as np
import pytest

from natgrad.continual.networks.pretrained import features, load_backbone
from tests.tiny_backbones import TEXTS, WIDTH, tokens_of, write_backbone, write_json


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.mark.slow
def test_features_keep_their_order_and_are_computed_once(tmp_path, cache, capsys):
    weights, texts = write_backbone(tmp_path), TEXTS + TEXTS[1:2] * 2045  # two more than fill a file
    expected = np.array([tokens_of(weights, "bert", sentence).mean(0) for sentence in TEXTS])
    expected = expected[[TEXTS.index(text) for text in texts]]
    np.testing.assert_allclose(features(load_backbone(tmp_path), texts), expected, atol=1e-5)
    assert "2,048 of 2,050 examples" in capsys.readouterr().err

    short, long = sorted(cache.rglob("*.npy"), key=lambda path: path.stat().st_size)
    short.write_bytes(b"")
    np.save(long, np.full((2048, WIDTH), 7, np.float32))
    with pytest.warns(UserWarning, match="computed again"):
        found = features(load_backbone(tmp_path), texts)
    np.testing.assert_allclose(found[2:4], expected[2:4], atol=1e-5)
    assert (np.delete(found, [2, 3], 0) == 7).all()


def test_cached_features_do_not_outlive_their_weights_inputs_or_settings(tmp_path):
    for seed, text, prompt in [(0, "a", ""), (1, "a", ""), (1, "cat", ""), (1, "cat", "dog ")]:
        weights = write_backbone(tmp_path, seed=seed)
        prompts = {"prompts": {"query": prompt}, "default_prompt_name": "query"}
        write_json(tmp_path, "config_sentence_transformers.json", prompts)
        expected = tokens_of(weights, "bert", prompt + text).mean(0)
        np.testing.assert_allclose(features(load_backbone(tmp_path), [text])[0], expected, atol=1e-5)


def test_cached_features_do_not_outlive_the_code_that_computed_them(tmp_path, monkeypatch):
    write_backbone(tmp_path)
    backbone = load_backbone(tmp_path)
    before, call = features(backbone, ["a cat"]), type(backbone.apply).__call__
    monkeypatch.setattr(type(backbone.apply), "__call__", lambda *args: -call(*args))
    jax.clear_caches()
    np.testing.assert_allclose(features(load_backbone(tmp_path), ["a cat"]), -before, atol=1e-6)


def test_images_are_bytes_or_fractions(tmp_path):
    write_backbone(tmp_path, "vit")
    backbone, images = load_backbone(tmp_path), np.random.default_rng(0).integers(256, size=(3, 8, 8))
    expected = jax.jit(backbone.apply)(backbone.params, np.float32(images / 255))
    for given in (np.uint8(images), images / 255):
        np.testing.assert_allclose(features(backbone, given), expected, atol=1e-5)
    with pytest.raises(ValueError, match="Do not normalise"):
        features(backbone, images / 128 - 1)
