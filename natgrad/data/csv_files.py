"""CSV files: Arrow reads every cell below the header as text, and the result is checked.

Nothing is inferred from the data. The header is the row that names the label column, which also tells the
separator, and each column is then converted to what its role asks for.
"""

import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from natgrad.data.labels import MAYBE_THOUSANDS, NUMBER, Column, fold, quote, refuse_missing

MAX_BYTES = 2**29
_ROW_BYTES = 2**22  # Arrow parses blocks of this size, and a row must fit in one
_HEADER_ROWS = 50  # the header is among this many rows that are not empty
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
_FLOAT = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
_TRUTH = ["false", "true", "no", "yes"]  # even places are 0
_TO_ASCII = str.maketrans("−－．０１２３４５６７８９", "--.0123456789")


@dataclasses.dataclass(frozen=True)
class Cells:
    """The text of a CSV file's named columns, and the line of the file on which each row starts."""

    table: pa.Table
    lines: np.ndarray
    separator: str
    source: str  # the file's lines if any cell is in quotes, since Arrow does not say which

    def where(self, row: int, name: str) -> str:
        return _where(self.lines, name, row)

    def categories(self, name: str) -> Column:
        """A column of labels or tasks. A word such as NA is a name in quotes, and missing without them."""
        encoded = self.table[name].combine_chunks().dictionary_encode()
        spellings, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        column = Column(spellings, codes, functools.partial(_where, self.lines, name))
        advice = "Fill it in, delete the row, or put it in quotes if it is a name."
        refuse_missing(column, lambda row: f'"{spellings[codes[row]]}"' in self._source_of(row), advice)
        return column

    def texts(self, name: str) -> np.ndarray:
        """An object array [n] of the column's texts, without the spaces at their ends."""
        if (empty := _is_blank(self.table[name])).any():
            raise ValueError(
                f"{self.where(int(empty.argmax()), name)}: the text is empty. Fill it in or delete the row."
            )
        return np.array(pc.utf8_trim_whitespace(self.table[name]).to_pylist(), object)

    def has_numbers(self, name: str) -> bool:
        """Whether any cell of the column is a number."""
        column = self.table[name]
        return _cast(column) is not None or pc.any(pc.match_substring_regex(_plain(column), _FLOAT)).as_py()

    def is_remark(self, name: str) -> bool:
        """Whether the column repeats one text in every row, so that nothing is lost without it."""
        column = self.table[name]
        repeats = len(column) > 1 and column[0] == column[-1] and _cast(_plain(column[:1])) is None
        return repeats and len(column.unique()) == 1

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        """float64 [n, columns]. They must agree on a decimal mark, and leave no doubt that it is one."""
        with ThreadPoolExecutor(pa.cpu_count()) as threads:
            numbers = dict(zip(names, threads.map(_cast, self.table.select(names).columns), strict=True))
        plain = {name: _plain(self.table[name]) for name in names if numbers[name] is None}
        for name, column in plain.items():
            if (values := _cast(column)) is None:
                row = pc.index(pc.match_substring_regex(column, _FLOAT), False).as_py()
                if not column[row].as_py():
                    raise ValueError(f"{self._show(row, name)} is empty. Fill it in or delete the row.")
                raise ValueError(
                    f"{self._show(row, name)} is not a number. Every column but the label and the task is a "
                    "feature: remove units, thousands separators, and rows or columns of notes. To classify "
                    "text, see --text-column."
                )
            numbers[name] = values

        comma = self._first_with(",", list(plain))
        point = self._first_with(".", names) if comma or self.separator == ";" else None
        if comma and point:
            raise ValueError(
                f"{comma} has a comma, but {point} has a point. "
                "Use one decimal mark and no thousands separators."
            )
        if (comma or point) and not any(_has_decimals(plain.get(name, self.table[name])) for name in names):
            raise ValueError(
                f"{comma or point} is ambiguous: {',' if comma else '.'!r} may mark decimals or thousands. "
                "Remove thousands separators, or write one such number with a fourth decimal."
            )
        return np.concatenate([batch.to_tensor().to_numpy() for batch in pa.table(numbers).to_batches()])

    @functools.cached_property
    def _source_lines(self) -> list[str]:
        return self.source.split("\n")

    def _source_of(self, row: int) -> str:
        end = self.lines[row + 1] - 1 if row + 1 < len(self.lines) else None
        return "".join(self._source_lines[self.lines[row] - 1 : end])

    def _show(self, row: int, name: str) -> str:
        return f"{self.where(row, name)}: {quote(self.table[name][row].as_py().strip())}"

    def _first_with(self, mark: str, names: Sequence[str]) -> str | None:
        rows = ((pc.index(pc.match_substring(self.table[name], mark), True).as_py(), name) for name in names)
        return next((self._show(row, name) for row, name in rows if row >= 0), None)


