import dataclasses

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import natgrad
from natgrad.continual import Method, Network, Settings, StatefulNetwork, Task, load_model
from natgrad.continual.learner import Examples, Learner
from natgrad.continual.networks import make_network
from natgrad.continual.networks.network import paths_of
from natgrad.continual.streams import TaskView
from natgrad.pretrained import load_backbone
from natgrad.tracing.surgery import convolves
from tests.runs import SMALL, TASKS, go, interrupt_in, linear, models, numbers
from tests.tiny_backbones import WORDS, write_backbone

pytestmark = pytest.mark.float32

X = np.float32(3 + 2 * np.random.default_rng(0).normal(size=(64, 4)))
KEY = jax.random.key(0)


class Switched(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.0)(x)
        return nn.Dense(self.outputs)(nn.Dropout(0.5, deterministic=not train)(x))


def unswitched(outputs):
    return nn.Sequential(
        [nn.BatchNorm(use_running_average=True, momentum=0.0), nn.Dropout(0.5), nn.Dense(outputs)]
    )


def as_functions(outputs):
    net = nn.Sequential([nn.BatchNorm(use_running_average=True, momentum=0.0), nn.Dense(outputs)])
    return Network(net.init, net.apply)


def as_wrappers(outputs):
    net = Switched(outputs)

    def train(variables, x, key):
        return net.apply(variables, x, train=True, rngs={"dropout": key}, mutable=["batch_stats"])[0]

    return Network(net.init, lambda variables, x: net.apply(variables, x), train)


def in_nnx(outputs, rngs):
    norm, dropout = nnx.BatchNorm(4, momentum=0.0, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    return nnx.Sequential(norm, dropout, nnx.Linear(4, outputs, rngs=rngs))


def in_equinox(outputs, key):
    norm = eqx.nn.BatchNorm(4, "rows", momentum=0.0, mode="batch")
    return eqx.nn.Sequential([norm, eqx.nn.Dropout(0.5), eqx.nn.Linear(4, outputs, key=key)])


def by_hand(outputs):
    def apply(w, moments, x, key):
        if key is None:
            return (x - moments[0]) / moments[1] ** 0.5 @ w, moments
        mean, variance = x.mean(0, keepdims=True), x.var(0, keepdims=True)
        kept = jnp.where(jax.random.bernoulli(key, 0.5, x.shape), (x - mean) / variance**0.5, 0)
        return kept @ w, (mean, variance)

    return StatefulNetwork(lambda key, x: (jax.random.normal(key, (4, outputs)), (x * 0, x**0)), apply)


EQUINOX = pytest.mark.free_promotion  # its BatchNorm raises a float to an integer power


@pytest.mark.parametrize(
    "own",
    [
        Switched,
        unswitched,
        as_functions,
        as_wrappers,
        in_nnx,
        pytest.param(in_equinox, marks=EQUINOX),
        by_hand,
    ],
)
def test_statistics_track_the_data_and_dropout_acts_in_training_alone(own):
    network = make_network(SMALL, 3, own, X[:1])
    (params, state), (other, _) = network.init(KEY), network.init(jax.random.key(1))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == (12 if own is by_hand else 8 + 15)
    assert not all(map(np.array_equal, *map(jax.tree.leaves, (params, other))))

    @jax.jit
    def use(params, state):
        first, trained = network.apply(params, state, X, KEY)
        second, _ = network.apply(params, trained, X, jax.random.key(1))
        (whole, kept), (part, _) = (network.apply(params, trained, x, None) for x in (X, X[:3]))
        return first, second, whole, part, trained, kept, network.features(params, trained, X[:3])

    first, second, whole, part, trained, kept, features = use(params, state)
    assert np.allclose(first, second) == (own is as_functions)
    np.testing.assert_allclose(features, ((X - X.mean(0)) / X.std(0))[:3], rtol=0.02)
    np.testing.assert_allclose(whole[:3], part, atol=1e-3)
    assert jax.tree.structure(trained) == jax.tree.structure(state)
    jax.tree.map(np.testing.assert_array_equal, trained, kept)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "method"),
    [(as_functions, "adam"), (in_nnx, "sgd+ewc"), pytest.param(in_equinox, "sgd+kfac-ewc", marks=EQUINOX)],
)
def test_a_network_with_a_state_trains_and_is_saved_with_it(own, method, tmp_path):
    tasks = [Task(*((3 + x, y) for x, y in task[:2])) for task in TASKS[:2]]
    (result,) = go([method], tasks=tasks, network=own, out=tmp_path).runs
    model, (x, y) = load_model(tmp_path, network=own), tasks[1].test
    assert np.mean(model.predict(x) == y) == pytest.approx(result.accuracy[1][1])
    assert any(np.allclose(leaf, 3, atol=0.7) for leaf in jax.tree.leaves(model.network_state))


