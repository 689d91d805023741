"""A CSV file's cells as text, parsed by Arrow, with the line of the file that each row starts on."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

MAX_LINE = 2**22
_BLOCK = 4 * MAX_LINE  # Arrow parses this many bytes at a time, and no row may be longer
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
    table, longer = _parse(body, separator, width, width)
    surplus = {row.number - 1: count for row in longer if (count := _filled(row, separator)) > width}
    if surplus:  # the rows above the first such row give its line
        longer = [row for row in longer if row.number <= min(surplus)]
    if longer:  # they end in spare separators
        table, _ = _parse(body, separator, width, max(row.actual_columns for row in longer))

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


def _parse(body: bytes, separator: str, kept: int, width: int) -> tuple[pa.Table, list[pa.csv.InvalidRow]]:
    """The first `kept` columns of the rows that have at most `width` cells, and the longer rows."""
    names, longer = [str(j) for j in range(width)], []

    def set_aside(row: pa.csv.InvalidRow) -> str:
        longer.append(row)
        return "skip"

    try:
        table = pa.csv.read_csv(
            pa.BufferReader(body),
            # With threads, Arrow does not number the rows that it sets aside.
            pa.csv.ReadOptions(column_names=names, block_size=_BLOCK, use_threads=False),
            pa.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=b'"' in body,
                ignore_empty_lines=False,
                pad_short_rows=True,
                invalid_row_handler=set_aside,
            ),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), include_columns=names[:kept], check_utf8=False
            ),
        )
    except pa.ArrowInvalid as error:
        raise ValueError(f"cannot be parsed ({error}). Check its quotation marks.") from None
    return table, longer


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
