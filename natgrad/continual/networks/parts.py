from natgrad.continual.networks.network import NetworkState  # noqa: F401
