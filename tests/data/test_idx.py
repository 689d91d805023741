import gzip
import hashlib
import socket
import struct

import numpy as np
import pytest

from natgrad.data import datasets, load_dataset

IMAGES = b"\0\0\x08\x03" + struct.pack(">3I", 2, 3, 4) + bytes(range(24))
LABELS = b"\0\0\x08\x01" + struct.pack(">I", 2) + bytes([7, 1])
FILES = {
    "train-images-idx3-ubyte": IMAGES,
    "train-labels-idx1-ubyte": LABELS,
    "t10k-images-idx3-ubyte": IMAGES,
    "t10k-labels-idx1-ubyte": LABELS,
}


@pytest.fixture(autouse=True)
def mirrors(monkeypatch):
    """MNIST becomes FILES, and is fetched from the addresses that a test puts in this list."""
    sums, mirrors = tuple(hashlib.sha256(content).hexdigest() for content in FILES.values()), []
    source = datasets.IDX_SOURCES["mnist"]._replace(mirrors=mirrors, sha256=sums)
    monkeypatch.setitem(datasets.IDX_SOURCES, "mnist", source)
    return mirrors


def check(data):
    np.testing.assert_allclose(data.test_x * 255, np.arange(24).reshape(2, 3, 4), rtol=1e-6)
    assert (data.train_y.tolist(), data.train_x.dtype) == ([7, 1], np.float32)


@pytest.mark.parametrize("rename", [str, "{}.gz".format, lambda name: name.replace("-idx", ".idx")])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda content: gzip.compress(content, 1, mtime=1)])
def test_a_folder_is_read_under_any_usual_name_and_wrapper(tmp_path, rename, pack):
    for name, content in FILES.items():
        (tmp_path / rename(name)).write_bytes(pack(content))
    check(load_dataset("mnist", data_dir=tmp_path))
    with pytest.raises(ValueError, match="another dataset"):
        load_dataset("fashion-mnist", data_dir=tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "checksum"),
        (b"<html>", "checksum"),
        (IMAGES[:-1], "checksum"),
        (IMAGES + b"\0", "checksum"),
        (IMAGES[:-1] + b"\0", "checksum"),
        (gzip.compress(IMAGES, mtime=0)[:-6], "cut short"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, content, cause):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(ValueError, match=f"train-images-idx3-ubyte: .*{cause}"):
        load_dataset("mnist", data_dir=tmp_path)


@pytest.fixture
def failing_mirrors(server, mirrors):
    server.files |= {f"wrong/{name}.gz": gzip.compress(data[:-1] + b"\0") for name, data in FILES.items()}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and never listening
        mirrors.append(f"http://127.0.0.1:{closed.getsockname()[1]}/")
        mirrors.extend([f"{server.url}absent/", f"{server.url}wrong/"])
        yield


@pytest.mark.usefixtures("failing_mirrors")
def test_a_download_tries_each_mirror_and_the_cache_is_used_and_checked(tmp_path, server, mirrors):
    server.files |= {f"{name}.gz": gzip.compress(content) for name, content in FILES.items()}
    mirrors.append(server.url)
    check(load_dataset("mnist"))
    server.files.clear()
    check(load_dataset("mnist"))
    (tmp_path / "cache/mnist/t10k-labels-idx1-ubyte.gz").write_bytes(LABELS[:-1] + b"\0")
    with pytest.raises(ValueError, match=r"idx1-ubyte.gz: wrong checksum.*Delete"):
        load_dataset("mnist")


@pytest.mark.usefixtures("failing_mirrors")
def test_a_failed_download_gives_each_cause_and_caches_nothing(tmp_path):
    with pytest.raises(ConnectionError, match=r"connection failed.*HTTP 404.*checksum.*--data-dir"):
        load_dataset("mnist")
    assert not list((tmp_path / "cache/mnist").iterdir())
