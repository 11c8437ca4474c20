"""The memory that each rank adds to initialise, save, load, export and sit an exam.

It is the rise of the process's peak resident set, over the rank's share and the largest tensor. The
share is that of what the action is about: weights and moments, or weights alone. It also counts the
files that rank 0 of a fake group opens.
"""

import argparse
import ctypes
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from math import prod
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch
import torch.distributed as dist

from rig.exams import QUESTIONS
from rig.fake_group import files_opened
from rig.jobs import TINY
from rig.layouts import job_named
from seatrial.backends.cpu import CpuBackend
from seatrial.checkpoint.checkpointer import Checkpointer
from seatrial.checkpoint.export import export
from seatrial.checkpoint.manifest import Checkpointing, Export, Manifest
from seatrial.distributed.rank import Rank
from seatrial.evaluation.job import Prompting, ScoreJob, Subject
from seatrial.evaluation.scoring import score_parts
from seatrial.model import huggingface
from seatrial.model.parameters import tensor_sizes
from seatrial.stages.data.tokenizer import train_tokenizer
from seatrial.training import engine_state
from seatrial.training.engine import Engine

RANKS, LIMIT = 4, 1.3
SIZES = {"layers": 12, "hidden": 1024, "heads": 16, "kv_heads": 4, "head_size": 64}
SHAPE = TINY.model_copy(update=SIZES | {"ffn": 2816, "vocab": 16384})
# Each loads the checkpoint of the one before it too.
LAYOUTS = ("dp=4 zero=3", "dp=4 zero=1", "tp=2 pp=2")


def resident_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(field)[2].split()[0])


def measure(rank: Rank, what: str, bytes_a_weight: int, action: Callable[[], object]) -> bool:
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would hide the rise
    Path("/proc/self/clear_refs").write_text("5")
    rank.barrier()
    before, began = resident_bytes("VmRSS:"), time.perf_counter()
    action()
    rises = rank.each((resident_bytes("VmHWM:") - before) / 2**20)
    largest = 4 * max(map(prod, tensor_sizes(SHAPE).values()))
    allowed = (bytes_a_weight * SHAPE.params / RANKS + largest) / 2**20
    if rank.index == 0:
        each, seconds = " ".join(f"{rise:4.0f}" for rise in rises), time.perf_counter() - began
        print(
            f"{what:42} {each} MiB of {allowed:3.0f}: {max(rises) / allowed:.2f}, {seconds:4.1f} s"
        )
    return max(rises) <= LIMIT * allowed


def in_layout(rank: Rank, number: int, folder: Path) -> list[bool]:
    layout, tokenizer = LAYOUTS[number], folder / "tokenizer"
    job = job_named(f"dense {layout}", folder, folder, shape=SHAPE)
    engine, model = Engine(job, rank), Export(folder=folder / "model", tokenizer=tokenizer)
    engine_state._start_adam(engine, 0)  # the moments are the training state, and no rise
    saver = Checkpointer(Checkpointing(folder=folder / "saved"), rank, "")

    def save() -> None:
        manifest = Manifest(step=number + 1, counters=engine_state.counters_of(engine), sha256={})
        saver.save(manifest, engine_state.snapshot(engine))
        saver.wait()

    def load(step: int) -> None:
        assert saver.load_newest(step, partial(engine_state.restore, engine))

    actions = {
        "initialise": (4, partial(engine_state.initialise, engine)),
        "save": (12, save),
        "load": (12, partial(load, number + 1)),
        **({f"load from {LAYOUTS[number - 1]}": (12, partial(load, number))} if number else {}),
        "export": (4, lambda: export(model, rank, engine_state.to_export(engine), SHAPE, 64, None)),
    }
    with closing(engine), closing(saver):
        return [measure(rank, f"{layout}: {what}", *how) for what, how in actions.items()]


def as_rank(index: int, folder: Path, bytes_a_file: int) -> None:
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(RANKS))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=RANKS)
    rank = Rank(CpuBackend(), torch.device("cpu"), lambda _: None, index, RANKS, index, RANKS)
    huggingface.BYTES_A_FILE = bytes_a_file
    fits = [one for number in range(len(LAYOUTS)) for one in in_layout(rank, number, folder)]
    subject = Subject(handle="a", name="a", category=None, examples=[], questions=QUESTIONS[:2])
    exam = {"name": "", "model": folder / "model", "subjects": [subject] * RANKS}
    exam |= {"prompting": Prompting(shots=0, subject_names="handle"), "batch_tokens": 64}
    for what, shard in (("exam", None), ("exam, with eval.shard=false", False)):
        job = ScoreJob(**exam, shard=shard, answers=folder / what)
        fits.append(measure(rank, what, 4, partial(score_parts, job, rank)) or shard is False)
    sys.stdout.flush()
    os._exit(not all(fits))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file-mib", type=int, default=huggingface.BYTES_A_FILE >> 20)
    bytes_a_file = parser.parse_args().file_mib << 20
    for world, opened in files_opened(8, 1024).items():
        print(
            f"Rank 0 of {world} opens {len(opened['save'])} to save, {len(opened['load'])} to load."
        )
    print(f"{SHAPE.params:,} parameters on {RANKS} ranks. The limit is {LIMIT}.", flush=True)
    os.environ.update(CpuBackend().environment(RANKS), GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as name:
        train_tokenizer([one.text for one in QUESTIONS], 300).save(Path(name, "tokenizer"))
        try:
            torch.multiprocessing.spawn(as_rank, (Path(name), bytes_a_file), RANKS)
        except torch.multiprocessing.ProcessExitedException:
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
