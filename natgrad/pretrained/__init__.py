"""Pretrained models, read from Hugging Face's files into plain JAX functions.

`hub` reads the files. Each family of encoders (`bert`, `vit`) names its checkpoint's tensors and wires the
block in `transformer`. Each family of language models (`gpt2`, `llama`) fills in a `decoder`. `tokenizer`,
`chat`, `sentences` and `images` follow the files that say how inputs are prepared and outputs pooled, and
`peft` reads and writes adapters. A setting that changes outputs is followed, or refused by name.

Importing this package loads no extra: `huggingface_hub`, `tokenizers` and `jinja2` are imported where they
are called.
"""

from natgrad.pretrained.backbone import Backbone, load_backbone
from natgrad.pretrained.language import LanguageModel, language_model

__all__ = ["Backbone", "LanguageModel", "language_model", "load_backbone"]
