import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from natgrad.continual import Settings, Task
from natgrad.continual.streams import Stream, augment, shown, targets_of


def stream_of(tasks=None, /, **settings):
    return Stream(Settings(**settings), tasks, None)


def drawn(stream, tasks, rows, task):
    view = tasks.view._replace(
        **{k: jnp.asarray(v) for k, v in tasks.view._asdict().items() if v is not None}
    )
    return np.asarray(shown(jnp.asarray(stream.x[rows]), view, jnp.asarray(task)))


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


@pytest.mark.slow
def test_every_task_is_permuted_in_its_own_way_after_padding():
    stream = stream_of(tasks=3, pad=1, scenario="class")
    tasks, rows = stream.draw(0), np.array([5, 5, 5])
    images = drawn(stream, tasks, rows, [0, 1, 2]).reshape(3, 100)
    for task, image in enumerate(images):
        np.testing.assert_array_equal(np.sort(image), np.sort(stream.x[5].ravel()))
        np.testing.assert_array_equal(image, drawn(stream, tasks, rows, task)[0].ravel())
    assert len(np.unique([*images, stream.x[5].ravel()], axis=0)) == 4
    assert (stream.width, tasks.view.labels[2, 7]) == (30, 27)


def test_rotation_agrees_with_scipy():
    stream = stream_of(stream="rotated", tasks=6)
    tasks = stream.draw(0)
    for task in range(6):
        expected = ndimage.rotate(stream.x[9], 30 * task, reshape=False, order=1, mode="grid-constant")
        np.testing.assert_allclose(drawn(stream, tasks, np.array([9]), task)[0], expected, atol=1e-5)


@pytest.mark.parametrize(("scenario", "heads", "width"), [("task", 4, 4), ("class", 1, 10)])
def test_an_uneven_split_follows_the_given_order(scenario, heads, width):
    order = [9, 0, 4, 2, 7, 1, 3, 8, 6, 5]
    stream = stream_of(classes_per_task=(4, 2), class_order=order, scenario=scenario)
    tasks = stream.draw(0)
    assert (stream.settings.stream, stream.count, stream.heads, stream.width) == ("split", 4, heads, width)
    assert tasks.names == stream.draw(1).names == ["9 / 0 / 4 / 2", "7 / 1", "3 / 8", "6 / 5"]
    for task, group in enumerate([order[:4], order[4:6], order[6:8], order[8:]]):
        outputs = group if scenario == "class" else list(range(len(group)))
        assert set(stream.y[tasks.train[task]]) == set(group)
        assert tasks.view.labels[task, group].tolist() == outputs
        assert np.flatnonzero(tasks.view.outputs[task]).tolist() == sorted(outputs)


def test_named_classes_are_ordered_by_name_or_number(tmp_path):
    np.savez(path := tmp_path / "pets.npz", x=np.arange(15) % 4, y=["cat", "dog", "emu"] * 5)
    for order in (["Emu", "cat", "dog"], [2, 0, 1]):
        stream = stream_of(data=path, class_order=order, tasks=3, scenario="class")
        assert stream.draw(0).names == ["emu", "cat", "dog"]


def test_own_tasks_with_global_labels_get_heads_of_their_own_classes():
    groups = np.random.default_rng(0).permutation(100).reshape(10, 10)
    parts = [(np.ones((20, 3)), np.tile(group, 2)) for group in groups]
    stream = stream_of([Task(part, part) for part in parts], scenario="task")
    tasks = stream.draw(0)
    assert stream.heads * stream.width == 100
    for task, rows in enumerate(tasks.test):
        outputs = targets_of(stream.y, tasks.view, rows, task)
        np.testing.assert_array_equal(np.sort(groups[task])[outputs], stream.y[rows])


def test_uint8_images_stay_bytes_until_they_are_drawn(tmp_path):
    images, y = np.random.default_rng(0).integers(50, 151, (10, 6, 6), np.uint8), np.arange(10) % 2
    np.savez(tmp_path / "images.npz", x_train=images, y_train=y, x_test=images, y_test=y)
    own = stream_of([Task((images, y), (images, y))], pad=1)
    saved = stream_of(data=tmp_path / "images.npz", stream="split", pad=1)
    for stream, expected in [(own, images / 255), (saved, (images - 50) / 100)]:
        batch = drawn(stream, stream.draw(0), np.arange(10), 0)
        assert (stream.x.dtype, batch.dtype, stream.example.dtype) == (np.uint8, np.float32, np.float32)
        np.testing.assert_allclose(batch, np.pad(expected, [(0, 0), (1, 1), (1, 1)]), rtol=1e-6)
    assert stream_of([Task((images[:, 0], y), (images[:, 0], y))]).example.dtype == np.int32  # token ids
    assert stream_of([Task(*[(images % 2, y)] * 2)]).example.max() == 1  # a mask


