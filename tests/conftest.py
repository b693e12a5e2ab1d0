import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

# As the command does. On a busy machine, torch's spinning threads slow training many times over.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# No test reaches the hub, or the user's models. Those of downloads start a stand-in hub and a cache of their own.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["PC3D_CACHE"] = str(Path(tempfile.gettempdir(), f"pc3d-test-cache-{os.getpid()}"))

# No deadline: a test's first example may compile kernels.
settings.register_profile("pc3d", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("pc3d")

# The workers take whole files, and would otherwise end with one of these running alone.
SLOWEST_FILES = ("test_device.py", "test_training.py", "test_nets.py", "test_file_jobs.py", "test_large_clouds.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


@pytest.fixture(scope="session")
def data():
    """The directory of real data."""
    if not os.environ.get("PC3D_DATA"):
        pytest.skip("set PC3D_DATA to run the tests on real data")
    return Path(os.environ["PC3D_DATA"]).resolve()


@pytest.fixture(scope="session")
def scene():
    """A generated street that no model was trained on."""
    from pc3d.datasets import street

    return street.generate(1)


@pytest.fixture
def command(monkeypatch, capsys):
    """A function that runs `pc3d ...` in this process, and returns its exit status and output."""
    from pc3d.cli import main

    def run_command(*arguments):
        monkeypatch.setattr("sys.argv", ["pc3d", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        lines = [line for line in stderr.splitlines() if not line.startswith("Compiling")]
        return SimpleNamespace(status=exit_info.value.code or 0, out=stdout, errors=lines)

    return run_command
