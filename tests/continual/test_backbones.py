import jax
import numpy as np
import pytest

from natgrad.continual.networks import pretrained
from natgrad.continual.networks.pretrained import features, load_backbone
from tests.tiny_backbones import TEXTS, WIDTH, tokens_of, write_backbone, write_json


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    return tmp_path / "cache"


def test_features_keep_their_order_and_are_computed_once(tmp_path, cache, monkeypatch, capsys):
    monkeypatch.setattr(pretrained, "_SHARD", 3)
    monkeypatch.setattr(pretrained, "_CPU_TOKENS", 24)
    monkeypatch.setattr(pretrained, "_ACCELERATOR_TOKENS", 24)
    weights = write_backbone(tmp_path)
    expected = [tokens_of(weights, "bert", sentence).mean(0) for sentence in TEXTS]
    np.testing.assert_allclose(features(load_backbone(tmp_path), TEXTS), expected, atol=1e-5)
    assert "3 of 5 examples" in capsys.readouterr().err

    files = sorted(cache.rglob("*.npy"), key=lambda path: path.stat().st_size)
    files[0].write_bytes(b"")
    np.save(files[1], np.full((3, WIDTH), 7, np.float32))
    with pytest.warns(UserWarning, match="computed again"):
        found = features(load_backbone(tmp_path), TEXTS)
    np.testing.assert_allclose(found[2:4], expected[2:4], atol=1e-5)
    assert (found[[0, 1, 4]] == 7).all()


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
