"""What faults cost on this machine, and whether training survives them.

soak        random faults over layouts; the weights are compared with an unbroken run's
recovery    from a kill to the next step
stall       what checkpoints take from preset=bench
stragglers  how soon a slow rank is named, and false alarms in clean runs
projection  a drill's goodput beside the projection's
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean, median
from typing import get_args

from seatrial.trial.inputs import training_setup

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from rig.drills import history_of, same_bits, train
from seatrial.compose import requests_for
from seatrial.health.faults import FaultKind
from seatrial.launch.nodes import kept_warm
from seatrial.launch.spec import Cluster, LauncherSpec
from seatrial.stages.data.stage import prepare_data
from seatrial.stages.drill import DrillSpec, drill_findings, under_drill
from seatrial.stages.train.stability import expected_goodput, measured_costs, steady_share
from seatrial.stages.train.stage import full_job
from seatrial.training.job import TrainJob

SMALL = "data.vocab=512 model.hidden=64 model.layers=2 train.seq_len=64 train.global_batch=4"
LAYOUTS = [
    *(f"parallel.dp=2 parallel.zero={zero}" for zero in range(4)),
    "parallel.pp=2",
    "parallel.ep=2 model.experts=4",
]


def job_of(home: Path, overrides: str) -> TrainJob:
    """As `seatrial drill` would make it."""
    (request,) = requests_for("drill", [*overrides.split(), f"home={home}", "train.validations=1"])
    spec, out = request.spec, request.out
    setup = training_setup(spec, prepare_data(spec.data, spec.store, out / "data"))
    shape = setup.shape(spec.model.hidden)
    job = full_job(setup, shape, spec.train.steps, 1e-3, spec.checkpoint, out, spec.faults)
    job = job.model_copy(update={"measure_peak": False, "val_sequences": 4})
    return under_drill(job, spec.drill, out) if "drill." in overrides else job


def noticed(job: TrainJob) -> dict[str, float]:
    return drill_findings(job, DrillSpec(), job.export.folder.parent, print).metrics


def soak(home: Path, faults: int) -> None:
    draw, totals = random.Random(0), Counter()
    for number, layout in enumerate(LAYOUTS):
        drawn = draw.choices(get_args(FaultKind), k=len(range(number, faults, len(LAYOUTS))))
        # A NaN costs its batch, so those strike in a run of their own.
        for batch in ([k for k in drawn if k != "nan"], [k for k in drawn if k == "nan"]):
            if not batch:
                continue
            steps = 12 + 8 * len(batch) + 36 * (batch.count("slow") + batch.count("miscompute"))
            recipe = (
                f"{SMALL} {layout} train.steps={steps} checkpoint.every=4 faults.hang_seconds=2"
            )
            metrics = train(job := job_of(home, f"{recipe} drill.faults=[{','.join(batch)}]"))
            found = noticed(job)
            identical = None
            if "nan" not in batch:
                train(unbroken := job_of(home, recipe))
                identical = same_bits(job, unbroken)
            totals.update(injected=found["drill/injected"], noticed=found["drill/noticed"])
            totals.update(recovered=found["drill/injected"] * (identical is not False))
            print(
                f"{layout}: {found['drill/injected']} faults, {found['drill/noticed']} named, "
                f"{metrics['stability/restarts']} restarts, bit-identical: {identical}",
                flush=True,
            )
    print(dict(totals))


def recovery(home: Path, _: int) -> None:
    for compiled in ("false", "true"):
        recipe = f"preset=bench parallel.dp=2 train.steps=14 train.compile={compiled}"
        job = job_of(home, f"{recipe} checkpoint.every=2 drill.faults=[kill,kill,kill]")
        train(job, Cluster(launcher=LauncherSpec(spares=1)))
        seconds = [round(one.recovered - one.began, 2) for one in history_of(job).time.outages]
        print(f"train.compile={compiled}: {seconds} s from the last step to the next one's start")


def stall(home: Path, _: int) -> None:
    train(job := job_of(home, "preset=bench train.steps=105 checkpoint.every=20"))
    history = history_of(job)
    usual = median(history.warm_step_seconds)
    # The background write takes cores from the step after it.
    drag = fmean(step.seconds - usual for step in history.warm_steps if step.step % 20 == 1)
    stalled = median(history.stalls)
    print(
        f"A step takes {usual:.3f} s. A save stalls {stalled:.3f} s, slows the next by {drag:.3f}."
    )
    print(
        f"Of 20 steps: stall {stalled / usual / 20:.2%}, both {(stalled + drag) / usual / 20:.2%}"
    )


def stragglers(home: Path, _: int) -> None:
    shape = "data.vocab=1024 model.hidden=128 model.layers=2 train.seq_len=128 checkpoint.every=20"
    for seed, layout in enumerate(LAYOUTS):
        drill = f"drill.faults=[slow] drill.seed={seed}"
        train(job := job_of(home, f"{shape} {layout} train.steps=62 {drill}"))
        (fault,) = job.drill
        alarms = [
            (one.rank == fault.rank, one.step - fault.step + 1) for one in history_of(job).alarms
        ]
        print(f"{layout}: (is the right rank, steps to name it) {alarms}", flush=True)
    clean = [job_of(home, f"{shape} {LAYOUTS[n % 6]} train.steps=100 seed={n}") for n in range(10)]
    upsets = [train(job)["stability/interruptions"] + len(history_of(job).alarms) for job in clean]
    print(f"Alarms in ten clean runs: {upsets}")


def projection(home: Path, _: int) -> None:
    """The costs come from a first drill, and are set against a second with another interval."""
    recipe, mtbf = f"{SMALL} parallel.dp=2", 8
    first = job_of(home, f"{recipe} train.steps=100 drill.faults=[kill,kill,kill]")
    train(first)
    history = history_of(first)
    interval = 40 * fmean(history.warm_step_seconds)
    ahead = expected_goodput(measured_costs(history), interval, mtbf) * steady_share(history)
    drill = f"drill.faults=[kill] drill.mtbf_seconds={mtbf} checkpoint.every=40"
    metrics = train(second := job_of(home, f"{recipe} train.steps=4000 {drill}"))
    print(
        f"Measured goodput {metrics['stability/goodput']:.1%} over "
        f"{metrics['stability/interruptions']} kills in {metrics['stability/wall_seconds']:.0f} s. "
        f"Projected beforehand {ahead:.1%}; at the drill's own costs and rate "
        f"{noticed(second)['projection/drill_goodput']:.1%}."
    )


def main() -> None:
    parts = {part.__name__: part for part in (soak, recovery, stall, stragglers, projection)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--faults", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, kept_warm():
        for name in arguments.parts:
            print(f"\n{name}", flush=True)
            parts[name](Path(home), arguments.faults)


if __name__ == "__main__":
    main()
