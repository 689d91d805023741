"""Features that only tell a row's place in the file, such as ids and times.

Where the rows are sorted by class, such a column gives the label away, and every method scores 100%. A
measurement may separate the classes just as well, but it does not keep rising or falling within each class,
unless the rows were sorted by it. So a column that does is refused only if it looks like an id or a time.
"""

import re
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
_COUNTING = 0.75  # the least share of a counter's steps that are 1, and of an id's values that are distinct
_UNIX_TIME = 1e9  # seconds from 1970 to 2001
_ID = re.compile(r"(.* )?id|idx|index|row( number)?|unnamed")  # a whole name, as `_words` gives it
_TIME = re.compile(r"time|date|stamp|clock|\b(t|ts|at|sec(ond)?s?|ms|day|epoch|elapsed|recorded)\b")


def refuse_row_order(table: Table, path: Path) -> None:
    """Refuse a column that gives the labels away by their order. Warn of one that may."""
    count = len(table.labels) if table.is_test is None else int(np.sum(~table.is_test))
    if table.features.ndim > 2 or table.features.dtype == object:
        return
    x, y, names = table.features[:count].reshape(count, -1), table.labels[:count], table.columns
    if len(names) != x.shape[1]:
        names = tuple(f"{names[0]}[:, {j}]" for j in range(x.shape[1]))
    named_ids = [j for j, name in enumerate(names) if _ID.fullmatch(_words(name)) and _are_ids(x[:, j])]

    parts = [np.arange(count)]
    if table.tasks is not None:  # the file may be sorted within each task only
        parts += [np.flatnonzero(table.tasks[:count] == task) for task in range(len(table.task_names))]
    doubts = {}
    for rows in (rows for rows in parts if len(rows) >= _FEWEST_ROWS):
        for j in sorted({*named_ids, *_suspects(x, rows)}):
            values, leaks = x[rows, j], False
            if j in named_ids or _is_counter(values):
                doubts[j] = "counts the rows"
                # The target of a time series may well rise with its day or year.
                leaks = bool(table.classes or j in named_ids) and _sorts_labels(values, y[rows])
            elif table.classes and _trends_within_classes(values, y[rows]):
                doubts[j] = "follows the order of the rows, which are sorted by label"
                leaks = _are_ids(values) or _are_times(values, names[j])
            if leaks:
                raise ValueError(
                    f"{path}: column {quote(names[j])} puts the rows in the order of their labels, so it "
                    "gives the labels away. Delete it if it is an id or a time. If it is a measurement that "
                    "the rows were sorted by, shuffle them."
                )
    for j, doubt in doubts.items():
        warnings.warn(f"Column {quote(names[j])} {doubt}, yet is used as a feature.", stacklevel=3)


def _words(name: str) -> str:
    """`name` as words in lower case: "sample id" for SampleID and for sample_id."""
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)).lower()


def _suspects(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The columns that rise or fall along `rows`, or start by counting them."""
    sample = x[rows[:: -(-len(rows) // _SAMPLED_ROWS)]]
    trend = _correlation(np.apply_along_axis(_ranks, 0, sample), np.arange(len(sample)))
    return np.flatnonzero((np.abs(trend) >= _IN_ORDER) | _steps_by_one(x[rows[:_SAMPLED_ROWS]]))


def _are_ids(values: np.ndarray) -> bool:
    """Whether `values` are whole numbers that seldom repeat."""
    return not (values % 1).any() and len(np.unique(values)) >= _COUNTING * len(values)


def _are_times(values: np.ndarray, name: str) -> bool:
    """Whether the column is named like a time, or holds Unix times."""
    return bool(_TIME.search(_words(name)) or values.min() >= _UNIX_TIME)


def _is_counter(values: np.ndarray) -> bool:
    """Whether `values` count the rows. An hour of the day also steps by one, but it repeats."""
    return bool(_steps_by_one(values)) and _are_ids(values)


def _steps_by_one(values: np.ndarray) -> np.ndarray:
    """Whether `values` [n], or each column of [n, d], go up or down in steps of 1, but for some gaps."""
    steps = np.diff(values, axis=0)
    return np.maximum(np.mean(steps == 1, axis=0), np.mean(steps == -1, axis=0)) >= _COUNTING


def _sorts_labels(values: np.ndarray, y: np.ndarray) -> bool:
    """Whether the labels, in the order of `values`, change at most half as often as they would by chance.

    In a regression, whether a target is sorted.
    """
    y = y[np.argsort(values, kind="stable")]
    steps = np.diff(y, axis=0)
    if y.ndim > 1:
        return bool((steps.any(axis=0) & ((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0))).any())
    shares = np.bincount(y) / len(y)
    return bool(0 < np.count_nonzero(steps) <= len(y) * (1 - shares @ shares) / 2)


def _trends_within_classes(values: np.ndarray, y: np.ndarray) -> bool:
    """Whether the classes stand in unbroken runs, and `values` keep their trend within the runs."""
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
