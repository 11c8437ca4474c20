"""A plan's layouts, for the terminal."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from rich.table import Table

from seatrial.core.results import Result
from seatrial.report.numbers import number
from seatrial.report.summary import plain_console
from seatrial.stages.plan.record import WHAT_IFS, Plan


def print_plan(result: Result, folder: Path) -> None:
    console = plain_console()
    if "plan/predictions" in result.files:
        console.print(f"Predictions: {folder / result.files['plan/predictions']}", soft_wrap=True)
    if "plan/layouts" not in result.files:
        return
    plan = Plan.model_validate_json((folder / result.files["plan/layouts"]).read_bytes())
    console.print(f"{plan.devices:,} × {plan.device}. Every figure is modelled.", style="bold")
    for place, layout in enumerate(plan.layouts, 1):
        console.print(
            f"\n{place}. {layout.split}, micro-batch {layout.micro_batch}, recompute "
            f"{layout.recompute}: MFU {layout.mfu:.3f}",
            style="bold",
            soft_wrap=True,
        )
        for line in (
            f"{layout.step_seconds:.3g} s a step: {by_part(layout.seconds_by_part)}",
            f"{layout.memory_gib:.3g} of {plan.room_gib:.3g} GiB: {by_part(layout.gib_by_part)}",
            layout.bottleneck,
            shlex.join(layout.overrides),
        ):
            console.print(f"   {line}", soft_wrap=True)
    if factors := [row.factor for row in plan.what_if if row.what == WHAT_IFS[0]]:
        table = Table(
            "The first's MFU with", *(f"×{x:g}" for x in factors), box=None, pad_edge=False
        )
        for what in WHAT_IFS:
            table.add_row(what, *(f"{row.mfu:.3f}" for row in plan.what_if if row.what == what))
        console.print("", table)


def by_part(parts: Mapping[str, float]) -> str:
    """Largest first, without what rounds to nothing."""
    shown = sorted(
        (p for p in parts.items() if p[1] > sum(parts.values()) / 500), key=lambda p: -p[1]
    )
    return ", ".join(f"{name.replace('_', ' ')} {number(float(f'{x:.3g}'))}" for name, x in shown)
