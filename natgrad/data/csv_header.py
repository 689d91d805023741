"""Where a CSV file's table starts, what separates its cells, and which column plays which role."""

import contextlib
import csv
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import TextIO

from natgrad.data.labels import NUMBER, fold, quote

_HEADER_ROWS, _HEADER_CELLS = 50, 2**19  # how far down the header may be


def find_header(file: TextIO, label: str | None, text: str | None) -> tuple[str, int, list[str]]:
    """The separator, row and names of the widest row near the top that names the label column."""
    top = []
    for separator in ",;\t|":
        seen = 0
        for row, cells in itertools.islice(_rows(file, separator), _HEADER_ROWS):
            names = [cells[0].removeprefix("# "), *cells[1:]]  # as numpy.savetxt writes a header
            top.append((separator, row, [name.strip() for name in names]))
            if (seen := seen + len(cells)) > _HEADER_CELLS:
                break
    if not top:
        raise ValueError("no table in the file.")
    headers = [entry for entry in top if matches(entry[2], label, "label")]
    if text is not None:  # a sentence can look like a wider header under another separator
        headers = [entry for entry in headers if matches(entry[2], text, "text")] or headers
    separator, start, header = max(headers or top, key=lambda entry: len(entry[2]))
    if not headers:
        find_column(header, label, "label")  # raises, and shows the likeliest header
    named = [name for name in header if name]
    if all(map(NUMBER.fullmatch, named)) and named != [str(j) for j in range(len(named))]:
        raise ValueError(f"row {start} looks like data. Add a header row, and give --label one of its names.")
    for row, cells in ((row, cells) for other, row, cells in top if other == separator and row < start):
        numeric = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
        if len(cells) == len(header) <= 2 * numeric + 1:
            raise ValueError(f"row {row} looks like data, but the header is in row {start}. Put it first.")
    for name, count in Counter(named).items():
        if count > 1:
            raise ValueError(f"row {start}: {count} columns are named {quote(name)}. Rename or delete one.")
    return separator, start, header


def matches(header: list[str], name: str | None, role: str) -> list[int]:
    """The columns that are called `name`, or else after their `role`."""
    if name and name in header:
        return [header.index(name)]
    wanted = (role, f"{role}s") if name is None else (fold(name),)
    return [j for j, cell in enumerate(header) if cell and fold(cell) in wanted]


def find_column(header: list[str], name: str | None, role: str) -> int:
    """The one column that `matches`."""
    found, flag = matches(header, name, role), "--label" if role == "label" else f"--{role}-column"
    if len(found) == 1:
        return found[0]
    shown = [quote(cell) for cell in (header if len(header) <= 8 else [*header[:4], "...", *header[-3:]])]
    raise ValueError(
        f"{'more than one' if found else 'no'} column named {quote(role if name is None else name)} "
        f"among {', '.join(shown)}. The file needs a header row, and {flag} one of its names."
    )


def _rows(file: TextIO, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, without its trailing empty cells, and the line that it starts on."""
    file.seek(0)
    reader, row = csv.reader(file, delimiter=separator, skipinitialspace=True), 1
    with contextlib.suppress(csv.Error):  # the separator is a guess, and a wrong one may unbalance the quotes
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield row, cells
            row = reader.line_num + 1
