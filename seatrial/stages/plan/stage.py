"""The plan stage, and `plan.json`. It needs no device, and every figure is modelled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from seatrial.backends.profiles import DeviceProfile
from seatrial.core.errors import RunFailed
from seatrial.core.messages import tr
from seatrial.core.results import Findings
from seatrial.core.spec import Precision, Record, Translatable, WithMessages
from seatrial.core.writing import write_atomically, write_csv
from seatrial.stages.plan.calibration import Timed, spread_after
from seatrial.stages.plan.estimate import Estimate, estimate
from seatrial.stages.plan.intervals import Interval, interval_of
from seatrial.stages.plan.machine import Machine, efficiency_for
from seatrial.stages.plan.search import Problem, best_layouts, fewest_devices, leanest
from seatrial.stages.plan.spec import PlanSpec
from seatrial.stages.plan.timing import bottleneck
from seatrial.stages.plan.trainers import flags_for
from seatrial.stages.plan.workload import Stack, Workload

WHAT_IFS = ("peak", "memory bandwidth", "link speed")

_CHECKED = {
    "plan/step_error": ("plan/step_seconds", "train/step_seconds"),
    "plan/memory_error": ("plan/memory_gib", "train/tensor_memory_gib"),
    "plan/goodput_error": ("plan/run_goodput", "stability/goodput"),
}


class PlannedLayout(Record):
    split: str
    micro_batch: int
    recompute: str
    step_seconds: float
    tokens_per_s: float
    mfu: float
    memory_gib: float
    seconds_by_part: dict[str, float]
    gib_by_part: dict[str, float]
    bottleneck: Translatable
    overrides: list[str]
    """Those that run it in seatrial. For another trainer there are `flags` instead."""
    flags: list[str] = []
    tokens_per_s_per_device: float | None = None
    intervals: dict[str, tuple[float, float]] = {}
    """The 90% interval of each figure above that has one, by its name."""
    outside: list[Translatable] = []
    """The respects in which it is outside the runs that the planner was fitted on."""


class WhatIf(Record):
    what: str
    factor: float
    mfu: float
    step_seconds: float


class Plan(WithMessages):
    format: Literal[1] = 1
    device: str
    devices: int
    room_gib: float
    layouts: list[PlannedLayout]
    what_if: list[WhatIf]
    trainer: str = "seatrial"


def _overrides(load: Workload) -> list[str]:
    layout = load.layout
    settings = layout.model_dump(mode="json", exclude_defaults=True) | {"zero": load.zero}
    settings |= {"recompute": layout.typed_recompute} if "recompute" in settings else {}
    overrides = [f"parallel.{key}={str(value).lower()}" for key, value in settings.items()]
    train = {"seq_len": load.seq_len, "global_batch": load.global_batch}
    overrides += [f"train.{key}={value}" for key, value in train.items()]
    overrides += [f"train.micro_batch={load.micro_batch}", f"train.precision={load.precision}"]
    return [*overrides, f"train.compile={str(load.compiled).lower()}"]


def split_of(load: Workload) -> str:
    sizes = load.layout.model_dump(include={"dp", "tp", "pp", "sp", "cp", "ep"})
    sizes["interleave"] = load.interleave
    shown = [f"{key}={size}" for key, size in sizes.items() if size > 1 or key == "dp"]
    return " ".join([*shown, f"zero={load.zero}"])


def planned(found: Estimate, spread: float | None = None) -> PlannedLayout:
    load, layout, interval = found.load, found.load.layout, interval_of(found, spread)
    is_named = isinstance(layout.recompute, str)
    return PlannedLayout(
        split=split_of(load),
        micro_batch=load.micro_batch,
        recompute=str(layout.recompute) if is_named else f"{len(layout.recompute)} layers",
        step_seconds=found.seconds,
        tokens_per_s=found.tokens_per_s,
        mfu=found.mfu,
        memory_gib=found.memory_gib,
        seconds_by_part=found.parts,
        gib_by_part={part: size / 2**30 for part, size in found.memory.items()},
        bottleneck=bottleneck(found.parts),
        overrides=_overrides(load) if load.is_ours else [],
        flags=[] if load.is_ours else flags_for(load),
        tokens_per_s_per_device=found.tokens_per_s_per_device,
        intervals=interval.ranges(found),
        outside=interval.outside,
    )


def what_ifs(best: Estimate, factors: tuple[float, ...]) -> list[WhatIf]:
    """One thing changes at a time, and the layout stays."""
    rows = []
    for what in WHAT_IFS:
        for factor in sorted(set(factors)):
            peak, memory, link = (factor if name == what else 1.0 for name in WHAT_IFS)
            found = estimate(best.load, replace(best.machine, what_if=(peak, memory, link)))
            rows.append(WhatIf(what=what, factor=factor, mfu=found.mfu, step_seconds=found.seconds))
    return rows


class NothingFits(RunFailed):
    def __init__(self, message: str, findings: Findings) -> None:
        super().__init__(message)
        self.findings = findings


@dataclass(frozen=True)
class Planned:
    best: Estimate
    findings: Findings
    interval: Interval


def machine_of(
    profile: DeviceProfile,
    precision: Precision,
    spec: PlanSpec,
    stack: Stack = "seatrial",
    compiled: bool = True,
) -> Machine:
    if spec.oversubscription and profile.between:
        between = profile.between.model_copy(update={"oversubscription": spec.oversubscription})
        profile = profile.model_copy(update={"between": between})
    return Machine(profile, precision, efficiency_for(profile, stack, compiled)[0])


def search(problem: Problem, spec: PlanSpec, batch_is_fixed: bool = True) -> list[Estimate]:
    if found := best_layouts(problem, spec.layouts):
        return found
    needed, room = problem.needed_bytes(leanest(problem)), problem.room_bytes(problem.devices)
    # More ranks on one host have no more memory between them.
    fewest = None if problem.machine.profile.is_host else fewest_devices(problem, batch_is_fixed)
    remedy = (
        tr("The fewest devices on which one fits is {:,}.", fewest)
        if fewest
        else tr("No number of these devices would do.")
    )
    modelled = {"plan/shortfall_gib": (needed - room) / 2**30}
    raise NothingFits(
        tr(
            "No layout fits {:,} × {}: the leanest needs {:,.1f} GiB a device, which is {:,.1f} "
            "more than the {:,.1f} that can be used. {}",
            problem.devices,
            problem.machine.profile.name,
            needed / 2**30,
            (needed - room) / 2**30,
            room / 2**30,
            remedy,
        ),
        Findings(modelled=modelled | ({"plan/fewest_devices": fewest} if fewest else {})),
    )


def describe(
    found: Sequence[Estimate], spec: PlanSpec, out: Path, timings: Sequence[Timed] = ()
) -> Planned:
    """The findings and files of a list of layouts, of which the first is the plan.

    The intervals follow from a calibration's `timings`, or else from the published runs.
    """
    spreads = [spread_after(one, timings) if timings else None for one in found]
    best, profile = found[0], found[0].machine.profile
    plan = Plan(
        device=profile.name,
        devices=best.load.layout.ranks,
        room_gib=spec.usable_memory * best.machine.memory_bytes / 2**30,
        layouts=[*map(planned, found, spreads)],
        what_if=what_ifs(best, spec.what_if),
        trainer=best.load.stack,
    )
    write_atomically(out / "plan.json", plan.model_dump_json(indent=1))
    sweep = [(row.what, row.factor, row.mfu, row.step_seconds) for row in plan.what_if]
    first = plan.layouts[0]
    modelled = {
        "plan/step_seconds": best.seconds,
        "plan/memory_gib": best.memory_gib,
        "plan/tokens_per_s": best.tokens_per_s,
        "plan/tokens_per_s_per_device": best.tokens_per_s_per_device,
        "plan/mfu": best.mfu,
        **{f"plan/{name}_low": low for name, (low, _) in first.intervals.items()},
        **{f"plan/{name}_high": high for name, (_, high) in first.intervals.items()},
        "plan/devices": plan.devices,
        "plan/params": best.load.shape.params,
        "plan/tokens_per_step": best.load.tokens_per_step,
        **{f"plan/seconds/{part}": seconds for part, seconds in first.seconds_by_part.items()},
        **{f"plan/gib/{part}": gib for part, gib in first.gib_by_part.items()},
    }
    files = {
        "plan/layouts": out / "plan.json",
        "plan/what_if": write_csv(
            out / "what_if.csv", ["what", "factor", "mfu", "step_seconds"], sweep
        ),
    }
    environment = {
        "plan_device": profile.name,
        "plan_efficiencies": efficiency_for(profile, best.load.stack)[1],
        "plan_trainer": best.load.stack,
    }
    findings = Findings(modelled=modelled, files=files, environment=environment)
    return Planned(best, findings, interval_of(best, spreads[0]))


def plan_errors(planned: Planned, trained: Findings) -> Findings:
    """How far the plan was from what was then measured, as a share of that."""
    predicted, measured = planned.findings.modelled, trained.measured
    return Findings(
        measured={
            error: predicted[ours] / measured[theirs] - 1
            for error, (ours, theirs) in _CHECKED.items()
            if ours in predicted and measured.get(theirs)
        }
    )


def as_training(best: Estimate) -> Findings:
    """The timings of a device that is only emulated."""
    modelled = {
        "train/step_seconds": best.seconds,
        "train/tokens_per_s": best.tokens_per_s,
        "train/mfu": best.mfu,
        "train/memory_gib": best.memory_gib,
    }
    return Findings(modelled=modelled)
