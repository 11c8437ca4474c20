"""A plan's figures, rounded to what is known."""

from collections.abc import Iterator

from seatrial.core.messages import tr
from seatrial.core.results import Result
from seatrial.report.formatting import KNOWN, Figure, abbreviated, figure, known


def plan_figures(result: Result) -> Iterator[Figure]:
    is_checked, is_alone = "plan/step_error" in result.metrics, "train/steps" not in result.files
    if is_checked or is_alone:
        step = tr("measured {}; off by {}", "{train/step_seconds:.3g}", "{plan/step_error:+.1%}")
        size = tr("{} tokens; {} parameters", "{plan/tokens_per_step:,}", "{plan/params:,}")
        label = tr("Planned seconds a step")
        yield from figure(result, "plan/step_seconds", label, KNOWN, step if is_checked else size)
        memory = tr(
            "measured {}; off by {}", "{train/tensor_memory_gib:.3g}", "{plan/memory_error:+.1%}"
        )
        yield from figure(result, "plan/memory_gib", "Planned GiB of tensors", KNOWN, memory)
        goodput = tr(
            "measured {}; off by {}; ", "{stability/goodput:.1%}", "{plan/goodput_error:+.1%}"
        )
        goodput += tr("it allows for a warm start, and no compiling")
        yield from figure(result, "plan/run_goodput", "Planned goodput", ".0%", goodput)
    if is_alone:
        yield from figure(result, "plan/mfu", "Planned MFU", KNOWN)
        yield from figure(result, "plan/tokens_per_s", tr("Planned tokens a second"), KNOWN)
        yield from figure(result, "plan/tokens_per_s_per_device", tr("On each device"), KNOWN)
    yield from _budget(result)
    yield from figure(result, "plan/runs", "Runs predicted", ",")
    errors = tr(
        "mean {}, largest {}, of {} runs",
        "{plan/mean_error:.1%}",
        "{plan/max_error:.1%}",
        "{plan/measured_runs:,}",
    )
    yield from figure(result, "plan/median_error", "Median error", ".1%", spread=errors)
    inside = tr("of {} measured runs", "{plan/measured_runs:,}")
    yield from figure(result, "plan/covered", tr("Inside their intervals"), ".0%", spread=inside)


def _budget(result: Result) -> Iterator[Figure]:
    metrics = result.metrics
    tokens = tr("for {} tokens", abbreviated(metrics.get("plan/tokens", 0)))
    yield from figure(result, "plan/days", "Days", KNOWN, tokens)
    failures = tr("about {} failures", known(metrics.get("plan/failures", 0))[0])
    width = metrics.get("plan/goodput_high", 0) - metrics.get("plan/goodput_low", 0)
    is_rough = width > 0.02 and metrics["plan/goodput"] < 0.995  # it never rounds up to 100%
    yield from figure(result, "plan/goodput", "Goodput", ".0%" if is_rough else ".1%", failures)
    seconds = metrics.get("plan/checkpoint_seconds")
    apart = tr("steps, or about {} minutes", known(seconds / 60)[0]) if seconds else ""
    yield from figure(result, "plan/checkpoint_every", tr("Checkpoint every"), ",.0f", apart)
    spare_cost = metrics.get("plan/spare_cost")
    besides = tr("they add {} to the cost", known(spare_cost)[0]) if spare_cost else ""
    yield from figure(result, "plan/spare_nodes", tr("Spare nodes"), ",.0f", besides)
    yield from figure(result, "plan/device_hours", tr("Device-hours"), KNOWN)
    yield from figure(result, "plan/energy_mwh", "MWh", KNOWN, "at the devices' rated power")
    costs = tr("; ").join(
        tr("{} {}", tr(name), known(metrics[f"plan/{name}_cost"])[0])
        for name in ("device", "energy")
        if f"plan/{name}_cost" in metrics
    )
    yield from figure(result, "plan/cost", "Cost", KNOWN, costs)
