from natgrad.continual.checkpoints import resumed  # noqa: F401
