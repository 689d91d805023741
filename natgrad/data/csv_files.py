"""CSV files as people save them: find the header and the separator, then read every cell strictly."""

import array
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from natgrad.data.labels import NUMBER, Column, fold, quote

MAX_BYTES = 2**29
MAX_LINE = 2**22
_HEADER_ROWS, _HEADER_CELLS = 50, 2**19  # how far down the header may be
_MAYBE_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*")


class Cells(NamedTuple):
    """Features [n, d] with their headers, the row of the file [n] that each came from, and the rest."""

    features: np.ndarray
    columns: tuple[str, ...]
    rows: np.ndarray
    labels: Column
    tasks: Column | None


def read_csv(path: Path, *, label: str | None, task: str | None) -> Cells:
    """Every named column but the label and the task is a feature."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(
            f"{size:,} bytes is over the limit of {MAX_BYTES:,} for CSV. Use .npz, or fewer rows."
        )
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return _read(file, label, task)
    except UnicodeDecodeError:
        raise ValueError('not UTF-8 text. Save it as "CSV UTF-8".') from None


def _read(file: TextIO, label: str | None, task: str | None) -> Cells:
    separator, start, header = _find_header(file, label)
    special = [_column(header, label, "label")]
    if task is not None or _matches(header, None, "task"):
        special.append(_column(header, task, "task"))
    if len(set(special)) < len(special):
        raise ValueError("--label and --task-column name the same column. Choose two.")
    used = [j for j, name in enumerate(header) if name and j not in special]
    unnamed = [j for j, name in enumerate(header) if not name]
    if not used:
        raise ValueError(f"row {start}: the header has no column of features.")

    numbers = _Numbers(tuple(header[j] for j in used), separator)
    rows = array.array("i")
    spellings: dict[int, dict[str, int]] = {j: {} for j in special}
    codes = {j: array.array("i") for j in special}
    row_names = []
    for row, cells in _rows(file, separator):
        if row <= start:
            continue
        if len(cells) > len(header):
            raise ValueError(
                f"row {row} has {len(cells)} cells, but the header has {len(header)}. "
                f"Name every column, and put quotes around values that hold {separator!r}."
            )
        if len(cells) < len(header):
            raise ValueError(
                f"row {row}, which starts {quote(cells[0])}, has no value in column {quote(header[-1])}. "
                "Fill it in, or delete the row if it is not data."
            )
        if all(cell.strip() == name for cell, name in zip(cells, header, strict=True)):
            raise ValueError(f"row {row} repeats the header. Delete it.")
        for j in (j for j in unnamed if cells[j].strip()):
            if j > 0:
                raise ValueError(f"row {row}: column {j + 1} has a value but no name. Name it or delete it.")
            row_names.append(cells[0].strip())
        numbers.append(row, [cells[j] for j in used])
        rows.append(row)
        for j in special:
            codes[j].append(spellings[j].setdefault(cells[j], len(spellings[j])))
    if not rows:
        raise ValueError(f"no data below the header in row {start}.")
    # pandas and R write row numbers in a first column with no name.
    if row_names and (len(set(row_names)) < len(rows) or not all(map(str.isdigit, row_names))):
        raise ValueError(f"row {start}: column 1 has no name and is not row numbers. Name it or delete it.")

    def column(j: int) -> Column:
        name = quote(header[j])
        return Column(list(spellings[j]), np.asarray(codes[j]), lambda i: f"row {rows[i]}, column {name}")

    tasks = column(special[1]) if len(special) > 1 else None
    return Cells(numbers.result(), numbers.columns, np.asarray(rows), column(special[0]), tasks)


def _lines(file: TextIO) -> Iterator[str]:
    file.seek(0)
    for row, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise ValueError(
                f"row {row} is over the limit of {MAX_LINE:,} characters. Use .npz for wide data."
            )
        yield line


def _rows(file: TextIO, separator: str, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, without its trailing empty cells, and the line that it starts on."""
    reader = csv.reader(_lines(file), delimiter=separator, skipinitialspace=True, strict=strict)
    row = 1
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield row, cells
            row = reader.line_num + 1
    except csv.Error as error:
        if strict:  # otherwise the separator is a guess, and a wrong one may unbalance the quotes
            raise ValueError(f"row {row}: {error}. Check its quotation marks.") from None


