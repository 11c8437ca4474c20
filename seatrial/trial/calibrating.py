"""The timings that correct a request's plan: taken now, or those of earlier runs and logs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from pydantic import ValidationError

from seatrial.backends.profiles import DeviceProfile, shipped_name
from seatrial.backends.registry import find_hardware
from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.events import attempts_in
from seatrial.core.messages import message_of, tr
from seatrial.core.results import Findings
from seatrial.core.updates import Notice, Sink
from seatrial.core.writing import write_csv
from seatrial.distributed.layout import Layout
from seatrial.files.tables import read_table
from seatrial.stages.doctor.stage import every_device
from seatrial.stages.plan.calibration import Timed, calibrated, misfit
from seatrial.stages.plan.estimate import Estimate
from seatrial.stages.plan.machine import Machine
from seatrial.stages.plan.probing import Bench, probes_for, time_probes
from seatrial.stages.plan.trainers import interleaves, usual_settings
from seatrial.stages.plan.workload import Workload
from seatrial.stages.train.points import timings_in
from seatrial.stages.verdict.evidence import busy, steps_gap, timing_conflict
from seatrial.stages.verdict.imported_terms import unknown_of_speed, workload_in
from seatrial.stages.verdict.reliability import unsound_devices
from seatrial.stages.verdict.runs import Run
from seatrial.trial.spec import Request

# A trial times its model if that is planned to train for so long, and spends at most this share.
_WORTH_SECONDS, _OF_THE_RUN = 15, 0.2
_NODES = 2
# A much narrower model waits for its kernels' launches, and says nothing of the arithmetic.
_MOST_TIMES_WIDER = 4
_TABLE = "calibration.csv"


@dataclass(frozen=True)
class Calibration:
    machine: Machine
    timings: Sequence[Timed]
    findings: Findings


def calibrate(
    request: Request, first: Estimate, steps: int | None, runs: Sequence[Run], out: Path, sink: Sink
) -> Calibration | None:
    """`first` is the plan before it. `steps` are those of a trial's own full run."""
    machine = replace(first.machine, sharers=1)
    timings = [_timing_of(run, first) for run in runs]
    if bench := _bench(request, first, steps):
        timings += _measured(first, bench, out, sink, is_asked=steps is None)
    if steps is not None and not timings:
        timings = _of_small_runs(request, first.load, out.parent)
    if not timings:
        return None
    machine = calibrated(machine, timings)
    rows = [
        (
            *(one.load.shape.layers, one.load.seq_len, one.load.global_batch, one.load.micro_batch),
            *(one.load.layout.describe(), one.seconds),
            *(one.planned_seconds(first.machine), one.planned_seconds(machine)),
        )
        for one in timings
    ]
    header = ["layers", "seq_len", "global_batch", "micro_batch", "layout", "step_seconds"]
    table = write_csv(out / _TABLE, [*header, "planned_before", "planned_after"], rows)
    text = tr(
        "The plan is calibrated. Timings: {}; most ranks in one: {:,}; largest miss: {:.0%}.",
        *(len(timings), max(one.load.layout.ranks for one in timings), misfit(machine, timings)),
    )
    sink(Notice(text))
    found = Findings({"plan/timings": len(timings)}, files={"plan/calibration": table})
    return Calibration(machine, timings, found)


def _of_small_runs(request: Request, planned: Workload, trial: Path) -> list[Timed]:
    """The widest runs that this trial's sweep and pilots trained, if near the full size."""
    spec = request.spec
    found = [one for stage in ("scaling", "pilot") for one in timings_in(trial / stage)]
    widest = max((one.shape.hidden for one in found), default=0)
    is_wanted = spec.calibration.measure is not False and not spec.cluster.capabilities.emulates
    if not (is_wanted and widest * _MOST_TIMES_WIDER >= planned.shape.hidden):
        return []
    alike = defaultdict(list)
    for one in (one for one in found if one.shape.hidden == widest):
        sizes = {key: vars(one)[key] for key in ("shape", "seq_len", "global_batch", "micro_batch")}
        layout = Layout(dp=one.ranks).with_usual_overlap(planned.precision, bool(one.sharers))
        load = replace(planned, **sizes, layout=layout, compiled=one.compiled)
        alike[load, one.sharers].append(one.step_seconds)
    return [Timed(load, median(seconds), sharers) for (load, sharers), seconds in alike.items()]


def _bench(request: Request, first: Estimate, steps: int | None) -> Bench | None:
    spec, cluster, own = request.spec, request.spec.cluster, request.spec.calibration
    planned_seconds = None if steps is None else steps * first.seconds
    is_worth_it = request.command == "run" and (planned_seconds or 0) >= _WORTH_SECONDS
    if not (own.measure or (own.measure is None and is_worth_it)):
        return None
    if cluster.capabilities.emulates:
        return None
    profile, seconds = first.machine.profile, own.seconds
    if planned_seconds is None:
        _check_at_hand(request, first)
        a_node = spec.launcher.ranks_per_node or profile.devices_per_node
        ranks = min(every_device(cluster), _NODES * a_node)
    else:
        ranks = first.load.layout.ranks
        seconds = seconds if own.measure else min(seconds, _OF_THE_RUN * planned_seconds)
    return Bench(cluster, min(ranks, own.ranks or ranks), seconds, spec.train.kernels, spec.faults)


