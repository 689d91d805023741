"""A table of a classifier's predictions: which columns are classes, and which of them each label means."""

import re
from typing import NamedTuple

import numpy as np

from natgrad.data.labels import name_key, quote
from natgrad.data.tables import Table

_NUMBERED = re.compile(r"(.*?)(\d+)(\D*)")  # logit_3, p(3), 3
_BOOKKEEPING = re.compile(  # what people save beside the predictions
    r"(y.?)?(pred(ict(ed|ion))?s?|hat)(.?(class|label))?|argmax|(.+[ _])?(id|idx|index)|row|unnamed: 0"
    r"|conf(idence)?|max.?prob.*|correct|loss|entropy|weight|fold|epoch"
)
_CHANCE = 0.05  # a class that never occurs is the prediction in at most this share of the rows


class Predictions(NamedTuple):
    """The classes' columns [n, k], each row's class [n] as one of them, and what the user should be told."""

    values: np.ndarray
    labels: np.ndarray
    notices: list[str]


def class_columns(table: Table) -> Predictions:
    """Pick the classes' columns, and match the labels to them by name, by number or by position.

    A single column is the prediction for class 1 of two.
    """
    values = table.features.reshape(len(table.labels), -1)
    names, headers = [name_key(name) for name in table.classes], [name_key(name) for name in table.columns]
    if len(headers) < values.shape[1] or len(headers) == 1:
        places = _by_position(table, values.shape[1])
        return Predictions(values, places[table.labels], [_ignored(name) for name in table.skipped])

    if any(name in headers and not name.isdecimal() for name in names):  # the labels are the columns' names
        advice = "Correct its spelling, or add a column for its class."
        _places(table, {header: j for j, header in enumerate(headers)}, advice)
    named = set(names) <= set(headers) and len(set(headers)) == len(headers)
    numbers = {}
    if not named or all(name.isdecimal() for name in names):
        numbers = _numbered(table.columns)
    if numbers:
        kept = sorted(numbers, key=numbers.__getitem__)
    else:
        whole = (values == np.floor(values)).all(axis=0) & np.isfinite(values).all(axis=0)
        stray = (whole & ~whole.all()) | [bool(_BOOKKEEPING.fullmatch(header)) for header in headers]
        kept = [j for j, header in enumerate(headers) if not stray[j] or (named and header in names)]
    if not kept:
        raise ValueError("No column holds a class's predictions. Name them logit_0, logit_1 and so on.")
    notices = [_ignored(name) for j, name in enumerate((*table.columns, *table.skipped)) if j not in kept]

    values, headers = values[:, kept], [headers[j] for j in kept]
    if named and set(names) <= set(headers):
        places = np.array([headers.index(name) for name in names])
    elif numbers:
        places = _by_number(table, [numbers[j] for j in kept])
    else:
        places = _by_position(table, len(kept))
    if not numbers and len(kept) > 1:
        notices += [
            _unlabelled(values, j, table.columns[kept[j]]) for j in range(len(kept)) if j not in places
        ]
    return Predictions(values, places[table.labels], notices)


def _numbered(columns: tuple[str, ...]) -> dict[int, int]:
    """The number of each column in the one series of names like logit_0, logit_1, if there is one."""
    series: dict[tuple[str, str], dict[int, int]] = {}
    for j, name in enumerate(columns):
        if match := _NUMBERED.fullmatch(name_key(name)):
            series.setdefault((match[1], match[3]), {})[j] = int(match[2])
    found = [numbers for numbers in series.values() if len(numbers) > 1]
    if len(found) > 1:
        first, second = (quote(columns[min(numbers)]) for numbers in found[:2])
        raise ValueError(f"Both {first} and {second} start a series of columns. Keep one, for the classes.")
    return found[0] if found else {}


def _by_number(table: Table, numbers: list[int]) -> np.ndarray:
    """The column of each label, among those of a series with these rising `numbers`."""
    names, spelled = set(map(name_key, table.classes)), [str(number) for number in numbers]
    from_one = numbers == list(range(1, len(numbers) + 1))  # as R names columns, whatever the labels
    if numbers == list(range(len(numbers))) or (from_one and {"0", "false"} & names):
        return _by_position(table, len(numbers))
    if from_one and spelled[-1] not in names and names <= set(spelled):
        raise ValueError(
            f"The columns are numbered from 1, and no label is 0 or {numbers[-1]}, so label 1 may mean the "
            "first or the second. Number the columns and the labels from 0."
        )
    return _places(
        table, {name: j for j, name in enumerate(spelled)}, "Put each class's number in its header."
    )


def _by_position(table: Table, columns: int) -> np.ndarray:
    count = max(columns, 2)
    places = {str(i): i for i in range(count)} | ({"false": 0, "true": 1} if count == 2 else {})
    advice = f"Number the classes from 0 to {count - 1}, or head one column for each class with its label."
    return _places(table, places, advice)


def _places(table: Table, places: dict[str, int], advice: str) -> np.ndarray:
    """The column of each class. The first row whose label has none is refused."""
    found = np.array([places.get(name_key(name), -1) for name in table.classes])
    if (lost := found[table.labels] < 0).any():
        row = int(lost.argmax())
        label = quote(table.classes[table.labels[row]])
        raise ValueError(f"{table.where(row)}: the label {label} belongs to no column. {advice}")
    return found


def _ignored(name: str) -> str:
    return f"Column {quote(name)} is no class's predictions, and is ignored."


def _unlabelled(values: np.ndarray, j: int, name: str) -> str:
    """The notice for a column that is no row's label. One that is often the largest is refused."""
    if (share := np.mean(values.argmax(axis=1) == j)) > _CHANCE:
        raise ValueError(
            f"No label means column {quote(name)}, yet it is the largest in {share:.0%} of the rows. Delete "
            "any column that is not a class, or name the classes' columns logit_0, logit_1 and so on."
        )
    return f"No label means column {quote(name)}. It counts as a class, so delete any column that is not one."
