"""Acceptances that run nothing, and runs of the twin on H100s with events that a test chooses."""

import shutil

import numpy as np

from rig.simulated_fleet import H100
from seatrial.core import events
from seatrial.core.results import Result
from seatrial.core.writing import write_csv
from seatrial.flows.accepting import accept_anywhere
from seatrial.stages.acceptance.record import Acceptance
from seatrial.stages.train.history import RunHistory
from seatrial.stages.verdict.reference import REFERENCES

SPEED = "train/sustained_tokens_per_s_per_device"
STEADY = "stability/steady_goodput"
TWINS_STEPS, TWINS_TOKENS = 80, 16 * 64


def accepted(folder, *clauses, top="", overrides=()):
    """Each clause is the inside of its braces."""
    file, out = folder / "contract.yaml", folder / f"pack{len([*folder.glob('pack*')])}"
    file.write_text(top + "\nclauses:\n" + "".join(f"  - {{{one}}}\n" for one in clauses), "utf-8")
    words = [f"home={folder}/home", f"out={out}", *overrides]
    status = accept_anywhere(str(file), words, is_dry=False, as_json=False)
    acceptance = Acceptance.read(out)
    assert status == {"pass": 0, "fail": 1, "inconclusive": 3}[acceptance.verdict]
    return acceptance


def joined(devices):
    return events.Joined(time=1, device=H100, nodes=1, ranks=devices, devices=devices)


def twins_run(folder, seconds=1.0, waits=0.0, after=None, devices=8, status="ok", **stated):
    """`after` has, for some steps, what follows them: events, and pauses in seconds."""
    reference = REFERENCES / "dense_8b_tiny"
    (folder / "train/attempts/1").mkdir(parents=True)
    for name in ("config.yaml", "train/recipe.json"):
        shutil.copyfile(reference / name, folder / name)
    told, clock, rows = [joined(devices), events.Ready(time=2, step=0)], 2.0, []
    times = zip(*(np.broadcast_to(x, TWINS_STEPS).tolist() for x in (seconds, waits)), strict=True)
    for step, (taken, waited) in enumerate(times, 1):
        clock += taken
        fields = {"step": step, "loss": 5 / step**0.2, "seconds": taken, "data_seconds": waited}
        told.append(events.Step(time=clock, grad_norm=1, lr=1e-3, **fields))
        rows.append([*fields.values()])
        for one in (after or {}).get(step, ()):
            clock += getattr(one, "seconds", 0) if isinstance(one, events.Event) else one
            told += (
                [one.model_copy(update={"time": clock})] if isinstance(one, events.Event) else []
            )
    told += [events.Validated(time=clock, step=TWINS_STEPS, loss=2, seconds=0)]
    told += [events.Finished(time=clock, status="ok")] * (status == "ok")
    for rank, own in ((None, [events.Launched(time=0)]), (0, told)):
        lines = "".join(one.model_dump_json() + "\n" for one in own)
        events.event_file(folder / "train", 1, rank).write_text(lines)
    timed = {one.step for one in RunHistory(told).warm_steps}
    rows = [[*row, int(row[0] in timed)] for row in rows]
    write_csv(
        folder / "train/steps.csv", ["step", "loss", "seconds", "data_seconds", "timed"], rows
    )
    facts = {"backend": "nvidia", "device": H100, "nodes": "1", "workload": "dense_8b_tiny"}
    facts |= {"ranks": str(devices), "devices": str(devices)}
    fields = {"environment": facts | stated.pop("environment", {}), **stated}
    files = {"train/steps": "train/steps.csv"}
    Result(status=status, choices=Result.read(reference).choices, files=files, **fields).write(
        folder
    )
    return folder
