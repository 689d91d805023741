import math

import pytest

from experiments.optimizers import batch_sizes, tuning


@pytest.mark.parametrize("first", [0.001, 0.016, 0.064])
def test_adams_rate_ends_between_two_worse_ones(first):
    def loss(rate):
        return math.nan if rate > 0.05 else math.log(rate / 0.007) ** 2

    assert tuning.best_rate(loss, first) == pytest.approx(0.008)


def test_the_table_has_the_means_over_the_seeds():
    runs = [
        {"optimizer": name, "batch_size": 1024, "test_loss": i + seed / 2, "test_accuracy": 0.8 + seed / 10}
        for i, name in enumerate(batch_sizes.OPTIMIZERS)
        for seed in range(2)
    ]
    assert batch_sizes.table(runs).endswith("| 1,024 | 0.250, 85.0% | 1.250, 85.0% | 2.250, 85.0% |")
