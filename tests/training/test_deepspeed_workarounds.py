"""Each thing that the engine works around is still so in the DeepSpeed that is installed.

A failure here is good news: the workaround that the quirk's docstring names can go.
"""

import json
import os
import subprocess
import sys

import pytest

from rig import deepspeed_quirks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quirks")
    ranks = [
        subprocess.Popen(
            [sys.executable, "-P", deepspeed_quirks.__file__, str(rank), folder],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return json.loads((folder / "found.json").read_bytes())


@pytest.mark.parametrize("quirk", deepspeed_quirks.QUIRKS, ids=lambda quirk: quirk.__name__)
@pytest.mark.soak
def test_a_workaround_is_still_needed(found, quirk):
    assert found[quirk.__name__] is True, quirk.__doc__
