"""What events and tracking cost while `preset=bench` trains, as a share of its steps.

A difference between two timed runs would drown in their noise. So this counts all the CPU time
of the trial's other processes (the launcher, the tracker and Prefect's server) as if each second
of it stopped the training, and adds the time that the worker spends between steps.
"""

import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import psutil

from seatrial.core.events import Step, history

FIRST, LAST = 5, 55


def steps_so_far(out: Path) -> list[Step]:
    return [event for event in history(out / "train") if isinstance(event, Step)]


def cpu_seconds_at(step: int, trial: psutil.Popen, out: Path) -> tuple[float, float]:
    """The time, and the CPU time of everything but the worker."""
    while len(steps_so_far(out)) < step:
        if trial.poll() is not None:
            sys.exit("The trial ended early.")
        time.sleep(0.5)
    others = [trial, *(p for p in trial.children() if "seatrial.worker" not in p.cmdline())]
    return time.monotonic(), sum(sum(process.cpu_times()[:2]) for process in others)


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        out = Path(home) / "run"
        command = [
            sys.executable,
            "-m",
            "seatrial",
            "train",
            "preset=bench",
            f"home={home}",
            f"out={out}",
        ]
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as trial:
            (began, before), (ended, after) = (
                cpu_seconds_at(at, trial, out) for at in (FIRST, LAST)
            )
        steps = steps_so_far(out)[FIRST:LAST]
    between = sum(b.time - a.time - b.seconds for a, b in pairwise(steps))
    events, others = between / (steps[-1].time - steps[0].time), (after - before) / (ended - began)
    print(f"the worker, between steps: {events:.2%}")
    print(f"the other processes' CPU time: {others:.2%}")
    print(f"together, at most: {events + others:.2%} of a step")


if __name__ == "__main__":
    main()
