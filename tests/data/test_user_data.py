"""Text, a separate test file, regression targets and uint8 images."""

import numpy as np
import pytest

from natgrad.data import load_file

TRAIN = "a,b,label\n1,10,cat\n3,30,dog\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        if isinstance(content, dict):
            np.savez(name, **content)
            return f"{name}.npz"
        (tmp_path / f"{name}.csv").write_bytes(content.encode())
        return f"{name}.csv"

    return lambda train, test=None, **options: load_file(
        write("train", train), test=test and write("test", test), **options
    )


def test_a_test_file_shares_the_columns_classes_and_scale(load):
    data = load(TRAIN, "Label;B;a\ndog;50;2\ncat;20;0,5\n")
    np.testing.assert_allclose(data.test_x, [[0, 3], [-1.5, 0]], atol=1e-6)
    np.testing.assert_allclose([data.input_shift, data.input_scale], [[2, 20], [1, 10]])
    assert (data.train_y.tolist(), data.test_y.tolist(), data.classes) == ([0, 1], [1, 0], ("cat", "dog"))


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        (TRAIN, TRAIN.replace("b,", "c,"), "Only one of .* has a column 'b'"),
        (TRAIN, "a,b,c,label\n1,2,3,cat\n", "Only one of .* has a column 'c'"),
        ("a,label\n1,cat\n2,dog\n", "z,label\n1,cat\n2,dog\n", "Only one of .* has a column 'a'"),
        (TRAIN, "a,b,task,label\n1,2,3,cat\n", "Only one of .* tasks"),
        (TRAIN, TRAIN + "1,2,?\n", "^test.csv: row 4, column 'label'.*missing"),
        (TRAIN, TRAIN + "1,x,cat\n", "^test.csv: row 4, column 'b'"),
        (TRAIN, TRAIN + "1,2,emu\n", "class 'emu'"),
        (
            {"x": np.eye(2), "y": [0, 1]},
            {"x": np.eye(2, 3), "y": [0, 1]},
            r"test.npz: an example has shape \(3,\)",
        ),
        (
            {"x": [1], "y": [0], "x_test": [1], "y_test": [1]},
            {"x": [1], "y": [0]},
            "train.npz has training and",
        ),
    ],
)
def test_a_test_file_that_does_not_match_is_named(load, train, test, message):
    with pytest.raises(ValueError, match=message):
        load(train, test)


def test_text_stays_as_it_was_written(load):
    train = 'Text,id,intent\r\n" Say ""hi"", then\r\ngo",7,a\r\nNA,8,b\r\n1.50,9,a\r\n5" of 雨,10,b\r\n'
    with pytest.warns(UserWarning, match="train.csv: the text is the only input.*'id'"):
        data = load(
            train, "intent\ttext\na\tWhich one, intent, or not\nb\t007\n", label="intent", text="text"
        )
    assert data.train_x.tolist() == ['Say "hi", then\ngo', "NA", "1.50", '5" of 雨']
    assert data.test_x.tolist() == ["Which one, intent, or not", "007"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('"one\ntwo",a\n ,b\n', "row 4, column 'text': the text is empty"),
        ('"one\ntwo",a\nyes, please,b\n', "row 4: column 3 has a value but no name"),
        ('fine,a\n"open,a\n"yes, please",b\n', "row 3.*quotation marks"),
    ],
)
def test_a_bad_text_is_named_by_its_line(load, rows, message):
    with pytest.raises(ValueError, match=message):
        load("text,label\n" + rows, text="text")


def test_regression_targets_are_standardised_by_the_training_rows(load):
    data = load("a;price\n1;0,5\n2;2,5\n", "a;price\n3;4,5\n", label="price", regression=True)
    np.testing.assert_allclose(np.r_[data.train_y, data.test_y], np.float32([[-1], [1], [3]]), strict=True)
    assert data.classes == ()
    y = np.random.default_rng(0).normal(5, 2, (10, 2))
    data = load({"x": y, "y": y}, regression=True)
    np.testing.assert_allclose(
        data.test_y * data.target_scale + data.target_shift, data.test_x * data.input_scale + data.input_shift
    )
    assert data.test_y.shape == (2, 2)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ("a,label\n1,2\n2,nan\n", "row 3, column 'label'.*not a finite"),
        ("a,label\n1,2\n2,cat\n", "row 3, column 'label': 'cat' is not a number"),
        ("a,label\n1,2\n2,2\n3,2\n", "same in every training row"),
        ({"x": [1, 2], "y": [1, np.inf]}, r"y\[1\] is inf"),
        ({"x": [1, 2], "y": ["a", "b"]}, "Convert targets"),
    ],
)
def test_a_bad_target_is_named(load, train, message):
    with pytest.raises(ValueError, match=message):
        load(train, regression=True)


def test_uint8_images_may_stay_so_under_the_same_checksum(load):
    x = np.uint8([[[10, 20]], [[30, 110]]])
    arrays = {"x_train": x, "y_train": [0, 1], "x_test": x * 2, "y_test": [0, 1]}
    data = load(arrays, keep_uint8=True)
    np.testing.assert_array_equal(data.train_x, x, strict=True)
    assert (data.pixel_range, data.checksum) == ((10, 110), load(arrays).checksum)
