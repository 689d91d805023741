import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import natgrad
from natgrad import EWC
from natgrad.likelihoods import Categorical
from natgrad.operators import Diagonal
from tests import small
from tests.oracle import flatten

EXPLICIT = ["dense", "diagonal", "kfac", "ekfac"]


def simple(values=(1.0, 2.0), strength=10.0):
    return EWC(Diagonal.of(jnp.array(values)), anchor=jnp.zeros(len(values)), strength=strength)


def test_value_and_gradient():
    value, gradient = jax.value_and_grad(simple())(jnp.ones(2))
    assert (value, *gradient) == (15, 10, 20)
    assert not jax.grad(simple(strength=0.0))(jnp.ones(2)).any()


def test_decay_applies_once():
    penalty = simple([2.0]).consolidate(Diagonal.of(jnp.array([4.0])), jnp.ones(1), decay=0.5)
    assert (penalty.fisher.trace(), penalty(jnp.ones(1))) == (5, 0)


def test_a_sum_keeps_each_anchor():
    total = sum([simple(), EWC(Diagonal.of(jnp.ones(2)), anchor=jnp.full(2, 3.0), strength=2.0)])
    assert jax.jit(lambda penalty: penalty(jnp.ones(2)))(total) == 15 + 8
    with pytest.raises(ValueError, match="several anchors"):
        total.consolidate(Diagonal.of(jnp.ones(2)), jnp.ones(2))


def test_a_wider_head_needs_grow():
    wider = jnp.array([1.0, 1, 7])
    value, gradient = jax.value_and_grad(simple().grow(wider))(wider)
    assert (value, *gradient) == (15, 10, 20, 0)
    column = EWC(Diagonal.of(jnp.ones((2, 1))), anchor=jnp.zeros((2, 1)))
    with pytest.raises(ValueError, match=r"expected \(2, 1\), got \(2, 3\).*grow"):
        column(jnp.ones((2, 3)))
    with pytest.raises(ValueError, match="only adds leaves and widens"):
        column.grow(jnp.ones((1, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("structure", [*EXPLICIT, "sum"])
def test_grow_leaves_new_entries_free_in_every_structure(structure):
    penalty = EWC(small.fisher(structure), anchor=small.params(), strength=3.0)
    wider = small.params(1, classes=4) | {"extra": np.ones(2)}
    wider["table"] = np.vstack([wider["table"], np.ones(3)])
    old = {
        "table": wider["table"][:4],
        "scale": wider["scale"],
        "head": jax.tree.map(lambda x: x[..., :2], wider["head"]),
    }
    assert penalty.grow(wider)(wider) == pytest.approx(penalty(old))


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["kfac", "ekfac"])
def test_consolidate_after_a_new_head(structure):
    rng = np.random.default_rng(0)
    first, batch = {"a": rng.normal(size=(3, 2))}, natgrad.Batch(rng.normal(size=(5, 3)))
    both = first | {"b": rng.normal(size=(3, 2))}
    old, new = (
        natgrad.fisher(
            natgrad.Model(lambda p, x, head=head: x @ p[head], Categorical()), p, batch, structure=structure
        )
        for head, p in (("a", first), ("b", both))
    )
    merged = EWC(old, anchor=first).grow(both).consolidate(new, both).fisher
    np.testing.assert_allclose(merged.to_dense(), np.pad(old.to_dense(), (0, 6)) + new.to_dense(), atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("structure", EXPLICIT)
def test_consolidate_matches_both_partial_traces_and_keeps_the_tree(structure):
    first, second = small.fisher(structure), small.fisher(structure, 1)
    zero = EWC.zero(small.MODEL, small.params(), small.batch(), structure=structure)
    once = zero.consolidate(first, small.params())
    twice = once.consolidate(second, small.params(1), decay=0.5)
    assert zero(small.params(3)) == 0
    assert jax.tree.structure(zero) == jax.tree.structure(twice)
    assert list(map(jax.typeof, jax.tree.leaves(zero))) == list(map(jax.typeof, jax.tree.leaves(twice)))
    np.testing.assert_allclose(once.fisher.to_dense(), first.to_dense(), atol=1e-12)
    merged, exact = (
        np.reshape(m[:8, :8], (4, 2, 4, 2))
        for m in (twice.fisher.to_dense(), (0.5 * first + second).to_dense())
    )
    for trace in ("iaja->ij", "aiaj->ij"):
        np.testing.assert_allclose(np.einsum(trace, merged), np.einsum(trace, exact), atol=1e-12)


@pytest.mark.parametrize(("old", "new"), [("sum", "sum"), ("implicit", "implicit"), ("kfac", "diagonal")])
def test_consolidate_refuses_what_has_no_fixed_size(old, new):
    with pytest.raises(ValueError, match="explicit structure"):
        EWC(small.fisher(old), anchor=small.params()).consolidate(small.fisher(new), small.params())


def test_the_anchor_survives_donation_and_one_trace_serves_every_task():
    traces = []

    def step(params, penalty):
        traces.append(1)
        return params + 1, penalty(params + 1)

    step, params, fisher = jax.jit(step, donate_argnums=0), jnp.zeros(2), simple().fisher
    penalty = EWC(fisher, anchor=params, strength=10)
    params, first = step(params, penalty)
    _, second = step(params, penalty.consolidate(fisher, params))
    assert (first, second, len(traces), *penalty.anchor) == (15, 30, 1, 0, 0)


def proximal_step(penalty, params, rate=0.1):
    tx = optax.chain(optax.sgd(rate), natgrad.proximal(rate))
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, params), tx.init(params), params, penalty=penalty)
    return optax.apply_updates(params, updates)


def test_the_proximal_step_does_not_overshoot():
    assert proximal_step(simple([10.0]), jnp.ones(1)).item() == pytest.approx(1 / 11)


@pytest.mark.slow
@pytest.mark.parametrize("structures", [["dense"], ["kfac"], ["kfac", "ekfac"]])
def test_the_proximal_step_solves_its_equation(structures):
    penalty = sum(
        EWC(small.fisher(s, i), anchor=small.params(i), strength=1e4) for i, s in enumerate(structures)
    )
    start = small.params(7)
    end = proximal_step(penalty, start)
    np.testing.assert_allclose(
        flatten(start) - flatten(end), 0.1 * flatten(jax.grad(penalty)(end)), atol=1e-7
    )


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.parametrize("terms", [1, 2])
def test_the_proximal_step_is_stable_at_any_strength(terms):
    fisher = natgrad.fisher(small.MODEL, small.params(), small.batch(), structure="kfac")
    penalty, start = sum([EWC(fisher, anchor=small.params(), strength=1e12)] * terms), small.params(7)
    end = proximal_step(penalty, start)
    assert penalty(end) < 1e-4 * penalty(start)
    assert np.linalg.norm(flatten(end) - flatten(small.params())) < np.linalg.norm(
        flatten(start) - flatten(small.params())
    )
