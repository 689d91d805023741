"""A CSV file's cells as text, parsed by Arrow, with the line of the file that each row starts on."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

MAX_LINE = 2**22
_BLOCK = MAX_LINE + 2  # Arrow parses this many bytes at a time, and no row with its line end may be longer
_LINE_END = r"\r\n?|\n"
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'


def check_lines(content: bytes) -> None:
    """Refuse a line that is over the limit."""
    start = 0
    while len(content) - start > MAX_LINE:
        end = max(content.rfind(mark, start, start + MAX_LINE + 1) for mark in b"\r\n")
        if end < 0:
            raise ValueError(
                f"row {_line_ends(content[:start]) + 1} is over the limit of {MAX_LINE:,} bytes. "
                "Use .npz for wide data."
            )
        start = end + 1


def read_cells(content: bytes, separator: str, start: int, width: int) -> tuple[pa.Table, np.ndarray]:
    """`width` columns of the rows below the header in line `start`, and their lines. Nulls pad short rows."""
    titles = re.match(rf"(?:[^\r\n]*+(?>{_LINE_END})){{{start - 1}}}".encode(), content)
    body = _well_quoted(content[titles.end() if titles else 0 :], separator, start)
    surplus: dict[int, int] = {}
    try:
        table = _parse(body, separator, width, width)
    except ValueError:
        table, surplus = _parse_ragged(body, separator, width)

    spans = np.ones(len(table), np.int32)
    if b'"' in body and _line_ends(body) + (not body.endswith((b"\r", b"\n"))) > len(table):
        for column in table.columns:
            spans += pc.count_substring_regex(column, _LINE_END).fill_null(0).to_numpy()
    lines = np.cumsum(np.r_[start, spans], dtype=np.int32)
    for index, count in surplus.items():
        raise ValueError(
            f"row {lines[index]} has {count} cells, but the header has {width}. "
            f"Name every column, and put quotes around values that hold {separator!r}."
        )
    return table.slice(1), lines[1:-1]


def _parse(
    body: bytes, separator: str, kept: int, width: int, on_longer: Callable[[Any], str] | None = None
) -> pa.Table:
    """The first `kept` columns of rows that have at most `width` cells."""
    names = [str(j) for j in range(width)]
    try:
        return pa.csv.read_csv(
            pa.BufferReader(body),
            # With threads, Arrow does not number the longer rows.
            pa.csv.ReadOptions(column_names=names, block_size=_BLOCK, use_threads=on_longer is None),
            pa.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=b'"' in body,
                ignore_empty_lines=False,
                pad_short_rows=True,
                invalid_row_handler=on_longer,
            ),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), include_columns=names[:kept], check_utf8=False
            ),
        )
    except pa.ArrowInvalid as error:
        raise ValueError(f"cannot be parsed ({error}). Check its quotation marks.") from None


def _parse_ragged(body: bytes, separator: str, width: int) -> tuple[pa.Table, dict[int, int]]:
    """A table with rows that are too long, and {index: cells} of the first whose surplus is not empty."""
    widest = width
    surplus: dict[int, int] = {}

    def note(row: pa.csv.InvalidRow) -> str:
        nonlocal widest
        if not surplus:
            widest = max(widest, row.actual_columns)
            if (count := _filled(row, separator)) > width:
                surplus[row.number - 1] = count
        return "skip"

    _parse(body, separator, 1, width, note)
    return _parse(body, separator, width, widest, lambda row: "skip"), surplus


def _well_quoted(body: bytes, separator: str, start: int) -> bytes:
    """`body` without spaces around quoted cells. Arrow would join the rows after a stray quotation mark."""
    if b'"' not in body:
        return body
    inside = rf"[^{separator}\r\n]"
    if b' "' in body or b'" ' in body:
        body = re.sub(rf'(?<!{inside}) *+(?:({_QUOTED}) *+(?!{inside})|(?="))'.encode(), rb"\1", body)
    good = re.match(rf'(?:[^"]++|(?<!{inside}){_QUOTED}(?!{inside})|(?<={inside})")*+'.encode(), body)
    if good and good.end() < len(body):
        raise ValueError(
            f"row {start + _line_ends(body[: good.end()])}: a quoted cell is not closed where it ends. "
            "Check its quotation marks, and double those within it."
        )
    return body


def _filled(row: pa.csv.InvalidRow, separator: str) -> int:
    """The number of a row's cells, up to the last that is not empty."""
    spare = re.match(f'(?: *+(?:"")?[{separator}])*+', row.text[::-1])
    return row.actual_columns - (spare[0].count(separator) if spare else 0)


def _line_ends(content: bytes) -> int:
    return content.count(b"\n") + content.count(b"\r") - content.count(b"\r\n")
