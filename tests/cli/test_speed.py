import os

import jax
import pytest

from natgrad.cli import speed


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The command's cache, for a user who has set up none of their own."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path)
    own = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "compiled"
    jax.config.update("jax_compilation_cache_dir", own)


def run_a_command(factor=7):
    with speed.compilation_cache():
        assert jax.jit(lambda x: factor * x)(1.0) == factor


def test_jax_has_no_limit_to_keep_at_each_write(folder):
    with speed.compilation_cache():
        assert jax.config.jax_compilation_cache_max_size == -1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kept", [0, 0.5])
def test_an_entry_that_a_kill_cut_short_is_replaced(folder, kept):
    run_a_command()
    run_a_command()
    (entry,) = folder.glob("jit__lambda*-cache")
    (folder / "xla_gpu_per_fusion_autotune_cache_dir").mkdir(exist_ok=True)
    os.truncate(entry, cut := int(kept * entry.stat().st_size))
    run_a_command()
    assert entry.stat().st_size > cut
    run_a_command()


def test_the_entries_that_were_used_longest_ago_go_at_the_start(folder):
    for factor in (2, 3, 4):
        run_a_command(factor)
    read, old, written = entries = list(folder.glob("jit__lambda*-cache"))
    for entry, times in zip(entries, [(300, 50), (100, 100), (200, 200)], strict=True):
        os.truncate(entry, 400 * 2**20)  # two fit in the limit of 1 GiB
        os.utime(entry, times)
    with speed.compilation_cache():
        assert read.exists() and written.exists() and not old.exists()
