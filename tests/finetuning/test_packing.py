"""What is trained on, token by token. tests/cli/test_finetune.py checks the same through the loss."""

import collections

import numpy as np
import pytest

from natgrad.data.texts import TextRecord
from natgrad.finetuning.packing import Tokens, pack, tokenize
from natgrad.pretrained import language_model
from tests.tiny_backbones import write_json
from tests.tiny_language_models import TEMPLATE, TOKENIZER, WORDS, write_model


def spelt(texts):
    """With what is learnt in upper case."""
    return [
        " ".join(WORDS[i].upper() if learnt else WORDS[i] for i, learnt in zip(*x, strict=True))
        for x in texts
    ]


@pytest.mark.parametrize("seed", range(5))
def test_packing_keeps_every_text_whole_in_few_lengths(seed):
    rng = np.random.default_rng(seed)
    texts = [
        Tokens(rng.integers(99, size=n), np.arange(n) >= n // 2)
        for n in 1 + rng.geometric(0.1, 200).clip(0, 50)
    ]
    found, batches = collections.Counter(), pack(texts, 16, 50)
    for (ids, positions), targets, weights, _ in batches:
        fields = np.stack([ids, targets, weights], -1).reshape(-1, 3)
        pieces = np.split(fields, np.flatnonzero(positions == 0)[1:])
        found.update(tuple(x.ravel()) for x in pieces if x[:, 2].any())
    assert found == collections.Counter(
        tuple(np.c_[x.ids[:-1], x.ids[1:], x.learnt[1:]].ravel()) for x in texts
    )
    assert {batch.targets.shape[1] for batch in batches} <= {16, 32, 50}
    assert sum(batch.targets.size for batch in batches) < 1.1 * sum(len(x.ids) - 1 for x in texts)


def test_every_token_of_a_file_is_a_target_once(tmp_path):
    write_model(tmp_path)
    file = [TextRecord("file", "a b c d e f g h", is_file=True)]
    assert spelt(tokenize(file, language_model(tmp_path).tokenizer, 3, 16)) == ["A B C D", "D E F G", "G H"]
    opener = {"SpecialToken": {"id": "<user>", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    special = {"<user>": {"id": "<user>", "ids": [1], "tokens": ["<user>"]}}
    processor = {
        "type": "TemplateProcessing",
        "single": [opener, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": special,
    }
    write_json(tmp_path, "tokenizer.json", TOKENIZER | {"post_processor": processor})
    pieces = spelt(tokenize(file, language_model(tmp_path).tokenizer, 3, 16))
    assert pieces == ["<USER> A B C", "<USER> D E F", "<USER> G H"]


def test_a_template_that_rewrites_earlier_replies_gives_a_text_for_each(tmp_path):
    thinking = TEMPLATE.replace(
        "{{ m.content }}",
        "{% generation %}{{ 'p ' if loop.last and m.role != 'user' }}{{ m.content }}{% endgeneration %}",
    )
    write_model(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(thinking)
    turns = tuple(
        {"role": role, "content": x} for role, x in zip(["user", "assistant"] * 2, "abcd", strict=True)
    )
    tokenizer = language_model(tmp_path).tokenizer
    assert spelt(tokenize([TextRecord("line 1", messages=turns)], tokenizer, 16, 16)) == [
        "<user> a <end> <bot> P B <END>",
        "<user> a <end> <bot> b <end> <user> c <end> <bot> P D <END>",
    ]
    with pytest.raises(ValueError, match=r"line 2: .*no such role"):
        tokenize(
            [TextRecord("line 2", messages=({"role": "tool", "content": "a"}, turns[1]))], tokenizer, 16, 16
        )


def test_a_completion_takes_the_template_only_if_that_ends_it(tmp_path):
    def learnt(template):
        write_model(tmp_path, template=template)
        return spelt(tokenize([TextRecord("line 1", "b", "a ")], language_model(tmp_path).tokenizer, 16, 16))

    assert learnt(TEMPLATE) == ["<user> a <end> <bot> B <END>"]
    assert learnt(TEMPLATE.replace("<end>", "p")) == learnt(None) == ["a B <END>"]
