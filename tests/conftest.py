import contextlib
import gc
import os
from pathlib import Path

import jax
import optax
import pytest

from natgrad.model import models
from tests.promotion import free_promotion

MAPPINGS = 10_000  # with about 3 GB of memory. Linux allows a process 65,530


def configure(name, value):
    """Set an option of JAX, here and in the processes that tests start."""
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


# The tests are tiny, so tracing and compiling are nearly all of their time. These settings shorten both.
configure("jax_disable_most_optimizations", True)
configure("jax_traceback_in_locations_limit", 0)
flags = [
    "--xla_cpu_parallel_codegen_split_count=1",  # splitting a program for several threads costs more
    "--xla_gpu_autotune_level=0",  # it is slow, and may choose other kernels in another process
]
if jax.__version_info__ < (0, 11):  # later versions abort on this flag
    flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*os.environ.get("XLA_FLAGS", "").split(), *flags])
# Each of xdist's workers has one core, and threads that wait for work would spin on the other's.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # of BLAS and LAPACK
os.environ.setdefault("PJRT_NPROC", "1")  # of XLA
gc.set_threshold(200_000)  # imports and traces make many objects that live on

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several processes share a GPU
jax.config.update("jax_enable_x64", True)

# The library may not promote ranks or dtypes silently. A user's model may, and optax's Adam does.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
models.call_apply = free_promotion()(models.call_apply)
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
        configure("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
        configure("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_code():
    """Each compiled kernel is a memory mapping, and a process may hold only so many."""
    yield
    mappings = Path("/proc/self/maps")
    if not mappings.exists() or mappings.read_bytes().count(b"\n") > MAPPINGS:
        jax.clear_caches()
