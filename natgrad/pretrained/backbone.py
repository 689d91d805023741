"""A pretrained model as parameters and a function."""

import dataclasses
import hashlib
import os
from typing import Any

import jax
import numpy as np

from natgrad.pretrained import text, vision
from natgrad.pretrained.model_files import ModelFiles


@dataclasses.dataclass(frozen=True, eq=False)
class Backbone:
    """A pretrained encoder: `apply(params, prepare(examples))` gives features [n, width].

    Attributes:
        name: The hub name or folder that it came from.
        params: Nested dictionaries of float32 arrays. Dense layers have a `kernel` [in, out] and a `bias`.
        apply: A pure function with no dropout, of token ids or of images with values in [0, 1].
        width: The number of features.
        checksum: A SHA-256 of all that the features depend on: weights, architecture and tokenizer.
        tokenizer: What turns texts into token ids, or None in an image model.
    """

    name: str
    params: Any = dataclasses.field(repr=False)
    apply: text.TextEncoder | vision.ImageEncoder
    width: int
    checksum: str
    tokenizer: text.Tokenizer | None = dataclasses.field(repr=False)

    def prepare(self, examples: Any) -> np.ndarray:
        """Texts [n] as token ids [n, longest] padded with −1, or images [n, H, W(, C)] as they are."""
        x = np.asarray(examples, object if self.tokenizer and isinstance(examples, list) else None)
        is_text = x.ndim == 1 and all(isinstance(example, str) for example in x)
        found = "text" if is_text else f"an array of shape {x.shape[1:]}"
        if isinstance(self.apply, vision.ImageEncoder):
            channels = len(self.apply.preprocessor.mean)
            if x.ndim < 3 or x.shape[3:] not in ((), (1,), (channels,)):
                raise ValueError(
                    f"{self.name} reads images [H, W] or [H, W, {channels}], but an example is {found}. "
                    "Choose another --backbone, or put the channels last."
                )
            return x
        if not (is_text and self.tokenizer):
            raise ValueError(f"{self.name} reads text, but an example is {found}. See --text-column.")
        return self.tokenizer(x)


def load_backbone(name: str | os.PathLike[str], *, max_tokens: int | None = None) -> Backbone:
    """Load a BERT-style text encoder or a vision transformer, without its head.

    Args:
        name: A folder in Hugging Face's format, or the name of a model on huggingface.co.
        max_tokens: Cut each text to this many tokens. Default: the model's own limit.
    """
    try:
        return _load(ModelFiles(name), max_tokens)
    except KeyError as error:
        raise ValueError(f"Backbone {name}: its settings lack {error}. Get the model again.") from error
    except ValueError as error:
        raise ValueError(f"Backbone {name}: {error}.") from None


def _load(files: ModelFiles, max_tokens: int | None) -> Backbone:
    apply: text.TextEncoder | vision.ImageEncoder
    family, tokenizer = files.config.get("model_type"), None
    if family in text.FAMILIES:
        apply, params = text.load_text(files)
        tokenizer = text.Tokenizer(files, params, max_tokens)
    elif family not in vision.FAMILIES:
        families = ", ".join([*text.FAMILIES, *vision.FAMILIES])
        raise ValueError(f"its model_type is {family!r}. Choose a model of one of these types: {families}")
    elif max_tokens is not None:
        raise ValueError("it reads images, so leave out --max-tokens")
    else:
        apply, params = vision.load_vision(files)
    digest = hashlib.sha256(repr((apply, tokenizer and (tokenizer.description, tokenizer.lower))).encode())
    for leaf in jax.tree.leaves(params):
        digest.update(np.ascontiguousarray(leaf).data)
    return Backbone(files.name, params, apply, len(params["norm"]["scale"]), digest.hexdigest(), tokenizer)
