"""Columns of labels or tasks, as people write them, turned into indices and names."""

import re
import unicodedata
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
MAYBE_THOUSANDS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
_MISSING = {"", "<na>", "#n/a", "#value!", "#ref!", "#div/0!", "#name?"}
_MAYBE_MISSING = {"?", "na", "n/a", "nan", "null"}  # or names: NA is also North America


class Column(NamedTuple):
    """Row i holds `spellings[codes[i]]`; `where(i)` is its place in the file, for messages."""

    spellings: list[str]
    codes: np.ndarray
    where: Callable[[int], str]


def joined(first: Column, second: Column) -> Column:
    """The rows of `first`, then those of `second`."""
    numbers = {text: i for i, text in enumerate(dict.fromkeys(first.spellings + second.spellings))}
    codes = [np.array([numbers[text] for text in part.spellings])[part.codes] for part in (first, second)]
    split = len(first.codes)
    return Column(
        list(numbers),
        np.concatenate(codes),
        lambda i: first.where(i) if i < split else second.where(i - split),
    )


def fold(text: str) -> str:
    """`text` without differences of letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def quote(text: str) -> str:
    """`text` for a message: short, on one line, with control characters escaped."""
    return repr(text if len(text) <= 30 else text[:30] + "...")


def refuse_missing(column: Column, is_name: Callable[[int], bool], advice: str) -> None:
    """Refuse the first row with no value. `is_name(row)` tells whether a word such as NA is meant as a name.

    Among numbers it never is.
    """
    keys = [name_key(spelling) for spelling in column.spellings]
    suspects = [code for code, key in enumerate(keys) if key in _MISSING | _MAYBE_MISSING]
    others = set(keys) - _MISSING - _MAYBE_MISSING
    among_numbers = others and all(map(NUMBER.fullmatch, others))
    for row in np.flatnonzero(np.isin(column.codes, suspects)):
        certain = among_numbers or keys[column.codes[row]] in _MISSING
        if certain or not is_name(row):
            raise ValueError(
                f"{column.where(row)}: the value is missing ({quote(column.spellings[column.codes[row]])}). "
                + ("Fill it in or delete the row." if certain else advice)
            )


def encode(column: Column, *, sort_text: bool) -> tuple[np.ndarray, tuple[str, ...]]:
    """Indices [n] and the names that they point to.

    Whole numbers come first, in numeric order. Text follows, sorted or in order of appearance.
    """
    _, first, counts = np.unique(column.codes, return_index=True, return_counts=True)
    texts = [unicodedata.normalize("NFC", spelling).strip() for spelling in column.spellings]
    groups: dict[int | str, list[int]] = {}
    for i in np.argsort(first):
        groups.setdefault(_meaning(texts[i], column.where(first[i])), []).append(i)

    whole = {i: texts[i] for key, members in groups.items() if isinstance(key, int) for i in members}
    _refuse_thousands(whole, lambda i: column.where(first[i]))
    words = [key for key in groups if isinstance(key, str)]
    numbers = sorted(key for key in groups if isinstance(key, int))
    keys: list[int | str] = [*numbers, *(sorted(words) if sort_text else words)]
    indices, names = np.empty(len(texts), np.int32), []
    for index, key in enumerate(keys):
        indices[groups[key]] = index
        if isinstance(key, int):
            names.append(str(key))
            continue
        usual = max(groups[key], key=counts.__getitem__)
        names.append(texts[usual])
        for i in (i for i in groups[key] if texts[i] != texts[usual]):
            found, other = f"{column.where(first[i])}: {quote(texts[i])}", quote(texts[usual])
            if len(key) <= 2:  # letters and genotypes: "a" and "A", "Aa" and "AA"
                raise ValueError(
                    f"{found} may or may not mean {other} ({column.where(first[usual])}). "
                    "Spell them alike, or give them names that differ by more than letter case."
                )
            warnings.warn(f"{found} is read as {other}.", stacklevel=2)
    return indices[column.codes], tuple(names)


def _refuse_thousands(numbers: dict[int, str], where: Callable[[int], str]) -> None:
    """1,000 is one only where every number has three decimals. Beside 1 or 500 it may be a thousand."""
    for i, text in numbers.items():
        if not re.fullmatch(MAYBE_THOUSANDS, text.replace("−", "-")):
            continue
        if other := next((other for other in numbers.values() if not other.endswith(text[-4:])), None):
            raise ValueError(
                f"{where(i)}: {quote(text)} is ambiguous beside {quote(other)}: {text[-4]!r} may mark "
                "decimals or thousands. Write whole numbers with digits alone."
            )


def name_key(text: str) -> str:
    """What all spellings of a label share."""
    return fold(text).replace("−", "-").rstrip(".")


def _meaning(text: str, where: str) -> int | str:
    """The whole number that `text` spells, or else what all spellings of its name share."""
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValueError(f"{where}: {quote(text)} holds a line break or control character. Remove it.")
    key = name_key(text)
    if not NUMBER.fullmatch(key):
        return key
    value = float(key.replace(",", "."))
    if not value.is_integer() or abs(value) >= 2**53:
        raise ValueError(
            f"{where}: {quote(text)} is no category. Use text, or whole numbers below 2^53. "
            "For a number to predict, see --regression."
        )
    return int(value)
