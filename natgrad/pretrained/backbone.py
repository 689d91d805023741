"""A pretrained encoder as parameters and a function."""

import dataclasses
import functools
import hashlib
import os
from typing import Any

import jax
import numpy as np

from natgrad.pretrained import bert, vit
from natgrad.pretrained.hub import ModelFiles
from natgrad.pretrained.sentences import read_sentence_settings
from natgrad.pretrained.tokenizer import Tokenizer

# The reader of each `model_type`.
_TEXT_MODELS = {
    "bert": bert.read_bert,
    "distilbert": bert.read_distilbert,
    "roberta": bert.read_roberta,
    "xlm-roberta": bert.read_roberta,
    "mpnet": bert.read_mpnet,
}
_IMAGE_MODELS = {"vit": vit.read_vit, "dinov2": vit.read_dinov2}


@dataclasses.dataclass(frozen=True, eq=False)
class Backbone:
    """A pretrained encoder: `apply(params, prepare(examples))` gives features [n, width].

    Attributes:
        name: The hub name or folder that it came from.
        params: Nested dictionaries of float32 arrays. Dense layers have a `kernel` [in, out] and a `bias`.
        apply: A pure function with no dropout, of token ids or of images with values in [0, 1].
        width: The number of features.
        tokenizer: What turns texts into token ids, or None in an image model.
    """

    name: str
    params: Any = dataclasses.field(repr=False)
    apply: bert.TextEncoder | vit.ImageEncoder
    width: int
    tokenizer: Tokenizer | None = dataclasses.field(default=None, repr=False)

    def prepare(self, examples: Any) -> np.ndarray:
        """Texts [n] as token ids [n, longest] padded with −1, or images [n, H, W(, C)] as they are."""
        x = np.asarray(examples, object if self.tokenizer and isinstance(examples, list) else None)
        is_text = x.ndim == 1 and all(isinstance(example, str) for example in x)
        found = "text" if is_text else f"an array of shape {x.shape[1:]}"
        if isinstance(self.apply, vit.ImageEncoder):
            channels = len(self.apply.preprocessor.mean)
            if x.ndim < 3 or x.shape[3:] not in ((), (1,), (channels,)):
                raise ValueError(
                    f"{self.name} reads images [H, W] or [H, W, {channels}], but an example is {found}. "
                    "Choose another backbone, or put the channels last."
                )
            return x
        if not (is_text and self.tokenizer):
            raise ValueError(
                f"{self.name} reads text, but an example is {found}. Give strings (see --text-column)."
            )
        return self.tokenizer(x)

    @functools.cached_property
    def checksum(self) -> str:
        """A SHA-256 of the weights, the encoder's settings and the tokenizer. Runs store it."""
        tokenizer = self.tokenizer and self.tokenizer.description
        digest = hashlib.sha256(f"({_described(self.apply)}, {tokenizer!r})".encode())
        for leaf in jax.tree.leaves(self.params):
            digest.update(np.ascontiguousarray(leaf).data)
        return digest.hexdigest()


def load_backbone(name: str | os.PathLike[str], *, max_tokens: int | None = None) -> Backbone:
    """Load a BERT-style text encoder or a vision transformer, without its head.

    Args:
        name: A folder in Hugging Face's format, or the name of a model on huggingface.co.
        max_tokens: Cut each text to this many tokens. Default: the model's own limit.
    """
    try:
        files = ModelFiles(name)
        if (model_type := files.config.get("model_type")) in _TEXT_MODELS:
            return _text_backbone(files, max_tokens)
        if model_type in _IMAGE_MODELS:
            return _image_backbone(files, max_tokens)
        known = ", ".join([*_TEXT_MODELS, *_IMAGE_MODELS])
        raise ValueError(f"its model_type is {model_type!r}. Choose a model of one of these types: {known}")
    except ValueError as error:
        raise ValueError(f"Backbone {name}: {error}.") from None


def _text_backbone(files: ModelFiles, max_tokens: int | None) -> Backbone:
    sentences = read_sentence_settings(files)
    layers, params = _TEXT_MODELS[files.config["model_type"]](files)
    tokenizer = Tokenizer(
        files,
        words=len(params["words"]),
        positions=len(params["positions"]),
        max_tokens=max_tokens,
        prompt=sentences.prompt,
        lower=sentences.lower,
        overrides=sentences.tokenizer,
    )
    encoder = bert.TextEncoder(layers, sentences.pooling, sentences.unit_length, sentences.truncate_dim)
    width = len(params["norm"]["scale"][: sentences.truncate_dim])
    return Backbone(files.name, params, encoder, width, tokenizer)


def _image_backbone(files: ModelFiles, max_tokens: int | None) -> Backbone:
    if max_tokens is not None:
        raise ValueError("it reads images, so leave out max_tokens (--max-tokens)")
    if files.has("modules.json"):
        raise ValueError("its modules.json is not supported for images. Without it, the class token is read")
    encoder, params = _IMAGE_MODELS[files.config["model_type"]](files)
    return Backbone(files.name, params, encoder, len(params["norm"]["scale"]))


def _described(settings: Any) -> str:
    """`repr` without the fields that have their defaults, so that a new one leaves stored checksums valid."""
    if not dataclasses.is_dataclass(settings):
        return repr(settings)
    values = ((field, getattr(settings, field.name)) for field in dataclasses.fields(settings))
    fields = (f"{field.name}={_described(value)}" for field, value in values if value != field.default)
    return f"{type(settings).__name__}({', '.join(fields)})"
