"""Text to fine-tune on: a plain text file, or JSON lines of texts, completions or dialogues."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

_JSON_SUFFIXES, _TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_FORMS = 'Give each line an object with "text", with "prompt" and "completion", or with "messages"'


class TextRecord(NamedTuple):
    """One line of a JSON-lines file, or a whole text file.

    Attributes:
        place: The file and the line, for messages.
        text: What is to be learnt, unless the record is a dialogue.
        prompt: What `text` is the completion of, if anything.
        messages: The dialogue.
        is_file: Whether `text` is a whole file, which may be cut into pieces of any length.
    """

    place: str
    text: str = ""
    prompt: str | None = None
    messages: tuple[dict[str, Any], ...] = ()
    is_file: bool = False


def read_texts(path: str | os.PathLike[str]) -> list[TextRecord]:
    """The records of a UTF-8 file. It is JSON lines if its suffix says so, or its first line is an object."""
    path = Path(path).expanduser()
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise ValueError(f"{path} is a table. Save it as JSON lines. {_FORMS}.")
    try:
        content = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in content:
        number = content.count("\n", 0, content.index("\0")) + 1
        raise ValueError(f"{path}, line {number}: a zero byte is no text. Save the file as UTF-8.")
    lines = [(number, line) for number, line in enumerate(content.split("\n"), 1) if line.strip()]
    if not lines:
        raise ValueError(f"{path} is empty. Give a file of text or of JSON lines.")
    if path.suffix.lower() not in _JSON_SUFFIXES and not re.match(r'\s*\{\s*"', content):
        return [TextRecord(str(path), content, is_file=True)]
    if content.lstrip().startswith("["):
        raise ValueError(f"{path}, line {lines[0][0]}: this is a JSON array, not JSON lines. {_FORMS}.")
    records = []
    for number, line in lines:
        place = f"{path}, line {number}"
        try:
            records.append(_record(place, json.loads(line)))
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')}, column {error.colno}"
            raise ValueError(f"{place}: this is not JSON ({cause}). {_FORMS}.") from None
        except ValueError as error:
            raise ValueError(f"{place}: {error}.") from None
    return records


def _record(place: str, line: Any) -> TextRecord:
    if not isinstance(line, dict):
        raise ValueError(f"this is no JSON object. {_FORMS}")
    forms = [name for name in ("text", "completion", "messages") if line.get(name) is not None]
    if len(forms) > 1:
        raise ValueError(f'it has both "{forms[0]}" and "{forms[1]}". Keep the one that is to be learnt')
    if forms == ["messages"]:
        return TextRecord(place, messages=_messages(line))
    if forms == ["completion"] or line.get("prompt") is not None:
        return TextRecord(place, _string(line, "completion"), _string(line, "prompt", may_be_empty=True))
    if not forms and "text" not in line:
        raise ValueError(f"its fields are {json.dumps(list(line), ensure_ascii=False):.100}. {_FORMS}")
    return TextRecord(place, _string(line, "text"))


def _messages(line: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    messages = line["messages"]
    if line.get("tools"):
        raise ValueError('"tools" are not passed to the chat template. Write them into a system message')
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError('"messages" must be a list of objects, each with a "role" and a "content"')
    for number, message in enumerate(messages, 1):
        try:
            _string(message, "role")
            _string(message, "content", may_be_empty=True)
        except ValueError as error:
            raise ValueError(f"in message {number}, {error}") from None
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise ValueError('no reply has the role "assistant", so there is nothing to learn. Add one')
    return tuple(messages)


def _string(fields: dict[str, Any], name: str, *, may_be_empty: bool = False) -> str:
    value = fields.get(name)
    if value is None:
        raise ValueError(f'the field "{name}" is missing or null. Fill it in')
    if not isinstance(value, str):
        raise ValueError(
            f'"{name}" must be a string, not {json.dumps(value):.40}. '
            'Put text in quotes, and a dialogue under "messages"'
        )
    if not (may_be_empty or value.strip()):
        raise ValueError(f'"{name}" is empty. Fill it in, or remove the line')
    value.encode()  # half of a surrogate pair is valid JSON, and no text
    return value
