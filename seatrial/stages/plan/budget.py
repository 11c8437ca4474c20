"""A whole run's modelled goodput, days and cost, with their intervals, and its spare nodes."""

import math
from dataclasses import astuple, fields
from pathlib import Path

import numpy as np

from seatrial.core.messages import tr
from seatrial.core.results import Findings
from seatrial.core.updates import Notice, Sink
from seatrial.core.writing import write_csv
from seatrial.health.failure_model import Z_90, Floats
from seatrial.stages.plan.estimate import Estimate
from seatrial.stages.plan.spec import PlanSpec
from seatrial.stages.train.failures import failures_of
from seatrial.stages.train.projection import DAY_SECONDS, Outlook, normal_quantiles, project
from seatrial.stages.train.spec import EnergySpec, ProjectionSpec
from seatrial.stages.train.stability import Costs, expected_goodput

# fp32 weights and two moments.
_CHECKPOINT_BYTES_A_PARAM = 12
_COPY_TO_HOST_BYTES_PER_S = 10e9
# An allowance for starting warm workers, probing the peak and exporting. Compiling is not in it.
_ONCE_SECONDS = 6
_FORWARD_SHARE = 1 / 3
_LEAST_GOODPUT = 1e-12
_STEP_DRAWS = 200
_WITH_INTERVALS = ("plan/days", "plan/device_hours", "plan/cost")


def budget_findings(
    best: Estimate,
    spec: PlanSpec,
    energy: EnergySpec,
    projection: ProjectionSpec,
    step_range: tuple[float, float],
    out: Path,
    sink: Sink,
) -> Findings:
    """For `plan.tokens`. `step_range` is the step time's 90% interval, as multiples of it."""
    tokens, devices = spec.tokens or 0, _devices(best)
    profile, steady_days = best.machine.profile, tokens / best.tokens_per_s / DAY_SECONDS
    nodes = math.ceil(devices / (1 if profile.is_host else profile.devices_per_node))
    failures = failures_of(projection, devices / nodes)
    job = (nodes, _costs(best, spec), best.seconds, steady_days)
    found = project(failures.model, *job, projection.spare_nodes, with_table=True)
    chosen = found.chosen
    days = steady_days / max(chosen.goodput, _LEAST_GOODPUT)
    metrics = {
        "plan/tokens": tokens,
        "plan/steps": tokens / best.load.tokens_per_step,
        "plan/goodput": chosen.goodput,
        "plan/goodput_low": chosen.goodput_low,
        "plan/goodput_high": chosen.goodput_high,
        "plan/checkpoint_every": found.checkpoint_every,
        "plan/checkpoint_seconds": found.checkpoint_every * best.seconds,
        "plan/failures": days * found.faults_a_day,
        "plan/spare_nodes": chosen.spare_nodes,
        **_spending(days, best, spec, energy),
    }
    low, high = (steady_days * one for one in _stretch_range(found.run_goodputs, step_range))
    for end, bound in (("low", min(low, days)), ("high", max(high, days))):
        spent = _spending(bound, best, spec, energy)
        metrics |= {f"{name}_{end}": spent[name] for name in _WITH_INTERVALS if name in spent}
    if "plan/device_cost" in metrics:
        metrics["plan/spare_cost"] = metrics["plan/device_cost"] * chosen.spare_nodes / nodes
    for note in (*failures.notes, _spares_note(chosen, nodes, projection)):
        sink(Notice(note))
    if not chosen.goodput_low:
        sink(
            Notice(
                tr(
                    "Over one run in twenty would never finish, so the upper bounds of the days "
                    "and the cost mean nothing. Add spare nodes, or shorten plan.restart_minutes."
                )
            )
        )
    header = [field.name for field in fields(Outlook)]
    rows = [[round(value, 5) for value in astuple(row)] for row in found.by_spares]
    table = write_csv(out / "spares.csv", header, rows)
    return Findings(modelled=metrics, files={"plan/spares": table})


def _devices(best: Estimate) -> float:
    return best.load.layout.ranks / best.machine.sharers


def _stretch_range(goodputs: Floats, step_range: tuple[float, float]) -> list[float]:
    """The 90% interval of the run's length over its steps' planned time.

    The step's error is independent of the faults, and log-normal on each side of the plan.
    """
    scores = normal_quantiles(_STEP_DRAWS) / Z_90
    steps = np.where(scores < 0, step_range[0], step_range[1]) ** np.abs(scores)
    stretches = np.outer(steps, 1 / goodputs.clip(_LEAST_GOODPUT))
    return [float(one) for one in np.quantile(stretches, [0.05, 0.95])]


def _spending(days: float, best: Estimate, spec: PlanSpec, energy: EnergySpec) -> dict[str, float]:
    """Of the job's own devices, without the spares."""
    device_hours = days * 24 * _devices(best)
    metrics = {"plan/days": days, "plan/device_hours": device_hours}
    if spec.price_per_device_hour:
        metrics["plan/device_cost"] = device_hours * spec.price_per_device_hour
    if watts := best.machine.profile.watts:  # its rating, so an upper bound
        metrics["plan/energy_mwh"] = device_hours * watts * energy.pue / 1e6
        if energy.price_per_kwh:
            metrics["plan/energy_cost"] = metrics["plan/energy_mwh"] * 1000 * energy.price_per_kwh
    if prices := [
        metrics[name] for name in ("plan/device_cost", "plan/energy_cost") if name in metrics
    ]:
        metrics["plan/cost"] = sum(prices)
    return metrics


def _spares_note(chosen: Outlook, nodes: int, projection: ProjectionSpec) -> str:
    return tr(
        "Spare nodes: {:,} beside the job's {:,}, {}. It waits for repairs {:.1%} of the time. "
        "The device hours and the cost leave the spares out.",
        chosen.spare_nodes,
        nodes,
        tr("for the most goodput from each node bought")
        if projection.spare_nodes is None
        else tr("as projection.spare_nodes says"),
        chosen.waiting_share,
    )


def run_goodput(
    best: Estimate, steps: int, val_sequences: int, every: int, spec: PlanSpec, mtbf_hours: float
) -> float:
    """The goodput of a trial's own full run. `val_sequences` is summed over its validations."""
    mtbf_seconds = mtbf_hours * 3600 / _devices(best)
    kept, interval = steps * best.seconds, min(every or steps, steps) * best.seconds
    stepping = kept / max(expected_goodput(_costs(best, spec), interval, mtbf_seconds), 1e-12)
    validating = val_sequences / best.load.global_batch * _FORWARD_SHARE * best.seconds
    return kept / (stepping + validating + _ONCE_SECONDS)


def _costs(best: Estimate, spec: PlanSpec) -> Costs:
    """Each rank copies its share to its host."""
    load, machine = best.load, best.machine
    whole = _CHECKPOINT_BYTES_A_PARAM * load.shape.params
    each = machine.profile.checkpoint_gb_per_s or math.inf
    return Costs(
        stall_seconds=whole / load.layout.ranks / _COPY_TO_HOST_BYTES_PER_S,
        write_seconds=whole / (min(spec.storage_gb_per_s, each * load.layout.ranks) * 1e9),
        down_seconds=spec.restart_minutes * 60,
    )
