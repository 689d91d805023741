"""What sentence-transformers saves beside a text encoder: how texts are prepared and tokens pooled."""

from typing import Any, NamedTuple

from natgrad.pretrained.hub import Config, ModelFiles

_MODULES = ["Transformer", "Pooling", "Normalize"]
_POOLING = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}
_FILE_NAMES = ("bert", "roberta", "distilbert", "xlm-roberta")  # early versions named the file by family
_POOLED = "sentence_embedding"
_LAST_LAYER = {"method": "forward", "method_output_name": "last_hidden_state"}


class SentenceSettings(NamedTuple):
    """The steps around the encoder. A model that sentence-transformers did not save has only a mean.

    Attributes:
        prompt: What is put before each text.
        lower: Whether texts are put in lower case.
        tokenizer: Settings that take the place of those in tokenizer_config.json.
        pooling: "mean" of the tokens, or "cls" for the first.
        unit_length: Whether the pooled vector is normalised.
        truncate_dim: How many of its entries are then kept, or None for all.
    """

    prompt: str
    lower: bool
    tokenizer: dict[str, Any]
    pooling: str
    unit_length: bool
    truncate_dim: int | None


def read_sentence_settings(files: ModelFiles) -> SentenceSettings:
    """The steps of sentence-transformers' `encode`, as the model's files set them."""
    model = files.settings("config_sentence_transformers.json", optional=True)
    model.require(model_type="SentenceTransformer")
    prompt = ""
    if name := model.get("default_prompt_name"):
        prompt = Config(model.file, model["prompts"])[name] or ""

    modules = _modules(files)
    if prompt and "Pooling" in modules:
        modules["Pooling"].require(include_prompt=True)
    if "Normalize" in modules:
        modules["Normalize"].require(module_input_name=_POOLED, module_output_name=_POOLED)

    encoder = _encoder_settings(files)
    tokenizer = encoder.get("tokenizer_args") or encoder.get("processor_kwargs") or {}
    if limit := encoder.get("max_seq_length"):
        tokenizer = {"model_max_length": limit} | tokenizer
    return SentenceSettings(
        prompt=prompt,
        lower=encoder.get("do_lower_case", False),
        tokenizer=tokenizer,
        pooling=_pooling_mode(modules.get("Pooling", {})),
        unit_length="Normalize" in modules,
        truncate_dim=model.get("truncate_dim"),
    )


def _modules(files: ModelFiles) -> dict[str, Config]:
    """The settings of the modules that follow the encoder, by their kinds."""
    found = {}
    for place, module in enumerate(files.json("modules.json") if files.has("modules.json") else []):
        entry = Config("modules.json", module)
        kind = entry["type"].rpartition(".")[2]
        if [kind] != _MODULES[place : place + 1]:
            raise ValueError(
                f"modules.json asks for a module {kind} in place {place + 1}, and only "
                f"{', '.join(_MODULES)} are supported, in that order. Choose another model"
            )
        if kind == "Transformer":
            entry.require(path="")
        else:
            found[kind] = files.settings(f"{entry['path']}/config.json", optional=kind == "Normalize")
    return found


def _encoder_settings(files: ModelFiles) -> Config:
    names = [f"sentence_{family}_config.json" for family in _FILE_NAMES]
    settings = files.settings(next(filter(files.has, names), names[0]), optional=True)
    settings.require(
        transformer_task="feature-extraction",
        modality_config={"text": _LAST_LAYER},
        module_output_name="token_embeddings",
        tokenizer_name_or_path=None,
        processing_kwargs=None,
        model_args=None,
        model_kwargs=None,
        config_args=None,
        config_kwargs=None,
    )
    return settings


def _pooling_mode(settings: dict[str, Any]) -> str:
    """Early versions save a flag for each mode, and later ones a name or a list of names."""
    flags = [name for name, on in settings.items() if name.startswith("pooling_mode_") and on]
    modes = settings.get("pooling_mode") or [flag.removeprefix("pooling_mode_") for flag in flags] or "mean"
    mode, *others = [modes] if isinstance(modes, str) else modes
    if others or mode not in _POOLING:
        raise ValueError(
            f"its pooling_mode is {modes}, and only mean and cls are supported. Choose another model"
        )
    return _POOLING[mode]
