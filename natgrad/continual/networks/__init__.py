"""The runner's networks, and what it asks of a user's."""

from natgrad.continual.networks.assembly import make_network
from natgrad.continual.networks.network import Network, StatefulNetwork

__all__ = ["Network", "StatefulNetwork", "make_network"]
