"""Picks from a request what the planner needs, alone or within a trial."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from seatrial.backends.profiles import DeviceProfile, find_profile
from seatrial.backends.registry import find_hardware
from seatrial.core.errors import BadInput
from seatrial.core.messages import message_of, tr
from seatrial.core.results import Choice, Findings
from seatrial.core.shape import Shape
from seatrial.core.spec import Precision
from seatrial.core.updates import Notice, Sink
from seatrial.distributed.layout import Layout, check_layout, micro_batch_for
from seatrial.stages.doctor.stage import every_device
from seatrial.stages.plan.budget import budget_findings, run_goodput
from seatrial.stages.plan.estimate import Estimate, estimate
from seatrial.stages.plan.machine import Machine, stack_on
from seatrial.stages.plan.search import Problem
from seatrial.stages.plan.stage import NothingFits, Planned, describe, machine_of, search
from seatrial.stages.plan.workload import Stack
from seatrial.stages.train.setup import Setup, precision_for, shape_of
from seatrial.stages.train.spec import TrainSpec
from seatrial.stages.verdict.runs import Run
from seatrial.trial.calibrating import Calibration, calibrate
from seatrial.trial.spec import Request, TrialSpec
from seatrial.trial.standard import beside_published

USUAL_SEQ_LEN, _USUAL_TOKENS_A_STEP = 4096, 4_000_000
_SPLIT = {"dp", "tp", "pp", "sp", "cp", "ep"}


def dry_run(
    request: Request,
    hidden: int,
    vocab: int,
    profile: DeviceProfile,
    out: Path,
    sink: Sink,
    runs: Sequence[Run] = (),
) -> Findings:
    """Plans, searching whatever is not set. On a CPU, only with `plan.devices` or `auto`.

    `runs` are those that `calibration.runs` names.
    """
    spec, train, fixed = request.spec, request.spec.train, _chosen_layout(request)
    is_search = bool(spec.plan.devices or spec.plan.choose or not profile.is_host)
    has_ranks = not is_search or (fixed.keys() & _SPLIT and not spec.plan.choose)
    devices = spec.plan.devices or (spec.parallel.ranks if has_ranks else profile.devices_per_node)
    # The demo's sequence and batch would make nonsense of a cluster's plan.
    has_sizes = profile.is_host or bool({"preset", "workload"} & request.typed_keys) or spec.recipe
    seq_len, batch, batch_is_fixed = train.seq_len, train.global_batch, True
    if not (has_sizes or request.user_set("train.seq_len")):
        seq_len = spec.model.context or spec.model.positions or USUAL_SEQ_LEN
    if not (has_sizes or request.user_set("train.global_batch")):
        batch, batch_is_fixed = usual_batch(devices, seq_len), False
    is_told = spec.workload.name or {"train.seq_len", "train.global_batch"} <= request.typed_keys
    if not (profile.is_host or is_told):
        sink(
            Notice(
                tr("The plan assumes train.seq_len={} and train.global_batch={}.", seq_len, batch)
            )
        )
    shape = shape_of(spec.model, hidden, vocab, seq_len)
    precision = train.precision or next(iter(profile.peak_tflops))
    compiled = not profile.is_host if train.compile is None else train.compile
    stack = _trainer(request, profile, sink)
    # The devices that need MindSpeed have no torch.compile, and Megatron has its own kernels.
    compiled &= stack in ("seatrial", "fsdp") and stack_on(profile, "megatron") != "mindspeed"
    problem = _problem(spec, train, shape, profile, precision, devices, fixed)
    problem = replace(
        problem,
        seq_len=seq_len,
        global_batch=batch,
        compiled=compiled,
        stack=stack,
        machine=machine_of(problem.machine.profile, precision, spec.plan, stack, compiled),
    )

    def layouts(machine: Machine) -> list[Estimate]:
        own = replace(problem, machine=machine)
        return _search(request, own, batch_is_fixed) if is_search else [_fitting(own, spec)]

    found, calibration = layouts(problem.machine), None
    if request.command == "plan" and (
        calibration := calibrate(request, found[0], None, runs, out, sink)
    ):
        found = layouts(calibration.machine)
    findings = _finished(spec, found, out, sink, calibration).findings
    if not (spec.workload.name and train.steps):
        return findings
    seconds = train.steps * found[0].seconds
    text = tr(
        "The workload's {:,} steps take {:.3g} minutes (modelled), besides starting and compiling.",
        train.steps,
        seconds / 60,
    )
    sink(Notice(text))
    findings |= Findings(modelled={"plan/run_seconds": seconds})
    return findings | beside_published(request, profile.name, precision, devices, sink)


def _fitting(problem: Problem, spec: TrialSpec) -> Estimate:
    found = _as_it_is(problem, spec.parallel)
    if found.memory_gib * 2**30 > problem.room_bytes(problem.devices):
        alone = replace(problem, fixed=dict(found.load.layout), micro_batch=found.load.micro_batch)
        search(alone, spec.plan)  # it raises, and says by how much and what would fit
    return found


def _trainer(request: Request, profile: DeviceProfile, sink: Sink) -> Stack:
    """A plan that seatrial will itself train is for its own trainer."""
    asked = request.spec.plan.trainer
    if asked == "seatrial" or request.command != "plan":
        return "seatrial"
    if request.spec.plan.choose:
        sink(Notice(tr("parallel=auto plans for seatrial's own trainer, and not for {}.", asked)))
        return "seatrial"
    if profile.is_host:
        raise BadInput(
            "plan.trainer={} needs an accelerator's profile. Set one, such as device=h100.", asked
        )
    if (stack := stack_on(profile, asked)) != asked:
        sink(Notice(tr("On this device the plan is for {}, in place of {}.", stack, asked)))
    return stack


def check_workload_fits(request: Request, shape: Shape, profile: DeviceProfile) -> None:
    spec, fixed = request.spec, _chosen_layout(request)
    precision, devices = precision_for(spec.train, spec.cluster), spec.plan.devices or 1
    try:
        _search(request, _problem(spec, spec.train, shape, profile, precision, devices, fixed))
    except NothingFits as failure:
        raise BadInput(message_of(failure)) from None


def _search(request: Request, problem: Problem, batch_is_fixed: bool = True) -> list[Estimate]:
    """A workload's batch would grow with the devices that a refusal asks for."""
    spec, is_typed = request.spec, "train.global_batch" in request.typed_keys
    each = None if is_typed else spec.workload.batch_per_device
    return search(replace(problem, batch_per_device=each), spec.plan, batch_is_fixed and not each)


