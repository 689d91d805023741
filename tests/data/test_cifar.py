import hashlib
import tarfile

import numpy as np
import pytest

from natgrad.data import cifar, load_dataset

IMAGES = np.random.default_rng(0).integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(12) % 3


@pytest.fixture(params=cifar.SOURCES)
def published(request, tmp_path, monkeypatch):
    """A data set's name and source, with two images in each batch, laid out as its authors describe."""
    name, source, sums = request.param, cifar.SOURCES[request.param], {}
    (folder := tmp_path / "unpacked" / source.folder).mkdir(parents=True)
    (folder / source.names).write_text("ant\nbee\ncow\n\n")
    for index, file in enumerate(source.batches):
        content = b"".join(
            bytes([19] * (name == "cifar100") + [LABELS[i]])
            + b"".join(IMAGES[i, ..., c].tobytes() for c in range(3))
            for i in (2 * index, 2 * index + 1)
        )
        (folder / file).write_bytes(content)
        sums[file] = hashlib.sha256(content).hexdigest()
    with tarfile.open(tmp_path / source.archive, "w:gz") as archive:
        archive.add(folder, source.folder)
    sha256 = hashlib.sha256((tmp_path / source.archive).read_bytes()).hexdigest()
    monkeypatch.setitem(cifar.SOURCES, name, source._replace(sha256=sha256, batches=sums))
    return name, source


@pytest.mark.parametrize("place", ["", "unpacked"])
def test_the_archive_and_its_folder_give_the_images(published, tmp_path, place):
    name, source = published
    data, count = load_dataset(name, data_dir=tmp_path / place, keep_uint8=True), 2 * len(source.batches)
    np.testing.assert_array_equal(np.r_[data.train_x, data.test_x], IMAGES[:count], strict=True)
    np.testing.assert_array_equal(np.r_[data.train_y, data.test_y], LABELS[:count])
    assert (len(data.test_y), data.classes) == (2, ("ant", "bee", "cow"))
    np.testing.assert_allclose(
        load_dataset(name, data_dir=tmp_path / place).test_x, data.test_x / 255, rtol=1e-6
    )


def test_a_damaged_or_missing_file_is_named(published, tmp_path):
    name, source = published
    for folder, file in [
        (tmp_path, source.archive),
        (tmp_path / "unpacked" / source.folder, min(source.batches)),
    ]:
        (folder / file).write_bytes((folder / file).read_bytes()[:-1])
        with pytest.raises(ValueError, match=f"{file}: wrong checksum"):
            load_dataset(name, data_dir=folder)
        (folder / file).unlink()
        with pytest.raises(FileNotFoundError, match=f"no {source.archive}"):
            load_dataset(name, data_dir=folder)


def test_a_download_is_checked_and_happens_once(published, tmp_path, server, monkeypatch):
    name, source = published
    monkeypatch.setattr(cifar, "MIRRORS", [server.url])
    server.files[source.archive] = b"<html>"
    with pytest.raises(ConnectionError, match=f"wrong checksum.*--data-dir.*{source.archive}"):
        load_dataset(name)
    server.files[source.archive] = (tmp_path / source.archive).read_bytes()
    first = load_dataset(name)
    server.files.clear()
    np.testing.assert_array_equal(load_dataset(name).train_x, first.train_x)


@pytest.mark.parametrize("fault", ["busy", "cut short"])
def test_a_download_is_tried_again_and_shows_progress(
    published, tmp_path, server, monkeypatch, capsys, fault
):
    name, source = published
    monkeypatch.setattr(cifar, "MIRRORS", [server.url])
    server.files[source.archive] = (tmp_path / source.archive).read_bytes()
    server.faults = [fault, fault]
    np.testing.assert_array_equal(load_dataset(name, keep_uint8=True).train_x[:2], IMAGES[:2])
    assert "100%" in capsys.readouterr().err
