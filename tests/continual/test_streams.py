import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from natgrad.continual import Settings, Task
from natgrad.continual.streams import Stream, inputs_of


def stream_of(tasks=None, /, **settings):
    return Stream(Settings(**settings), tasks, None)


def shown(stream, tasks, rows, task):
    view = tasks.view._replace(
        **{k: jnp.asarray(v) for k, v in tasks.view._asdict().items() if v is not None}
    )
    return np.asarray(inputs_of(jnp.asarray(stream.x), view, rows, jnp.asarray(task)))


@pytest.mark.parametrize(("scenario", "heads", "width"), [("task", 5, 2), ("domain", 1, 2), ("class", 1, 10)])
def test_a_split_deals_each_class_to_one_task(scenario, heads, width):
    stream = stream_of(stream="split", scenario=scenario)
    tasks = stream.draw(0)
    assert (stream.heads, stream.width) == (heads, width)
    pairs = [[int(name) for name in names.split(" / ")] for names in tasks.names]
    assert sorted(np.ravel(pairs)) == list(range(10))
    for task, pair in enumerate(pairs):
        assert set(stream.y[tasks.train[task]]) == set(stream.y[tasks.test[task]]) == set(pair)
        assert list(tasks.view.labels[task, pair]) == (pair if scenario == "class" else [0, 1])
    assert tasks.names == stream.draw(0).names != stream.draw(1).names


def test_training_validation_and_test_rows_are_disjoint_and_complete():
    stream = stream_of(stream="split", validation=0.25)
    tasks = stream.draw(3)
    assert sorted(np.concatenate(tasks.train + tasks.validation + tasks.test)) == list(range(1797))
    assert np.concatenate(tasks.validation).max() < stream.first_test_row <= np.concatenate(tasks.test).min()
    assert len(np.concatenate(tasks.validation)) == pytest.approx(stream.first_test_row / 4, abs=5)


def test_every_task_is_permuted_in_its_own_way_after_padding():
    stream = stream_of(tasks=3, pad=1, scenario="class")
    tasks, rows = stream.draw(0), np.array([5, 5, 5])
    images = shown(stream, tasks, rows, [0, 1, 2]).reshape(3, 100)
    for task, image in enumerate(images):
        np.testing.assert_array_equal(np.sort(image), np.sort(stream.x[5].ravel()))
        np.testing.assert_array_equal(image, shown(stream, tasks, rows, task)[0].ravel())
    assert len(np.unique([*images, stream.x[5].ravel()], axis=0)) == 4
    assert (stream.width, tasks.view.labels[2, 7]) == (30, 27)


def test_rotation_agrees_with_scipy():
    stream = stream_of(stream="rotated", tasks=6)
    tasks = stream.draw(0)
    for task in range(6):
        expected = ndimage.rotate(stream.x[9], 30 * task, reshape=False, order=1, mode="grid-constant")
        np.testing.assert_allclose(shown(stream, tasks, np.array([9]), task)[0], expected, atol=1e-5)


X, Y = np.ones((4, 3)), np.array([0, 1, 0, 1])


@pytest.mark.parametrize(
    ("tasks", "settings", "message"),
    [
        (None, {"stream": "split", "tasks": 3}, "do not split"),
        (None, {"stream": "given"}, "names its tasks"),
        (None, {"label": "y"}, "--data"),
        ([], {}, "empty"),
        ([Task((X, Y), (X, Y))], {"stream": "split"}, "names its own tasks"),
        ([Task((X, Y), (X, Y))], {"tasks": 2}, "has 1 tasks"),
        ([Task((X, Y), (X, Y))], {"network": "cnn"}, "need images"),
        ([Task((X, Y), (X[:3], Y))], {}, "expected inputs"),
        ([Task((X, Y - 1), (X, Y))], {}, "counted from 0"),
        ([Task((X * np.nan, Y), (X, Y))], {}, "finite"),
        ([Task((X, Y), (X[:0], Y[:0]), "bare")], {}, "'bare' has 3 training and 0 test"),
    ],
)
def test_an_impossible_stream_is_refused(tasks, settings, message):
    with pytest.raises(ValueError, match=message):
        stream_of(tasks, **settings).draw(0)
