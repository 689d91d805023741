"""Pretrained text and image encoders, read from Hugging Face's format into plain JAX functions."""

from natgrad.pretrained.backbone import Backbone, load_backbone
from natgrad.pretrained.frozen import features

__all__ = ["Backbone", "features", "load_backbone"]