def _check_at_hand(request: Request, first: Estimate) -> None:
    spec, profile = request.spec, first.machine.profile
    if not first.load.is_ours:
        raise BadInput(
            "calibration.measure times seatrial's own trainer. For another, give its logs as "
            "calibration.runs."
        )
    is_host = spec.cluster.capabilities.ranks_share_device
    name = find_hardware(spec.backend.name).name if spec.cluster.is_this_machine else None
    if is_host != profile.is_host or (name and not _is_of(profile, name)):
        raise BadInput(
            "calibration.measure needs the {} at hand, and backend={} has another device. Set "
            "backend, or drop it.",
            *(profile.name, spec.backend.name),
        )


def _measured(first: Estimate, bench: Bench, out: Path, sink: Sink, is_asked: bool) -> list[Timed]:
    """A trial can do without: its own run will show what is wrong."""
    sharers = first.machine.sharers
    try:
        if not (loads := probes_for(first.load, first.machine, bench)):
            raise RunFailed("Not even one layer fits a device and calibration.seconds.")
        if not is_asked and attempts_in(out.parent / "train"):  # a resumed run keeps its plan
            return _stored(loads, sharers, out / _TABLE)
        return time_probes(loads, first.machine, bench, sharers, out / "probes", sink)
    except (RunFailed, BadInput) as error:
        if is_asked:
            raise
        sink(Notice(tr("The model could not be timed for the plan. {}", message_of(error))))
        return []


def _stored(loads: Sequence[Workload], sharers: int, table: Path) -> list[Timed]:
    rows = [row.cells for row in read_table(table, ["layout"])] if table.exists() else []
    if [row["layout"] for row in rows] != [load.layout.describe() for load in loads]:
        return []
    pairs = zip(loads, rows, strict=True)
    return [Timed(load, float(row["step_seconds"]), sharers) for load, row in pairs]


def _is_of(profile: DeviceProfile, device: str) -> bool:
    own = shipped_name(profile.name)
    return device in (profile.name, *profile.reported_as) or (
        bool(own) and shipped_name(device) == own
    )


def _timing_of(run: Run, first: Estimate) -> Timed:
    flaws = (steps_gap, unknown_of_speed, timing_conflict, busy, unsound_devices)
    flaw = next(filter(None, (one(run) for one in flaws)), None) if run.has_trained else None
    flaw = flaw or _other_terms(run, first)
    if flaw or not (seconds := run.metrics.get("train/step_seconds")) or run.is_emulated:
        why = flaw or tr("run has no step times of its own.")
        raise BadInput("calibration.runs cannot use {}. Its {}", run.folder.name, why)
    try:
        return Timed(_load_of(run, first.load), seconds)
    except (ValidationError, KeyError, ValueError):
        why = tr("log does not state its layout and micro-batch.")
        raise BadInput("calibration.runs cannot use {}. Its {}", run.folder.name, why) from None


def _other_terms(run: Run, first: Estimate) -> str | None:
    profile, is_log = first.machine.profile, run.result.is_imported
    device = workload_in(run).device if is_log else run.result.environment.get("device")
    if device and not _is_of(profile, device):
        return tr("device is the {}, and the plan is for the {}.", device, profile.name)
    if is_log == first.load.is_ours:
        return tr("trainer is not the plan's. Set plan.trainer.")
    if (precision := run.settings.get("train.precision")) not in (None, *profile.peak_tflops):
        return tr("precision is {}, for which the {} has no peak.", precision, profile.name)
    if run.settings.get("train.mask_documents"):
        return tr("documents were masked, which the plan does not price.")
    return None


def _load_of(run: Run, planned: Workload) -> Workload:
    """What a log does not state, such as recomputation, is taken to be as in the plan."""
    facts, work, settings = run.result.environment, workload_in(run), run.settings
    if run.result.is_imported:
        sizes = {key: int(size) for key, size in re.findall(r"(\w+)=(\d+)", facts["layout"])}
        split = sizes.get("tp", 1) * sizes.get("pp", 1) * sizes.get("cp", 1)
        recompute = (
            planned.layout.recompute if isinstance(planned.layout.recompute, str) else "none"
        )
        usual = planned.layout.model_dump(include={"zero", "overlap", "tp_overlap"})
        if planned.layout.tp == 1:  # the plan does not say how tensor ranks would overlap
            usual |= usual_settings(planned.stack, sizes.get("tp", 1), planned.compiled)
        layout = Layout.model_validate(
            usual | sizes | {"dp": (work.devices or split) // split, "recompute": recompute}
        )
        micro_batch = int(facts["micro_batch"])
    else:
        layout = Layout.model_validate({x: settings.get(f"parallel.{x}", y) for x, y in Layout()})
        micro_batch = int(facts["layout"].split()[-1])
    if not (work.shape and work.seq_len and work.global_batch):
        raise ValueError
    precision = settings.get("train.precision", planned.precision)
    chunks = interleaves(planned.stack, work.shape, layout.pp)
    is_host = "cpu" in (facts.get("backend"), facts.get("device"))
    return replace(
        planned,
        shape=work.shape,
        seq_len=work.seq_len,
        global_batch=work.global_batch,
        micro_batch=micro_batch,
        precision=precision,
        layout=layout if run.result.is_imported else layout.with_usual_overlap(precision, is_host),
        compiled=facts.get("compiled", str(planned.compiled).lower()) == "true",
        interleave=max(count for count in chunks if count <= planned.interleave),
        whole_experts=not planned.is_ours and layout.ep > 1,
    )
