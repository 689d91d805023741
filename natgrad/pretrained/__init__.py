"""Pretrained models, read from Hugging Face's files into plain JAX functions.

`hub` reads the files, and `transformer` is the block that all models share. Each family (`bert`, `vit`) names
its checkpoint's tensors and wires the blocks. `tokenizer`, `sentences` and `images` follow the files that say
how inputs are prepared and outputs pooled. A setting that changes outputs is followed, or refused by name.

Importing this package loads no extra: `huggingface_hub` and `tokenizers` are imported where they are called.
"""

from natgrad.pretrained.backbone import Backbone, load_backbone

__all__ = ["Backbone", "load_backbone"]
