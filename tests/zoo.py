"""Tiny models as users write them, each with the plan that docs/models.md promises for it.

`ZOO[name]()` builds a `Case`. Every leaf is expected to be Kronecker unless `diagonal=` names it.
"""

from collections.abc import Callable

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from natgrad import likelihoods as lik
from tests.builders import (
    ROWS,
    STEPS,
    WORDS,
    Case,
    dense,
    equinox,
    flat,
    free_promotion,
    from_nnx,
    layer,
    linen,
    normal,
    plain,
    tokens,
)

ZOO: dict[str, Callable[[], Case]] = {}
MLP = {"first": layer(4, 3), "last": layer(3, 2)}


def register(build):
    ZOO[build.__name__] = free_promotion()(build)
    return build


@register
def jax_spellings():
    def apply(p, x):
        x = jnp.tanh(x @ p["transposed"]["w"].T + p["transposed"]["b"])
        x = jnp.tanh(jnp.einsum("oi,bi->ob", p["einsum"]["w"], x).T)
        x = jnp.tanh(jax.jit(dense)(p["jit"], x))
        x = jnp.tanh(jax.vmap(lambda row: p["vmap"]["b"] + p["vmap"]["w"] @ row)(x))
        return x @ p["reshaped"]["w"].reshape(2, 3)

    shapes = {"transposed": {"w": (3, 4), "b": (3,)}, "einsum": {"w": (3, 3)}, "jit": layer(3, 3)}
    shapes |= {"vmap": {"w": (2, 3), "b": (2,)}, "reshaped": {"w": (6,)}}
    return plain(apply, shapes, normal(ROWS, 4), unshared=True)


@register
def jax_logistic():
    shapes = {"line": {"w": (4,), "b": jax.ShapeDtypeStruct((), float)}}
    options = {"weights": jnp.array([2.0, 0.0, 0.5]), "unshared": True}
    return plain(lambda p, x: dense(p["line"], x), shapes, normal(ROWS, 4), lik.Bernoulli(), **options)


@register
def jax_weight_used_twice():
    def apply(p, x):
        return dense(p["both"], jnp.tanh(dense(p["both"], x)))

    return plain(apply, {"both": layer(3, 3)}, normal(ROWS, 3), lik.Gaussian(scale=0.5))


@register
def jax_tied_autoencoder():
    def apply(p, x):
        return jnp.tanh(x @ p["w"]) @ p["w"].T

    return plain(apply, {"w": (3, 2)}, normal(ROWS, 3), lik.Laplace(scale=2.0))


@register
def jax_rnn():
    def apply(p, x):
        def step(h, x_t):
            h = jnp.tanh(dense(p["in"], x_t) + h @ p["recurrent"])
            return h, h

        return jax.lax.scan(step, jnp.zeros((len(x), 2)), x.swapaxes(0, 1), reverse=True)[1].swapaxes(0, 1)

    return plain(apply, {"in": layer(4, 2), "recurrent": (2, 2)}, normal(ROWS, STEPS, 4), lik.Poisson())


@register
def jax_lora():
    def apply(p, x, frozen):
        return dense(frozen["last"], jnp.tanh(dense(frozen["first"], x) + x @ p["down"]["w"] @ p["up"]["w"]))

    frozen = {"first": {"w": normal(4, 3), "b": normal(3)}, "last": {"w": normal(3, 2), "b": normal(2)}}
    shapes = {"down": {"w": (4, 2)}, "up": {"w": (2, 3)}}
    return plain(apply, shapes, normal(ROWS, 4), context=frozen, unshared=True)


@register
def jax_pytree_inputs():
    def apply(p, x):
        return dense(p["last"], jnp.tanh(dense(p["first"], x["real"]) + p["table"][x["ids"][0]].sum(1)))

    inputs = {"real": normal(ROWS, 4), "ids": (tokens(),)}
    return plain(apply, MLP | {"table": (WORDS, 3)}, inputs, lik.HeteroscedasticGaussian())


@register
def jax_custom_vjp():
    rounded = jax.custom_vjp(lambda x: jnp.round(4 * x) / 4)  # its own derivative is zero
    rounded.defvjp(lambda x: (rounded(x), None), lambda _, g: (g,))

    def apply(p, x):
        return dense(p["last"], rounded(dense(p["first"], x)))

    return plain(apply, MLP, normal(ROWS, 4), lik.Binomial(3), unshared=True)


