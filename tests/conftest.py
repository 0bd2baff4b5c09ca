import gc
import os
import sys
from pathlib import Path
from uuid import uuid4

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Test workers share the cores, and idle OpenMP threads would busy-wait on them.
os.environ["OMP_NUM_THREADS"] = "1"
# With PyTorch and Numba loaded, collections at the default threshold take an eighth of the time.
gc.set_threshold(50_000)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_sessionfinish():
    gc.freeze()  # The full collections at exit would take seconds.


@pytest.fixture(scope="session", autouse=True)
def session_state_directory(tmp_path_factory):
    """Replaces the user's state directory, also for fixtures that outlive one test."""
    directory = tmp_path_factory.mktemp("state")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(directory))
        yield directory


@pytest.fixture(autouse=True)
def state_directory(session_state_directory, monkeypatch):
    """Each test has its own privacy ledger and watch states."""
    directory = session_state_directory / uuid4().hex
    monkeypatch.setenv("XDG_STATE_HOME", str(directory))
    return directory


@pytest.fixture(scope="session")
def data_dir():
    """The directory of public datasets, which are not part of the repository."""
    directory = os.environ.get("VEDETTE_DATA")
    if not directory:
        pytest.skip("set VEDETTE_DATA to the directory of public datasets")
    return Path(directory).resolve()


@pytest.fixture
def cli(monkeypatch, capsys):
    """A function that runs `vedette` in process, asserts its exit status and returns its output."""
    from vedette.cli.main import main
    from vedette.progress import logger

    def run_cli(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["vedette", *map(str, arguments)])
        monkeypatch.setattr(logger, "handlers", [])
        with pytest.raises(SystemExit) as caught:
            main()
        logger.setLevel("NOTSET")
        output = capsys.readouterr()
        assert caught.value.code == status, output.err
        return output

    return run_cli
