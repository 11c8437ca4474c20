"""What the checks for silent corruption cost: their time over the same steps' whole time."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch
import torch.distributed as dist

from rig.jobs import tiny_job, write_tokens
from seatrial.backends.cpu import CpuBackend
from seatrial.compose import compose
from seatrial.core.events import Step
from seatrial.distributed.rank import Rank
from seatrial.health.faults import FaultSpec
from seatrial.training.corruption_watch import CorruptionWatch
from seatrial.training.trainer import Trainer
from seatrial.trial.inputs import possible_shapes

LIMIT = 0.01
# One rank holds all the optimizer's state, so no layout has more to check.
CASES = {
    "preset=bench": 40,
    "preset=bench parallel.zero=1": 40,
    "preset=bench parallel.zero=3": 40,
    "preset=demo model.hidden=64": 600,
}
SPENT: list[float] = []


def timed(method: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(*arguments: Any) -> Any:
        began = time.perf_counter()
        try:
            return method(*arguments)
        finally:
            SPENT.append(time.perf_counter() - began)

    return wrapped


def share_of(case: str, tokens: Path) -> float:
    spec, events = compose(case.split()), []
    sizes = {"seq_len": spec.train.seq_len, "global_batch": spec.train.global_batch}
    sizes |= {"micro_batch": spec.train.global_batch, "steps": CASES[case], "lr": 1e-3}
    job = tiny_job(
        tokens, shape=possible_shapes(spec)[0], layout=spec.parallel, faults=FaultSpec(), **sizes
    )
    with ExitStack() as stack:
        rank = Rank(CpuBackend(), torch.device("cpu"), events.append)
        SPENT.clear()
        Trainer(job, rank, lambda: False, stack).run()
    seconds = sum(event.seconds for event in events if isinstance(event, Step))
    print(f"{case}: {sum(SPENT) / seconds:.2%} of steps of {seconds / job.steps * 1000:,.0f} ms")
    return sum(SPENT) / seconds


def main() -> int:
    for name in ("seal", "_verify", "row", "judge"):
        setattr(CorruptionWatch, name, timed(getattr(CorruptionWatch, name)))
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as name:
        dist.init_process_group("gloo", f"file://{name}/store", rank=0, world_size=1)
        tokens = write_tokens(Path(name, "tokens"), train=400_000, val=4000)
        shares = [share_of(case, tokens) for case in CASES]
    return max(shares) > LIMIT


if __name__ == "__main__":
    sys.exit(main())
