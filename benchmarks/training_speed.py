"""`preset=bench` beside transformers' Trainer and litgpt, in interleaved rounds.

Ours is the real command, with DeepSpeed, Prefect and MLflow. Overrides are passed on to it, and
the peers get the same shape and batch.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from seatrial.backends.registry import load_backend
from seatrial.core.jobs import JobFile
from seatrial.core.results import Result
from seatrial.stages.train.ledger import WARM_UP_STEPS

PEERS = Path(__file__).with_name("peers.py")


def run_ours(overrides: list[str], out: Path) -> tuple[Result, JobFile]:
    command = [
        sys.executable,
        "-m",
        "seatrial",
        "train",
        *overrides,
        f"home={out.parent}",
        f"out={out}",
    ]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    work = JobFile.model_validate_json((out / "train/attempts/1/jobs.json").read_bytes())
    return Result.read(out), work


def run_peer(python: str, name: str, work: JobFile, *, our_allocator: bool) -> float:
    settings = load_backend(work.backend).environment(1)
    allocator = {k: v for k, v in settings.items() if "ALLOC" in k and our_allocator}
    command = [python, str(PEERS), name, work.jobs[0].model_dump_json()]
    done = subprocess.run(command, env=os.environ | allocator, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return statistics.median(json.loads(done.stdout.splitlines()[-1])[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--litgpt-python", required=True, help="an environment with litgpt")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    overrides = ["preset=bench", "train.steps=16", *arguments.overrides]

    pythons = {"transformers": sys.executable, "litgpt": arguments.litgpt_python}
    seconds: dict[str, list[float]] = defaultdict(list)
    peaks = []
    with tempfile.TemporaryDirectory() as home:
        for number in range(arguments.rounds):
            result, work = run_ours(overrides, Path(home) / str(number))
            seconds["seatrial"].append(result.metrics["train/step_seconds"])
            peaks.append(result.metrics["train/peak_tflops"])
            for name, python in pythons.items():
                for suffix in ("", ", our allocator settings"):
                    taken = run_peer(python, name, work, our_allocator=bool(suffix))
                    seconds[name + suffix].append(taken)
            print({name: round(taken[-1], 3) for name, taken in seconds.items()}, file=sys.stderr)

    # The best of the rounds' peaks, so that a probe on a busy machine flatters nobody.
    metrics = result.metrics
    step_tflops = (
        metrics["train/flops_per_token"]
        * metrics["train/tokens"]
        / metrics["train/steps_done"]
        / 1e12
    )
    print(f"{result.environment['device']}; peak {max(peaks):.3g} TFLOP/s")
    print(
        "| trainer | seconds a step | MFU | seatrial's speed over it (range) |\n|---|---|---|---|"
    )
    for name, taken in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(taken, seconds["seatrial"], strict=True)]
        mfu = step_tflops / statistics.median(taken) / max(peaks)
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {statistics.median(taken):.3f} | {mfu:.2f} | {spread} |")


if __name__ == "__main__":
    main()
