"""The cells of a CSV file: Arrow reads them all as text, and the rows that come out are checked.

The header is the row that names the label column, which also tells the separator. So nothing is guessed from
the data, where a sniffer may take the rows above a faulty one for a title.
"""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from natgrad.data.labels import NUMBER, fold, quote

MAX_BYTES = 2**29
_ROW_BYTES = 2**22  # Arrow parses blocks of this size, and a row must fit in one
_HEADER_ROWS = 50  # the header is among this many rows that are not empty
_SPARE_CELLS = 100  # a row may end in this many more separators than the header


class Cells(NamedTuple):
    """The text of the named columns. Row i starts on line `lines[i]` of the file, counted from 1."""

    table: pa.Table
    lines: np.ndarray
    source: list[str]  # the file's lines, if any has a quotation mark
    separator: str

    def where(self, row: int, name: str) -> str:
        return f"row {self.lines[row]}, column {quote(name)}"

    def in_quotes(self, row: int, text: str) -> bool:
        """Whether the row has `text` in quotes. Arrow gives a cell without them."""
        end = self.lines[row + 1] - 1 if row + 1 < len(self.lines) else None
        return f'"{text}"' in "".join(self.source[self.lines[row] - 1 : end])


def read_cells(path: Path, *, label: str | None, text: str | None) -> Cells:
    """The cells below the header that names the columns `label` and `text`, without the empty rows."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"{size:,} bytes is over the limit of {MAX_BYTES:,}. Use .npz, or fewer rows.")
    try:
        source = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError('not UTF-8 text. Save it as "CSV UTF-8".') from None
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))  # or it refuses a text of over 128 KiB
    separator, start, header = _header(source[:_ROW_BYTES], label, text)
    table, lines = _parse(source.split("\n", start - 1)[-1], separator, start)
    table, lines = _check_rows(table[1:], lines[1:], header)
    return Cells(table, lines, source.split("\n") if '"' in source else [], separator)


def matching(header: Sequence[str], name: str | None, role: str) -> list[str]:
    """The columns that are called `name`, or else after their `role`, in any letter case."""
    if name and name in header:
        return [name]
    wanted = (role, f"{role}s") if name is None else (fold(name),)
    return [cell for cell in header if cell and fold(cell) in wanted]


def find_column(header: Sequence[str], name: str | None, role: str) -> str:
    """The one column that is `matching`."""
    if len(found := matching(header, name, role)) == 1:
        return found[0]
    shown = header if len(header) <= 8 else [*header[:4], "...", *header[-3:]]
    raise ValueError(
        f"{'more than one' if found else 'no'} column named {quote(role if name is None else name)} among "
        f"{', '.join(map(quote, shown))}. The file needs a header row, and "
        f"{'--label' if role == 'label' else f'--{role}-column'} one of its names."
    )


def is_blank(column: pa.ChunkedArray) -> np.ndarray:
    """bool [n]: the cells that hold nothing but spaces, or that a short row lacks."""
    return pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True).to_numpy()


def _header(top: str, label: str | None, text: str | None) -> tuple[str, int, list[str]]:
    """The separator, line and names of the widest row near the top that names the label column."""
    rows = [
        (separator, line, cells)
        for separator in ",;\t|"
        for line, cells in itertools.islice(_rows(top, separator), _HEADER_ROWS)
    ]
    if not rows:
        raise ValueError("no table in the file. It needs a header row, and a row for each example.")

    def rank(row: tuple[str, int, list[str]]) -> tuple[bool, bool, int]:
        return bool(matching(row[2], label, "label")), bool(text and matching(row[2], text, "")), len(row[2])

    separator, start, header = max(rows, key=rank)
    find_column(header, label, "label")
    names = [name for name in header if name]
    if all(map(NUMBER.fullmatch, names)) and names != [str(j) for j in range(len(names))]:
        raise ValueError(f"row {start} looks like data. Add a header row, and give --label one of its names.")
    titles = [(line, cells) for other, line, cells in rows if other == separator and line < start]
    for line, cells in titles:
        if len(cells) == len(header) <= 2 * sum(bool(NUMBER.fullmatch(cell)) for cell in cells) + 1:
            raise ValueError(f"row {line} looks like data, but the header is in row {start}. Put it first.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"row {start}: {count} columns are named {quote(name)}. Rename or delete one.")
    return separator, start, header


def _rows(top: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The line and cells of each row that is not empty, up to its last cell that is not."""
    reader, line = csv.reader(io.StringIO(top), delimiter=separator, skipinitialspace=True), 1
    for cells in reader:
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            cells[0] = cells[0].removeprefix("# ")  # as numpy.savetxt writes a header
            yield line, [cell.strip() for cell in cells]
        line = reader.line_num + 1


