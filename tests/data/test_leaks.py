"""Columns that give away a row's place in a sorted file, and honest features that look like them."""

import numpy as np
import pytest
from sklearn.datasets import load_iris, load_wine

from natgrad.data import load_file

RNG = np.random.default_rng(0)
ROWS, NOISE = np.arange(60), RNG.normal(size=60)
SORTED = ROWS // 20
SHUFFLE = np.random.default_rng(1).permutation(60)
RISING = RNG.exponential(size=60).cumsum()


@pytest.fixture
def load(tmp_path):
    def load(column, labels, name="suspect", regression=False, **others):
        columns = {"noise": NOISE[: len(labels)], name: column, "label": labels, **others}
        rows = [list(columns), *zip(*columns.values(), strict=True)]
        (tmp_path / "data.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
        return load_file(tmp_path / "data.csv", regression=regression)

    return load


LEAKS = {
    "an id": (ROWS, SORTED),
    "an id with one gap": (ROWS + (ROWS > 30), SORTED),
    "ten rows": (RISING[:10], ROWS[:10] // 5, "time"),
    "a falling id": (-7 * ROWS, SORTED),
    "an id with many gaps": (RNG.integers(1, 50, 60).cumsum(), SORTED),
    "ids in a block for each class": (ROWS + np.array([3000, 1000, 2000])[SORTED], SORTED),
    "an id with a misplaced row": (np.where(ROWS == 9, 500, 10 * ROWS), SORTED),
    "a time": (1.7e9 + RISING, SORTED),
    "a time that only its name shows": (RISING, SORTED, "created_at"),
    "a time in whole seconds": (np.floor(100 * RISING), SORTED),
    "a time with jitter": (ROWS + NOISE, SORTED, "Timestamp"),
    "a day that several rows share": (20240101 + ROWS // 4, SORTED, "date"),
    "classes in another order": (RISING, np.array(["owl", "cat", "dog"])[SORTED], "t"),
    "classes recorded in turns": (RISING, ROWS // 15 % 2, "Time (s)"),
    "a rare class": (RISING, ROWS // 56, "seconds"),
    "rows appended later": (ROWS, np.r_[SORTED[:57], 0, 1, 0]),
    "rows shuffled after the ids were given": (3 * SHUFFLE, SORTED[SHUFFLE], "sampleID"),
}


@pytest.mark.parametrize("kind", LEAKS)
def test_a_column_that_follows_sorted_rows_is_refused(load, kind):
    with pytest.raises(ValueError, match=r"column '(?!noise).*gives the labels away. Delete"):
        load(*LEAKS[kind])


def test_a_leak_is_found_within_tasks_in_a_regression_and_in_an_archive(load, tmp_path):
    with pytest.raises(ValueError, match=r"'time'.*gives the labels away"):
        load(RISING[ROWS % 30], ROWS // 15 % 2, "time", task=ROWS // 30)
    with pytest.raises(ValueError, match=r"'id'.*gives the labels away"):
        load(ROWS + (ROWS > 30), RISING, "id", regression=True)
    np.savez(tmp_path / "data.npz", x=np.c_[NOISE, 5 * ROWS], y=SORTED)
    with pytest.raises(ValueError, match=r"'x\[:, 1\]'.*gives the labels away"):
        load_file(tmp_path / "data.npz")


OVERLAPPING = SORTED + 0.6 * NOISE
HONEST = {
    "it separates the classes": (10 * SORTED + NOISE, SORTED),
    "it does so in whole numbers": (np.round(1e4 * SORTED + 1e3 * NOISE), SORTED),
    "it is a duration": (10 * SORTED + NOISE, SORTED, "reaction time"),
    "it is constant in each class": (2 * SORTED, SORTED),
    "it is constant": (0 * ROWS, SORTED),
    "rows are sorted by it": (np.sort(OVERLAPPING), SORTED[OVERLAPPING.argsort()]),
    "rows are sorted by class, then by it": (OVERLAPPING[np.lexsort([OVERLAPPING, SORTED])], SORTED),
    "it rises, and the classes are mixed": (RISING, RNG.permutation(SORTED)),
    "it is the hour of the day": (ROWS % 24, ROWS % 24 // 12),
    "it starts again in each class": (RISING[ROWS % 20], SORTED),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", HONEST)
def test_an_honest_feature_is_read(load, kind):
    assert load(*HONEST[kind]).train_x.shape == (48, 2)


@pytest.mark.parametrize("source", [load_iris, load_wine])
def test_real_tables_are_read_however_they_are_sorted(tmp_path, source):
    x, y = source(return_X_y=True)
    orders = [np.lexsort(keys) for column in x.T for keys in ([y], [column], [column, y])]
    for order in orders:
        np.savez(tmp_path / "data.npz", x=x[order], y=y[order])
        assert len(load_file(tmp_path / "data.npz").classes) == 3


def test_a_counter_that_gives_nothing_away_is_only_named(load):
    with pytest.warns(UserWarning, match="'suspect' counts the rows"):
        load(ROWS, ROWS % 3)


def test_a_time_series_whose_target_rises_is_read(load):
    with pytest.warns(UserWarning, match="'year' counts the rows"):
        assert load(1960 + ROWS, RISING, "year", regression=True).train_y.shape == (48, 1)


@pytest.mark.parametrize("values", [RISING, np.linspace(-1, 1, 60), 18 + ROWS // 3])
def test_rows_may_be_sorted_by_the_measurement_that_decides_their_class(load, values):
    with pytest.warns(UserWarning, match="'size' follows the order of the rows"):
        assert load(values, values > np.median(values), "size").train_x.shape == (48, 2)
