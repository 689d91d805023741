import contextlib
import os

import jax
import optax
import pytest

from natgrad.model import models
from tests.builders import free_promotion

# The tests are tiny, so compiling is nearly all of their time. These two settings shorten it.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):  # later versions abort on this flag
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false".strip()
# On a GPU, the autotuner is slow, and may choose other kernels in another process.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip()
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several processes share a GPU
jax.config.update("jax_enable_x64", True)


# The library may not promote ranks or dtypes silently. A user's model may, and optax's Adam does.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
models._call = free_promotion()(models._call)
optax.tree.bias_correction = free_promotion()(optax.tree.bias_correction)


@pytest.fixture(autouse=True)
def arithmetic(request):
    marked = request.node.get_closest_marker
    jax.config.update("jax_enable_x64", not marked("float32"))
    with free_promotion() if marked("free_promotion") else contextlib.nullcontext():
        yield
    jax.config.update("jax_enable_x64", True)


@pytest.fixture(autouse=True, scope="session")
def compile_once(tmp_path_factory):
    """Many tests compile the same small programs, which are quicker to load."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_code():
    """Each compiled kernel is a memory mapping, and a process may hold only so many."""
    yield
    jax.clear_caches()