def _parse(body: str, separator: str, start: int) -> tuple[pa.Table, np.ndarray]:
    """Every row as text, with nulls to fill the shorter ones, and the line on which each starts."""
    quoted = _quoted_rows(body, separator, start) if '"' in body else None
    if quoted:
        body, spans, widths = quoted
    else:
        widths = [line.count(ord(separator)) + 1 for line in io.BytesIO(body.encode())]
        spans = [1] * len(widths)
    lines = start + np.cumsum([0, *spans[:-1]])
    if max(widths) > widths[0] + _SPARE_CELLS:  # Arrow would fill every row to this width
        raise ValueError(
            f"row {lines[np.argmax(widths)]} has {max(widths):,} cells, but the header has {widths[0]}. "
            "Check its line ends."
        )
    names = [str(j) for j in range(max(widths))]
    try:
        table = pa.csv.read_csv(
            pa.BufferReader(body.encode()),
            pa.csv.ReadOptions(column_names=names, block_size=_ROW_BYTES),
            pa.csv.ParseOptions(
                delimiter=separator,
                quote_char='"' if quoted else False,
                newlines_in_values=bool(quoted),
                ignore_empty_lines=False,  # so that rows can be counted
                pad_short_rows=True,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        raise ValueError(f"a row is over the limit of {_ROW_BYTES:,} bytes. Use .npz.") from None
    return table, lines[: len(table)]


def _quoted_rows(body: str, separator: str, start: int) -> tuple[str, list[int], list[int]] | None:
    """`body` without spaces around quoted cells, and each row's numbers of lines and of cells.

    Arrow would silently join the rows after a stray quotation mark, so the csv module checks them.
    Tab-separated files are often written with no quoting at all. There a stray mark shows that all are part
    of the text, and the result is None.
    """
    header = body.partition("\n")[0].rstrip()
    may_be_unquoted = separator == "\t" and '"' not in header
    if ' "' in body or '" ' in body:
        inside = rf"[^{separator}\n]"
        body = re.sub(rf'(?<!{inside}) *+(?:("[^"]*+(?:""[^"]*+)*+") *+(?!{inside})|(?="))', r"\1", body)
    reader = csv.reader(body.split("\n"), delimiter=separator, strict=True)
    ends, widths = [0], []
    try:
        for cells in reader:
            ends.append(reader.line_num)
            widths.append(len(cells))
    except csv.Error:
        if may_be_unquoted:
            return None
        raise ValueError(
            f"row {start + ends[-1]}: a quoted cell is not closed where it ends. "
            "Check its quotation marks, and double those within it."
        ) from None
    spans = np.diff(ends)
    whole_rows = (line.count("\t") >= header.count("\t") for line in body.split("\n") if line.strip())
    if may_be_unquoted and spans.max() > 1 and all(whole_rows):
        row = (spans > 1).argmax()
        raise ValueError(
            f"row {start + ends[row]} is ambiguous: its quotation mark closes in row "
            f"{start + ends[row + 1] - 1}, so these may be one row or several. Remove the quotation marks, "
            "or save the file with commas."
        )
    return body, spans.tolist(), widths


def _check_rows(table: pa.Table, lines: np.ndarray, header: list[str]) -> tuple[pa.Table, np.ndarray]:
    """The named columns and the lines of the rows that are not empty. Each must be as long as the header."""
    if (empty := is_blank(table[len(header) - 1])).any():  # most files need no look at the other columns
        empty[empty] = np.all([is_blank(column) for column in table.filter(empty).columns], axis=0)
        table, lines = table.filter(~empty), lines[~empty]
    if not len(table):
        raise ValueError("no data below the header. Add a row for each example.")
    if (row := pc.index(table[len(header) - 1].is_null(), True).as_py()) >= 0:
        raise ValueError(
            f"row {lines[row]}, which starts {quote(table[0][row].as_py().strip())}, has no value in "
            f"column {quote(header[-1])}. Fill it in, or delete the row if it is not data."
        )
    for j, (column, name) in enumerate(itertools.zip_longest(table.columns, header)):
        if not (name or (blank := is_blank(column)).all() or (j == 0 and _numbers_rows(column))):
            raise ValueError(
                f"row {lines[blank.argmin()]}: column {j + 1} has a value but no name in the header. "
                "Name or delete the column, or put quotes around a value that holds the separator."
            )

    table = pa.table({name: table[j] for j, name in enumerate(header) if name})
    suspect = pc.equal(pc.utf8_trim_whitespace(table[header[-1]]), header[-1]).to_numpy()
    for line, cells in zip(lines[suspect], table.filter(suspect).to_pylist(), strict=True):
        if all(cell.strip() == name for name, cell in cells.items()):
            raise ValueError(f"row {line} repeats the header. Delete it.")
    return table, lines


def _numbers_rows(column: pa.ChunkedArray) -> bool:
    """Whether the column is an index, as pandas and R write it."""
    index = pc.utf8_trim_whitespace(column)
    return len(index.unique()) == len(index) and pc.all(pc.utf8_is_digit(index)).as_py()
