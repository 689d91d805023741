import errno
import os
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import natgrad
from natgrad import EWC
from tests import small

PARAMS = small.params()
FIXTURE = Path(__file__).parent / "formats" / "penalties-v1.safetensors"


def every_kind():
    structures = ["dense", "diagonal", "kfac", "ekfac", "sum"]
    return sum(
        EWC(small.fisher(s), anchor=small.params(i), strength=i + 1.0) for i, s in enumerate(structures)
    )


@pytest.mark.parametrize("build", [every_kind, lambda: small.fisher("kfac")])
def test_round_trip(tmp_path, build):
    value = build()
    natgrad.save(tmp_path / "f", value)
    loaded = natgrad.load(tmp_path / "f", like=PARAMS)
    assert jax.tree.structure(loaded) == jax.tree.structure(value)
    jax.tree.map(np.testing.assert_array_equal, loaded, value)


def test_version_1_opens():
    assert natgrad.load(FIXTURE, like=PARAMS)(small.params(9)) == pytest.approx(every_kind()(small.params(9)))


def test_other_parameters_are_named():
    with pytest.raises(ValueError, match=r"\['head'\]\['b'\]: expected \(2,\), got \(3,\).*other parameters"):
        natgrad.load(FIXTURE, like=small.params(classes=3))


def test_every_damaged_file_is_a_clear_error(tmp_path):
    good, rng, path = FIXTURE.read_bytes(), np.random.default_rng(0), tmp_path / "f"
    for place in [0, 7, 8, len(good) - 1, *rng.integers(0, len(good), 100)]:
        for data in (good[:place], good[:place] + bytes([good[place] ^ 0x41]) + good[place + 1 :]):
            path.write_bytes(data)
            with pytest.raises(ValueError, match=r"damaged|not written by|format version"):
                natgrad.load(path, like=PARAMS)


@pytest.mark.parametrize(
    ("metadata", "message"), [(None, "not written by"), ({"format": "natgrad", "version": "2"}, "Upgrade")]
)
def test_foreign_and_newer_files(tmp_path, metadata, message):
    safetensors.numpy.save_file({"x": np.ones(1)}, tmp_path / "f", metadata)
    with pytest.raises(ValueError, match=message):
        natgrad.load(tmp_path / "f", like=PARAMS)


def test_an_implicit_operator_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot be saved"):
        natgrad.save(tmp_path / "f", small.fisher("implicit"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_earlier_file_whole(tmp_path, monkeypatch, failure):
    def fail(_):
        raise failure

    path = tmp_path / "f"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        natgrad.save(path, small.fisher("diagonal"))
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"earlier")
