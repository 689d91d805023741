import jax
import numpy as np
import pytest

from natgrad.pretrained import load_backbone
from tests.tiny_backbones import (
    TEXTS,
    TOKENIZER,
    WORDS,
    as_sentence_transformer,
    tokens_of,
    write_backbone,
    write_json,
)

MODEL, ENCODER = "config_sentence_transformers.json", "sentence_bert_config.json"
SETTINGS = "tokenizer_config.json"


def encoded(folder, texts):
    backbone = load_backbone(folder)
    return jax.jit(backbone.apply)(backbone.params, backbone.prepare(texts))


def write_files(folder, files):
    for name, content in files.items():
        write_json(folder, name, content)


def words_read(folder, text, **options):
    (ids,) = load_backbone(folder, **options).prepare([text])
    return " ".join(WORDS[token] for token in ids[1:-1])


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "mpnet"])
def test_a_padded_batch_gives_the_mean_token_of_each_text_alone(tmp_path, family):
    weights = write_backbone(tmp_path, family, prefix=f"{family}.")
    expected = [tokens_of(weights, family, sentence).mean(0) for sentence in TEXTS]
    np.testing.assert_allclose(encoded(tmp_path, TEXTS), expected, atol=1e-5)


def test_far_tokens_share_mpnets_buckets(tmp_path):
    weights, text = write_backbone(tmp_path, "mpnet", positions=150), "a dog sat ran " * 35
    np.testing.assert_allclose(
        encoded(tmp_path, [text])[0], tokens_of(weights, "mpnet", text).mean(0), atol=1e-5
    )


def test_training_gets_the_gradient_of_the_definition(tmp_path):
    weights, name = write_backbone(tmp_path), "embeddings.word_embeddings.weight"
    backbone, direction = load_backbone(tmp_path), np.random.default_rng(0).normal(size=weights[name].shape)
    ids = backbone.prepare(TEXTS)
    grads = jax.jit(jax.grad(lambda params: backbone.apply(params, ids)[:, 0].sum()))(backbone.params)
    moved = [weights | {name: weights[name] + step * direction} for step in (1e-5, -1e-5)]
    above, below = (sum(tokens_of(w, "bert", sentence)[:, 0].mean() for sentence in TEXTS) for w in moved)
    assert np.vdot(grads["words"], direction) == pytest.approx((above - below) / 2e-5, rel=1e-3)


@pytest.mark.parametrize("pooling", [{"pooling_mode_cls_token": True}, {"pooling_mode": "cls"}])
def test_features_are_pooled_then_normalised_then_truncated(tmp_path, pooling):
    first = tokens_of(write_backbone(tmp_path), "bert", "a dog")[0]
    as_sentence_transformer(tmp_path, pooling, "Normalize")
    write_json(tmp_path, MODEL, {"truncate_dim": 3})
    assert load_backbone(tmp_path).width == 3
    np.testing.assert_allclose(encoded(tmp_path, ["a dog"])[0], first[:3] / np.linalg.norm(first), atol=1e-5)


def saved_truncation(direction):
    cut = {"max_length": 3, "strategy": "LongestFirst", "stride": 0, "direction": direction}
    return TOKENIZER | {"truncation": cut}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({SETTINGS: {"model_max_length": 4}}, "a cat"),
        ({SETTINGS: {"model_max_length": 4}, ENCODER: {"max_seq_length": 5}}, "a cat dog"),
        ({SETTINGS: {"model_max_length": 4}, ENCODER: {"max_seq_length": None}}, "a cat"),
        ({ENCODER: {"max_seq_length": 5, "tokenizer_args": {"model_max_length": 3}}}, "a"),
        ({"sentence_roberta_config.json": {"max_seq_length": 4}}, "a cat"),
        ({SETTINGS: {"model_max_length": 4, "truncation_side": "left"}}, "sat ran"),
        ({SETTINGS: {"model_max_length": 4}, "tokenizer.json": saved_truncation("Left")}, "sat ran"),
    ],
)
def test_a_text_is_cut_where_the_models_files_say(tmp_path, files, expected):
    write_backbone(tmp_path)
    write_files(tmp_path, files)
    with pytest.warns(UserWarning, match="1 text.* reach the limit"):
        assert words_read(tmp_path, "a cat dog sat ran") == expected