def why_no_plan(spec: TrialSpec, setup: Setup) -> str | None:
    if spec.plan.choose or _trial_profile(setup):
        return None
    return tr("There was no plan, since this device has no profile. Run the doctor.")


def plan_trial(
    request: Request, setup: Setup, shape: Shape, steps: int, out: Path, sink: Sink
) -> Planned:
    """Plans the full run: in its own layout, or under `parallel=auto`, in the best."""
    spec, train = request.spec, setup.train
    found = _trial_layouts(request, setup, shape, steps)
    if calibration := calibrate(request, found[0], steps, (), out, sink):
        found = _trial_layouts(request, setup, shape, steps, calibration.machine)
    planned = _finished(spec, found, out, sink, calibration)
    if not steps:
        return planned
    validated = math.ceil(steps / math.ceil(steps / train.validations)) * train.val_sequences
    every, mtbf_hours = spec.checkpoint.every, spec.projection.device_mtbf_hours
    goodput = run_goodput(planned.best, steps, validated, every, spec.plan, mtbf_hours)
    findings = planned.findings | Findings(modelled={"plan/run_goodput": goodput})
    return replace(planned, findings=findings)


def _trial_layouts(
    request: Request, setup: Setup, shape: Shape, steps: int, machine: Machine | None = None
) -> list[Estimate]:
    spec, profile = request.spec, _trial_profile(setup)
    if profile is None:
        raise BadInput(
            "parallel=auto needs this device's profile. Run `seatrial doctor`, or set device."
        )
    precision = precision_for(setup.train, setup.cluster)
    ranks, fixed = setup.layout.ranks, _chosen_layout(request)
    problem = _problem(spec, setup.train, shape, profile, precision, ranks, fixed)
    problem = replace(
        problem, compiled=setup.compiles(shape, steps), machine=machine or problem.machine
    )
    if not spec.plan.choose:
        return [_as_it_is(problem, setup.layout)]
    devices = spec.plan.devices or every_device(setup.cluster)
    # Ranks that share a host need not fill it, and one rank may use all its cores.
    counts = range(1, devices + 1) if profile.is_host and not spec.plan.devices else [devices]
    found, errors = [], []
    for count in counts:
        try:
            found += _search(request, replace(problem, devices=count))
        except (BadInput, NothingFits) as error:
            errors.append(error)
    if not found:
        raise errors[-1]
    return sorted(found, key=lambda one: one.seconds)[: spec.plan.layouts]


def as_planned(setup: Setup, best: Estimate) -> Setup:
    compiles = best.load.compiled if setup.train.compile is None else setup.train.compile
    changes = {"micro_batch": best.load.micro_batch, "compile": compiles}
    return replace(setup, layout=best.load.layout, train=setup.train.model_copy(update=changes))


def layout_choices(request: Request, best: Estimate) -> dict[str, Choice]:
    """The layout's keys that the plan chose, if it was asked to."""
    if not request.spec.plan.choose:
        return {}
    searched = best.load.layout.model_dump(include={*_SPLIT, "zero", "recompute"})
    values = {f"parallel.{key}": value for key, value in searched.items()}
    return {
        key: Choice(
            value=best.load.layout.typed_recompute if isinstance(value, tuple) else value,
            origin="user" if key in request.typed_keys else "plan",
        )
        for key, value in (values | {"train.micro_batch": best.load.micro_batch}).items()
    }


