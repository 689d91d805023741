import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from scipy import special

from natgrad.pretrained import features, frozen, load_backbone, text, vision
from tests.tiny_backbones import HEADS, WIDTH, WORDS, block_names, write_backbone, write_json

TEXTS = ["a cat", "a dog sat " * 5, "", "ran zebra", "cat " * 8]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("pooch.os_cache", lambda project: tmp_path / "cache")
    return tmp_path / "cache"


def layer(w, name, x):
    if "norm" not in name.lower():
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]
    x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    return x * w[f"{name}.weight"] + w[f"{name}.bias"]


def attention(w, names, x, bias=0):
    q, k, v = (np.array(np.split(layer(w, name, x), HEADS, axis=1)) for name in names[:3])
    p = special.softmax(q @ k.mT / np.sqrt(WIDTH / HEADS) + bias, axis=2)
    return layer(w, names[3], np.hstack(p @ v))


def mlp(w, names, x):
    h = layer(w, names[5], x)
    return layer(w, names[6], h * special.ndtr(h))


def bucket(query, key):
    starts = [0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91]
    return 16 * (key > query) + np.searchsorted(starts, abs(key - query), "right") - 1


def tokens_of(w, family, sentence):
    """The last layer's tokens [T, width] of one text, with no padding."""
    ids = [1, *(WORDS.index(word) if word in WORDS else 0 for word in sentence.split()), 2]
    at, names, bias = np.arange(len(ids)), block_names(family), 0
    x = w["embeddings.word_embeddings.weight"][ids].astype(float)
    x += w["embeddings.position_embeddings.weight"][at + 2 * (family in ("roberta", "mpnet"))]
    x += w["embeddings.token_type_embeddings.weight"][0] * (family in ("bert", "roberta"))
    if family == "mpnet":
        bias = w["encoder.relative_attention_bias.weight"].T[:, bucket(at[:, None], at)]
    x = layer(w, "embeddings.LayerNorm", x)
    x = layer(w, names[4], x + attention(w, names, x, bias))
    return layer(w, names[7], x + mlp(w, names, x))


def as_sentence_transformer(folder, pooling, *later):
    kinds = {"Transformer": "", "Pooling": "1_Pooling"} | {kind: f"2_{kind}" for kind in later}
    write_json(folder, "modules.json", [{"type": f"models.{k}", "path": path} for k, path in kinds.items()])
    write_json(folder, "1_Pooling/config.json", pooling)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "mpnet"])
def test_a_padded_batch_gives_the_mean_token_of_each_text_alone(tmp_path, family):
    weights = write_backbone(tmp_path, family, prefix=f"{family}.")
    backbone = load_backbone(tmp_path)
    expected = [tokens_of(weights, family, sentence).mean(0) for sentence in TEXTS]
    found = jax.jit(backbone.apply)(backbone.params, backbone.prepare(TEXTS))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_training_gets_the_gradient_of_the_definition(tmp_path):
    weights, name = write_backbone(tmp_path), "embeddings.word_embeddings.weight"
    backbone, direction = load_backbone(tmp_path), np.random.default_rng(0).normal(size=weights[name].shape)
    ids = backbone.prepare(TEXTS)
    grads = jax.jit(jax.grad(lambda params: backbone.apply(params, ids)[:, 0].sum()))(backbone.params)
    moved = [weights | {name: weights[name] + step * direction} for step in (1e-5, -1e-5)]
    above, below = (sum(tokens_of(w, "bert", sentence)[:, 0].mean() for sentence in TEXTS) for w in moved)
    assert np.vdot(grads["words"], direction) == pytest.approx((above - below) / 2e-5, rel=1e-3)


def test_far_tokens_share_buckets():
    at = np.arange(200)
    np.testing.assert_array_equal(text._distance_buckets(200), bucket(at[:, None], at))


@pytest.mark.parametrize("pooling", [{"pooling_mode_cls_token": True}, {"pooling_mode": "cls"}])
def test_a_sentence_transformer_keeps_its_pooling_and_its_limit(tmp_path, pooling):
    weights = write_backbone(tmp_path)
    as_sentence_transformer(tmp_path, pooling, "Normalize")
    write_json(tmp_path, "sentence_bert_config.json", {"max_seq_length": 4, "do_lower_case": True})
    with pytest.warns(UserWarning, match="1 text.* limit of 4 tokens"):
        found = features(load_backbone(tmp_path), ["A dog sat"])
    expected = tokens_of(weights, "bert", "a dog")[0]
    np.testing.assert_allclose(found[0], expected / np.linalg.norm(expected), atol=1e-5)
    assert load_backbone(tmp_path, max_tokens=3).prepare(["dog sat", ""]).tolist() == [[1, 5, 2], [1, 2, -1]]


def test_old_names_and_half_precision_are_read(tmp_path):
    weights = {name: value.astype(jax.numpy.bfloat16) for name, value in write_backbone(tmp_path).items()}
    old = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
        for k, v in weights.items()
    }
    save_file(old, tmp_path / "model.safetensors")
    expected = weights["embeddings.LayerNorm.weight"].astype(np.float32)
    np.testing.assert_array_equal(load_backbone(tmp_path).params["norm"]["scale"], expected, strict=True)


