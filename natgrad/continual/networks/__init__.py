"""The runner's networks, and what it asks of a user's."""

from natgrad.continual.networks.network import Network, make_network, select_head

__all__ = ["Network", "make_network", "select_head"]