def _trial_profile(setup: Setup) -> DeviceProfile | None:
    """The profile of the device that the trial trains on, or emulates."""
    cluster, profile = setup.cluster, setup.profile
    if emulated := cluster.capabilities.emulates:
        return find_profile(emulated)
    if profile and cluster.is_this_machine:
        return profile if find_hardware(cluster.backend.name).name in profile.reported_as else None
    return profile


def emulated_estimate(spec: TrialSpec, shape: Shape, layout: Layout, train: TrainSpec) -> Estimate:
    """Refuses what the emulated device could not hold."""
    profile = find_profile(str(spec.cluster.capabilities.emulates))
    precision = precision_for(train, spec.cluster)
    found = _as_it_is(_problem(spec, train, shape, profile, precision, layout.ranks, {}), layout)
    if found.memory_gib > profile.memory_gib:
        raise BadInput(
            "This run needs {:,.0f} GiB a device (modelled), and an {} has {:g}. Lower "
            "train.micro_batch, or set parallel.recompute=full.",
            found.memory_gib,
            profile.name,
            profile.memory_gib,
        )
    return found


def _problem(
    spec: TrialSpec,
    train: TrainSpec,
    shape: Shape,
    profile: DeviceProfile,
    precision: Precision,
    devices: int,
    fixed: dict[str, Any],
) -> Problem:
    if spec.launcher.ranks_per_node and not profile.is_host:
        profile = profile.model_copy(update={"devices_per_node": spec.launcher.ranks_per_node})
    machine = machine_of(profile, precision, spec.plan)
    sizes = (shape, train.seq_len, train.global_batch, precision)
    return Problem(*sizes, machine, devices, spec.plan.usable_memory, fixed, train.micro_batch)


def _as_it_is(problem: Problem, layout: Layout) -> Estimate:
    check_layout(layout, problem.shape, problem.seq_len, problem.precision)
    micro_batch = micro_batch_for(layout, problem.global_batch, problem.micro_batch)
    layout = layout.with_usual_overlap(problem.precision, problem.machine.profile.is_host)
    return estimate(problem.workload(layout, micro_batch), problem.machine)


def _chosen_layout(request: Request) -> dict[str, Any]:
    layout = request.spec.parallel
    typed = {key: value for key, value in layout if f"parallel.{key}" in request.typed_keys}
    # An unset dp follows ep, and is still free.
    changed = {
        k: v for k, v in layout if v != getattr(Layout(), k) and (k != "dp" or v != layout.ep)
    }
    return {key: value for key, value in (changed | typed).items() if value is not None}


def usual_batch(devices: int, seq_len: int) -> int:
    """Half the devices times a power of two, so that most data-parallel sizes divide it."""
    batch = devices // 2 if devices % 2 == 0 else devices
    while batch * seq_len < _USUAL_TOKENS_A_STEP:
        batch *= 2
    return batch


def _note_tight_memory(planned: Planned, sink: Sink) -> None:
    best, most = planned.best, planned.interval.memory[1]
    device_gib = best.machine.memory_bytes / 2**30
    if best.memory_gib * most > device_gib and not best.machine.profile.is_host:
        text = tr(
            "The first layout may run out of memory: its interval passes the device's {:g} GiB. "
            "For one whose interval does not, set plan.usable_memory={:g}.",
            *(device_gib, math.floor(100 / most) / 100),
        )
        sink(Notice(text))


def _finished(
    spec: TrialSpec, found: list[Estimate], out: Path, sink: Sink, calibration: Calibration | None
) -> Planned:
    """A calibration's interval stands in for that of the published runs."""
    planned = describe(found, spec.plan, out, calibration.timings if calibration else ())
    if calibration:
        planned = replace(planned, findings=planned.findings | calibration.findings)
    fitted_on = planned.findings.environment["plan_efficiencies"]
    if not calibration and not fitted_on.startswith("seatrial"):
        text = tr(
            "The plan's efficiencies were fitted to published runs, the nearest of {}. The fit is "
            "to whole steps, so their parts are less certain.",
            fitted_on,
        )
        sink(Notice(text))
        if outside := planned.interval.outside:
            text = tr(
                "Its intervals are wider for what those runs lack: {}.", tr("; ").join(outside)
            )
            sink(Notice(text))
    _note_tight_memory(planned, sink)
    if spec.train.mask_documents:
        sink(Notice(tr("The plan prices attention in full. Masked documents make a step shorter.")))
    if not spec.plan.tokens:
        return planned
    specs = (spec.plan, spec.energy, spec.projection)
    budget = budget_findings(planned.best, *specs, planned.interval.step, out, sink)
    return replace(planned, findings=planned.findings | budget)
