"""A calibrated plan beside real runs on this machine: of whole trials, and from one rank to two."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

import seatrial
from seatrial.files.columns import read_columns

MODEL = ["data=random", "data.random_tokens=100000", "data.vocab=2048", "model.hidden=192"]
MODEL += ["model.layers=6", "train.seq_len=192", "train.global_batch=8", "train.compile=false"]
LAYOUTS = [
    ["parallel.dp=2"],
    ["parallel.dp=2", "parallel.zero=3"],
    ["parallel.tp=2"],
    ["parallel.pp=2"],
    ["parallel.sp=2"],
]
A_RUN = ["train.steps=20", "train.val_sequences=2", "train.validations=1", "train.export=false"]
STRETCH_SECONDS = 4


def step_of(run: seatrial.Run, name: str) -> float:
    return run.result.metrics[f"{name}/step_seconds"]


def drift_of(run: seatrial.Run) -> float:
    """What even a perfect timing of a few seconds would miss by."""
    seconds = read_columns(run.folder / "train/steps.csv", ["seconds"])["seconds"]
    stretches = np.array_split(seconds, max(1, round(seconds.sum() / STRETCH_SECONDS)))
    return median(abs(np.median(one) / np.median(seconds) - 1) for one in stretches)


def layouts(arguments: argparse.Namespace, home: Path) -> bool:
    usual, errors = [*MODEL, f"home={home}", "report.enabled=false"], []
    seatrial.run(*usual, command="doctor")
    print("| layout | s a step | uncalibrated | timed on one rank |\n|---|---|---|---|")
    for layout in LAYOUTS:
        plain = seatrial.plan(*usual, *layout)
        timed = seatrial.plan(*usual, *layout, "calibration.measure=true", "calibration.ranks=1")
        seconds = step_of(seatrial.run(*usual, *layout, *A_RUN, command="train"), "train")
        before, after = (step_of(one, "plan") / seconds - 1 for one in (plain, timed))
        print(f"| {' '.join(layout)} | {seconds:.3f} | {before:+.0%} | {after:+.0%} |", flush=True)
        errors.append(abs(after))
    return max(errors) <= 0.15


def trials(arguments: argparse.Namespace, home: Path) -> bool:
    """They share a store, so the sweep and the pilots run once."""
    steps, points = [], []
    for _ in range(arguments.trials):
        run = seatrial.run(*arguments.overrides, f"home={home}")
        metrics = run.result.metrics
        steps.append(metrics["plan/step_error"])
        points.append(100 * (metrics["plan/run_goodput"] - metrics["stability/goodput"]))
        print(f"step time {steps[-1]:+.1%}, goodput {points[-1]:+.1f} points; ", end="")
        print(f"a stretch of the run is typically {drift_of(run):.1%} from the whole", flush=True)
    step, goodput = (median(map(abs, errors)) for errors in (steps, points))
    print(f"The median errors are {step:.1%} and {goodput:.1f} points.")
    return step <= 0.1 and goodput <= 3


def main() -> int:
    parts = {"layouts": layouts, "trials": trials}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("overrides", nargs="*", help="of each trial")
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--home", type=Path, help="keeps the runs and the store there")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as home:
        is_met = parts[arguments.part](arguments, arguments.home or Path(home))
    print("met" if is_met else "MISSED")
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