@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_an_image_gives_its_class_token(tmp_path, family):
    w, names = write_backbone(tmp_path, family), block_names(family)
    images = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)
    for image, found in zip(images, features(load_backbone(tmp_path), images), strict=True):
        x = ((image / 255 - [0.5, 0.4, 0.3]) / [0.2, 0.3, 0.4]).reshape(2, 4, 2, 4, 3)
        x = np.einsum("rhcwk,dkhw->rcd", x, w["embeddings.patch_embeddings.projection.weight"]).reshape(4, -1)
        x = np.r_[w["embeddings.cls_token"][0], x + w["embeddings.patch_embeddings.projection.bias"]]
        x += w["embeddings.position_embeddings"][0]
        x += attention(w, names, layer(w, names[4], x)) * w.get("encoder.layer.0.layer_scale1.lambda1", 1)
        x += mlp(w, names, layer(w, names[7], x)) * w.get("encoder.layer.0.layer_scale2.lambda1", 1)
        np.testing.assert_allclose(found, layer(w, "layernorm", x)[0], atol=1e-4)


def test_a_grey_image_is_resized_and_cropped_as_pillow_does(tmp_path):
    write_backbone(tmp_path, "vit")
    options = {"size": {"shortest_edge": 11}, "resample": 3, "do_normalize": False, "do_center_crop": True}
    write_json(tmp_path, "preprocessor_config.json", options | {"crop_size": {"height": 8, "width": 8}})
    image = np.random.default_rng(0).integers(256, size=(5, 7), dtype=np.uint8)
    expected = np.asarray(Image.fromarray(image).resize((15, 11), Image.BICUBIC).convert("RGB"))[1:9, 3:11]
    found = jax.jit(load_backbone(tmp_path).apply.preprocessor)(image[None] / np.float32(255))
    np.testing.assert_allclose(255 * found[0], expected, atol=1e-3)


def test_positions_are_resized_by_pytorchs_bicubic_kernel():
    np.testing.assert_allclose(vision._bicubic(8, 4)[1], np.r_[0, -3, 19, 19, -3, 0, 0, 0] / 32)
    np.testing.assert_allclose(vision._bicubic(8, 4)[0], np.r_[16, 19, -3, 0, 0, 0, 0, 0] / 32)


def test_features_keep_their_order_and_are_computed_once(tmp_path, cache, monkeypatch, capsys):
    monkeypatch.setattr(frozen, "_SHARD", 3)
    monkeypatch.setattr(frozen, "_CPU_TOKENS", 24)
    monkeypatch.setattr(frozen, "_ACCELERATOR_TOKENS", 24)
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


def test_other_weights_or_inputs_have_another_cache(tmp_path):
    paths = set()
    for seed, last in [(0, 1), (0, 1), (1, 1), (0, 2)]:
        write_backbone(tmp_path, seed=seed)
        paths.add(frozen._cache_path(load_backbone(tmp_path), [(np.array([[1, last]]), 1)]))
    assert len(paths) == 3


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: write_backbone(path, model_type="gpt2"), "model_type is 'gpt2'.*bert.*vit"),
        (lambda path: write_backbone(path, hidden_act="silu"), "activation is 'silu'"),
        (lambda path: write_backbone(path, position_embedding_type="relative_key"), "only 'absolute'"),
        (lambda path: write_backbone(path, num_hidden_layers=2), "weights lack encoder.layer.1"),
        (lambda path: write_json(path, "config.json", {"model_type": "bert"}), "lack 'num_attention_heads'"),
        (lambda path: as_sentence_transformer(path, {"pooling_mode_max_tokens": True}), "max_tokens"),
        (lambda path: as_sentence_transformer(path, {}, "Dense"), "module Dense"),
        (lambda path: (path / "model.safetensors").write_bytes(b"version"), "model.safetensors is damaged"),
        (lambda path: (path / "model.safetensors").unlink(), "no model.safetensors"),
        (lambda path: (path / "tokenizer.json").write_text("{"), "tokenizer.json cannot be read"),
        (lambda path: (path / "config.json").write_text("{"), "config.json is not JSON"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(tmp_path, damage, message):
    write_backbone(tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match=message):
        load_backbone(tmp_path)


def test_examples_and_options_must_suit_the_model(tmp_path):
    write_backbone(tmp_path / "text")
    write_backbone(tmp_path / "images", "vit")
    with pytest.raises(ValueError, match=r"reads text.*--text-column"):
        load_backbone(tmp_path / "text").prepare(np.ones((2, 3)))
    with pytest.raises(ValueError, match="from 3 to 22, not 23"):
        load_backbone(tmp_path / "text", max_tokens=23)
    for examples in (TEXTS, np.ones((2, 3, 8, 8))):
        with pytest.raises(ValueError, match="reads images"):
            load_backbone(tmp_path / "images").prepare(examples)
    with pytest.raises(ValueError, match="Do not normalise"):
        features(load_backbone(tmp_path / "images"), -np.ones((1, 8, 8)))


def test_a_name_is_fetched_from_the_hub_and_a_failure_is_named(tmp_path, monkeypatch):
    def download(name, allow_patterns):
        if name != "lab/tiny":
            raise OSError("404 Not Found\nmore")
        return str(tmp_path)

    write_backbone(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert load_backbone("lab/tiny").checksum == load_backbone(tmp_path).checksum
    with pytest.raises(OSError, match=r"lab/other is no folder.*\(404 Not Found\)"):
        load_backbone("lab/other")
    with pytest.raises(FileNotFoundError, match="no such folder"):
        load_backbone("./absent")
