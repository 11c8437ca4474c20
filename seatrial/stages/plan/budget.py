"""A whole run's modelled goodput, days and cost."""

import math
from pathlib import Path

from seatrial.core.results import Findings
from seatrial.core.updates import Sink
from seatrial.stages.plan.estimate import Estimate
from seatrial.stages.plan.spec import PlanSpec
from seatrial.stages.train.spec import EnergySpec, ProjectionSpec
from seatrial.stages.train.stability import Costs, best_interval_seconds, expected_goodput

# fp32 weights and two moments.
_CHECKPOINT_BYTES_A_PARAM = 12
_COPY_TO_HOST_BYTES_PER_S = 10e9
# An allowance for starting warm workers, probing the peak and exporting. Compiling is not in it.
_ONCE_SECONDS = 6
_FORWARD_SHARE = 1 / 3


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
    tokens, mtbf_hours = spec.tokens or 0, projection.device_mtbf_hours
    return Findings(modelled=budget_metrics(best, tokens, spec, energy, mtbf_hours))


def budget_metrics(
    best: Estimate, tokens: float, spec: PlanSpec, energy: EnergySpec, device_mtbf_hours: float
) -> dict[str, float]:
    load, devices = best.load, best.load.layout.ranks / best.machine.sharers
    mtbf_seconds = device_mtbf_hours * 3600 / devices
    costs = _costs(best, spec)
    steps = max(1, round(best_interval_seconds(costs, mtbf_seconds) / best.seconds))
    goodput = expected_goodput(costs, steps * best.seconds, mtbf_seconds)
    hours = tokens / best.tokens_per_s / 3600 / max(goodput, 1e-12)
    metrics = {
        "plan/tokens": tokens,
        "plan/goodput": goodput,
        "plan/checkpoint_every": steps,
        "plan/failures": hours * 3600 / mtbf_seconds,
        "plan/days": hours / 24,
        "plan/device_hours": hours * devices,
    }
    if spec.price_per_device_hour:
        metrics["plan/device_cost"] = hours * devices * spec.price_per_device_hour
    if watts := best.machine.profile.watts:  # its rating, so an upper bound
        metrics["plan/energy_mwh"] = hours * devices * watts * energy.pue / 1e6
        if energy.price_per_kwh:
            metrics["plan/energy_cost"] = metrics["plan/energy_mwh"] * 1000 * energy.price_per_kwh
    if prices := [
        metrics[name] for name in ("plan/device_cost", "plan/energy_cost") if name in metrics
    ]:
        metrics["plan/cost"] = sum(prices)
    return metrics | {"plan/steps": tokens / load.tokens_per_step}


def run_goodput(
    best: Estimate, steps: int, val_sequences: int, every: int, spec: PlanSpec, mtbf_hours: float
) -> float:
    """The goodput of a trial's own full run. `val_sequences` is summed over its validations."""
    mtbf_seconds = mtbf_hours * 3600 / (best.load.layout.ranks / best.machine.sharers)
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
