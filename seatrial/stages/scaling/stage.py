"""The scaling stage: fits a law to a ladder that it trains, or to the user's table."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from seatrial.core.errors import BadInput, Diverged
from seatrial.core.messages import ngettext, tr
from seatrial.core.results import Findings
from seatrial.core.shape import Shape
from seatrial.core.store import Store
from seatrial.core.updates import Notice, Progress, Sink, ignore
from seatrial.core.writing import write_csv
from seatrial.files.audit import Audit
from seatrial.stages.emulation import labelled
from seatrial.stages.scaling.fitting import ALPHA, BETA, LOG_E, Floats
from seatrial.stages.scaling.law import (
    UNTESTED_DRIFT,
    WILD,
    Costs,
    Law,
    Observation,
    exam_line,
    fit_law,
    forecast_of,
    optima,
    why_unfittable,
)
from seatrial.stages.scaling.spec import ScalingSpec
from seatrial.stages.scaling.tables import TableRun, read_runs
from seatrial.stages.train.points import all_steps_taken, branched, run_points, score_columns
from seatrial.stages.train.setup import Setup, rung_of, shape_of, usual_batch, usual_lr
from seatrial.stages.train.spec import ModelSpec, TrainSpec

_TIMES_THE_LARGEST_RUN = 10

_LENGTHS = (0.25, 0.5, 1.0)
_SIZES = 4
_WIDTHS = sorted(size << power for size in (16, 24) for power in range(10) if size << power != 24)
# An IsoFLOP curve needs sizes on both sides of its minimum, which is near 20.
_TOKENS_A_PARAM_AT_THE_TOP = {"grid": 20, "isoflop": 5}

TOKENS_A_PARAM = 20
"""Hoffmann et al.'s rule of thumb, for a trial without a sweep."""

_WHY_LEFT_OUT = {
    "brief": tr("had fewer tokens than parameters"),
    "wild": tr("lay over {:.0%} from the law", WILD),
}


@dataclass(frozen=True)
class Sweep:
    law: Law
    findings: Findings


def check_scaling(spec: ScalingSpec, model: ModelSpec, train: TrainSpec, vocab: int) -> None:
    if spec.predict:
        _asked(spec)
    if spec.table:
        _table_of(spec, Audit(spec.strict))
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
    points = run_points(jobs, setup, store, out, tr("training the ladder"), sink)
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
        raise Diverged("So many of the sweep's runs diverged that {}. See {}.", reason, out)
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
    asked, runs = _asked(spec), _table_of(spec, audit := Audit(spec.strict))
    audited = audit.report("scaling/table", out, sink)
    flops = [6 * run.params * run.tokens for run in runs]
    budget = budget or _TIMES_THE_LARGEST_RUN * max(flops)
    sweep = _fitted(spec, runs, flops, {}, budget, None, out, sink)
    sweep = Sweep(sweep.law, sweep.findings | audited)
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


def _asked(spec: ScalingSpec, audit: Audit | None = None) -> list[TableRun]:
    audit = audit or Audit(spec.strict)
    return read_runs(spec.predict, with_loss=False, audit=audit) if spec.predict else []


def _table_of(spec: ScalingSpec, audit: Audit) -> list[TableRun]:
    assert spec.table is not None
    runs = read_runs(spec.table, with_loss=True, exclude=spec.exclude, audit=audit)
    if reason := _why_unfittable(runs):
        audit.refuse_if_nothing_is_left(0)  # a bad row is then the likelier cause
        raise BadInput("{} cannot be fitted: {}. Add runs that have a loss.", spec.table, reason)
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
                ngettext(
                    "{} of the runs diverged or has no loss, and was left out of the fit.",
                    "{} of the runs diverged or have no loss, and were left out of the fit.",
                    diverged,
                )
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
        findings |= write_predictions(law, _asked(spec, audit := Audit(spec.strict)), out)
        findings |= audit.report("scaling/predict", out, sink)
    return Sweep(law, findings)


