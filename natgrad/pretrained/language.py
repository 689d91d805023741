"""A pretrained language model: a `Model`, its parameters, its tokenizer, and text that it writes."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from natgrad.checks import require_count
from natgrad.likelihoods import Categorical
from natgrad.memory import require_memory
from natgrad.model import Batch, Model
from natgrad.pretrained import peft
from natgrad.pretrained.chat import ChatTokenizer, marker
from natgrad.pretrained.decoder import FREE, Decoder, generate
from natgrad.pretrained.gpt2 import gpt2_size, read_gpt2
from natgrad.pretrained.hub import ModelFiles
from natgrad.pretrained.llama import llama_size, read_llama

# For each `model_type`, what counts its parameters and what reads them.
_FAMILIES = {"gpt2": (gpt2_size, read_gpt2)} | dict.fromkeys(
    ("llama", "qwen2", "qwen3"), (llama_size, read_llama)
)
_LOADING = 8  # bytes a parameter: two copies in float32
_CACHED_TOKENS, _CACHE_BYTES = (
    2**14 + 2**7,
    2**30,
)  # the most that are sampled at once, and their keys and values
_QUESTION = "QUESTION_GOES_HERE"


@dataclasses.dataclass(frozen=True, eq=False)
class LanguageModel:
    """A model that predicts each next token.

    Attributes:
        decoder: `decoder(params, ids [B, T])` gives the logits [B, T, words].
        params: Nested dictionaries of float32 arrays. Under "blocks", each layer has the name that it has in
            the checkpoint, and a first axis that counts the blocks.
        files: Where the settings and the tokenizer are.
        base: If the model was read from an adapter, the model beneath that.
        adapter: That adapter, which is merged into `params`.
        adapter_files: Where the adapter is.
    """

    decoder: Decoder
    params: Any = dataclasses.field(repr=False)
    files: ModelFiles = dataclasses.field(repr=False)
    base: "LanguageModel | None" = None
    adapter: peft.BlockAdapter = dataclasses.field(default_factory=dict, repr=False)
    adapter_files: ModelFiles | None = dataclasses.field(default=None, repr=False)

    @property
    def model(self) -> Model:
        """Takes `Batch(ids [B, T], next_ids [B, T], weights [B, T])`."""
        return Model(self.decoder, Categorical())

    @functools.cached_property
    def tokenizer(self) -> ChatTokenizer:
        """It has `encode(text)`, `decode(ids)` and `chat(messages)`."""
        with _naming(self.files.name):
            return ChatTokenizer(self.files, len(self.params["words"]), self.adapter_files)

    def sample(self, key: jax.Array, count: int = 256, length: int = 128) -> Batch:
        """`count` rows of `length` tokens that the model writes itself, with the next tokens as targets.

        They start as the texts that the model will read do. Half begin with the token that opens a document.
        The others begin with a token drawn from those, unless the tokenizer opens every text itself. For a
        chat model, every second row is a dialogue, whose question the model writes too.
        """
        require_count("count", count)
        require_count("length", length)
        self.decoder.require_fit(length)
        opening = self._opening_of_dialogue()
        is_dialogue = (np.arange(count) % 2 == 1) & (0 < len(opening) <= length // 2)
        ids, weights = np.zeros((count, length + 1), np.int32), np.ones((count, length), np.float32)
        text_key, dialogue_key = jax.random.split(key)
        ids[~is_dialogue] = self._texts(text_key, int(np.sum(~is_dialogue)), length)
        if is_dialogue.any():
            ids[is_dialogue] = self._dialogues(dialogue_key, opening, int(is_dialogue.sum()), length)
            weights[is_dialogue, : len(opening) - 1] = 0  # the template wrote those
        return Batch(ids[:, :-1], ids[:, 1:], weights)

    def complete(self, prompts: Sequence[np.ndarray], length: int = 64, *, params: Any = None) -> list[str]:
        """The likeliest text after each prompt's ids, token by token, for at most `length` tokens.

        `params` takes the place of the model's own, as tuned parameters do.
        """
        longest = max(map(len, prompts))
        self.decoder.require_fit(longest)
        total = min(longest + length, self.decoder.context + 1)
        rows = self._continued(prompts, total, jax.random.key(0), params=params, greedy=True)
        return [
            self.tokenizer.until_end(row[len(x) :][:length]) for row, x in zip(rows, prompts, strict=True)
        ]

    def _texts(self, key: jax.Array, count: int, length: int) -> np.ndarray:
        first, pick, second = jax.random.split(key, 3)
        opener = self.tokenizer.encode("")[:1] if self.files.has("tokenizer.json") else ()
        if len(opener):
            return self._continued([opener] * count, length + 1, first)
        start = marker(self.files, len(self.params["words"]), "bos_token_id", "eos_token_id") or 0
        half = -(-count // 2)
        documents = self._continued([[start]] * half, length + 1, first)
        tokens = np.asarray(jax.random.choice(pick, documents[:, 1:].ravel(), (half, 1)))
        middles = self._continued(tokens, length + 1, second)
        return np.stack([documents, middles], 1).reshape(-1, length + 1)[:count]

    def _opening_of_dialogue(self) -> np.ndarray:
        """The ids that come before a user's first message. There are none without a chat template."""
        if not (self.files.has("tokenizer.json") and self.tokenizer.template):
            return np.zeros(0, np.int32)
        text = self.tokenizer.chat([{"role": "user", "content": _QUESTION}])
        return self.tokenizer.encode(text.partition(_QUESTION)[0], markers=False)

    def _dialogues(self, key: jax.Array, opening: np.ndarray, count: int, length: int) -> np.ndarray:
        """The model writes a question, in at most a third of the room, and then its own reply."""
        (asking, replying), tokenizer = jax.random.split(key), self.tokenizer
        asked = self._continued([opening] * count, len(opening) + (length - len(opening)) // 3 + 1, asking)
        questions = ([{"role": "user", "content": tokenizer.until_end(row[len(opening) :])}] for row in asked)
        prompts = [tokenizer.encode(tokenizer.chat(x, reply=True), markers=False) for x in questions]
        return self._continued([x[: length + 1] for x in prompts], length + 1, replying)

    def _continued(
        self, prompts: Any, length: int, key: jax.Array, *, params: Any = None, greedy: bool = False
    ) -> np.ndarray:
        """Each prompt and what the model writes after it, `[prompts, length]`."""
        depth = len(jax.tree.leaves(self.params["blocks"])[0])
        tokens = min(
            _CACHED_TOKENS, _CACHE_BYTES // (2 * 4 * depth * math.prod(self.decoder.key_shape(self.params)))
        )
        chunks = -(-len(prompts) // max(tokens // length, 1))
        size = -(-len(prompts) // chunks)
        given = np.zeros((chunks * size, length), np.int32)
        for row, prompt in zip(given, prompts, strict=False):
            row[: len(prompt)], row[len(prompt) :] = prompt, FREE
        params = self.params if params is None else params
        rows = [
            generate(self.decoder, params, chunk, jax.random.fold_in(key, i), greedy=greedy)
            for i, chunk in enumerate(np.split(given, chunks))
        ]
        return np.concatenate(rows)[: len(prompts)]


def language_model(name: str | os.PathLike[str]) -> LanguageModel:
    """Load a language model of the GPT-2 or Llama family, which includes SmolLM2, Qwen2 and Qwen3.

    Args:
        name: A folder in Hugging Face's format, or the name of a model on huggingface.co. Either may be a
            peft adapter, such as `natgrad finetune` writes. It is merged into the model that it names.
    """
    with _naming(name):
        files = ModelFiles(name)
        if not files.has(peft.CONFIG):
            return _whole_model(files)
        address = peft.adapter_settings(files)["base_model_name_or_path"]
    with _naming(f"{address}, the base of {name}"):
        base = _whole_model(ModelFiles(address))
    with _naming(name):
        adapter = peft.read_adapter(files, base.decoder, base.params)
    return LanguageModel(base.decoder, peft.merged(base.params, adapter), base.files, base, adapter, files)


def _whole_model(files: ModelFiles) -> LanguageModel:
    if (family := files.config.get("model_type")) not in _FAMILIES:
        raise ValueError(
            f"its model_type is {family!r}. Choose a model of one of these types: {', '.join(_FAMILIES)}"
        )
    size, read = _FAMILIES[family]
    require_memory("loading it", _LOADING * size(files.config), "Choose a smaller model")
    decoder, params = read(files)
    return LanguageModel(decoder, jax.device_put(params), files)


@contextlib.contextmanager
def _naming(name: Any) -> Iterator[None]:
    """Say which model an error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Language model {name}: {error}.") from None
