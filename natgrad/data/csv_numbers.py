"""Columns of text as numbers, which must agree on one decimal mark and leave no doubt that it is one."""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from natgrad.data.labels import MAYBE_THOUSANDS, quote

_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
_TRUTH = ["false", "true", "no", "yes"]  # even places are 0
_SAMPLE = 64  # cells that are tried first, since Arrow is slow to fail on a whole column


def as_numbers(
    columns: list[pa.ChunkedArray], separator: str, where: Callable[[int, int], str]
) -> np.ndarray:
    """float64 [rows, columns]. `where(i, j)` is the place of a cell, for messages."""

    def cell(at: tuple[int, int]) -> str:
        return f"{where(*at)}: {quote(columns[at[1]][at[0]].as_py().strip())}"

    def holding(mark: str, among: Iterable[int]) -> tuple[int, int] | None:
        return _first((j, pc.match_substring(columns[j], mark)) for j in among)

    with ThreadPoolExecutor(pa.cpu_count()) as threads:
        parsed = list(threads.map(_cast, columns))
    unusual = {j: _plain(columns[j]) for j, values in enumerate(parsed) if values is None}
    for j, column in unusual.items():
        parsed[j] = _cast(column)
    failed = (j for j in unusual if parsed[j] is None)
    if at := _first((j, pc.invert(pc.match_substring_regex(unusual[j], _NUMBER))) for j in failed):
        if not unusual[at[1]][at[0]].as_py():
            raise ValueError(f"{cell(at)} is empty. Fill it in or delete the row.")
        raise ValueError(
            f"{cell(at)} is not a number. Every column but the label and the task is a feature: remove "
            "units, thousands separators, and rows or columns of notes. To classify text, see --text-column."
        )

    comma = holding(",", unusual)
    point = holding(".", range(len(columns))) if comma or separator == ";" else None
    if comma and point:
        raise ValueError(
            f"{cell(comma)} has a comma, but {cell(point)} has a point. "
            "Use one decimal mark and no thousands separators."
        )
    if (at := comma or point) and not any(_has_decimals(unusual.get(j, c)) for j, c in enumerate(columns)):
        raise ValueError(
            f"{cell(at)} is ambiguous: {',' if comma else '.'!r} may mark decimals or thousands. "
            "Remove thousands separators, or write one such number with a fourth decimal."
        )
    table = pa.table(parsed, names=[str(j) for j in range(len(parsed))])
    numbers, start = np.empty(table.shape), 0
    for batch in table.to_batches():
        numbers[start : start + len(batch)] = batch.to_tensor().to_numpy()
        start += len(batch)
    return numbers


def _cast(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    try:
        column[:_SAMPLE].cast(pa.float64())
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
        texts = [re.sub(r"\d", lambda digit: str(int(digit[0])), text) for text in column.to_pylist()]
        column = pc.replace_substring(pa.chunked_array([texts]), "−", "-")
    return pc.replace_substring(column, ",", ".")


def _has_decimals(column: pa.ChunkedArray) -> bool:
    """Whether any number has a point that cannot separate thousands."""
    doubtful = pc.match_substring_regex(column, f"^{MAYBE_THOUSANDS}$")
    return pc.any(pc.and_not(pc.match_substring(column, "."), doubtful)).as_py()


def _first(masks: Iterable[tuple[int, pa.ChunkedArray]]) -> tuple[int, int] | None:
    """The row and column of the first cell, in reading order, that is true in its column's mask."""
    return min(((i, j) for j, mask in masks if (i := pc.index(mask, True).as_py()) >= 0), default=None)
