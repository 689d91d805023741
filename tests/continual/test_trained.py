import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import special

from natgrad.continual import Method, Settings, Strategy, load_model, run
from tests.continual.formats import sliced, wide
from tests.runs import training_rows

pytestmark = pytest.mark.float32

FORMATS = Path(__file__).parent / "formats"


@pytest.mark.slow
def test_a_saved_model_takes_raw_rows_and_gives_the_users_labels_and_units_without_the_data(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 2)) * [100, 0.01] + [5000, 1]
    price, kinds = 3 * x[:, 0] + 1e4 * x[:, 1], np.where(x[:, 0] > 5000, "cat", "dog")
    method = Method("sgd", head="ridge", frozen=True, hyperparameters={"shrinkage": 1e-4})
    for name, y in (("price", price), ("kind", kinds)):
        np.savez(tmp_path / "rows.npz", x=x, y=y)
        settings = Settings(
            data=tmp_path / "rows.npz", hidden=(), stream="split", tasks=1, regression=y is price
        )
        run(settings, [method], out=tmp_path / name, progress=False)
    (tmp_path / "rows.npz").unlink()
    np.testing.assert_allclose(load_model(tmp_path / "price").predict(x), price, rtol=1e-4)
    model = load_model(tmp_path / "kind")
    assert np.mean(model.predict(x) == kinds) > 0.9
    for inputs, task, message in (
        (x[0], None, "shape"),
        (x, 1, "task= takes 0 to 0"),
        (x * np.nan, None, "NaN"),
    ):
        with pytest.raises(ValueError, match=message):
            model.predict(inputs, task)
    with pytest.raises(FileNotFoundError, match="for seed 1"):
        load_model(tmp_path / "kind", seed=1)

    run(
        Settings(hidden=(), tasks=1),
        [method],
        out=tmp_path / "kind",
        overwrite=True,
        keep_weights=False,
        progress=False,
    )
    assert not list(tmp_path.glob("kind/weights/*"))


@pytest.mark.slow
def test_a_penalty_of_version_1_on_a_sliced_weight_is_carried_into_its_new_block(tmp_path, monkeypatch):
    out = shutil.copytree(FORMATS / "sliced-1", tmp_path / "run")
    options = {"tasks": sliced.TASKS, "network": sliced.network, "out": out, "progress": False}
    penalties = []

    def remembered(self, state, task):
        penalties.append(jax.device_get((state.params, state.memory["penalty"][0])))
        return end_task(self, state, task)

    end_task = Strategy.end_task
    monkeypatch.setattr(Strategy, "end_task", remembered)
    with pytest.warns(UserWarning, match="outdated"):  # a new run's first penalty is a whole block
        (result,) = run(sliced.SETTINGS, [sliced.METHOD], **options).runs
    assert result.status == "finished"
    np.testing.assert_allclose(result.loss[:2], [0.62978, 0.63538], atol=1e-4)  # as version 1 went on

    # The last task is under the carried penalty and the second task's block together, which version 1 lacked.
    (w, carried), (_, both) = penalties[-2:]
    x = training_rows(sliced.SETTINGS, sliced.TASKS)[1][0]
    p = special.softmax(x @ w[:3], axis=1)
    block = np.kron(x.T @ x / len(x), np.diag(p.mean(0)) - p.T @ p / len(x))
    assert both.fisher.trace() == pytest.approx(float(carried.fisher.trace() + np.trace(block)), rel=1e-3)
    np.testing.assert_array_equal(both.anchor, w)
    rng, losses, (x, y) = (
        np.random.default_rng([0, 1, 2]),
        [],
        training_rows(sliced.SETTINGS, sliced.TASKS)[2],
    )
    rng.integers(2**32, size=2, dtype=np.uint32)  # the task's key, and then its epochs
    for rows in np.append(rng.permutation(len(x)), rng.permutation(len(x)))[:40].reshape(5, 8):
        p = special.softmax(x[rows] @ w[:3], axis=1)
        losses.append(-np.log(p[np.arange(8), y[rows]]).mean())
        gradient = np.pad(x[rows].T @ (p - np.eye(2)[y[rows]]) / 8, ((0, 1), (0, 0)))
        w = np.float32(w - 0.1 * (gradient + 3 * np.asarray(both.fisher.matvec(w - both.anchor))))
    assert result.loss[2] == pytest.approx(np.mean(losses), abs=1e-4)


@pytest.mark.slow
def test_a_program_of_version_1_keeps_its_wide_heads_its_bytes_and_its_closure(tmp_path):
    out = shutil.copytree(FORMATS / "wide-1", tmp_path / "run")
    options = {"tasks": wide.TASKS, "network": wide.network, "out": out, "progress": False}
    for _ in range(2):  # the second call reads the record that the first has written
        with pytest.warns(UserWarning, match="all 4 classes|as int32") as caught:
            (result,) = run(wide.SETTINGS, [wide.method(0.5)], **options).runs
        assert len(caught) == 2
        assert result.loss == pytest.approx([1.138, 1.122], abs=1e-3)  # as version 1 went on
    with pytest.raises(FileExistsError, match="another 'heavy'"), pytest.warns(UserWarning):
        run(wide.SETTINGS, [wide.method(0.9)], **options)
