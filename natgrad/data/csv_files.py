"""CSV files as people save them: find the header and the separator, then check every row strictly."""

import codecs
import io
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from natgrad.data.csv_cells import check_lines, read_cells
from natgrad.data.csv_header import find_column, find_header, matches
from natgrad.data.csv_numbers import as_numbers
from natgrad.data.labels import Column, quote

MAX_BYTES = 2**29


class Cells(NamedTuple):
    """Features [n, d] or texts [n] with their headers, the row of the file [n] of each, and the rest.

    In regression the labels are numbers [n, 1].
    """

    features: np.ndarray
    columns: tuple[str, ...]
    rows: np.ndarray
    labels: Column | np.ndarray
    tasks: Column | None


def read_csv(
    path: Path, *, label: str | None, task: str | None, text: str | None = None, regression: bool = False
) -> Cells:
    """The input is the column `text`, or else every named column but the label and the task."""
    cells = _read(path, label, task, text, regression)
    pa.default_memory_pool().release_unused()  # or Arrow would keep several times the file's size
    return cells


def _read(path: Path, label: str | None, task: str | None, text: str | None, regression: bool) -> Cells:
    content = _content(path)
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    separator, start, header = find_header(lines, label, text)
    roles = _roles(header, label, task, text)
    used = [j for j, name in enumerate(header) if name and j not in roles.values()]
    if text is None and not used:
        raise ValueError(f"row {start}: the header has no column of features.")
    table, rows = _data_rows(*read_cells(content, separator, start, len(header)), header, roles["label"])
    del content, lines
    if not len(rows):
        raise ValueError(f"no data below the header in row {start}.")
    _check_unnamed(table, rows, header, start)

    def where(i: int, j: int) -> str:
        return f"row {rows[i]}, column {quote(header[j])}"

    def categories(j: int) -> Column:
        encoded = table.column(j).combine_chunks().dictionary_encode()
        return Column(encoded.dictionary.to_pylist(), encoded.indices.to_numpy(), lambda i: where(i, j))

    numeric = (used if text is None else []) + [roles["label"]] * regression
    numbers = np.empty((len(rows), 0))
    if numeric:
        numbers = as_numbers([table.column(j) for j in numeric], separator, lambda i, k: where(i, numeric[k]))
    if regression and not (finite := np.isfinite(numbers[:, -1])).all():
        place = where(int(finite.argmin()), roles["label"])
        raise ValueError(f"{place}: the target is not a finite number. Replace it or delete the row.")
    labels = numbers[:, -1:] if regression else categories(roles["label"])
    tasks = categories(roles["task"]) if "task" in roles else None
    if text is None:
        return Cells(numbers[:, : len(used)], tuple(header[j] for j in used), rows, labels, tasks)

    j = roles["text"]
    if (empty := _blank(table.column(j))).any():
        raise ValueError(f"{where(int(empty.argmax()), j)}: the text is empty. Fill it in or delete the row.")
    if used:
        unused = ", ".join(quote(header[j]) for j in used[:8])
        warnings.warn(f"{path}: the text is the only input, so these are not used: {unused}.", stacklevel=3)
    texts = pc.replace_substring_regex(pc.utf8_trim_whitespace(table.column(j)), r"\r\n?", "\n")
    return Cells(np.array(texts.to_pylist(), object), (header[j],), rows, labels, tasks)


def _content(path: Path) -> bytes:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(
            f"{size:,} bytes is over the limit of {MAX_BYTES:,} for CSV. Use .npz, or fewer rows."
        )
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    try:
        if not content.isascii():
            content.decode()
    except UnicodeDecodeError:
        raise ValueError('not UTF-8 text. Save it as "CSV UTF-8".') from None
    check_lines(content)
    return content


def _roles(header: list[str], label: str | None, task: str | None, text: str | None) -> dict[str, int]:
    """The column of the label, and those of the task and the text if there are any."""
    roles = {"label": find_column(header, label, "label")}
    if text is not None:
        roles["text"] = find_column(header, text, "text")
    if task is not None or matches(header, None, "task"):
        roles["task"] = find_column(header, task, "task")
    for j in roles.values():
        flags = ["--label" if role == "label" else f"--{role}-column" for role in roles if roles[role] == j]
        if len(flags) > 1:
            raise ValueError(f"{flags[0]} and {flags[1]} name the same column. Choose two.")
    return roles


def _blank(column: pa.ChunkedArray) -> np.ndarray:
    return pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True).to_numpy()


def _data_rows(
    table: pa.Table, rows: np.ndarray, header: list[str], label: int
) -> tuple[pa.Table, np.ndarray]:
    """`table` and its `rows` without the empty ones. Short rows and repeats of the header are refused."""
    if (short := _blank(table.columns[-1])).any():
        empty = np.all([_blank(column) for column in table.filter(short).columns], axis=0)
        for i in np.flatnonzero(short)[~empty]:
            raise ValueError(
                f"row {rows[i]}, which starts {quote((table[0][i].as_py() or '').strip())}, has no value in "
                f"column {quote(header[-1])}. Fill it in, or delete the row if it is not data."
            )
        table, rows = table.filter(~short), rows[~short]
    suspect = pc.equal(pc.utf8_trim_whitespace(table[label]), header[label]).to_numpy()
    for row, cells in zip(rows[suspect], table.filter(suspect).to_pylist(), strict=True):
        if [cell.strip() for cell in cells.values()] == header:
            raise ValueError(f"row {row} repeats the header. Delete it.")
    return table, rows


def _check_unnamed(table: pa.Table, rows: np.ndarray, header: list[str], start: int) -> None:
    """A column with no name is empty, or else the first, with row numbers as pandas and R write them."""
    for j in (j for j, name in enumerate(header) if not name):
        if (blank := _blank(table[j])).all():
            continue
        if j > 0:
            raise ValueError(
                f"row {rows[blank.argmin()]}: column {j + 1} has a value but no name. Name it or delete it."
            )
        numbers = pc.utf8_trim_whitespace(table[j])
        if len(numbers.unique()) < len(rows) or not pc.all(pc.utf8_is_digit(numbers)).as_py():
            raise ValueError(
                f"row {start}: column 1 has no name and is not row numbers. Name it or delete it."
            )
