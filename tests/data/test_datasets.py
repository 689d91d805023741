import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.preprocessing import StandardScaler

from natgrad.data import load_dataset, load_file


def test_digits_are_split_by_class_and_never_differently():
    data, digits = load_dataset("digits"), load_digits()
    rows = np.r_[
        np.c_[data.train_x.reshape(-1, 64), data.train_y], np.c_[data.test_x.reshape(-1, 64), data.test_y]
    ]
    assert sorted(rows.tolist()) == sorted(np.c_[digits.data / 16, digits.target].tolist())
    assert np.abs(np.bincount(data.test_y) - np.bincount(digits.target) / 5).max() <= 0.5
    assert (data.test_x.shape, data.test_x.dtype, data.test_y.dtype) == ((359, 8, 8), np.float32, np.int32)
    assert data.checksum.startswith("97f208163ddf4e2f")  # published results depend on this split


def test_wrong_options_are_named(tmp_path):
    with pytest.raises(ValueError, match="Choose from digits, mnist, fashion-mnist"):
        load_dataset("cifar")
    with pytest.raises(ValueError, match="digits needs no --data-dir"):
        load_dataset("digits", data_dir=tmp_path)
    with pytest.raises(FileNotFoundError, match="no train-images-idx3-ubyte"):
        load_dataset("mnist", data_dir=tmp_path)


@pytest.fixture
def load(tmp_path):
    def load(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return load_file(tmp_path / "data.npz")

    return load


@pytest.mark.parametrize("unit", [1, 1e300, 1e-300])
def test_vectors_are_standardised_by_training_rows_alone(load, unit):
    x, y = np.random.default_rng(0).normal(3, 2, (12, 3)), np.arange(12) % 2
    x[:7, 2] = 0.1
    x[7:] += 50
    data = load(x_train=x[:7] * unit, y_train=y[:7], x_test=x[7:] * unit, y_test=y[7:])
    expected = StandardScaler().fit(x[:7]).transform(x) * [1, 1, 0]
    np.testing.assert_allclose(np.r_[data.train_x, data.test_x], expected, rtol=1e-6)


def test_images_share_one_scale(load):
    x = np.uint8([[[10, 20]], [[30, 110]]])
    data = load(x_train=x, y_train=[0, 1], x_test=x * 2, y_test=[0, 1])
    np.testing.assert_allclose(data.train_x, [[[0, 0.1]], [[0.2, 1]]], rtol=1e-6)
    np.testing.assert_allclose(data.test_x, [[[0.1, 0.3]], [[0.5, 2.1]]], rtol=1e-6)


def test_each_class_of_each_task_gives_a_fifth(load):
    group = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 3], [2, 10, 15, 20]))
    data = load(x=group, y=group % 2, task=group // 2)
    assert np.bincount(2 * data.test_task + data.test_y).tolist() == [1, 2, 3, 4]
    assert np.bincount(2 * data.train_task + data.train_y).tolist() == [1, 8, 12, 16]
    order = np.unique(data.train_x[:, 0], return_inverse=True)[1]
    np.testing.assert_array_equal(order, 2 * data.train_task + data.train_y)


def test_the_checksum_follows_the_content_and_not_the_format(load, tmp_path):
    (tmp_path / "data.csv").write_text("a;label\n0,5;0\n1;1\n2;0\n3;1\n")
    checksum = load_file(tmp_path / "data.csv").checksum
    assert checksum.startswith("031fea9e6a24d7ec")  # stored runs resume only while this holds
    assert checksum == load(x=[[0.5], [1], [2], [3]], y=[0, 1, 0, 1]).checksum
    assert checksum != load(x=[[0.5], [1], [2], [4]], y=[0, 1, 0, 1]).checksum
    assert checksum != load(x=[[0.5], [1], [2], [3]], y=[0, 1, 1, 0]).checksum


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": [1] * 5}, "every label is '1'"),
        ({"y": ["a", "a", "b", "b", "Total"]}, "class 'Total', with 1 row"),
        ({"y": [0, 0, 1, 1, 1], "task": [0, 0, 0, 0, 7]}, "task '7'"),
        ({"y": [0, 0, 1, 1, 1], "x_test": [1e300, 0], "y_test": [0, 1]}, "1e38"),
    ],
)
def test_data_that_cannot_be_scored_is_refused(load, arrays, message):
    with pytest.raises(ValueError, match=message):
        load(x=np.arange(5), **arrays)
