import shutil
from pathlib import Path

import numpy as np
import pytest

from natgrad.continual import Method, Settings, load_model, run
from tests.continual.formats import sliced, wide

pytestmark = pytest.mark.float32

FORMATS = Path(__file__).parent / "formats"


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


def test_version_1_of_the_weights_still_loads_and_a_damaged_file_is_refused(tmp_path):
    model = load_model(FORMATS / "weights-1.safetensors")
    assert model.predict([[-3.0], [3.0]]).tolist() == [0, 1]
    data = (FORMATS / "weights-1.safetensors").read_bytes()
    for damaged in (b"", data[:-1], data[:-1] + b"x", data.replace(b'"version":"1"', b'"version":"9"')):
        (tmp_path / "w").write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            load_model(tmp_path / "w")


def test_a_penalty_of_version_1_on_a_sliced_weight_is_carried_into_its_new_block(tmp_path):
    out = shutil.copytree(FORMATS / "sliced-1", tmp_path / "run")
    options = {"tasks": sliced.TASKS, "network": sliced.network, "out": out, "progress": False}
    (result,) = run(sliced.SETTINGS, [sliced.METHOD], **options).runs
    assert result.status == "finished"
    assert result.loss[1] == pytest.approx(0.63538, abs=1e-4)  # as version 1 went on; 0.63198 with no penalty


def test_a_program_of_version_1_keeps_its_wide_heads_its_bytes_and_its_closure(tmp_path):
    out = shutil.copytree(FORMATS / "wide-1", tmp_path / "run")
    options = {"tasks": wide.TASKS, "network": wide.network, "out": out, "progress": False}
    for _ in range(2):  # the second call reads the record that the first has written
        with pytest.warns(UserWarning, match="all 4 classes|as int32") as caught:
            (result,) = run(wide.SETTINGS, [wide.method(0.5)], **options).runs
        assert len(caught) == 2
        assert result.loss == pytest.approx([1.138, 1.122], abs=1e-3)  # as version 1 went on
    with pytest.raises(FileExistsError, match="optimizer was"), pytest.warns(UserWarning):
        run(wide.SETTINGS, [wide.method(0.9)], **options)