def test_a_module_that_brings_its_weights_is_known_by_them(tmp_path):
    def given(seed):
        return lambda outputs: eqx.nn.Linear(4, outputs, key=jax.random.key(seed))

    with pytest.warns(UserWarning, match="same weights"):
        go(["sgd"], network=given(0), seeds=2, out=tmp_path)
    with pytest.raises(FileExistsError, match="network has changed"):
        go(["sgd"], network=given(1), out=tmp_path)


def test_a_network_that_the_runner_cannot_use_is_refused_with_the_way_out():
    counted = Network(lambda *_: {"w": jnp.ones((4, 3)), "batch_stats": jnp.ones(4)}, lambda v, x: x @ v["w"])
    scaled = Network(lambda *_: jnp.ones((1, 3)), lambda w, x: x[:, :3] * w)
    for made, method, message in (
        (counted, "sgd", "no linen module updates them"),
        (scaled, "frozen+mean", "has `features`"),
        (linear(2), "sgd", r"gave logits \(\d+, 2\)"),
        (3, "sgd", "gave a int"),
    ):
        with pytest.raises(ValueError, match=message):
            go([method], network=lambda _, made=made: made)


@pytest.mark.slow
def test_the_fisher_of_a_task_uses_its_own_head_and_classes_alone():
    settings = Settings(scenario="task", tasks=2)
    learner = Learner(
        settings, make_network(settings, 6, linear, X[:1, :1]), 3, X[:1, :1], squared=False, chunk=8
    )
    params, state = learner.init(0)
    view = TaskView(np.zeros((2, 1), int), outputs=np.array([[True] * 3, [True, True, False]]))
    batches = learner.batches(state, Examples(np.ones((5, 1), "f"), np.zeros(5, int), np.int32(1)), view)
    fisher = natgrad.fisher(learner.model, params, batches)
    np.testing.assert_allclose(fisher.diagonal(), [[0, 0, 0, 0.25, 0.25, 0]], atol=1e-6)


def test_networks_start_uniform_within_the_inverse_root_of_the_fan_in():
    params, _ = make_network(Settings(network="cnn", hidden=(50,)), 40, None, np.ones((1, 8, 8))).init(KEY)
    for layer in params["params"].values():
        bound = np.prod(layer["kernel"].shape[:-1]) ** -0.5
        assert all(0.7 * bound < abs(leaf).max() <= bound for leaf in layer.values())


def test_the_resnet_has_the_published_size_and_is_seen_to_convolve():
    image = np.ones((1, 32, 32, 3), "f")
    network = make_network(
        Settings(network="resnet", channels=(64, 128, 256, 512), blocks=2), 10, None, image
    )
    params, state = jax.eval_shape(network.init, KEY)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 11_173_962  # ResNet-18 for CIFAR-10
    assert convolves(network.apply, params, state, image, None)


@pytest.mark.slow
def test_a_resnet_under_ewc_and_replay_resumes_to_the_same_result(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(3, 30, 4, 4), dtype=np.uint8)
    tasks = [Task(*[(x, np.arange(30) % 2)] * 2) for x in images[:2]]
    settings = dataclasses.replace(SMALL, network="resnet", channels=2, blocks=1, augment="flip")
    options = {
        "methods": [Method("sgd", "ewc", replay=5)],
        "settings": settings,
        "tasks": tasks,
        "network": None,
    }
    kept = {}

    def copy_and_go_on(event):
        if event.task == 1 and not kept:
            kept.update({path: path.read_bytes() for path in tmp_path.glob("[!.]*")})

    expected = go(**options, out=tmp_path, callback=copy_and_go_on)
    for path, content in kept.items():
        path.write_bytes(content)
    assert len(kept) == 2  # the record, and a checkpoint
    assert numbers(go(**options, out=tmp_path, callback=interrupt_in(0))) == numbers(expected)
    assert expected.runs[0].stored_bytes < 5 * 16 * 4 + 2 * 4 * 108 + 8  # the images are still bytes


