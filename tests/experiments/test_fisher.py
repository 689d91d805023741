"""The Fisher's experiments, at a tiny size."""

import jax
import pytest

from experiments.common import read_record
from experiments.fisher import kl_expansion, networks, speed

pytestmark = [pytest.mark.slow, pytest.mark.free_promotion]


def test_the_error_of_the_quadratic_form_is_cubic(tmp_path):
    kl_expansion.main(images=40, out=tmp_path)
    record = read_record("kl_expansion", directory=tmp_path)
    assert [result["power"] for result in record["expansion"].values()] == pytest.approx([3, 3], abs=0.1)
    assert (tmp_path / "kl_expansion.png").stat().st_size


@pytest.mark.float32
def test_the_timed_methods_compute_the_same_diagonal(tmp_path):
    speed.main(networks=("mlp",), scale=1 / 128, out=tmp_path)
    record = read_record("speed", directory=tmp_path)
    assert record["networks"]["mlp"]["diagonal"]["vmap(grad)"]["difference"] < 1e-5
    assert (tmp_path / "speed.png").stat().st_size


@pytest.mark.parametrize("name", networks.NETWORKS)
def test_each_timed_network_gives_ten_logits(name):
    params, x, _ = networks.draw(name, 2)
    assert jax.eval_shape(networks.NETWORKS[name].apply, params, x).shape == (2, 10)
