"""The runner's networks, and what it asks of a user's.

`assembly` turns a network of any library (`linen`, `nnx`, `equinox`) or a `builtin` one into the one form of
`network`. It then puts a `pretrained` backbone under it, and makes a part of it `frozen`.
"""

from natgrad.continual.networks.assembly import make_network
from natgrad.continual.networks.network import Network, StatefulNetwork

__all__ = ["Network", "StatefulNetwork", "make_network"]
