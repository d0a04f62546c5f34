import faulthandler
import os

# The suite runs several processes at once, and OpenMP's idle threads would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Workers would start afresh, without what a test has patched. The tests of --jobs ask for them.
os.environ.setdefault("THINWIRE_JOBS", "1")

import forking
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

TERMINAL = pytest.StashKey[int]()


def pytest_configure(config):
    config.stash[TERMINAL] = os.dup(2)  # the standard error that is not captured


def pytest_runtest_teardown(item):
    """Give the teardown a time limit of its own, as pytest lifts a test's limit once the test has failed."""
    seconds = float(item.config.getini("faulthandler_timeout"))
    if seconds and not item.config.getoption("usepdb"):
        faulthandler.dump_traceback_later(seconds, exit=True, file=item.config.stash[TERMINAL])


@pytest.fixture(autouse=True, scope="session")
def forked_processes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("subprocess.Popen", forking.Popen)
        yield


@pytest.fixture
def new_interpreters(monkeypatch):
    """Processes start as they do for users, and not as forks."""
    monkeypatch.setattr("subprocess.Popen", forking.RealPopen)


@pytest.fixture
def real_data():
    if not os.environ.get("THINWIRE_DATA"):
        pytest.skip("THINWIRE_DATA is not set")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Calls the command line in this process, and returns its exit status, output and errors."""
    import logging

    from thinwire.cli import main

    def call(*arguments):
        monkeypatch.setattr("sys.argv", ["thinwire", *map(str, arguments)])
        monkeypatch.setattr(logging.getLogger("thinwire"), "handlers", [])
        with pytest.raises(SystemExit) as ended:
            main()
        return (ended.value.code or 0, *capsys.readouterr())

    return call


@pytest.fixture
def no_report(monkeypatch):
    """Drawing takes seconds, and has its own tests."""
    monkeypatch.setattr("thinwire.report.write_report", forking.skip_report)
    monkeypatch.setattr(forking, "draws_reports", False)