def test_own_tasks_with_fractional_targets_are_a_regression():
    x, y = np.arange(8.0).reshape(4, 2), np.arange(8).reshape(4, 2) / 4
    stream = stream_of([Task((x, y), (x, y)), Task((x, -y), (x, -y))], scenario="task")
    tasks = stream.draw(0)
    assert (stream.settings.regression, stream.heads, stream.width, stream.classes) == (True, 2, 2, ())
    rows = tasks.test[1]
    np.testing.assert_array_equal(targets_of(stream.y, tasks.view, rows, 1), -stream.x[rows] / 4)


def test_a_split_regression_has_rising_ranges_of_the_target(tmp_path):
    y = np.arange(9.0)
    np.savez(tmp_path / "line.npz", x_train=y, y_train=y, x_test=[0, 0], y_test=[20, -5])
    stream = stream_of(data=tmp_path / "line.npz", regression=True, stream="split", tasks=2, validation=0)
    tasks = stream.draw(0)
    assert tasks.names == ["0 to 4", "4 to 8"]
    assert [sorted(rows) for rows in tasks.train + tasks.test] == [[0, 1, 2, 3, 4], [5, 6, 7, 8], [10], [9]]


def test_texts_make_a_split_stream_and_give_way_to_their_features(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\n" + "".join(f"w{i},{i % 4}\n" for i in range(20)))
    stream = stream_of(data=path, text_column="text", backbone="any")
    other = stream.with_inputs(np.float32([[int(text[1:]) % 4] for text in stream.x]))
    assert (stream.settings.stream, other.draw(0).names) == ("split", stream.draw(0).names)
    np.testing.assert_array_equal(other.x[:, 0], stream.y)


@pytest.mark.parametrize(("kinds", "shape"), [(("crop", "flip"), (16, 8, 2)), (("flip",), (3, 4))])
def test_augmentation_gives_every_shift_and_mirror_image_and_nothing_else(kinds, shape):
    image = np.random.default_rng(0).uniform(size=shape).astype(np.float32)
    shifts = [(r, c, 0) for r in range(-2, 3) for c in range(-1, 2)] if "crop" in kinds else [0]
    expected = [ndimage.shift(image, shift, order=0) for shift in shifts]
    batch = np.stack([image] * 400)
    found = jax.jit(augment, static_argnums=2)(jax.random.key(0), batch, kinds)
    np.testing.assert_array_equal(
        np.unique(found, axis=0), np.unique([*expected, *np.flip(expected, 2)], axis=0)
    )
    assert augment(None, batch, ()) is batch


X, Y, BYTES = np.ones((4, 3)), np.array([0, 1, 0, 1]), np.ones((4, 2, 2), np.uint8)


@pytest.mark.parametrize(
    ("tasks", "settings", "message"),
    [
        (None, {"stream": "split", "tasks": 3}, "do not split"),
        (None, {"stream": "given"}, "names its tasks"),
        (None, {"label": "y"}, "--data"),
        (None, {"test_data": "a.csv"}, "--test-data.*--data"),
        (None, {"regression": True}, "digits has classes"),
        (None, {"classes_per_task": (5, 2), "scenario": "class"}, "does not add up to the 10"),
        (None, {"classes_per_task": (4, 2)}, "equal sizes"),
        (None, {"classes_per_task": (9, 1), "scenario": "task"}, "one class"),
        (None, {"classes_per_task": 2, "tasks": 4}, "makes 5 tasks, not 4"),
        (None, {"classes_per_task": 2, "stream": "rotated"}, "for a split stream"),
        (None, {"class_order": range(9)}, "'9' 0 times"),
        (None, {"class_order": [0, *range(10)]}, "'0' 2 times"),
        (None, {"class_order": range(1, 11)}, "'10' is none of the 10 classes"),
        (None, {"augment": "flip"}, "permuted"),
        ([Task((X, Y), (X, Y))], {"augment": "flip"}, "need images"),
        ([Task((X, Y / 2), (X, Y))], {"scenario": "class"}, "regression has no classes"),
        ([Task((X, Y * 1.0), (X, Y))], {}, "regression=True"),
        ([Task((X, Y / 2), (X, [0, 1, np.nan, 1]))], {}, "test, row 2: the target is not finite"),
        ([Task((list("abcd"), Y), (list("abcd"), Y))], {}, "--backbone"),
        ([Task((["a", None], Y[:2]), (["a"], Y[:1]))], {}, "row 1: the input is not text"),
        ([Task((BYTES, Y), (BYTES / 255, Y))], {}, "float64, but the first task's are uint8"),
        ([Task((BYTES * 2.0, Y), (BYTES * 2.0, Y))], {"backbone": "any"}, "Do not normalise"),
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
