from pathlib import Path

import jax
import numpy as np
import pytest

import natgrad

NO_LIMIT = str(2**63 - 4096)  # in version 1


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator has its own memory")
@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": "1000\n"}),
        ("0::/job/step", {"job/step/memory.max": "max\n", "job/memory.max": "1000\n", "memory.max": "5000"}),
        ("3:cpu:/a\n2:memory:/docker/1f\n0::/", {"memory/memory.limit_in_bytes": "1000\n"}),
        (
            "2:blkio,memory:/job/step",
            {"memory/job/step/memory.limit_in_bytes": "1000", "memory/memory.limit_in_bytes": NO_LIMIT},
        ),
    ],
)
def test_the_lowest_limit_of_a_containers_cgroups_holds(monkeypatch, groups, limits):
    files = {"/proc/self/cgroup": groups} | {f"/sys/fs/cgroup/{name}": text for name, text in limits.items()}
    read_text = Path.read_text

    def read(path, *args, **options):
        if "cgroup" not in path.parts:
            return read_text(path, *args, **options)
        if path.as_posix() not in files:
            raise FileNotFoundError(path)
        return files[path.as_posix()]

    monkeypatch.setattr(Path, "read_text", read)
    model = natgrad.Model(lambda w, x: x @ w, natgrad.likelihoods.Gaussian())
    with pytest.raises(ValueError, match="has 1 kB of memory"):
        natgrad.fisher(model, np.ones(20), natgrad.Batch(np.ones((1, 20))), structure="dense")
