"""Kernels and training work without a writable cache directory."""

import os
import runpy
import tempfile

import numba
import pytest

from pc3d.training import Recipe, train
from pc3d_kernels.caching import get_fallback_directory, redirect_unwritable_cache
from tests.helpers import datasets as dataset_files

KERNEL_SOURCE = """
from pc3d_kernels.cpu.runtime import jit_kernel

@jit_kernel
def increment(value):
    return value + 1
"""


@pytest.fixture
def blocked_path(tmp_path, monkeypatch):
    """A regular file as the home directory, since permissions do not apply to root."""
    path = tmp_path / "__pycache__"
    path.touch()
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return path


def count_cache_hits(directory, monkeypatch):
    (directory / "example_kernel.py").write_text(KERNEL_SOURCE)
    monkeypatch.syspath_prepend(directory)
    increment = runpy.run_module("example_kernel", run_name="builtins")["increment"]
    assert increment(1) == 2
    return sum(increment.stats.cache_hits.values())


@pytest.mark.usefixtures("blocked_path")
def test_kernel_is_cached_in_temporary_directory(tmp_path, monkeypatch):
    assert [count_cache_hits(tmp_path, monkeypatch) for _ in range(2)] == [0, 1]
    (index_path,) = get_fallback_directory("numba").rglob("*.nbi")
    index_path.write_bytes(index_path.read_bytes()[:40])
    assert [count_cache_hits(tmp_path, monkeypatch) for _ in range(2)] == [0, 1]


def test_kernel_runs_without_any_cache(blocked_path, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(blocked_path))
    assert [count_cache_hits(tmp_path, monkeypatch) for _ in range(2)] == [0, 0]


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="POSIX permissions")
@pytest.mark.usefixtures("blocked_path")
def test_shared_fallback_directory_is_not_used():
    get_fallback_directory("numba").parent.chmod(0o777)
    assert get_fallback_directory("numba") is None


def test_only_unwritable_compiler_cache_is_redirected(blocked_path, tmp_path, monkeypatch):
    monkeypatch.setenv("EXAMPLE_CACHE", "")
    redirect_unwritable_cache("EXAMPLE_CACHE", tmp_path / "writable")
    assert os.environ["EXAMPLE_CACHE"] == ""
    redirect_unwritable_cache("EXAMPLE_CACHE", blocked_path / "cache")
    assert os.environ["EXAMPLE_CACHE"] == str(get_fallback_directory("example_cache"))


def test_training_cache_falls_back_to_run_directory(tmp_path):
    (tmp_path / "file").touch()
    directory = dataset_files.write_custom_dataset(tmp_path / "clouds", 1)
    recipe = Recipe.load("own-data", [*dataset_files.TINY_OVERRIDES, "training.steps=1"])
    run = train(recipe, directory, tmp_path / "run", cache=tmp_path / "file/cache")
    assert run.best.exists()
    assert any((run.directory / "cache").iterdir())
