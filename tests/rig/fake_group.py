"""`python -m rig.fake_group WORLD` saves and loads as rank 0 of torch's fake process group.

It prints the names of the checkpoint's files that the rank opened in each.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from rig.data import REPOSITORY


def files_opened(*worlds):
    found = {}
    for world in worlds:  # DeepSpeed remembers its first group
        done = subprocess.run(
            [sys.executable, "-m", "rig.fake_group", str(world)],
            env=os.environ
            | {"PYTHONPATH": f"{REPOSITORY}/tests:{os.environ.get('PYTHONPATH', '')}"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        found[str(world)] = json.loads(done.stdout.splitlines()[-1])
    return found


def _as_rank_0(world, folder):
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from rig.layouts import job_named
    from seatrial.backends.cpu import CpuBackend
    from seatrial.checkpoint.checkpointer import Checkpointer
    from seatrial.checkpoint.manifest import Checkpointing, Manifest
    from seatrial.distributed.rank import Rank
    from seatrial.training import engine_state
    from seatrial.training.engine import Engine

    def from_all(answers, mine, group=None):
        answers[:] = [mine] * len(answers)

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(world), DS_ACCELERATOR="cpu")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
    new_group, dist.all_gather_object = dist.new_group, from_all
    dist.new_group = lambda ranks=None, backend=None: new_group(ranks)  # nothing to connect to
    job = job_named(f"dense dp={world} zero=3", folder, folder, global_batch=2 * world)
    rank = Rank(CpuBackend(), torch.device("cpu"), lambda _: None, world=world, spans_nodes=True)
    engine, saver = Engine(job, rank), Checkpointer(Checkpointing(folder=folder), rank, "fake")
    engine_state._start_adam(engine, 0)
    opened = []
    sys.addaudithook(lambda event, what: opened.append(str(what[0])) if event == "open" else None)

    def names_since():
        found = {Path(one).name for one in opened if one.endswith(("tensors", "checkpoint.json"))}
        opened.clear()
        return sorted(found)

    manifest = Manifest(step=1, counters=engine_state.counters_of(engine), sha256={})
    saver.save(manifest, engine_state.snapshot(engine))
    own, in_save = saver.newest() / "part-00000.safetensors", names_since()
    for other in range(1, world):
        own.with_name(f"part-{other:05d}.safetensors").hardlink_to(own)
    assert len(saver.load_newest(1, partial(engine_state.restore, engine)).sha256) == world
    return {"save": in_save, "load": names_since()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(_as_rank_0(int(sys.argv[1]), Path(scratch))))