def test_a_limit_never_passes_the_positions_and_max_tokens_replaces_it(tmp_path):
    write_backbone(tmp_path, "roberta")
    write_files(tmp_path, {SETTINGS: {"model_max_length": 1e30}, "tokenizer.json": saved_truncation("Right")})
    with pytest.warns(UserWarning, match="limit of 20 tokens"):
        assert words_read(tmp_path, "a " * 30).split() == ["a"] * 18
    write_json(tmp_path, SETTINGS, {"model_max_length": 3})
    assert load_backbone(tmp_path, max_tokens=4).prepare(["dog sat a", ""]).tolist() == [
        [1, 5, 6, 2],
        [1, 2, -1, -1],
    ]
    with pytest.raises(ValueError, match="from 3 to 20, not 21"):
        load_backbone(tmp_path, max_tokens=21)


_NORMALIZER = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
CASED = {
    "tokenizer.json": TOKENIZER | {"normalizer": _NORMALIZER | {"strip_accents": None, "lowercase": False}}
}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, "[UNK] [UNK]"),
        ({ENCODER: {"do_lower_case": True}}, "cat [UNK]"),
        ({SETTINGS: {"do_lower_case": True}}, "cat dog"),
        ({SETTINGS: {"strip_accents": True}}, "[UNK] dog"),
        ({SETTINGS: {"do_lower_case": True, "tokenizer_class": "PreTrainedTokenizerFast"}}, "[UNK] [UNK]"),
        ({MODEL: {"prompts": {"query": "a "}, "default_prompt_name": "query"}}, "a [UNK] [UNK]"),
        ({MODEL: {"prompts": {"query": "a "}, "default_prompt_name": None}}, "[UNK] [UNK]"),
    ],
)
def test_a_text_is_prepared_as_the_models_files_say(tmp_path, files, expected):
    write_backbone(tmp_path)
    write_files(tmp_path, CASED | files)
    assert words_read(tmp_path, "Cat dóg") == expected


def test_a_prefix_space_and_the_splitting_of_special_tokens_are_followed(tmp_path):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    letters = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])  # one for each byte
    vocabulary = {token: i for i, token in enumerate([*WORDS[:3], *letters])}
    definition = TOKENIZER | {
        "added_tokens": [{"id": 2, "content": "[SEP]", "special": True} | flags],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    write_backbone(tmp_path, words=len(vocabulary))
    for settings, tokens in [
        ({}, ["a", "[SEP]"]),
        ({"add_prefix_space": True}, ["Ġ", "a", "[SEP]"]),
        ({"split_special_tokens": True}, list("a[SEP]")),
    ]:
        write_files(tmp_path, {"tokenizer.json": definition, SETTINGS: settings})
        (ids,) = load_backbone(tmp_path).prepare(["a[SEP]"])
        assert ids[1:-1].tolist() == [vocabulary[token] for token in tokens]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"1_Pooling/config.json": {"pooling_mode_max_tokens": True}}, "max_tokens"),
        ({"1_Pooling/config.json": {"pooling_mode": ["cls", "mean"]}}, "pooling_mode"),
        (
            {
                "1_Pooling/config.json": {"include_prompt": False},
                MODEL: {"prompts": {"q": "a "}, "default_prompt_name": "q"},
            },
            "include_prompt",
        ),
        ({"2_Normalize/config.json": {"module_input_name": "token_embeddings"}}, "module_input_name"),
        ({"modules.json": [{"type": "models.Dense", "path": "2_Dense"}]}, "module Dense"),
        ({"modules.json": [{"type": "models.Transformer", "path": "0_Transformer"}]}, "0_Transformer"),
        ({ENCODER: {"config_args": {"num_hidden_layers": 0}}}, "config_args"),
        ({ENCODER: {"processing_kwargs": {"text": {"max_length": 4}}}}, "processing_kwargs"),
        ({ENCODER: {"transformer_task": "fill-mask"}}, "transformer_task"),
        ({SETTINGS: {"added_tokens_decoder": {"8": {"content": "<new>"}}}}, "added_tokens_decoder"),
        ({"tokenizer.json": {}}, "tokenizer.json cannot be read"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(tmp_path, files, message):
    write_backbone(tmp_path)
    as_sentence_transformer(tmp_path, {}, "Normalize")
    write_files(tmp_path, files)
    with pytest.raises(ValueError, match=message):
        load_backbone(tmp_path)


def test_a_text_model_takes_only_texts(tmp_path):
    write_backbone(tmp_path)
    with pytest.raises(ValueError, match=r"reads text.*--text-column"):
        load_backbone(tmp_path).prepare(np.ones((2, 3)))
