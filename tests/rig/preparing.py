"""The data stage in a process of its own, with small shards."""

import sys

from seatrial.launch.spec import LauncherSpec

SMALL_SHARD_BYTES = 2**16
_SCRIPT = f"""
import sys
from pathlib import Path
from seatrial.core.store import Store
from seatrial.launch.spec import LauncherSpec
from seatrial.stages.data import corpus, spec, stage

corpus.SHARD_BYTES, home = {SMALL_SHARD_BYTES}, Path(sys.argv[2])
data, launcher = spec.DataSpec.model_validate_json(sys.argv[1]), sys.argv[3]
stage.prepare_data(
    data, Store(home), home / "out", launcher=LauncherSpec.model_validate_json(launcher)
)
"""


def preparing(spec, home, launcher=LauncherSpec()):  # noqa: B008
    return [sys.executable, "-c", _SCRIPT, spec.model_dump_json(), home, launcher.model_dump_json()]
