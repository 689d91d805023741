"""CIFAR-10 and CIFAR-100, in the binary version that their authors publish. It holds no pickles."""

import hashlib
import tarfile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from natgrad.data.downloads import WRONG_CHECKSUM, download

MIRRORS = ("https://cave.cs.toronto.edu/kriz/",)
_PLANES = (3, 32, 32)  # a record is its labels, then the red, green and blue planes


class Source(NamedTuple):
    """An archive with its SHA-256, and what it holds."""

    archive: str
    sha256: str
    folder: str
    names: str  # the file of class names
    label_bytes: int  # CIFAR-100 has a coarse label before the fine one
    batches: dict[str, str]  # each file's SHA-256. The last is the test set.


SOURCES = {
    "cifar10": Source(
        "cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        "cifar-10-batches-bin",
        "batches.meta.txt",
        1,
        {
            "data_batch_1.bin": "cee916563c9f80d84e3cc88e17fdc0941787f1244f00a67874d45b261883ada5",
            "data_batch_2.bin": "a591ca11fa1708a91ee40f54b3da4784ccd871ecf2137de63f51ada8b3fa57ed",
            "data_batch_3.bin": "bbe8596564c0f86427f876058170b84dac6670ddf06d79402899d93ceea26f67",
            "data_batch_4.bin": "014e562d6e23c72197cc727519169a60359f5eccd8945ad5a09d710285ff4e48",
            "data_batch_5.bin": "755304fc0b379caeae8c14f0dac912fbc7d6cd469eb67a1029a08a39453a9add",
            "test_batch.bin": "8e2eb146ae340b09e24670f29cabc6326dba54da8789dab6768acf480273f65b",
        },
    ),
    "cifar100": Source(
        "cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        "cifar-100-binary",
        "fine_label_names.txt",
        2,
        {
            "train.bin": "f31298fc616915fa142368359df1c4ca2ae984d6915ca468b998a5ec6aeebf29",
            "test.bin": "d8b1e6b7b3bee4020055f0699b111f60b1af1e262aeb93a0b659061746f8224a",
        },
    ),
}


def download_cifar(cache: Path, source: Source) -> Path:
    """The archive in the folder `cache`, fetched if absent."""
    advice = f"give --data-dir a folder that holds {source.archive}"
    return download(
        cache, source.archive, MIRRORS, check=lambda path: _check(path, source.sha256), advice=advice
    )


def find_cifar(folder: Path, source: Source) -> Path:
    """The archive in `folder`, or the folder that it was unpacked to."""
    for unpacked in (folder / source.folder, folder):
        if all((unpacked / name).is_file() for name in (source.names, *source.batches)):
            return unpacked
    if (folder / source.archive).is_file():
        return folder / source.archive
    raise FileNotFoundError(
        f"{folder}: no {source.archive}, packed or unpacked. Give --data-dir the folder that holds it, or "
        "leave it out for a download. The Python version is not read; a folder of images goes to --data."
    )


def read_cifar(path: Path, source: Source) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """Training images uint8 [n, 32, 32, 3] and labels [n], the same for the test set, and the classes."""
    sums = (
        {path / name: sha256 for name, sha256 in source.batches.items()}
        if path.is_dir()
        else {path: source.sha256}
    )
    for file, sha256 in sums.items():
        try:
            _check(file, sha256)
        except ValueError as error:
            raise ValueError(f"{file}: {error}. Delete the file and get it again.") from None
    if path.is_dir():
        files = {name: (path / name).read_bytes() for name in (source.names, *source.batches)}
    else:
        with tarfile.open(path) as archive:
            members = ((PurePosixPath(member.name).name, archive.extractfile(member)) for member in archive)
            files = {name: content.read() for name, content in members if content}
    *training, test = source.batches
    arrays = []
    for names in (training, [test]):
        records = np.frombuffer(b"".join(files.pop(name) for name in names), np.uint8)
        labels, planes = np.hsplit(
            records.reshape(-1, source.label_bytes + np.prod(_PLANES)), [source.label_bytes]
        )
        arrays += [planes.reshape(-1, *_PLANES).transpose(0, 2, 3, 1).copy(), labels[:, -1].copy()]
    return arrays, tuple(files[source.names].decode().split())


def _check(path: Path, sha256: str) -> None:
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
            raise ValueError(WRONG_CHECKSUM)
