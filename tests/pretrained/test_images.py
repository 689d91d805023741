import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from natgrad.pretrained import load_backbone
from tests.tiny_backbones import TEXTS, WIDTH, attention, block_names, layer, mlp, write_backbone, write_json

IMAGE = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
CLIP = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
PROCESSOR = "preprocessor_config.json"


def class_token(w, family, pixels):
    """The features of one image [8, 8, 3], as its processor left it."""
    names, x = block_names(family), pixels.reshape(2, 4, 2, 4, 3)
    x = np.einsum("rhcwk,dkhw->rcd", x, w["embeddings.patch_embeddings.projection.weight"]).reshape(4, -1)
    x = np.r_[w["embeddings.cls_token"][0], x + w["embeddings.patch_embeddings.projection.bias"]]
    x += w["embeddings.position_embeddings"][0]
    x += attention(w, names, layer(w, names[4], x)) * w.get("encoder.layer.0.layer_scale1.lambda1", 1)
    x += mlp(w, names, layer(w, names[7], x)) * w.get("encoder.layer.0.layer_scale2.lambda1", 1)
    return layer(w, "layernorm", x)[0]


def encoded(folder, image):
    backbone = load_backbone(folder)
    return jax.jit(backbone.apply)(backbone.params, backbone.prepare(np.float32(image[None] / 255)))[0]


def resized(image, width, height, method):
    return np.asarray(Image.fromarray(image).resize((width, height), method).convert("RGB")) / 255


SQUARE, WIDE = resized(IMAGE, 8, 8, Image.BILINEAR), resized(IMAGE, 15, 11, Image.BICUBIC)[1:9, 3:11]


@pytest.mark.parametrize(
    ("family", "options", "pixels"),
    [
        ("vit", {"size": 8}, 2 * SQUARE - 1),
        (
            "vit",
            {"size": [8, 8], "image_mean": [0.5, 0.4, 0.3], "image_std": None},
            2 * SQUARE - [1, 0.8, 0.6],
        ),
        (
            "vit",
            {"size": {"height": 8, "width": 8}, "rescale_factor": 0.01, "do_normalize": False},
            2.55 * SQUARE,
        ),
        (
            "vit",
            {"feature_extractor_type": "DeiTFeatureExtractor", "size": 10, "crop_size": 8},
            2 * resized(IMAGE, 10, 10, Image.BICUBIC)[1:9, 1:9] - 1,
        ),
        (
            "vit",
            {"image_processor_type": "CLIPImageProcessor", "size": 11, "crop_size": 8},
            (WIDE - CLIP[0]) / CLIP[1],
        ),
        ("dinov2", {"size": {"shortest_edge": 11}, "crop_size": 8}, (WIDE - CLIP[0]) / CLIP[1]),
    ],
)
def test_a_processor_has_transformers_defaults_where_its_file_is_silent(tmp_path, family, options, pixels):
    weights = write_backbone(tmp_path, family, prefix=f"{family}.")
    write_json(tmp_path, PROCESSOR, options)
    np.testing.assert_allclose(encoded(tmp_path, IMAGE), class_token(weights, family, pixels), atol=1e-4)


def test_a_nested_processor_comes_first_and_a_grey_image_fills_all_channels(tmp_path):
    weights, grey = write_backbone(tmp_path, "vit"), IMAGE[..., 0]
    write_json(tmp_path, "processor_config.json", {"image_processor": {"size": 8, "do_normalize": False}})
    expected = class_token(weights, "vit", resized(grey, 8, 8, Image.BILINEAR))
    np.testing.assert_allclose(encoded(tmp_path, grey), expected, atol=1e-4)


@pytest.mark.parametrize("options", [{"do_resize": False}, {"size": {"shortest_edge": 8}}])
def test_an_image_is_not_resized_or_cropped_unless_its_processor_does(tmp_path, options):
    weights = write_backbone(tmp_path, "vit", image_size=8)
    write_json(tmp_path, PROCESSOR, options)
    expected = class_token(weights, "vit", 2 * SQUARE - 1)
    np.testing.assert_allclose(encoded(tmp_path, 255 * SQUARE), expected, atol=1e-4)
    with pytest.raises(ValueError, match="do_resize and do_center_crop"):
        encoded(tmp_path, IMAGE)


def test_positions_are_resized_by_pytorchs_bicubic_kernel(tmp_path):
    grid = np.random.default_rng(0).normal(size=(4, 4, WIDTH))
    positions = np.float32(np.r_[np.ones((1, WIDTH)), grid.reshape(16, WIDTH)])
    weights = write_backbone(tmp_path, "dinov2") | {"embeddings.position_embeddings": positions[None]}
    save_file(weights, tmp_path / "model.safetensors")
    halving = np.array([[16, 19, -3, 0], [0, -3, 19, 16]]) / 32
    expected = np.einsum("ri,cj,ijd->rcd", halving, halving, grid).reshape(4, WIDTH)
    np.testing.assert_allclose(load_backbone(tmp_path).params["positions"][1:], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_processor_type": "ConvNextImageProcessor"}, "ConvNextImageProcessor"),
        ({"size": {"shortest_edge": 8, "longest_edge": 9}}, "longest_edge"),
        ({"resample": 1}, "resample"),
        ({"do_pad": True}, "do_pad"),
        ({"do_center_crop": True, "crop_size": 12}, "crop_size"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(tmp_path, options, message):
    write_backbone(tmp_path, "vit")
    write_json(tmp_path, PROCESSOR, {"size": 8, "do_normalize": False} | options)
    with pytest.raises(ValueError, match=message):
        load_backbone(tmp_path)


def test_an_image_model_takes_only_images_with_their_channels_last(tmp_path):
    write_backbone(tmp_path, "vit")
    for examples in (TEXTS, np.ones((2, 3, 8, 8))):
        with pytest.raises(ValueError, match="reads images"):
            load_backbone(tmp_path).prepare(examples)
