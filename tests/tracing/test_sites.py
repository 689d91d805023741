"""At each site the outer products, summed and mapped back to the leaf, equal the gradient entry by entry."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from natgrad.operators.blocks import Block
from natgrad.tracing.uses import Trace
from tests.zoo import ZOO


@pytest.mark.parametrize("name", [name for name in ZOO if "bfloat16" not in name])
def test_outer_products_make_the_gradient(name):
    case = ZOO[name]()
    leaves, treedef = jax.tree.flatten(case.params)

    def scalar(leaves, _=None):
        return jnp.sin(case.model.outputs(treedef.unflatten(leaves), case.batch)).sum()

    trace = Trace(scalar, leaves, None)
    owners = [(i, site) for i, sites in trace.sites.items() for site in sites if not trace.others[i]]
    sliced = {i for i, site in owners if site.view.is_slice_of(leaves[i].shape)}  # see test_views.py
    owners = [(i, site) for i, site in owners if i not in sliced]

    @jax.jit
    def both(leaves):
        zeros = {site.path: jnp.zeros_like(site.probe) for _, site in owners}
        cotangents, seen = jax.grad(lambda z: trace.run([s for _, s in owners], z, leaves), has_aux=True)(
            zeros
        )
        sums = {}
        for i, site in owners:
            block, a = Block(i, leaves[i].shape, site.roles), site.inputs(*seen[site.path])
            a = jax.nn.one_hot(a, block.sizes[1]) if site.kind == "lookup" else a
            product = jnp.einsum("gpi,gpo->gio", a, site.cotangents(cotangents[site.path]))
            sums[i] = sums.get(i, 0) + block.scatter(product)[i]
        return sums, jax.grad(scalar, allow_int=True)(leaves)

    sums, gradient = both(leaves)
    assert sums
    for i, value in sums.items():
        np.testing.assert_allclose(value, gradient[i], atol=1e-10)
