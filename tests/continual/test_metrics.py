import numpy as np
import pytest
from scipy import stats

from natgrad.continual.reports.metrics import calibration_error, mean_and_error, scores, shared_temperature


def test_the_matrix_is_read_as_after_by_on():
    expected = {"average": 0.7, "forgetting": 0.3, "backward transfer": -0.3}
    assert scores([[0.9, 0.5], [0.6, 0.8]]) == pytest.approx(expected)


def test_forgetting_counts_from_the_best_accuracy_once_a_task_is_learned():
    found = scores([[0.5, 1.0, 0.0], [0.9, 0.7, 0.0], [0.4, 0.6, 0.8]])
    assert found == pytest.approx({"average": 0.6, "forgetting": 0.3, "backward transfer": -0.1})


def test_one_task_divides_by_no_zero():
    assert scores([[0.9]]) == {"average": 0.9, "forgetting": 0, "backward transfer": 0}


def test_the_error_is_the_standard_error():
    assert mean_and_error([1, 2, 6]) == pytest.approx((3, stats.sem([1, 2, 6])))


def test_the_fitted_temperature_removes_the_calibration_error():
    logits, labels = np.array([[2.0, 0]] * 4), np.array([0, 0, 0, 1])
    assert calibration_error(logits, labels) == pytest.approx(1 / (1 + np.exp(-2)) - 0.75)
    assert calibration_error(logits, labels, 2 / np.log(3)) == pytest.approx(0, abs=1e-12)


@pytest.mark.filterwarnings("error")
def test_the_shared_temperature_pools_the_tasks_and_never_warns():
    logits, right = np.float32([[1, 0]] * 2), np.array([0, 0])  # rows that look like probabilities
    assert shared_temperature([(logits, right)]) == 1
    assert shared_temperature([(logits, 1 - right)]) > 1e5
    assert shared_temperature([(logits, right), (logits, np.array([0, 1]))]) == pytest.approx(1 / np.log(3))
