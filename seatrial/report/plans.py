"""Plans in the terminal: the best layouts, a table's predictions, and several side by side."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path

from rich.console import Console
from rich.table import Table

from seatrial.core.messages import localized, tr
from seatrial.core.results import Result
from seatrial.report.formatting import known, with_range
from seatrial.report.summary import plain_console, print_wrapped
from seatrial.stages.plan.predictions import PREDICTED, Predictions
from seatrial.stages.plan.stage import WHAT_IFS, Plan, PlannedLayout

_MOST_ROWS = 40
_SPEED = "plan/tokens_per_s_per_device"
# Plans that differ in one of these do different work, and say nothing of their devices.
_SAME_WORK = ("plan/params", "plan/tokens_per_step", "plan/devices")


def print_plan(result: Result, folder: Path) -> None:
    console = plain_console()
    if PREDICTED in result.files:
        text = (folder / result.files[PREDICTED]).read_bytes()
        _print_predictions(console, Predictions.model_validate_json(text))
        console.print(
            localized("Predictions: {}", folder / result.files["plan/predictions"]), soft_wrap=True
        )
    if not (plan := _plan_of(result, folder)):
        return
    console.print(
        localized("{:,} × {}. Every figure is modelled.", plan.devices, plan.device), style="bold"
    )
    best = plan.layouts[0]
    answer = tr(
        "With {}, at best {} tokens a second on each device.",
        plan.trainer,
        _ranged(best, "tokens_per_s_per_device"),
    )
    if "plan/days" in result.metrics:
        answer += tr(" The run takes {} days.", _metric(result, "plan/days"))
    print_wrapped(console, localized(answer + tr(" Brackets hold 90% intervals.")))
    for place, layout in enumerate(plan.layouts, 1):
        _print_layout(console, place, layout, plan)
    if factors := [row.factor for row in plan.what_if if row.what == WHAT_IFS[0]]:
        table = _table(tr("The first's MFU with"), *(f"×{x:g}" for x in factors))
        for what in WHAT_IFS:
            table.add_row(
                localized(what), *(known(row.mfu)[0] for row in plan.what_if if row.what == what)
            )
        console.print("", table)


def _plan_of(result: Result, folder: Path) -> Plan | None:
    file = result.files.get("plan/layouts")
    return Plan.model_validate_json((folder / file).read_bytes()) if file else None


def _print_layout(console: Console, place: int, layout: PlannedLayout, plan: Plan) -> None:
    heading = localized(
        "\n{}. {}, micro-batch {}, recompute {}: MFU {}",
        *(place, layout.split, layout.micro_batch, layout.recompute, _ranged(layout, "mfu")),
    )
    console.print(heading, style="bold", soft_wrap=True)
    lines = [
        tr("{} s a step: {}", _ranged(layout, "step_seconds"), _by_part(layout.seconds_by_part)),
        tr(
            "{} of {:.3g} GiB: {}",
            *(_ranged(layout, "memory_gib"), plan.room_gib, _by_part(layout.gib_by_part)),
        ),
        layout.bottleneck,
    ]
    if layout.outside != plan.layouts[0].outside and layout.outside:  # a notice has the first's
        lines.append(tr("Outside the fitted runs: {}.", tr("; ").join(layout.outside)))
    for line in lines:
        print_wrapped(console, localized(line), "   ", "   ")
    rows = [""]
    for word in shlex.join(layout.flags).replace(" --", "\n--").splitlines() or [
        *map(shlex.quote, layout.overrides)
    ]:
        if rows[-1] and len(rows[-1] + word) > console.width - 6:
            rows.append("")
        rows[-1] += f" {word}"
    console.print("  " + " \\\n  ".join(rows), soft_wrap=True)  # a shell takes it whole


def _ranged(layout: PlannedLayout, name: str) -> str:
    return with_range(getattr(layout, name), layout.intervals.get(name))


def _metric(result: Result, name: str) -> str:
    if name not in result.metrics:
        return "-"
    value = result.metrics[name]
    low, high = (result.metrics.get(f"{name}_{end}", value) for end in ("low", "high"))
    return with_range(value, (low, high) if low < high else None)


def _by_part(parts: Mapping[str, float]) -> str:
    """Largest first, without what rounds to nothing."""
    shown = sorted(
        (p for p in parts.items() if p[1] > sum(parts.values()) / 200), key=lambda p: -p[1]
    )
    return tr(", ").join(tr("{} {}", tr(name.replace("_", " ")), known(x)[0]) for name, x in shown)


def _table(*headings: str) -> Table:
    table = Table(*map(localized, headings), box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    return table


def _print_predictions(console: Console, predictions: Predictions) -> None:
    runs = predictions.runs
    console.print(localized(tr("Every figure is modelled.") + tr(" Brackets hold 90% intervals.")))
    has_errors = any(run.measured for run in runs)
    headings = [tr("row"), tr("run"), tr("tokens/s a device"), "GiB", tr("off by")]
    table = _table(*headings[: 4 + has_errors])
    for run in runs[:_MOST_ROWS]:
        speed = [with_range(run.speed, run.speed_range)] if run.speed else []
        cells = [
            str(run.row),
            ", ".join(filter(None, (run.model, run.cluster))) + f"\n{run.split}",
            "\n".join(map(localized, filter(None, (*speed, run.fit_in_words)))),
            localized(with_range(run.memory_gib, run.memory_range)),
            "" if run.error is None else f"{run.error:+.0%}",
        ]
        table.add_row(*cells[: 4 + has_errors])
    console.print(table)
    if len(runs) > _MOST_ROWS:
        console.print(localized("These are the first {} of {:,} rows.", _MOST_ROWS, len(runs)))


def print_comparison(plans: Sequence[tuple[Result, Path]]) -> None:
    """In the order in which they were asked for, which is no ranking."""
    results = [result for result, _ in plans if "plan/runs" not in result.metrics]
    if len(results) < 2:
        return
    columns = {_SPEED: tr("tokens/s a device"), "plan/days": "Days", "plan/cost": "Cost"}
    shown = [name for name in columns if any(name in result.metrics for result in results)]
    table = _table("", tr("plan"), *(columns[name] for name in shown))
    table.columns[0].no_wrap = True
    for place, result in enumerate(results, 1):
        facts = result.environment
        name = tr("nothing fits")
        if result.status == "ok":
            devices = result.metrics["plan/devices"]
            name = f"{devices:,} × {facts['plan_device']}, {facts['plan_trainer']}"
        table.add_row(str(place), localized(name), *(localized(_metric(result, m)) for m in shown))
    console = plain_console()
    heading = tr("\nThe plans side by side (modelled).") + tr(" Brackets hold 90% intervals.")
    console.print(localized(heading), style="bold")
    console.print(table)
    for line in _rankings(results):
        print_wrapped(console, localized(line))


def _rankings(results: Sequence[Result]) -> Iterator[str]:
    planned = [pair for pair in enumerate(results, 1) if pair[1].status == "ok"]
    overlapping = []
    for pair in combinations(planned, 2):
        (behind, slower), (ahead, faster) = sorted(pair, key=lambda one: one[1].metrics[_SPEED])
        if any(slower.metrics[name] != faster.metrics[name] for name in _SAME_WORK):
            continue
        if faster.metrics[f"{_SPEED}_low"] > slower.metrics[f"{_SPEED}_high"]:
            yield tr("Plan {} is faster than plan {}: their intervals are apart.", ahead, behind)
        else:
            overlapping.append(tr("{} and {}", *sorted((ahead, behind))))
    if overlapping:
        yield tr(
            "Not ranked, since their intervals overlap: plans {}. Measure to tell them apart.",
            tr("; ").join(overlapping),
        )
