import gc
import os

import pytest
from hypothesis import settings

from rig.jobs import write_tokens
from rig.trials import planted_backend
from seatrial.core.lifeline import collect_seldom
from seatrial.core.store import Store
from seatrial.flows import NO_TELEMETRY
from seatrial.launch.nodes import kept_warm

# Tests run two at a time, and threads that spin for a core which is taken are very slow.
os.environ.update(NO_TELEMETRY, OMP_NUM_THREADS="1", SEATRIAL_LANGUAGE="en")
for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL", "SEATRIAL_HOME"):
    os.environ.pop(name, None)

collect_seldom()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """A file of only slow tests would still cost `make quick` its imports, which take seconds."""
    if config.option.markexpr == "not slow" and collection_path.match("test_*.py"):
        return "\npytestmark = pytest.mark.slow\n" in collection_path.read_text("utf-8") or None
    return None


def pytest_collection_modifyitems(items):
    """The longest files go first, so that neither process is left to finish alone."""
    longest = ("tests/flows/", "tests/training/test_layouts", "tests/launch/")
    items.sort(key=lambda item: not item.nodeid.startswith(longest))
    gc.freeze()  # else each full collection walks all that the test files imported


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture(scope="session")
def tokens(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data") / "tokens")


@pytest.fixture(scope="session", autouse=True)
def _shared_by_all_tests(tmp_path_factory):
    """One warm agent, and a timing lock that no trial outside the tests waits for."""
    os.environ["SEATRIAL_TIMING_LOCK"] = str(tmp_path_factory.mktemp("lock") / "timing")
    with kept_warm():
        yield


@pytest.fixture(scope="session")
def _planted(tmp_path_factory):
    with planted_backend(tmp_path_factory.mktemp("plugin")) as plant:
        yield plant


@pytest.fixture
def plant(_planted):
    """Installs `backend=planted`, and chooses its fault."""
    yield _planted
    _planted("none")
