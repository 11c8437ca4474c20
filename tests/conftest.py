import os

import pytest
from hypothesis import settings

from rig.jobs import write_tokens
from seatrial.cli import NO_TELEMETRY
from seatrial.core.store import Store

os.environ.update(NO_TELEMETRY)
for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL", "SEATRIAL_HOME"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture(scope="session")
def tokens(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data") / "tokens")
