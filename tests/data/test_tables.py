import io
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from natgrad.data.tables import read_table


def test_a_missing_file_and_another_format_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such file"):
        read_table(tmp_path / "absent.csv")
    (tmp_path / "book.xlsx").touch()
    with pytest.raises(ValueError, match=r"book.xlsx: not a .npz, .csv"):
        read_table(tmp_path / "book.xlsx")


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def npz(x):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in [("x.npy", x), ("y.npy", npy([0, 1]))]:
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


SAMPLES = {  # name: the bytes to damage, and what wraps them afterwards
    "table.csv": (b'Title\na;b;label;task\n1,5;2;"cat";1\n3;4;dog;2\n', bytes),
    "archive.npz": (npz(npy(np.eye(2))), bytes),
    "array.npz": (npy(np.eye(2)), npz),
}
PATCHES = st.binary(max_size=3) | st.sampled_from([b'"', b";", b"\n", b"(", b"O", b"1e999", b"\xff" * 4])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", SAMPLES)
@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(edits=st.lists(st.tuples(st.integers(0, 999), PATCHES), min_size=1, max_size=3))
def test_a_damaged_file_is_read_or_refused_in_one_line(tmp_path_factory, name, edits):
    sample, wrap = SAMPLES[name]
    content, path = bytearray(sample), tmp_path_factory.getbasetemp() / name
    for position, patch in edits:
        start = position % len(content)
        content[start : start + max(len(patch), 1)] = patch
    path.write_bytes(wrap(bytes(content)))
    try:
        table = read_table(path)
    except ValueError as error:
        assert str(error).startswith(f"{path}: ")
        assert "\n" not in str(error)
    else:
        assert np.isfinite(table.features).all()
