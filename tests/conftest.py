import os

import jax
import pytest

# The tests are tiny, so compiling is nearly all of their time. These two settings shorten it.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):  # later versions abort on this flag
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false".strip()
# On a GPU, the autotuner is slow, and may choose other kernels in another process.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip()
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several processes share a GPU
jax.config.update("jax_enable_x64", True)


def pytest_configure(config):
    config.addinivalue_line("markers", "float32: run with float64 turned off, as most users do")


@pytest.fixture(autouse=True)
def precision(request):
    jax.config.update("jax_enable_x64", request.node.get_closest_marker("float32") is None)
    yield
    jax.config.update("jax_enable_x64", True)


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_code():
    """Each compiled kernel is a memory mapping, and a process may hold only so many."""
    yield
    jax.clear_caches()