@dataclass(frozen=True)
class Rung:
    shape: Shape
    lr: float
    batch: int
    tokens: tuple[int, ...]
    """Of each run, shortest first, in whole steps."""


def design_ladder(spec: ScalingSpec, model: ModelSpec, train: TrainSpec, vocab: int) -> list[Rung]:
    """Smallest first."""
    shape_at = partial(rung_of, model, vocab=vocab, seq_len=train.seq_len)
    budget = spec.budget_flops or train.budget_flops / 2
    widths = sorted(set(spec.widths or ()))
    if not widths:
        ladders = [_WIDTHS[max(0, top - _SIZES) : top] for top in range(3, len(_WIDTHS) + 1)]
        widths = ladders[0]
        for ladder in ladders:
            shapes = [*map(shape_at, ladder)]
            longest = max(spec.tokens or _affordable(budget, shapes, spec, train))
            if longest >= _TOKENS_A_PARAM_AT_THE_TOP[spec.design] * shapes[-1].matmul_params:
                widths = ladder
    shapes = [*map(shape_at, widths)]
    lengths = spec.tokens or _affordable(budget, shapes, spec, train)
    return [
        rung_for(shape.hidden, [stretch * length for length in lengths], spec, model, train, vocab)
        for shape, stretch in zip(shapes, _stretches(shapes, spec, train), strict=True)
    ]


def rung_for(
    width: int,
    lengths: Sequence[float],
    spec: ScalingSpec,
    model: ModelSpec,
    train: TrainSpec,
    vocab: int,
) -> Rung:
    shape = rung_of(model, width, vocab, train.seq_len)
    full = shape_of(model, model.hidden or max(spec.candidates), vocab, train.seq_len)
    batch = usual_batch(shape, full, train)
    a_step = batch * train.seq_len
    tokens = sorted({max(1, round(length / a_step)) * a_step for length in lengths})
    return Rung(shape, usual_lr(width), batch, tuple(tokens))


def check_ladder(ladder: Sequence[Rung], train: TrainSpec) -> None:
    # Rounding to whole steps must not pass for a second length.
    lengths = max(len(rung.tokens) for rung in ladder)
    points = [(n, d if lengths > 1 else 0) for n, rung in enumerate(ladder) for d in rung.tokens]
    if reason := why_unfittable(points):
        raise BadInput(
            "The sweep cannot be fitted: {}. Add to scaling.widths or scaling.tokens (a step is "
            "up to {} tokens), raise scaling.budget_flops, or set scaling.enabled=false.",
            reason,
            train.tokens_per_step,
        )


def _stretches(shapes: Sequence[Shape], spec: ScalingSpec, train: TrainSpec) -> list[float]:
    """Each size's tokens, over the largest's."""
    flops = [shape.flops_per_token(train.seq_len) for shape in shapes]
    return [flops[-1] / own if spec.design == "isoflop" else 1.0 for own in flops]


def _affordable(
    budget: float, shapes: Sequence[Shape], spec: ScalingSpec, train: TrainSpec
) -> list[float]:
    """The largest size's lengths."""
    own_share = train.optimizer.decay if train.optimizer.schedule == "wsd" else 1.0
    passes = _LENGTHS[-1] + own_share * sum(_LENGTHS[:-1])
    pairs = zip(shapes, _stretches(shapes, spec, train), strict=True)
    a_token = sum(shape.flops_per_token(train.seq_len) * stretch for shape, stretch in pairs)
    return [length * budget / (passes * a_token) for length in _LENGTHS]


def best_shape(candidates: Sequence[int], setup: Setup, law: Law | None) -> Shape:
    def badness(shape: Shape) -> float:
        tokens = setup.budget_tokens(shape)
        if law:
            return law.loss(shape.matmul_params, tokens, setup.data.index.count("train"))
        return abs(math.log(tokens / shape.matmul_params / TOKENS_A_PARAM))

    return min(map(setup.shape, candidates), key=badness)