@pytest.mark.slow
@pytest.mark.parametrize("library", ["linen", "transposed", "equinox"])
def test_lora_equals_the_merged_weights_and_has_kronecker_blocks(library):
    layers = [nn.DenseGeneral((2, 3)), nn.tanh, nn.DenseGeneral(5, axis=(1, 2)), nn.Dense(3)]
    start = [np.float32(np.random.default_rng(0).normal(size=shape)) for shape in ((5, 4), (5, 3))]
    own, freeze = {
        "linen": (lambda _: nn.Sequential(layers), ("layers_0", "layers_2")),
        "transposed": (lambda _: Network(lambda *_: start, lambda p, x: jnp.tanh(x @ p[0].T) @ p[1]), "0"),
        "equinox": (lambda outputs, key: eqx.nn.MLP(4, outputs, 5, 1, key=key), "layers/0"),
    }[library]
    whole = make_network(SMALL, 3, own, X[:1])
    adapted = make_network(dataclasses.replace(SMALL, freeze=freeze, lora=2), 3, own, X[:1])
    (weights, plain), (params, state) = whole.init(KEY), adapted.init(KEY)
    assert len(params["lora"]) == 1 + (library == "linen") and set(params["lora"]) <= set(state.frozen)
    assert not any(np.tensordot(f["a"], f["b"], 1).any() for f in params["lora"].values())
    params["lora"] = jax.tree.map(lambda x: np.asarray(x) + 0.1, params["lora"])
    changes = {path: np.tensordot(f["a"], f["b"], 1) for path, f in params["lora"].items()}
    leaves, structure = jax.tree.flatten(weights)
    merged = [
        np.asarray(leaf) + changes.get(path, 0) for path, leaf in zip(paths_of(weights), leaves, strict=True)
    ]
    expected, _ = jax.jit(whole.apply)(jax.tree.unflatten(structure, merged), plain, X, None)
    np.testing.assert_allclose(jax.jit(adapted.apply)(params, state, X, None)[0], expected, atol=2e-3)
    model = natgrad.Model(
        lambda p, x, state: adapted.apply(p, state, x, None)[0], natgrad.likelihoods.Categorical()
    )
    batch = natgrad.Batch(X, context=state)
    fisher = jax.eval_shape(lambda: natgrad.fisher(model, params, batch, structure="kfac", strict=True))
    assert len(fisher.blocks) == 1 + 2 * len(changes)


@pytest.mark.slow
def test_a_frozen_layer_stands_still_and_is_not_stored_twice():
    settings = dataclasses.replace(SMALL, hidden=5, freeze="Dense_0")
    record, found = models(["sgd+l2"], settings, network=None)
    first, _, last = found["sgd+l2"]
    assert paths_of(last.params) == ["Dense_1/bias", "Dense_1/kernel"]
    np.testing.assert_array_equal(*(model.network_state.frozen["Dense_0/kernel"] for model in (first, last)))
    assert record.runs[0].stored_bytes == 2 * 4 * 18 + 8


@pytest.mark.parametrize("options", [{}, {"lora": 1}, {"fine_tune": True, "freeze": "backbone/words"}])
@pytest.mark.slow
def test_a_backbone_reads_raw_text_in_the_saved_model(options, tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    write_backbone(tmp_path / "bert")
    words = [word for word in WORDS if word.isalpha()][:2]
    texts, labels = [f"{words[n % 2]} " * (1 + n % 3) for n in range(12)], np.arange(12) % 2
    settings = dataclasses.replace(SMALL, backbone=tmp_path / "bert", hidden=3, **options)
    method, out = "sgd" if options else "frozen+mean", tmp_path / "out"
    (result,) = go([method], settings, tasks=[Task(*[(texts, labels)] * 2)], network=None, out=out).runs
    model = load_model(out)
    assert np.mean(model.predict(texts) == labels) == pytest.approx(result.accuracy[0][0], abs=1e-6)
    if "fine_tune" in options:
        trained, first = model.params["backbone"], load_backbone(tmp_path / "bert").params
        assert not np.allclose(*(p["blocks"][0]["up"]["kernel"] for p in (trained, first)))
        np.testing.assert_array_equal(model.network_state.frozen["backbone/words"], first["words"])
    elif options:
        assert np.any(model.params["lora"]["backbone/blocks/0/value/kernel"]["b"])
    else:
        assert paths_of(model.params) == ["Dense_0/bias", "Dense_0/kernel"]  # no untrained layer in between
    write_backbone(tmp_path / "bert", seed=1)
    with pytest.raises(ValueError, match="has changed"):
        load_model(out)


@pytest.mark.slow
def test_uint8_images_reach_any_network_as_fractions_and_other_integers_unscaled():
    images, labels = np.random.default_rng(0).integers(256, size=(30, 2, 2)), np.arange(30) % 2

    def brightest(outputs):
        return Network(
            lambda *_: jnp.zeros(outputs),
            lambda w, x: 0 * w[None] + jnp.float32(x.max((1, 2)))[:, None] / 255,
        )

    for dtype, unit in ((np.uint8, 255), (np.int32, 1)):
        _, found = models(["sgd"], tasks=[Task(*[(images.astype(dtype), labels)] * 2)], network=brightest)
        outputs = found["sgd"][0].outputs(images.astype(dtype))
        np.testing.assert_allclose(255 * unit * outputs[:, 0], images.max((1, 2)), rtol=1e-5)
