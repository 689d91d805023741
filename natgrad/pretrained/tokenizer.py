"""Texts -> token ids, as a model's tokenizer.json and tokenizer_config.json say."""

import json
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from natgrad.pretrained.hub import ModelFiles

PADDING = -1  # no token's id, so the ids alone say where a text ends
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")  # they take tokenizer.json as it is
_BERT_NORMALIZER = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


class Tokenizer:
    """Texts [n] -> token ids int32 [n, longest], padded on the right with −1.

    Args:
        files: The model's.
        words, positions: How many of each the model has embeddings for.
        max_tokens: Where texts are cut. Default: at `model_max_length`, or at `positions` if that is less.
        prompt: What is put before each text.
        lower: Whether texts are put in lower case first.
        overrides: Settings that take the place of those in tokenizer_config.json.

    Attributes:
        description: All that the ids depend on.
    """

    def __init__(
        self,
        files: ModelFiles,
        *,
        words: int,
        positions: int,
        max_tokens: int | None,
        prompt: str,
        lower: bool,
        overrides: Mapping[str, Any],
    ) -> None:
        settings = files.settings("tokenizer_config.json", optional=True) | dict(overrides)
        uncut = read_tokenizer(files, settings, words)[0]

        own_limit = int(min(settings.get("model_max_length") or positions, positions))
        self._limit, self._warns = own_limit if max_tokens is None else max_tokens, max_tokens is None
        if not (markers := len(uncut.encode("").ids)) < self._limit <= positions:
            raise ValueError(f"its token limit must be from {markers + 1} to {positions}, not {self._limit}")
        self._tokenizer, definition = read_tokenizer(files, settings, words, self._limit)
        self._prompt, self._lower = prompt, lower
        splits_special = bool(settings.get("split_special_tokens"))
        self._options = {"encode_special_tokens": splits_special}
        if hasattr(self._tokenizer, "encode_special_tokens"):  # before version 1, it is no argument
            self._tokenizer.encode_special_tokens = self._options.pop("encode_special_tokens")
        self.description = (definition.to_str(), lower, *filter(None, (prompt, splits_special)))

    def __call__(self, texts: Iterable[str]) -> np.ndarray:
        prompted = [self._prompt + str(text) for text in texts]
        encoded = self._tokenizer.encode_batch(
            [text.lower() for text in prompted] if self._lower else prompted, **self._options
        )
        lengths = np.array([len(text) for text in encoded], int)
        if self._warns and (cut := np.sum(lengths == self._limit)):
            warnings.warn(
                f"{cut} text(s) reach the limit of {self._limit} tokens, and are cut.", stacklevel=3
            )
        ids = np.full((len(encoded), lengths.max(initial=1)), PADDING, np.int32)
        for row, text in zip(ids, encoded, strict=True):
            row[: len(text)] = text.ids
        return ids


def read_tokenizer(
    files: ModelFiles, settings: Mapping[str, Any], words: int, limit: int | None = None
) -> tuple[Any, Any]:
    """What encodes, with no padding and no cut but at `limit`, and the definition that it is made from.

    They are one object before version 1 of `tokenizers`, which transformers still requires.
    """
    import tokenizers

    content = files.json("tokenizer.json")
    try:
        side = settings.get("truncation_side") or (content.get("truncation") or {}).get("direction", "right")
        cut = {"direction": side.title(), "max_length": limit, "strategy": "LongestFirst", "stride": 0}
        content = _with_settings(content, settings) | {"padding": None, "truncation": limit and cut}
        definition = tokenizers.Tokenizer.from_str(json.dumps(content))
        tokenizer = definition.compile() if hasattr(definition, "compile") else definition
    except Exception as error:  # which is the class of its errors before version 1
        raise ValueError(f"tokenizer.json cannot be read ({error}). Get it again") from None
    _check_vocabulary(tokenizer, settings, words)
    return tokenizer, definition


def _with_settings(definition: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The content of tokenizer.json, with the `settings` that Transformers puts before its own."""
    if settings.get("tokenizer_class") in _GENERIC_CLASSES:
        return definition
    normalizer, splitter = (definition.get(part) or {} for part in ("normalizer", "pre_tokenizer"))
    if normalizer.get("type") == "BertNormalizer":
        normalizer.update({own: settings[name] for name, own in _BERT_NORMALIZER.items() if name in settings})
    if (prefix_space := settings.get("add_prefix_space")) is not None:
        for step in splitter.get("pretokenizers", [splitter]):
            if step.get("type") == "ByteLevel":
                step["add_prefix_space"] = prefix_space
            elif step.get("type") == "Metaspace":
                step.pop("add_prefix_space", None)
                step["prepend_scheme"] = "always" if prefix_space else "never"
    return definition


def _check_vocabulary(tokenizer: Any, settings: Mapping[str, Any], words: int) -> None:
    if (tokens := tokenizer.get_vocab_size()) > words:
        raise ValueError(f"its tokenizer has {tokens} tokens, and its weights {words}. Get the model again")
    for token in settings.get("added_tokens_decoder", {}).values():
        if tokenizer.token_to_id(token["content"]) is None:
            raise ValueError(
                f"added_tokens_decoder in tokenizer_config.json has {token['content']!r}, which "
                "tokenizer.json lacks. Save the tokenizer again"
            )