@register
def jax_experts():
    def apply(p, x):
        return jnp.einsum("bei,eio->bo", jnp.tanh(jnp.einsum("bi,eio->beo", x, p["up"])), p["down"]) + (
            jnp.einsum("bei,eio->beo", x.reshape(-1, 2, 2), p["grouped"]).prod(1)
        )

    shapes = {"up": (2, 4, 3), "down": (2, 3, 2), "grouped": (2, 2, 2)}
    return plain(apply, shapes, normal(ROWS, 4), lik.Gamma(shape=2.0))


@register
def jax_transformed_weights():
    def apply(p, x):
        x = jnp.tanh(x @ (p["normalised"] / jnp.linalg.norm(p["normalised"], axis=0)))
        x = jnp.tanh(x @ p["sliced"]["w"][:3])
        return dense(p["last"], x @ (p["left"] @ p["right"]) + p["position"] * p["gain"])

    shapes = {"normalised": (4, 3), "sliced": (4, 3), "left": (3, 2), "right": (2, 3), "unused": (2, 2)}
    shapes |= {"position": (3,), "gain": (1,)}
    diagonal = tuple(set(shapes) - {"sliced"})
    shapes |= {"sliced": {"w": (4, 3)}, "last": layer(3, 2)}
    return plain(apply, shapes, normal(ROWS, 4), diagonal=diagonal, unshared=True)


@register
def jax_partly_explained():
    def apply(p, x):
        return dense(p["last"], jnp.tanh(x @ p["twice"]) * jnp.sum(p["twice"] ** 2))

    return plain(apply, {"last": layer(3, 2), "twice": (4, 3)}, normal(ROWS, 4), diagonal=("twice",))


@register
def linen_mlp():
    return linen(lambda x: nn.Dense(3)(nn.gelu(nn.Dense(4)(x))), normal(ROWS, 2), unshared=True)


@register
def linen_cnn():
    def body(x):
        x = nn.Conv(2, (2, 3), strides=(1, 2))(x)
        x = nn.max_pool(nn.tanh(nn.GroupNorm(1)(x)), (2, 2))
        return nn.Dense(2)(flat(nn.Conv(2, (2, 2), padding="VALID")(x)))

    return linen(body, normal(ROWS, 4, 5, 2), diagonal=("GroupNorm",))


@register
def linen_conv1d():
    def body(x):
        x = nn.tanh(nn.Conv(4, 2, kernel_dilation=2, padding="CAUSAL")(x))
        x = nn.tanh(nn.Conv(4, 3, feature_group_count=4, padding="CIRCULAR")(x))
        return nn.Conv(2, 2, strides=2, feature_group_count=2)(x)

    return linen(body, normal(ROWS, 4, 2))


@register
def linen_conv3d():
    return linen(lambda x: nn.tanh(nn.Conv(2, (2, 1, 2))(x)).sum((1, 2, 3)), normal(ROWS, 2, 3, 2, 2))


@register
def linen_transposed_conv():
    def body(x):
        x = nn.tanh(nn.ConvTranspose(2, (2, 3), strides=(2, 1))(x))
        return nn.ConvTranspose(3, (2, 2), transpose_kernel=True)(x).mean((1, 2))

    return linen(body, normal(ROWS, 2, 2, 3), lik.Bernoulli())


@register
def linen_transformer():
    def body(ids):
        words = nn.Embed(WORDS, 4)
        x = words(ids) + nn.Embed(STEPS, 4)(jnp.arange(STEPS))
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(ids))
        return words.attend(x + nn.Dense(4)(nn.gelu(nn.Dense(2)(x))))

    weights = jnp.array([[1.0, 1.0, 0.0], [0.5, 2.0, 1.0], [1.0, 0.0, 0.0]])
    return linen(body, tokens(), weights=weights, diagonal=("LayerNorm",))


def recurrent(cell):
    return linen(lambda x: nn.RNN(cell(2, param_dtype=float))(x)[:, -1], normal(ROWS, STEPS, 3))


ZOO["linen_gru"] = lambda: recurrent(nn.GRUCell)
ZOO["linen_lstm"] = lambda: recurrent(nn.LSTMCell)
ZOO["linen_optimized_lstm"] = lambda: recurrent(nn.OptimizedLSTMCell)


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.tanh(nn.Dense(3)(nn.RMSNorm()(x))), None


