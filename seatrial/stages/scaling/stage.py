"""The scaling stage: fits a law to a ladder that it trains, or to the user's table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from seatrial.core.errors import BadInput, Diverged
from seatrial.core.results import Findings
from seatrial.core.store import Store
from seatrial.core.updates import Notice, Progress, Sink, ignore
from seatrial.stages.emulation import labelled
from seatrial.stages.scaling.design import check_ladder, design_ladder
from seatrial.stages.scaling.exam_line import exam_line
from seatrial.stages.scaling.findings import (
    law_findings,
    tell_doubts,
    write_points,
    write_predictions,
)
from seatrial.stages.scaling.forecast import forecast_of
from seatrial.stages.scaling.law import Law, Observation, fit_law, why_unfittable
from seatrial.stages.scaling.optimum import Costs
from seatrial.stages.scaling.spec import ScalingSpec
from seatrial.stages.scaling.tables import TableRun, read_runs
from seatrial.stages.train.points import all_steps_taken, branched, run_points, score_columns
from seatrial.stages.train.setup import Setup
from seatrial.stages.train.spec import ModelSpec, TrainSpec

_TIMES_THE_LARGEST_RUN = 10


@dataclass(frozen=True)
class Sweep:
    law: Law
    findings: Findings


def check_scaling(spec: ScalingSpec, model: ModelSpec, train: TrainSpec, vocab: int) -> None:
    if spec.predict:
        read_runs(spec.predict, with_loss=False)
    if spec.table:
        _table_of(spec)
    else:
        check_ladder(design_ladder(spec, model, train, vocab), train)


def run_sweep(
    spec: ScalingSpec, setup: Setup, store: Store, out: Path, sink: Sink = ignore
) -> Sweep:
    train, unique = setup.train, setup.data.index.count("train")
    if spec.table:
        return fit_table(spec, train.budget_flops, out, sink)
    check_ladder(ladder := design_ladder(spec, setup.model, train, setup.data.index.vocab), train)
    jobs = []
    for rung in ladder:
        named = {f"width {rung.shape.hidden}, {tokens} tokens": tokens for tokens in rung.tokens}
        chain = [setup.point(n, rung.shape, d, rung.lr, rung.batch) for n, d in named.items()]
        jobs += branched(chain, out, setup)
    points = run_points(jobs, setup, store, out, "training the ladder", sink)
    runs = [
        TableRun(
            job.shape.matmul_params, job.total_tokens, min(unique, job.total_tokens), point.val_loss
        )
        for job, point in zip(jobs, points, strict=True)
    ]
    a_step = {j.name: j.tokens_per_step * j.shape.flops_per_token(j.seq_len) for j in jobs}
    more: dict[str, Sequence[object]] = {
        "hidden": [job.shape.hidden for job in jobs],
        "lr": [job.lr for job in jobs],
        "batch": [job.global_batch for job in jobs],
        **score_columns(points),
    }
    if reason := _why_unfittable(runs):
        raise Diverged(f"So many of the sweep's runs diverged that {reason}. See {out}.")
    flops = [job.steps * a_step[job.name] for job in jobs]
    sweep = _fitted(spec, runs, flops, more, train.budget_flops, unique, out, sink)
    scored = [(point.val_loss, point.scores.get("eval/bits_per_byte")) for point in points]
    line = exam_line([(loss, bits) for loss, bits in scored if loss and bits])
    spent = sum(steps * a_step[name] for name, steps in all_steps_taken(jobs).items())
    costs = Findings({"scaling/sweep_flops": spent, "scaling/largest_point_flops": max(flops)})
    return Sweep(replace(sweep.law, exam=line), labelled(sweep.findings | costs, setup.cluster))


def fit_table(
    spec: ScalingSpec, budget: float | None, out: Path, sink: Sink = ignore, is_alone: bool = False
) -> Sweep:
    """Alone, its planned run is the one row of `scaling.predict`, or else the budget's best."""
    asked = read_runs(spec.predict, with_loss=False) if spec.predict else []
    runs = _table_of(spec)
    flops = [6 * run.params * run.tokens for run in runs]
    budget = budget or _TIMES_THE_LARGEST_RUN * max(flops)
    sweep = _fitted(spec, runs, flops, {}, budget, None, out, sink)
    if not is_alone:
        return sweep
    found = sweep.findings.modelled
    largest = max(runs, key=lambda run: run.params * run.tokens)
    grown = (budget / max(flops)) ** 0.5  # for runs that cannot say what is best
    best = TableRun(
        found.get("scaling/optimal_params", largest.params * grown),
        found.get("scaling/optimal_tokens", largest.tokens * grown),
    )
    planned = asked[0] if len(asked) == 1 else best
    forecast = forecast_of(sweep.law, None, planned.params, planned.tokens, planned.unique_tokens)
    return Sweep(sweep.law, sweep.findings | forecast)


def _table_of(spec: ScalingSpec) -> list[TableRun]:
    assert spec.table is not None
    runs = read_runs(spec.table, with_loss=True, exclude=spec.exclude)
    if reason := _why_unfittable(runs):
        raise BadInput(f"{spec.table} cannot be fitted: {reason}. Add runs that have a loss.")
    return runs


def _why_unfittable(runs: Sequence[TableRun]) -> str | None:
    return why_unfittable([(r.params, r.tokens) for r in runs if r.loss and not r.is_excluded])


def _fitted(
    spec: ScalingSpec,
    runs: Sequence[TableRun],
    flops: Sequence[float],
    more: Mapping[str, Sequence[object]],
    budget: float,
    unique: float | None,
    out: Path,
    sink: Sink,
) -> Sweep:
    sink(Progress("fitting the law", 0, 0))
    offered = {
        row: Observation(run.params, run.tokens, run.loss, run.unique_tokens)
        for row, run in enumerate(runs)
        if run.loss and not run.is_excluded
    }
    law = fit_law(list(offered.values()), spec.form)
    if diverged := sum(run.loss is None for run in runs):
        sink(
            Notice(
                f"{diverged} of the runs diverged or have no loss, and were left out of the fit."
            )
        )
    tell_doubts(law, sink)
    used = {row for place, row in enumerate(offered) if place not in law.left_out}
    columns: dict[str, Sequence[object]] = {
        **{name: [getattr(run, name) for run in runs] for name in ("params", "tokens", "loss")},
        "unique_tokens": [run.unique_tokens for run in runs],
        "flops": flops,
        "used": [int(row in used) for row in range(len(runs))],
    }
    costs = Costs.of(*(np.array(columns[name], float) for name in ("params", "tokens", "flops")))
    findings = Findings({"scaling/points": len(used), "scaling/diverged_points": diverged})
    findings |= law_findings(law, costs, budget, unique) | write_points({**columns, **more}, out)
    if spec.predict:
        findings |= write_predictions(law, read_runs(spec.predict, with_loss=False), out)
    return Sweep(law, findings)