def law_findings(law: Law, costs: Costs, budget: float, unique: float | None) -> Findings:
    assert law.doubt is not None  # a fitted law has it
    modelled = {"E": law.e, "A": law.a, "B": law.b, "alpha": law.alpha, "beta": law.beta}
    if law.form == "repeated":
        modelled |= {"data_decay": law.data_decay, "size_decay": law.size_decay}
    if law.form == "coupled":
        modelled["coupling"] = law.coupling
    if law.doubt.holdout_error is not None:
        modelled["holdout_error"] = law.doubt.holdout_error
    draws = law.doubt.fit.draws
    resampled = {"E": np.exp(draws[:, LOG_E]), "alpha": draws[:, ALPHA], "beta": draws[:, BETA]}
    if not law.doubt.known.is_one_line:
        params, tokens = optima(law.doubt, costs, budget, unique)
        modelled |= {
            "budget_flops": budget,
            "optimal_params": params[0],
            "optimal_tokens": tokens[0],
        }
        resampled |= {"optimal_params": params, "optimal_tokens": tokens}
    for name, values in resampled.items():
        low, high = np.percentile(values, [5, 95])
        modelled |= {
            f"{name}_low": min(low, modelled[name]),
            f"{name}_high": max(high, modelled[name]),
        }
    return Findings(
        modelled={f"scaling/{name}": float(value) for name, value in modelled.items()},
        environment={"scaling_form": law.form},
    )


def tell_doubts(law: Law, sink: Sink) -> None:
    for why, count in Counter(law.left_out.values()).items():
        sink(
            Notice(
                ngettext(
                    "{} of the runs {}, and was left out of the fit.",
                    "{} of the runs {}, and were left out of the fit.",
                    count,
                    count,
                    _WHY_LEFT_OUT[why],
                )
            )
        )
    if law.doubt and (law.doubt.known.tokens < law.doubt.known.params).mean() > 0.5:
        sink(
            Notice("Most runs have fewer tokens than parameters. If tokens are in billions, add B.")
        )
    if law.doubt and law.doubt.known.is_one_line:
        sink(
            Notice(
                "The runs' sizes and lengths rise together, so they cannot identify alpha, beta or "
                "the best size. Train one size for several lengths."
            )
        )
    elif law.unidentified:
        apart = tr(" apart from the other, which it is tied to") * (law.form in ("tied", "coupled"))
        apart *= len(law.unidentified) == 1
        sink(
            Notice(
                tr(
                    "The runs cannot identify {}{}, so the best size is rough. A wider or longer "
                    "ladder would firm it up.",
                    tr(" or ").join(law.unidentified),
                    apart,
                )
            )
        )
    if law.doubt and law.doubt.holdout_error is None:
        sink(
            Notice(
                tr(
                    "The runs are too few to test how the law extrapolates, so intervals assume "
                    "an error of {:.0%} for each 2.7 times the compute.",
                    UNTESTED_DRIFT,
                )
            )
        )


def write_points(columns: Mapping[str, Sequence[object]], out: Path) -> Findings:
    file = write_csv(out / "points.csv", list(columns), zip(*columns.values(), strict=True))
    return Findings(files={"scaling/points": file})


def write_predictions(law: Law, runs: Sequence[TableRun], out: Path) -> Findings:
    sizes = [[getattr(run, x) for run in runs] for x in ("params", "tokens", "unique_tokens")]
    losses, margins = law.losses(*sizes), law.margins(*sizes)
    ends: list[Floats] = [losses, losses / margins, losses * margins]
    rows = zip(*sizes[:2], *(one.tolist() for one in ends), strict=True)
    file = write_csv(
        out / "predictions.csv", ["params", "tokens", "loss", "loss_low", "loss_high"], rows
    )
    return Findings(files={"scaling/predictions": file})