def read_csv(path: Path, *, label: str | None, text: str | None) -> Cells:
    """The cells below the header that names the columns `label` and `text`, without the empty rows."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"{size:,} bytes is over the limit of {MAX_BYTES:,}. Use .npz, or fewer rows.")
    try:
        source = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError('not UTF-8 text. Save it as "CSV UTF-8".') from None
    separator, start, header = _header(source, label, text)
    source, quoted = _check_quotes(source.split("\n", start - 1)[-1], separator, start, len(header))
    table = _parse(source.encode(), separator, quoted, len(header))

    spans = np.ones(len(table), int)  # in lines
    if quoted and source.count("\n") + (not source.endswith("\n")) > len(table):
        spans += sum(pc.count_substring(column, "\n").fill_null(0).to_numpy() for column in table.columns)
    table, lines = _check_rows(table[1:], start + np.cumsum(spans)[:-1], header)
    return Cells(table, lines, separator, "\n" * (start - 1) + source if quoted else "")


def release_memory() -> None:
    """Return what Arrow has freed to the system. It would keep several times the size of the file."""
    pa.default_memory_pool().release_unused()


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


def _header(source: str, label: str | None, text: str | None) -> tuple[str, int, list[str]]:
    """The separator, line and names of the widest row near the top that names the label column."""
    top = source[:_ROW_BYTES]
    rows = [
        (separator, line, cells)
        for separator in ",;\t|"
        for line, cells in itertools.islice(_rows(top, separator), _HEADER_ROWS)
    ]
    if not rows:
        raise ValueError("no table in the file.")

    def rank(row: tuple[str, int, list[str]]) -> tuple[bool, bool, int]:
        return bool(matching(row[2], label, "label")), bool(text and matching(row[2], text, "")), len(row[2])

    separator, start, header = max(rows, key=rank)
    find_column(header, label, "label")
    names = [name for name in header if name]
    if all(map(NUMBER.fullmatch, names)) and names != [str(j) for j in range(len(names))]:
        raise ValueError(f"row {start} looks like data. Add a header row, and give --label one of its names.")
    for line, cells in ((line, cells) for other, line, cells in rows if other == separator and line < start):
        if len(cells) == len(header) <= 2 * sum(bool(NUMBER.fullmatch(cell)) for cell in cells) + 1:
            raise ValueError(f"row {line} looks like data, but the header is in row {start}. Put it first.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"row {start}: {count} columns are named {quote(name)}. Rename or delete one.")
    return separator, start, header


def _rows(top: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The line and cells of each row that is not empty, up to its last cell that is not."""
    reader, line = csv.reader(io.StringIO(top), delimiter=separator, skipinitialspace=True), 1
    with contextlib.suppress(csv.Error):  # under a wrong separator, a cell may be too long
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                cells[0] = cells[0].removeprefix("# ")  # as numpy.savetxt writes a header
                yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1


def _check_quotes(body: str, separator: str, start: int, width: int) -> tuple[str, bool]:
    """The text to parse, and whether quotation marks enclose its cells.

    Arrow would silently join the rows after a stray one. Tab-separated files are often written with no
    quoting at all, so there a stray one shows that all are part of the text.
    """
    if '"' not in body:
        return body, False
    inside, tight = rf"[^{separator}\n]", body
    may_be_unquoted = separator == "\t" and '"' not in body.partition("\n")[0]
    if ' "' in body or '" ' in body:  # Arrow takes no spaces around a quoted cell
        tight = re.sub(rf'(?<!{inside}) *+(?:({_QUOTED}) *+(?!{inside})|(?="))', r"\1", body)
    sound = re.match(rf'(?:[^"]++|(?<!{inside}){_QUOTED}(?!{inside})|(?<={inside})")*+', tight)
    if sound and sound.end() < len(tight):
        if may_be_unquoted:
            return body, False
        line = start + tight.count("\n", 0, sound.end())
        raise ValueError(
            f"row {line}: a quoted cell is not closed where it ends. "
            "Check its quotation marks, and double those within it."
        )
    if may_be_unquoted and all(row.count("\t") >= width - 1 for row in body.split("\n") if row.strip()):
        for cell in re.finditer(rf"(?<!{inside}){_QUOTED}", tight):
            if "\n" in cell[0]:
                first, last = (start + tight.count("\n", 0, end) for end in cell.span())
                raise ValueError(
                    f"row {first} is ambiguous: its quotation mark closes in row {last}, so these may be one "
                    "row or several. Remove the quotation marks, or save the file with commas."
                )
    return tight, True


