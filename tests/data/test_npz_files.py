import io
import struct
import zipfile

import numpy as np
import pytest

from natgrad.data.tables import read_table

X, Y = np.arange(8.0).reshape(4, 2), np.array([1, 0, 2, 1])


@pytest.fixture
def read(tmp_path):
    def read(arrays, **options):
        np.savez_compressed(tmp_path / "data.npz", **arrays)
        return read_table(tmp_path / "data.npz", **options)

    return read


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "y": Y},
        {"X": np.asfortranarray(X, ">f4"), "y": Y[:, None].astype(float)},
        {"features": X.astype(np.uint8), "labels": Y.astype(str), "notes": np.array([{}])},
        {"probabilities": X, "labels": Y.astype(bytes)},
        {"logits": X, "probabilities": X / 8, "labels": np.eye(3)[Y]},
        {"x_train": X[:3], "y_train": Y[:3], "x_test": X[3:], "y_test": Y[3:]},
        {"train_images": X[:3], "train_labels": Y[:3], "test_images": X[3:], "test_labels": Y[3:]},
    ],
    ids="-".join,
)
def test_the_usual_spellings_give_one_table(read, arrays):
    table = read(arrays)
    np.testing.assert_array_equal(table.features, X, strict=True)
    assert (table.labels.tolist(), table.classes) == ([1, 0, 2, 1], ("0", "1", "2"))
    assert table.columns == (next(iter(arrays)),)
    np.testing.assert_array_equal(table.is_test, [False, False, False, True] if len(arrays) == 4 else None)


def test_a_class_may_be_named_na(read):
    assert read({"x": X, "y": ["NA", "EU", "NA", "EU"]}).classes == ("EU", "NA")
    with pytest.raises(ValueError, match=r"y\[2\]: the value is missing"):
        read({"x": X, "y": np.array(["NA", "EU", np.nan, "EU"], object).astype(str)})


def test_arrays_can_be_named(read):
    table = read({"x": X, "y": Y, "odd": Y == 1, "site": ["b", "a", "b", "a"]}, label="odd", task="site")
    assert (table.labels.tolist(), table.classes) == ([1, 0, 0, 1], ("0", "1"))
    assert (table.tasks.tolist(), table.task_names) == ([0, 1, 0, 1], ("b", "a"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": X, "arr_1": Y}, "no array for --label among 'arr_0', 'arr_1'"),
        ({"x": X, "features": X, "y": Y}, "any of 'x', 'features'"),
        ({"x": X, "y": Y[:3]}, r"y \[3\] must have one row for each row of x \[4, 2\]"),
        ({"x": X, "y": Y, "x_test": X}, "one row for each"),
        ({"x": X, "y": Y, "x_test": X[:, :1], "y_test": Y}, "agree in every axis"),
        ({"x": X, "y": Y, "x_test": X, "y_test": [0, 1, np.nan, 1]}, r"y_test\[2\].*missing"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"x": np.where(X == 5, np.nan, X), "y": Y}, r"x\[2, 1\] is nan"),
        ({"x": X.astype(str), "y": Y}, "Convert features"),
        ({"x": X, "y": X}, "one-hot"),
        ({"x": X, "y": Y.astype(object)}, "nothing is unpickled"),
    ],
)
def test_a_doubtful_archive_is_refused_by_cause(read, arrays, message):
    with pytest.raises(ValueError, match=f"data.npz: .*{message}"):
        read(arrays)


@pytest.mark.parametrize(
    ("values", "promised", "message"),
    [(2**20, 0, "damaged"), (2**32 - 200, 2**32 - 72, "unpacks to"), (2**29, 2**29 + 128, "values, over")],
)
def test_what_headers_promise_is_refused_unread(tmp_path, values, promised, message):
    header, path = io.BytesIO(), tmp_path / "data.npz"
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (values,)})
    np.savez(path, y=Y)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(5000))
    if promised:
        content = bytearray(path.read_bytes())
        struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + 24, promised)
        path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_table(path)
