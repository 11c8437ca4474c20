"""The plan's figures."""

from collections.abc import Iterator

from seatrial.core.results import Result
from seatrial.report.figures.figure import Figure, figure


def plan(result: Result) -> Iterator[Figure]:
    is_checked, is_alone = "plan/step_error" in result.metrics, "train/steps" not in result.files
    if is_checked or is_alone:
        step = "measured {train/step_seconds:.3g}; off by {plan/step_error:+.1%}"
        size = "{plan/tokens_per_step:,} tokens; {plan/params:,} parameters"
        label = "Planned seconds a step"
        yield from figure(result, "plan/step_seconds", label, ".3g", step if is_checked else size)
        memory = "measured {train/tensor_memory_gib:.3g}; off by {plan/memory_error:+.1%}"
        yield from figure(result, "plan/memory_gib", "Planned GiB of tensors", ".3g", memory)
        goodput = "measured {stability/goodput:.1%}; off by {plan/goodput_error:+.1%}; "
        goodput += "it allows for a warm start, and no compiling"
        yield from figure(result, "plan/run_goodput", "Planned goodput", ".1%", goodput)
    if is_alone:
        speed = "{plan/tokens_per_s:,.0f} tokens a second"
        yield from figure(result, "plan/mfu", "Planned MFU", ".3f", speed)
    run = (
        "for {plan/tokens:.3g} tokens, at a goodput of {plan/goodput:.1%}, with "
        "{plan/failures:,.0f} failures and checkpoint.every={plan/checkpoint_every}; "
        "the rate of failures is assumed, in projection.device_mtbf_hours"
    )
    yield from figure(result, "plan/days", "Days", ",.1f", run)
    yield from figure(result, "plan/energy_mwh", "MWh", ",.1f", "at the devices' rated power")
    parts = [name for name in ("device", "energy") if f"plan/{name}_cost" in result.metrics]
    costs = "; ".join(f"{name} {{plan/{name}_cost:,.0f}}" for name in parts)
    yield from figure(result, "plan/cost", "Cost", ",.0f", costs)
    yield from figure(result, "plan/runs", "Runs predicted", ",")
    errors = (
        "mean {plan/mean_error:.1%}, largest {plan/max_error:.1%}, of {plan/measured_runs:,} runs"
    )
    yield from figure(result, "plan/median_error", "Median error", ".1%", spread=errors)