def _parse(body: bytes, separator: str, quoted: bool, width: int) -> pa.Table:
    """Every row, with at least `width` columns of text. Nulls fill the shorter rows."""
    names, longer = [str(j) for j in range(width)], []

    def note(row: pa.csv.InvalidRow) -> str:
        longer.append(row.actual_columns)
        return "skip"

    try:
        table = pa.csv.read_csv(
            pa.BufferReader(body),
            pa.csv.ReadOptions(column_names=names, block_size=_ROW_BYTES),
            pa.csv.ParseOptions(
                delimiter=separator,
                quote_char=quoted and '"',
                newlines_in_values=quoted,
                ignore_empty_lines=False,  # so that rows can be counted
                pad_short_rows=True,
                invalid_row_handler=note,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        raise ValueError(
            f"a row is over the limit of {_ROW_BYTES:,} bytes. Use .npz for wide data."
        ) from None
    if longer and max(longer) * len(table) > MAX_BYTES // 4:  # Arrow takes four bytes for each empty cell
        raise ValueError(f"a row has {max(longer):,} cells, but the header has {width}. Check its line ends.")
    return _parse(body, separator, quoted, max(longer)) if longer else table


def _check_rows(table: pa.Table, lines: np.ndarray, header: list[str]) -> tuple[pa.Table, np.ndarray]:
    """The named columns and the lines of the rows that are not empty. Each must be as long as the header."""
    if (empty := _is_blank(table[len(header) - 1])).any():  # most files need no look at the other columns
        empty[empty] = np.all([_is_blank(column) for column in table.filter(empty).columns], axis=0)
        table, lines = table.filter(~empty), lines[~empty]
    if (row := pc.index(table[len(header) - 1].is_null(), True).as_py()) >= 0:
        raise ValueError(
            f"row {lines[row]}, which starts {quote(table[0][row].as_py().strip())}, has no value in "
            f"column {quote(header[-1])}. Fill it in, or delete the row if it is not data."
        )
    if not len(table):
        raise ValueError("no data below the header.")

    for j in range(table.num_columns):
        if (j < len(header) and header[j]) or (blank := _is_blank(table[j])).all():
            continue
        row = int(blank.argmin())
        line = lines[row]
        if j >= len(header):
            count = max(
                k + 1 for k, column in enumerate(table.columns) if (column[row].as_py() or "").strip()
            )
            raise ValueError(
                f"row {line} has {count} cells, but the header has {len(header)}. "
                "Name every column, and put quotes around values that hold the separator."
            )
        if j > 0:
            raise ValueError(f"row {line}: column {j + 1} has a value but no name. Name it or delete it.")
        index = pc.utf8_trim_whitespace(table[0])  # as pandas and R write it
        if len(index.unique()) < len(table) or not pc.all(pc.utf8_is_digit(index)).as_py():
            raise ValueError("column 1 has no name and is not row numbers. Name it or delete it.")

    table = pa.table({name: table[j] for j, name in enumerate(header) if name})
    suspect = pc.equal(pc.utf8_trim_whitespace(table[header[-1]]), header[-1]).to_numpy()
    for line, cells in zip(lines[suspect], table.filter(suspect).to_pylist(), strict=True):
        if all(cell.strip() == name for name, cell in cells.items()):
            raise ValueError(f"row {line} repeats the header. Delete it.")
    return table, lines


def _where(lines: np.ndarray, name: str, row: int) -> str:
    return f"row {lines[row]}, column {quote(name)}"


def _is_blank(column: pa.ChunkedArray) -> np.ndarray:
    return pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True).to_numpy()


def _cast(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    try:
        column[:64].cast(pa.float64())  # Arrow is slow to fail on a whole column
        return column.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """`column` in ASCII without spaces, with a decimal point, and with truth values as 0 and 1."""
    column = pc.utf8_trim_whitespace(column)
    if column[0].as_py().lower() in _TRUTH:
        places = pc.index_in(pc.utf8_lower(column), pa.array(_TRUTH))
        return pc.coalesce(pc.bit_wise_and(places, 1).cast(pa.string()), column)
    if not pc.all(pc.string_is_ascii(column)).as_py():
        column = pa.chunked_array([[cell.translate(_TO_ASCII) for cell in column.to_pylist()]])
    return pc.replace_substring(column, ",", ".")


def _has_decimals(column: pa.ChunkedArray) -> bool:
    """Whether any number has a point that cannot separate thousands."""
    doubtful = pc.match_substring_regex(column, f"^{MAYBE_THOUSANDS}$")
    return pc.any(pc.and_not(pc.match_substring(column, "."), doubtful)).as_py()
