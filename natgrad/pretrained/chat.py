"""A language model's tokenizer, with its chat template."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from natgrad.pretrained.hub import ModelFiles
from natgrad.pretrained.tokenizer import read_tokenizer

Message = Mapping[str, Any]  # with a "role" and a "content"

_TEMPLATE = "chat_template.jinja"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", _TEMPLATE)
_TODAY = datetime.date(2025, 1, 1)  # for a template that prints the date, so that a run can be repeated
_MARKS = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")  # they mark the replies, and print nothing


class ChatTokenizer:
    """Text to token ids and back. Nothing is padded or cut.

    Attributes:
        end: The token that ends a text or a reply, or None if the model names none.
        template: The chat template, or None if the model has none.
    """

    def __init__(self, files: ModelFiles, words: int, adapter: ModelFiles | None = None) -> None:
        """Each file that an `adapter` brings takes the place of the model's."""
        definition, config, special, template = (
            adapter if adapter and adapter.has(name) else files for name in TOKENIZER_FILES
        )
        settings = config.settings("tokenizer_config.json", optional=True)
        self._tokenizer = read_tokenizer(definition, settings, words)[0]
        named = special.settings("special_tokens_map.json", optional=True) | settings
        self._special = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in named.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        end = self._tokenizer.token_to_id(self._special.get("eos_token", ""))
        self.end = marker(files, words, "eos_token_id") if end is None else end
        self.template: Any = settings.get("chat_template")
        if template.has(_TEMPLATE):
            self.template = (template.folder / _TEMPLATE).read_text("utf-8")
        elif isinstance(self.template, list):
            self.template = {x["name"]: x["template"] for x in self.template}.get("default")

    @functools.cached_property
    def is_chat(self) -> bool:
        """Whether there is a template whose replies end in `end`. That of a base model may not."""
        turns = [{"role": role, "content": "Hello"} for role in ("user", "assistant")]
        return bool(self.template) and self.end in self.encode(self.chat(turns), markers=False)

    def encode(self, text: str, *, markers: bool = True) -> np.ndarray:
        """The ids of `text`. `markers` adds those that the tokenizer puts around a text, if it has any."""
        return np.array(self._tokenizer.encode(text, add_special_tokens=markers).ids, np.int32)

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """The text of `ids`, without special tokens."""
        return self._tokenizer.decode(np.asarray(ids).tolist())

    def until_end(self, ids: np.ndarray) -> str:
        """The text of `ids` before the first `end`."""
        return self.decode(ids[np.cumsum(ids == self.end) == 0])

    def chat(self, messages: Sequence[Message], *, reply: bool = False) -> str:
        """The dialogue as the chat template writes it, to be encoded without markers.

        With `reply`, it ends where the assistant is to go on.
        """
        import jinja2

        if not self.template:
            raise ValueError(
                'the model has no chat template. Choose a chat model, or give "prompt" and "completion"'
            )
        try:
            return self._compiled.render(
                messages=list(messages), add_generation_prompt=reply, **self._special
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(
                f"the model's chat template fails: {error}. Give it the roles that it takes"
            ) from None

    @functools.cached_property
    def _compiled(self) -> Any:
        """A template is a stranger's program, so it runs in Jinja's sandbox."""
        import jinja2.sandbox

        def refuse(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals.update(raise_exception=refuse, strftime_now=_TODAY.strftime)
        return environment.from_string(
            _MARKS.sub(lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], self.template)
        )


def marker(files: ModelFiles, words: int, *settings: str) -> int | None:
    """The first token that one of these `settings` of config.json names, and the vocabulary has."""
    named = (token for name in settings for token in np.ravel(files.config.get(name, [])))
    return next((int(token) for token in named if token is not None and 0 <= token < words), None)
