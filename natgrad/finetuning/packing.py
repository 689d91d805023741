"""Records of text as rows of tokens, in a few lengths, with weight on only what is to be learnt."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from natgrad.data.texts import TextRecord
from natgrad.model import Batch
from natgrad.pretrained.chat import ChatTokenizer, Message


class Tokens(NamedTuple):
    """One text's ids, and whether each is to be learnt."""

    ids: np.ndarray
    learnt: np.ndarray

    @property
    def size(self) -> int:
        """The places that it takes in a row. The last token is only a target."""
        return len(self.ids) - 1


def tokenize(
    records: Sequence[TextRecord], tokenizer: ChatTokenizer, length: int, context: int
) -> list[Tokens]:
    """The records as tokens. A whole file is cut into pieces of `length`, and no other record is ever cut."""
    texts = []
    for record in records:
        try:
            own = list(_tokens(record, tokenizer, length))
            if not any(text.learnt[1:].any() for text in own):
                raise ValueError("it is too short: there is no token to predict. Lengthen it")
            if (size := max(text.size for text in own)) > context:
                raise ValueError(f"it has {size:,} tokens, but the model's context is {context:,}. Split it")
        except ValueError as error:
            raise ValueError(f"{record.place}: {error}.") from None
        texts += own
    return texts


def _tokens(record: TextRecord, tokenizer: ChatTokenizer, length: int) -> Iterator[Tokens]:
    if record.is_file:
        opener, ids = tokenizer.encode("")[:1], tokenizer.encode(record.text, markers=False)
        # A piece starts with the opener, or else with the last token of the piece before.
        shared = 1 - len(opener)
        for start in range(0, len(ids) - shared, length):
            piece = np.concatenate([opener, ids[start : start + length + shared]])
            yield Tokens(piece, np.ones(len(piece), bool))
    elif record.messages:
        yield from _dialogue(record.messages, tokenizer)
    elif record.prompt is not None and tokenizer.is_chat:
        turns = [{"role": "user", "content": record.prompt}, {"role": "assistant", "content": record.text}]
        yield from _dialogue(turns, tokenizer)
    else:
        ids = tokenizer.encode((record.prompt or "") + record.text)
        if tokenizer.end is not None and tokenizer.end not in ids[-1:]:
            ids = np.append(ids, np.int32(tokenizer.end))
        yield Tokens(ids, np.arange(len(ids)) >= _shared(ids, tokenizer.encode(record.prompt or "")))


def _dialogue(messages: Sequence[Message], tokenizer: ChatTokenizer) -> Iterator[Tokens]:
    """Each reply is learnt after just what the model would read before it.

    That is one text, unless the template rewrites earlier replies, as one that drops their reasoning does.
    """
    so_far = None
    for i in (i for i, message in enumerate(messages) if i and message["role"] == "assistant"):
        prompt, ids = (
            tokenizer.encode(text, markers=False)
            for text in (tokenizer.chat(messages[:i], reply=True), tokenizer.chat(messages[: i + 1]))
        )
        start = _shared(ids, prompt)
        if len(ends := np.flatnonzero(ids[start:] == tokenizer.end)):
            ids = ids[: start + ends[-1] + 1]  # what follows the reply's end is the template's
        learnt = np.arange(len(ids)) >= start
        if so_far and _shared(ids, so_far.ids) == len(so_far.ids):
            learnt[: len(so_far.ids)] = so_far.learnt
        elif so_far:
            yield so_far
        so_far = Tokens(ids, learnt)
    yield from [so_far] if so_far else []


def _shared(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens both begin with. A token that spans a prompt's end thus belongs to the completion."""
    n = min(len(first), len(second))
    return int(np.cumprod(first[:n] == second[:n]).sum())


def pack(texts: Sequence[Tokens], length: int, context: int) -> list[Batch]:
    """One batch for each length of row. A row has `length` places, doubled until its longest text fits.

    The longest text goes first, each into the fullest row that has room. The inputs are the ids and their
    positions, which keep a row's texts apart.
    """
    rows: list[tuple[int, list[Tokens]]] = []
    room: list[tuple[int, int]] = []  # the free places of each row and its number, in order
    for text in sorted(texts, key=lambda text: -text.size):
        if (i := bisect.bisect_left(room, (text.size, 0))) < len(room):
            free, number = room.pop(i)
        else:
            free, number = min(length << ((text.size - 1) // length).bit_length(), context), len(rows)
            rows.append((free, []))
        rows[number][1].append(text)
        if free > text.size:
            bisect.insort(room, (free - text.size, number))
    return [_batch([own for n, own in rows if n == size], size) for size in sorted({n for n, _ in rows})]


def _batch(rows: list[list[Tokens]], length: int) -> Batch:
    fields = np.zeros((4, len(rows), length), np.int32)
    for i, texts in enumerate(rows):
        filled = np.hstack([[x.ids[:-1], np.arange(x.size), x.ids[1:], x.learnt[1:]] for x in texts])
        fields[:, i, : filled.shape[1]] = filled
    ids, positions, targets, weights = fields
    return Batch((ids, positions), targets, weights.astype(np.float32))
