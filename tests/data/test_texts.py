import pytest

from natgrad.data.texts import read_texts

LINES = '{"text": "one\u2028two"}\n{"prompt": "", "completion": "é", "id": 3}\n'


def contents(path):
    return [record[1:] for record in read_texts(path)]


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.jsonl", "\ufeff" + LINES),
        ("a.JSONL", LINES.replace("\n", "\r\n")),
        ("a.json", "\n" + LINES.replace("\n", "\n \n").rstrip()),
        ("a.txt", LINES.replace("{", "{ ")),
    ],
)
def test_lines_as_people_save_them_give_the_same_records(name, saved, tmp_path):
    (tmp_path / name).write_bytes(saved.encode())
    assert contents(tmp_path / name) == [("one\u2028two", None, (), False), ("é", "", (), False)]


def test_a_text_file_is_one_text_with_plain_line_ends(tmp_path):
    (tmp_path / "play").write_bytes("\ufeff{Enter}\r\n\r\nAll: é\r\n".encode())
    assert contents(tmp_path / "play") == [("{Enter}\n\nAll: é\n", None, (), True)]


@pytest.mark.parametrize(
    ("third", "cause"),
    [
        (b'{"text": "cut', "not JSON"),
        (b'[{"text": "a"}]', "no JSON object"),
        (b'{"question": "a", "answer": "b"}', r'fields are \["question", "answer"\]'),
        (b'{"prompt": "a"}', '"completion" is missing'),
        (b'{"completion": "a"}', '"prompt" is missing'),
        (b'{"prompt": "a", "completion": 4}', '"completion" must be a string, not 4'),
        (b'{"text": null}', '"text" is missing or null'),
        (b'{"text": " "}', '"text" is empty'),
        (b'{"text": "a", "prompt": "b", "completion": "c"}', 'both "text" and "completion"'),
        (b'{"messages": "hello"}', "must be a list"),
        (b'{"messages": [{"role": "user"}]}', 'message 1, the field "content" is missing'),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no reply"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        ('{"text": "é"}'.encode("cp1252"), "not UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "zero byte"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(third, cause, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES.encode() + third)
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 3: .*{cause}"):
        read_texts(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a.txt", "\ufeff \n", "empty"), ("a.json", "[\n{}\n]", "JSON array"), ("a.csv", "text\na\n", "table")],
)
def test_a_file_without_text_is_refused(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    with pytest.raises(ValueError, match=cause):
        read_texts(tmp_path / name)
