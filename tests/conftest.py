import jax
import pytest

jax.config.update("jax_enable_x64", True)
# The tests are tiny, so compiling is nearly all of their time.
jax.config.update("jax_disable_most_optimizations", True)


def pytest_configure(config):
    config.addinivalue_line("markers", "float32: run with float64 turned off, as most users do")


@pytest.fixture(autouse=True)
def precision(request):
    jax.config.update("jax_enable_x64", request.node.get_closest_marker("float32") is None)
    yield
    jax.config.update("jax_enable_x64", True)
