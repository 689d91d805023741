"""A CSV file's columns, each converted to what its role asks for: numbers, categories or texts."""

import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from natgrad.data.csv_cells import Cells, find_column, is_blank, matching, read_cells
from natgrad.data.labels import MAYBE_THOUSANDS, Column, quote, refuse_missing
from natgrad.data.raw_tables import RawTable, first_not_finite

_FLOAT = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
_TRUTH = ["false", "true", "no", "yes"]  # even places are 0
_TO_ASCII = str.maketrans("−－．０１２３４５６７８９", "--.0123456789")


def read_csv(
    path: Path, label: str | None, task: str | None, text: str | None, *, regression: bool, predictions: bool
) -> RawTable:
    """The input is the column `text`, or else every column but the label and the task."""
    cells = read_cells(path, label=label, text=text)
    header = cells.table.column_names
    label = find_column(header, label, "label")
    if text is not None:
        text = find_column(header, text, "text")
    if task is not None or matching(header, None, "task"):
        task = find_column(header, task, "task")
    if label in (task, text) or (task and task == text):
        raise ValueError(
            "Two of --label, --task-column and --text-column name the same column. Give each its own."
        )

    others = [name for name in header if name not in (label, task, text)]
    is_unused = _has_no_number if predictions else _repeats_a_text
    skipped = tuple(name for name in others if text or is_unused(cells.table[name]))
    features = [name for name in others if name not in skipped]
    if not text and not features:
        raise ValueError(
            "the table has no column of features. Add one beside the label and the task, or give "
            "--text-column."
        )
    if skipped and not predictions:  # whose report names them
        reason = "the text is the only input" if text else "a text that never changes is no feature"
        unused = ", ".join(map(quote, skipped[:8]))
        warnings.warn(f"{path}: {reason}, so these columns are not used: {unused}.", stacklevel=4)

    numeric = [*features, label] if regression else features
    numbers = _numbers(cells, numeric) if numeric else np.empty((0, 0))
    if at := first_not_finite(numbers, minus_infinity=predictions):
        raise ValueError(f"{_show(cells, at[0], numeric[at[1]])} is not a finite number. Replace it.")
    table = RawTable(
        features=_texts(cells, text) if text else numbers[:, : len(features)],
        columns=(text,) if text else tuple(features),
        labels=numbers[:, -1:] if regression else _categories(cells, label),
        tasks=_categories(cells, task) if task else None,
        has_header=True,
        skipped=skipped,
    )
    del cells
    pa.default_memory_pool().release_unused()  # Arrow would keep several times the size of the file
    return table


def _categories(cells: Cells, name: str) -> Column:
    """A column of labels or tasks. A word such as NA is a name in quotes, and missing without them."""
    encoded = cells.table[name].combine_chunks().dictionary_encode()
    spellings, codes, lines = encoded.dictionary.to_pylist(), encoded.indices.to_numpy(), cells.lines
    column = Column(spellings, codes, lambda row: f"row {lines[row]}, column {quote(name)}")
    advice = "Fill it in, delete the row, or put it in quotes if it is a name."
    refuse_missing(column, lambda row: cells.in_quotes(row, spellings[codes[row]]), advice)
    return column


def _texts(cells: Cells, name: str) -> np.ndarray:
    """An object array [n] of the column's texts, without the spaces at their ends."""
    if (empty := is_blank(cells.table[name])).any():
        where = cells.where(int(empty.argmax()), name)
        raise ValueError(f"{where}: the text is empty. Fill it in or delete the row.")
    return np.array(pc.utf8_trim_whitespace(cells.table[name]).to_pylist(), object)


def _numbers(cells: Cells, names: list[str]) -> np.ndarray:
    """float64 [n, columns]."""
    numbers, respelled = {}, {}
    for name in names:
        if (values := _cast(cells.table[name])) is None:
            respelled[name] = _respelled(cells.table[name])
            values = _cast(respelled[name])
        if values is None:
            row = pc.index(pc.match_substring_regex(respelled[name], _FLOAT), False).as_py()
            if not respelled[name][row].as_py():
                raise ValueError(f"{_show(cells, row, name)} is empty. Fill it in or delete the row.")
            raise ValueError(
                f"{_show(cells, row, name)} is not a number. Every column but the label and the task is a "
                "feature: remove units, thousands separators, and rows or columns of notes. To classify "
                "text, see --text-column."
            )
        numbers[name] = values
    _check_decimal_mark(cells, names, respelled)
    return np.concatenate([batch.to_tensor().to_numpy() for batch in pa.table(numbers).to_batches()])


def _check_decimal_mark(cells: Cells, names: list[str], respelled: dict[str, pa.ChunkedArray]) -> None:
    """The columns must agree on a mark, and some number must show that it does not separate thousands."""

    def first_with(mark: str, among: list[str]) -> str | None:
        rows = ((pc.index(pc.match_substring(cells.table[name], mark), True).as_py(), name) for name in among)
        return next((_show(cells, row, name) for row, name in rows if row >= 0), None)

    def has_decimals(column: pa.ChunkedArray) -> bool:
        doubtful = pc.match_substring_regex(column, f"^{MAYBE_THOUSANDS}$")
        return pc.any(pc.and_not(pc.match_substring(column, "."), doubtful)).as_py()

    comma = first_with(",", list(respelled))
    point = first_with(".", names) if comma or cells.separator == ";" else None
    if comma and point:
        raise ValueError(
            f"{comma} has a comma, but {point} has a point. Use one decimal mark and no thousands separators."
        )
    if (comma or point) and not any(has_decimals(respelled.get(name, cells.table[name])) for name in names):
        raise ValueError(
            f"{comma or point} is ambiguous: {',' if comma else '.'!r} may mark decimals or thousands. "
            "Remove thousands separators, or write one such number with a fourth decimal."
        )


def _has_no_number(column: pa.ChunkedArray) -> bool:
    return _cast(column) is None and not pc.any(pc.match_substring_regex(_respelled(column), _FLOAT)).as_py()


def _repeats_a_text(column: pa.ChunkedArray) -> bool:
    repeats = len(column) > 1 and column[0] == column[-1] and _has_no_number(column[:1])
    return repeats and len(column.unique()) == 1


def _cast(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    try:
        column[:64].cast(pa.float64())  # Arrow is slow to fail on a whole column
        return column.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _respelled(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """`column` in ASCII without spaces, with a decimal point, and with truth values as 0 and 1."""
    column = pc.utf8_trim_whitespace(column)
    if column[0].as_py().lower() in _TRUTH:
        places = pc.index_in(pc.utf8_lower(column), pa.array(_TRUTH))
        return pc.coalesce(pc.bit_wise_and(places, 1).cast(pa.string()), column)
    if not pc.all(pc.string_is_ascii(column)).as_py():
        column = pa.chunked_array([[cell.translate(_TO_ASCII) for cell in column.to_pylist()]])
    return pc.replace_substring(column, ",", ".")


def _show(cells: Cells, row: int, name: str) -> str:
    return f"{cells.where(row, name)}: {quote(cells.table[name][row].as_py().strip())}"
