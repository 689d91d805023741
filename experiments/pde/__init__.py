"""Physics-informed networks: five equations, and natgrad beside its peers on them."""
