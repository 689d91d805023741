"""Features that only tell a row's place in the file, such as ids and times.

Where the rows are sorted by class, such a column gives the label away, and every method scores 100%. A
measurement may separate the classes just as well, but it does not keep rising or falling within each class.
"""

import warnings
from pathlib import Path

import numpy as np
from scipy.special import betainc, gammaln

from natgrad.data.labels import quote
from natgrad.data.tables import Table

_FEWEST_ROWS = 10  # fewer are too often in order by chance
_SAMPLED_ROWS = 256  # enough to rule out most columns, cheaply
_IN_ORDER = 0.9  # a rank correlation with the row's number that leaves room for ties and misplaced rows
_CHANCE = 1e-4  # how often a measurement that separates the classes may look so ordered by luck
_COUNTING = 0.75  # the least share of a counter's steps that are 1, and of its values that are distinct


def refuse_row_order(table: Table, path: Path) -> None:
    """Refuse a column that gives the labels away by their order. Warn of any other that counts the rows."""
    count = len(table.labels) if table.is_test is None else int(np.sum(~table.is_test))
    if table.features.ndim > 2 or table.features.dtype == object or count < _FEWEST_ROWS:
        return
    x, y = table.features[:count].reshape(count, -1), table.labels[:count]

    def name(j: int) -> str:
        return quote(table.columns[j]) if len(table.columns) == x.shape[1] else f"{j} of {table.columns[0]}"

    parts = [np.arange(count)]
    if table.tasks is not None:  # the file may be sorted within each task only
        parts += [np.flatnonzero(table.tasks[:count] == task) for task in range(len(table.task_names))]
    for rows in (rows for rows in parts if len(rows) >= _FEWEST_ROWS):
        for j in _suspects(x, rows):
            values = x[rows, j]
            if _counter_leaks(values, y[rows]) if _is_counter(values) else _trend_leaks(values, y[rows]):
                raise ValueError(
                    f"{path}: column {name(j)} follows the order of the rows, which are sorted by label, "
                    "so it gives the labels away. Delete it if it is an id or a time. If it is a "
                    "measurement that the rows were sorted by, shuffle them."
                )
    for j in _suspects(x, parts[0]):
        if _is_counter(x[:, j]):
            warnings.warn(f"Column {name(j)} counts the rows, yet is used as a feature.", stacklevel=3)


def _suspects(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The columns that rise or fall along `rows`, or start by counting them."""
    sample = x[rows[:: -(-len(rows) // _SAMPLED_ROWS)]]
    trend = _correlation(np.apply_along_axis(_ranks, 0, sample), np.arange(len(sample)))
    return np.flatnonzero((np.abs(trend) >= _IN_ORDER) | _steps_by_one(x[rows[:_SAMPLED_ROWS]]))


def _is_counter(values: np.ndarray) -> bool:
    """Whether `values` count the rows. An hour of the day also steps by one, but it repeats."""
    return bool(_steps_by_one(values)) and len(np.unique(values)) >= _COUNTING * len(values)


def _steps_by_one(values: np.ndarray) -> np.ndarray:
    """Whether `values` [n], or each column of [n, d], go up or down in steps of 1, but for some gaps."""
    steps = np.diff(values, axis=0)
    return np.maximum(np.mean(steps == 1, axis=0), np.mean(steps == -1, axis=0)) >= _COUNTING


def _counter_leaks(values: np.ndarray, y: np.ndarray) -> bool:
    """Whether the labels, in the counter's order, change at most half as often as they would by chance.

    In a regression, whether a target is sorted.
    """
    y = y[np.argsort(values, kind="stable")]
    steps = np.diff(y, axis=0)
    if y.ndim > 1:
        return bool((steps.any(axis=0) & ((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0))).any())
    shares = np.bincount(y) / len(y)
    return bool(0 < np.count_nonzero(steps) <= len(y) * (1 - shares @ shares) / 2)


def _trend_leaks(values: np.ndarray, y: np.ndarray) -> bool:
    """Whether the classes stand in unbroken runs, and `values` keep their trend within the runs."""
    if y.ndim > 1:  # an honest feature may well rise with a sorted target
        return False
    changes = np.diff(y) != 0
    runs = np.r_[0, changes.cumsum()]
    lengths = np.bincount(runs)
    # Rows that are sorted by a measurement have short runs where the classes overlap.
    if len(lengths) == 1 or (len(lengths) > len(np.unique(y)) and lengths.min() < _FEWEST_ROWS):
        return False
    ranks, places = _ranks(values), np.arange(len(y))
    direction = np.sign(_correlation(ranks, places))
    back = direction * np.diff(values) < 0
    if back[changes].any() and not back[~changes].any():  # sorted by class, and then by this measurement
        return False
    within = _ranks(runs * len(y) + ranks)
    r = direction * _correlation(_centred(within, runs), _centred(places, runs))
    freedom = len(y) - len(lengths) - 1
    # The p-value of a correlation, but no less than that of hitting the one order among all within the runs.
    chance = max(betainc(max(freedom, 1) / 2, 0.5, max(1 - r**2, 0)), np.exp(-gammaln(lengths + 1).sum()))
    return bool(r >= _IN_ORDER and chance < _CHANCE)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share their mean rank."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2


def _centred(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """`values` less the mean of their group."""
    return values - (np.bincount(groups, values) / np.bincount(groups))[groups]


def _correlation(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Pearson's correlation of `a` [n], or each column of [n, d], with `b` [n]. It is 0 for a constant."""
    a, b = a - a.mean(axis=0), b - b.mean()
    norms = np.linalg.norm(a, axis=0) * np.linalg.norm(b)
    return b @ a / np.where(norms > 0, norms, 1)