@register
def linen_scanned_stack():
    stack = nn.scan(nn.remat(Residual), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
    return linen(lambda x: stack()(x, None)[0], normal(ROWS, 3), diagonal=("RMSNorm",))


@register
def linen_remat():
    return linen(lambda x: nn.Dense(2)(nn.tanh(nn.remat(nn.Dense)(3)(x))), normal(ROWS, 4), unshared=True)


def half_precision(dtype):
    def body(x):
        return nn.Dense(2, dtype=jnp.bfloat16)(nn.tanh(nn.Dense(3, dtype=jnp.bfloat16)(x)))

    return linen(body, normal(ROWS, 4), lik.Gaussian(), dtype=dtype, unshared=True, tolerance=0.05)


ZOO["linen_bfloat16_compute"] = lambda: half_precision(float)
ZOO["linen_bfloat16_parameters"] = lambda: half_precision(jnp.bfloat16)


@register
def linen_batch_norm():
    net = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=True), nn.tanh, nn.Dense(2)])

    def apply(p, x, statistics):
        return net.apply({"params": p, "batch_stats": statistics}, x)

    x, statistics = normal(ROWS, 2), {"layers_1": {"mean": normal(4), "var": jnp.full(4, 2.0)}}
    shapes = jax.eval_shape(net.init, jax.random.key(0), x)["params"]
    return plain(apply, shapes, x, context=statistics, diagonal=("layers_1",), unshared=True)


@register
def nnx_mlp():

    def build(rngs):
        first, last = nnx.Linear(4, 3, rngs=rngs), nnx.Linear(3, 2, rngs=rngs)
        return {"first": first, "norm": nnx.LayerNorm(3, rngs=rngs), "last": last}

    def forward(net, x):
        return net.last(nnx.leaky_relu(net.norm(net.first(x))))

    return from_nnx(build, forward, normal(ROWS, 4), diagonal=("norm",), unshared=True)


@register
def nnx_cnn():

    def build(rngs):
        return {"conv": nnx.Conv(2, 3, (2, 2), strides=2, rngs=rngs), "last": nnx.Linear(3, 2, rngs=rngs)}

    return from_nnx(build, lambda net, x: net.last(nnx.tanh(net.conv(x)).mean((1, 2))), normal(ROWS, 3, 4, 2))


@register
def nnx_attention():

    def build(rngs):
        # With no dropout rate, NNX takes the softmax in float32 whatever the inputs' type.
        options = {"dropout_rate": 0.1, "deterministic": True, "decode": False, "keep_rngs": False}
        attention = nnx.MultiHeadAttention(2, 3, qkv_features=4, out_features=2, rngs=rngs, **options)
        return {"words": nnx.Embed(WORDS, 3, param_dtype=float, rngs=rngs), "attention": attention}

    return from_nnx(build, lambda net, ids: net.attention(net.words(ids)), tokens())


@register
def nnx_lora():

    def build(rngs):
        return {"adapted": nnx.LoRALinear(4, 3, lora_rank=2, rngs=rngs)}

    return from_nnx(build, lambda net, x: net.adapted(x), normal(ROWS, STEPS, 4))


@register
def equinox_mlp():
    return equinox(
        lambda key: eqx.nn.MLP(4, 2, 3, 1, jnp.tanh, key=key),
        lambda net, x: net(x),
        normal(ROWS, 4),
        unshared=True,
    )


@register
def equinox_cnn():
    def build(key):
        down = eqx.nn.Conv2d(2, 4, 2, stride=2, padding=1, groups=2, key=key)
        return [down, eqx.nn.ConvTranspose2d(4, 2, 2, stride=2, key=key)]

    return equinox(build, lambda net, x: net[1](jnp.tanh(net[0](x))).mean((1, 2)), normal(ROWS, 2, 3, 2))


@register
def equinox_attention():
    def build(key):
        attention = eqx.nn.MultiheadAttention(2, 4, output_size=2, use_output_bias=True, key=key)
        return {"words": eqx.nn.Embedding(WORDS, 4, key=key), "attention": attention}

    def forward(net, ids):
        x = jax.vmap(net["words"])(ids)
        return net["attention"](x, x, x)

    return equinox(build, forward, tokens())


@register
def equinox_gru():
    def forward(cell, x):
        return jax.lax.scan(lambda h, x_t: (cell(x_t, h), None), jnp.zeros(2), x)[0]

    return equinox(
        lambda key: eqx.nn.GRUCell(3, 2, key=key), forward, normal(ROWS, STEPS, 3), diagonal=("bias_n",)
    )
