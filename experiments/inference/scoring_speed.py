"""Fisher scoring beside statsmodels on a large logistic regression, from numpy arrays to standard errors."""

import time
from pathlib import Path

import numpy as np
import statsmodels.api as sm
import tyro

import natgrad
from experiments.common import RESULTS, write_record
from natgrad.likelihoods import Bernoulli


def main(
    *, rows: int = 1_000_000, columns: int = 50, repeats: int = 1, out: Path = RESULTS / "inference"
) -> None:
    """Write scoring_speed.json to `out`. Only natgrad's time includes the sandwich errors."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    y = (x @ rng.normal(size=columns) / columns**0.5 + rng.logistic(size=rows) > 0).astype(float)
    model = natgrad.Model(lambda w, x: x @ w, Bernoulli())

    def ours() -> np.ndarray:
        fit = natgrad.fisher_scoring(model, np.zeros(columns), (x, y))
        return np.array([fit.params, fit.standard_errors])

    def theirs() -> np.ndarray:
        fit = sm.Logit(y, x, check_rank=False).fit(disp=0)
        return np.array([fit.params, fit.bse])

    runs = [("natgrad, compiling", ours)] + [("natgrad", ours), ("Logit, check_rank=False", theirs)] * repeats
    seconds, results = {}, {}
    for name, run in runs:
        start = time.perf_counter()
        results[name] = run()
        seconds.setdefault(name, []).append(time.perf_counter() - start)
        print(f"{name}: {seconds[name][-1]:.2f} s", flush=True)
    gaps = {name: np.abs(result / results["natgrad"] - 1).max() for name, result in results.items()}
    record = {"rows": rows, "columns": columns, "seconds": seconds, "largest_relative_difference": gaps}
    write_record("scoring_speed", record, directory=out, packages=("statsmodels",))


if __name__ == "__main__":
    tyro.cli(main)
