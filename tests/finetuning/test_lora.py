import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad
from natgrad import Batch, LoRA, Model
from natgrad.likelihoods import Categorical, Gaussian
from tests.builders import draw, normal
from tests.zoo import ZOO

KEY = jax.random.key(0)
QUICK = ["jax_spellings", "jax_tied_autoencoder", "linen_scanned_stack", "equinox_mlp"]
SLOW = ["jax_rnn", "jax_custom_vjp", "jax_experts", "linen_cnn", "linen_transformer", "linen_remat"]
SLOW += ["linen_batch_norm", "nnx_attention", "equinox_cnn", "equinox_attention"]

MODEL = Model(lambda p, x: jnp.tanh(x @ p["w"] + p["b"]) @ p["v"].T, Categorical())
PARAMS, BATCH = draw({"w": (4, 5), "b": (5,), "v": (3, 5)}), Batch(normal(6, 4), np.arange(6) % 3)


def trained(lora):
    return draw(jax.eval_shape(lora.init, KEY))


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


@pytest.mark.free_promotion
@pytest.mark.parametrize("name", QUICK + [pytest.param(name, marks=pytest.mark.slow) for name in SLOW])
def test_the_adapted_model_is_the_merged_one(name):
    case = ZOO[name]()
    lora = LoRA(case.model, case.params, case.batch, rank=2, where=lambda path: True)

    @jax.jit
    def both(lora, adapter):
        apart = jax.value_and_grad(lora.model.loss)(adapter, case.batch)
        merged = jax.value_and_grad(lambda x: case.model.loss(lora.merge(x), case.batch))(adapter)
        return apart, merged

    apart, merged = both(lora, trained(lora))
    np.testing.assert_allclose(flat(apart), flat(merged), rtol=1e-5, atol=1e-6)
    assert all(np.abs(x).max() > 0 for x in jax.tree.leaves(apart))


def test_an_adapter_starts_at_no_change_and_adds_its_product():
    lora = LoRA(MODEL, PARAMS, BATCH, rank=2)
    start, adapter = lora.init(KEY), trained(lora)
    np.testing.assert_array_equal(flat(lora.merge(start)), flat(PARAMS))
    assert jax.tree.map(jnp.shape, start) == {
        "['v']": {"a": (5, 2), "b": (2, 3)},
        "['w']": {"a": (4, 2), "b": (2, 5)},
    }
    w, v = (adapter[path]["a"] @ adapter[path]["b"] for path in ("['w']", "['v']"))
    expected = PARAMS | {"w": PARAMS["w"] + w, "v": PARAMS["v"] + v.T}
    np.testing.assert_allclose(flat(lora.merge(adapter)), flat(expected))


def test_no_product_is_formed_even_in_a_scan():
    def apply(stack, x):
        return jax.lax.scan(jax.checkpoint(lambda h, w: (jnp.tanh(h @ w.T), None)), x, stack)[0]

    model, stack, batch = (
        Model(apply, Gaussian()),
        normal(2, 200, 200) / 15,
        Batch(normal(1, 200), normal(1, 200)),
    )
    lora = LoRA(model, stack, batch, rank=8)
    penalty = lora.penalty(
        natgrad.EWC(natgrad.fisher(model, stack, batch, structure="kfac", estimator="empirical"), stack)
    )
    gradient = jax.jit(jax.grad(lambda x, lora, penalty: lora.model.loss(x, batch) + penalty(x)))
    text = gradient.lower(lora.init(KEY), lora, penalty).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and not any(line.endswith("200x200xf64>") for line in products)
    assert "optimization_barrier" in text  # the user's checkpoint


def test_where_picks_matrices_and_a_table_is_left_out_by_default():
    model = Model(lambda p, ids: jnp.tanh(p["table"][ids] @ p["inner"]) @ p["table"].T, Categorical())
    params, batch = draw({"table": (5, 3), "inner": (3, 3)}), Batch(np.arange(4))

    def picked(where):
        return list(LoRA(model, params, batch, where=where).init(KEY))

    assert picked(None) == picked("inn") == ["['inner']"]
    assert picked(["table"]) == picked(lambda path: "tab" in path) == ["['table']"]
    with pytest.raises(ValueError, match=r"'outer'.*params\['inner'\], params\['table'\]"):
        picked(["inner", "outer"])
    with pytest.raises(ValueError, match="Nothing was picked"):
        picked(lambda path: False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("structure", "options"),
    [("kfac", {}), pytest.param("kfac", {"max_factor_size": 4}, marks=pytest.mark.slow), ("diagonal", {})],
)
def test_the_penalty_is_that_of_the_merged_weights(structure, options):
    fisher, lora = (
        natgrad.fisher(MODEL, PARAMS, BATCH, structure=structure, **options),
        LoRA(MODEL, PARAMS, BATCH, rank=2),
    )
    elsewhere, adapter = jax.tree.map(lambda x: x + jnp.cos(x) / 4, PARAMS), trained(lora)
    penalty = lora.penalty(natgrad.EWC(fisher, PARAMS, 3.0) + natgrad.EWC(fisher, elsewhere, 0.5))
    offsets = [flat(lora.merge(adapter)) - flat(anchor) for anchor in (PARAMS, elsewhere)]
    expected = sum(
        strength / 2 * x @ fisher.to_dense() @ x for strength, x in zip((3, 0.5), offsets, strict=True)
    )
    np.testing.assert_allclose(jax.jit(lambda penalty: penalty(adapter))(penalty), expected)


def test_the_fisher_of_the_adapter_itself_is_refused():
    lora = LoRA(MODEL, PARAMS, BATCH, rank=2)
    adapter = lora.init(KEY)
    fisher = natgrad.operators.Diagonal.of(adapter | jax.tree.map(jnp.ones_like, adapter))
    with pytest.raises(ValueError, match="Fisher of the model itself"):
        lora.penalty(natgrad.EWC(fisher, adapter))


def test_a_composite_takes_one_adapter():
    model, data = (
        natgrad.Composite({"a": MODEL, "b": MODEL}),
        {"a": BATCH, "b": Batch(normal(2, 4), np.arange(2))},
    )
    lora = LoRA(model, PARAMS, data, rank=2)
    adapter = trained(lora)
    np.testing.assert_allclose(
        jax.jit(lora.model.loss)(adapter, data), jax.jit(model.loss)(lora.merge(adapter), data)
    )