def _find_header(file: TextIO, label: str | None) -> tuple[str, int, list[str]]:
    """The separator, row and names of the widest row near the top that names the label column."""
    top = []
    for separator in ",;\t|":
        seen = 0
        for row, cells in itertools.islice(_rows(file, separator, strict=False), _HEADER_ROWS):
            names = [cells[0].removeprefix("# "), *cells[1:]]  # as numpy.savetxt writes a header
            top.append((separator, row, [name.strip() for name in names]))
            if (seen := seen + len(cells)) > _HEADER_CELLS:
                break
    if not top:
        raise ValueError("no table in the file.")
    headers = [entry for entry in top if _matches(entry[2], label, "label")]
    separator, start, header = max(headers or top, key=lambda entry: len(entry[2]))
    if not headers:
        _column(header, label, "label")  # raises, and shows the likeliest header
    named = [name for name in header if name]
    if all(map(NUMBER.fullmatch, named)) and named != [str(j) for j in range(len(named))]:
        raise ValueError(f"row {start} looks like data. Add a header row, and give --label one of its names.")
    for other, row, cells in top:
        numeric = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
        if other == separator and row < start and len(cells) == len(header) <= 2 * numeric + 1:
            raise ValueError(f"row {row} looks like data, but the header is in row {start}. Put it first.")
    for name, count in Counter(named).items():
        if count > 1:
            raise ValueError(f"row {start}: {count} columns are named {quote(name)}. Rename or delete one.")
    return separator, start, header


def _matches(header: list[str], name: str | None, role: str) -> list[int]:
    if name and name in header:
        return [header.index(name)]
    wanted = (role, f"{role}s") if name is None else (fold(name),)
    return [j for j, cell in enumerate(header) if cell and fold(cell) in wanted]


def _column(header: list[str], name: str | None, role: str) -> int:
    found, flag = _matches(header, name, role), "--task-column" if role == "task" else "--label"
    if len(found) == 1:
        return found[0]
    shown = [quote(cell) for cell in (header if len(header) <= 8 else [*header[:4], "...", *header[-3:]])]
    raise ValueError(
        f"{'more than one' if found else 'no'} column named {quote(role if name is None else name)} "
        f"among {', '.join(shown)}. The file needs a header row, and {flag} one of its names."
    )


class _Numbers:
    """Rows of numbers that must agree on one decimal mark, and leave no doubt that it is one."""

    def __init__(self, columns: tuple[str, ...], separator: str) -> None:
        self.columns = columns
        self.values = array.array("d")
        self.first: dict[str, str] = {}  # mark -> where it was first seen
        self.certain = set() if separator == ";" else {"."}  # marks known not to group thousands

    def append(self, row: int, cells: list[str]) -> None:
        text = "".join(cells)
        if "," in text or not text.isascii():
            plain = [cell.replace(",", ".").replace("−", "-") for cell in cells]
        else:
            plain = cells
        try:
            self.values.extend(map(_number if "_" in text else float, plain))
        except ValueError:
            j = len(self.values) % len(cells)  # `extend` keeps what it read before the fault
            if not cells[j].strip():
                raise ValueError(
                    f"{self._cell(row, j, cells)} is empty. Fill it in or delete the row."
                ) from None
            raise ValueError(
                f"{self._cell(row, j, cells)} is not a number. Every column but the label and the task is a "
                "feature: remove units, thousands separators, and rows or columns of notes."
            ) from None
        for mark in ".,":
            if mark in text and not (mark in self.first and mark in self.certain):
                marked = [j for j, cell in enumerate(cells) if mark in cell]
                self.first.setdefault(mark, self._cell(row, marked[0], cells))
                if not all(_MAYBE_THOUSANDS.fullmatch(plain[j]) for j in marked):
                    self.certain.add(mark)
        if len(self.first) > 1:
            raise ValueError(
                f"{self.first[',']} has a comma, but {self.first['.']} has a point. "
                "Use one decimal mark and no thousands separators."
            )

    def result(self) -> np.ndarray:
        for mark in self.first.keys() - self.certain:
            raise ValueError(
                f"{self.first[mark]} is ambiguous: {mark!r} may mark decimals or thousands. "
                "Remove thousands separators, or write one such number with a fourth decimal."
            )
        return np.asarray(self.values).reshape(-1, len(self.columns))

    def _cell(self, row: int, j: int, cells: list[str]) -> str:
        return f"row {row}, column {quote(self.columns[j])}: {quote(cells[j])}"


def _number(text: str) -> float:
    """`float`, but for Python's own reading of "1_2" as 12."""
    return float(text.replace("_", "?"))
