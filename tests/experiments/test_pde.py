"""The PDE benchmark: its reference solutions satisfy their equations, and its commands run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments.common import read_record
from experiments.pde import benchmark, report, solutions
from experiments.pde.problems import PROBLEMS

pytestmark = pytest.mark.free_promotion


@pytest.mark.slow
@pytest.mark.parametrize("name", ["helmholtz", "poisson", "kovasznay"])
def test_the_boundary_values_extend_to_a_solution_which_is_the_reference(name):
    problem = PROBLEMS[name]()
    points, values = (x[:5] for x in problem.reference())

    def solution(point):
        return -jnp.atleast_1d(problem.terms["edge"].residual(lambda _: 0.0, point))

    residuals = jax.jit(jax.vmap(lambda point: problem.terms["inside"].residual(solution, point)))(points)
    np.testing.assert_allclose(residuals, 0, atol=1e-11)
    np.testing.assert_allclose(jax.vmap(solution)(points).reshape(values.shape), values, atol=1e-14)


def test_the_shock_of_burgers_has_its_known_slope():
    """The steepest slope is known to be 152.00516, at t = 1.6037/π."""
    u = solutions.burgers(np.array([1.6037 / np.pi]), np.array([1e-6]))
    assert u[0, 0] / 1e-6 == pytest.approx(-152.00516, abs=1e-4)


def test_the_allen_cahn_solution_satisfies_its_equation():
    u = solutions.allen_cahn(500, 512, modes=512, substeps=1)
    rate, now = (u[2:] - u[:-2]) * 250, u[1:-1]
    bend = np.fft.irfft(-((np.pi * np.arange(257)) ** 2) * np.fft.rfft(now))
    np.testing.assert_allclose(rate, 1e-4 * bend + 5 * now - 5 * now**3, atol=1e-3)


@pytest.mark.slow
def test_a_race_is_recorded_resumed_and_reported(tmp_path, capsys):
    for methods in (("loop",), ("loop", "natgrad")):
        benchmark.race(
            ("helmholtz",), methods, seeds=1, seconds=0, trial_seconds=0, size="tiny", out=tmp_path
        )
    runs = read_record("race", directory=tmp_path)["runs"]
    assert [(run["method"], run["steps"]) for run in runs] == [("loop", 1), ("natgrad", 1)]
    report.report(tmp_path)
    assert f"| helmholtz | {runs[1]['error']:.1e} | {runs[0]['error']:.1e} |" in capsys.readouterr().out
    assert (tmp_path / "race.png").stat().st_size > 0
