import functools
import gzip
import hashlib
import http.server
import socket
import struct
import threading

import numpy as np
import pytest

from natgrad.data.idx import download_idx, find_idx, read_idx

IDX = b"\0\0\x08\x03" + struct.pack(">3I", 2, 3, 4) + bytes(range(24))
SHA256 = hashlib.sha256(IDX).hexdigest()


@pytest.mark.parametrize("name", ["a-idx3", "a-idx3.gz", "a.idx3"])
@pytest.mark.parametrize("content", [IDX, gzip.compress(IDX, 1, mtime=1), gzip.compress(IDX, 9, mtime=2)])
def test_the_checksum_holds_under_any_name_and_wrapper(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    images = read_idx(find_idx(tmp_path, "a-idx3"), sha256=SHA256)
    np.testing.assert_array_equal(images, np.arange(24).reshape(2, 3, 4))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not an IDX"),
        (b"<html>", "not an IDX"),
        (IDX[:9], "cut short"),
        (IDX[:-1], "shorter"),
        (IDX + b"\0", "longer"),
        (IDX[:-1] + b"\0", "checksum"),
        (gzip.compress(IDX, mtime=0)[:-6], "cut short"),
        (gzip.compress(IDX[:4] + b"\xff" * 12, mtime=0), "promises"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, content, cause):
    (tmp_path / "images").write_bytes(content)
    with pytest.raises(ValueError, match=f"images: .*{cause}"):
        read_idx(tmp_path / "images", sha256=SHA256)


@pytest.fixture
def mirrors(tmp_path, monkeypatch):
    """Addresses on loopback: one good mirror and three that fail in different ways."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, content in [("good", IDX), ("wrong", IDX[:-1] + b"\0")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "images.gz").write_bytes(gzip.compress(content))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and never listening
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        served = {
            name: f"http://127.0.0.1:{server.server_port}/{name}/" for name in ("absent", "wrong", "good")
        }
        yield {"down": f"http://127.0.0.1:{closed.getsockname()[1]}/", **served}
        server.shutdown()


def test_a_download_tries_each_mirror_and_happens_once(tmp_path, mirrors):
    fetch = functools.partial(download_idx, tmp_path / "cache" / "set", "images", sha256=SHA256)
    path = fetch(mirrors=list(mirrors.values()))
    assert gzip.decompress(path.read_bytes()) == IDX
    assert fetch(mirrors=[mirrors["down"]]) == path


def test_a_failed_download_gives_each_cause_and_caches_nothing(tmp_path, mirrors):
    del mirrors["good"]
    with pytest.raises(ConnectionError, match=r"connection failed.*HTTP 404.*checksum.*--data-dir"):
        download_idx(tmp_path / "cache", "images", mirrors=list(mirrors.values()), sha256=SHA256)
    assert not list((tmp_path / "cache").iterdir())
