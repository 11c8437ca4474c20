"""The pilot stage: short runs choose the recipe, which is then checked on the ladder."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from seatrial.core.errors import BadInput, Diverged
from seatrial.core.layout_rules import micro_batch_for
from seatrial.core.mix import MAX_DOMAINS, mix_text
from seatrial.core.results import Findings
from seatrial.core.shape import Shape
from seatrial.core.store import Store
from seatrial.core.updates import Notice, Sink, ignore
from seatrial.stages.data.contamination import Probe
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.emulation import labelled
from seatrial.stages.pilot.ablations import ablation_variants
from seatrial.stages.pilot.bench import BASELINE, Bench
from seatrial.stages.pilot.findings import pilot_findings
from seatrial.stages.pilot.gate import checks_of, confirm
from seatrial.stages.pilot.mixing import frozen_mix, limits_of, natural_shares
from seatrial.stages.pilot.record import Check, PilotRecord
from seatrial.stages.pilot.spec import Arm, PilotSpec
from seatrial.stages.pilot.variants import Variant, pilot_sizes, tidy
from seatrial.stages.scaling.design import design_ladder
from seatrial.stages.scaling.law import Law, Observation
from seatrial.stages.scaling.spec import ScalingSpec
from seatrial.stages.train.ladder import FEWEST_TOKENS_A_STEP, usual_lr
from seatrial.stages.train.setup import Setup, as_piloted

_SIZES_CHECKED = 2


@dataclass(frozen=True)
class Pilots:
    lr: float
    """For the full model."""
    best: Observation | None
    """The largest pilot of the final recipe, or None if it diverged."""
    findings: Findings
    global_batch: int | None = None
    mix: str | None = None
    checks: Sequence[Check] = ()


@dataclass(frozen=True)
class Brief:
    """What the rest of the trial asks of the pilots."""

    law: Law | None = None
    may_change_batch: bool = False
    arms: Sequence[Arm] = field(default_factory=tuple)
    corpus: tuple[DataSpec, tuple[Probe, ...]] | None = None
    """What arms that change the data start from."""


def run_pilots(
    spec: PilotSpec,
    ladder: ScalingSpec,
    setup: Setup,
    full: Shape,
    store: Store,
    out: Path,
    sink: Sink = ignore,
    brief: Brief | None = None,
) -> Pilots:
    """A rate that the user set is the only one tried beside the usual one, and always wins."""
    brief, train = brief or Brief(), setup.train
    basis = (ladder, setup.model, train, setup.data.index.vocab)
    unexamined = setup if spec.rank_by != "loss" else replace(setup, points_exam=None)
    bench = Bench(pilot_sizes(spec, *basis), unexamined, store, out, sink)
    tokens = setup.full_steps(full) * train.tokens_per_step

    factors = [train.lr / usual_lr(full.hidden)] if train.lr else sorted(set(spec.lr_factors))
    rates = [Variant(f"lr_x{f:g}".replace("+", ""), f"{f:g} × the rate", f) for f in factors]
    width = bench.rungs[-1].shape.hidden
    arms = list(ablation_variants(brief.arms, width, setup, brief.corpus, store, out, sink))
    baseline = Variant(BASELINE, seeds=spec.seeds, also_half=any(arm.data for arm in arms))
    rates = [baseline if rate.lr_factor == 1 else rate for rate in rates]
    online = _online_mix(spec, setup, tokens, sink)
    bench.train([baseline, *rates, *filter(None, [online]), *arms], "training the pilots")

    rate = _best_rate(rates, bench, spec.rank_by, sink) or (rates[0] if train.lr else None)
    if rate is None:
        raise Diverged("Every pilot diverged. Lower pilot.lr_factors, or set train.lr.")
    batches = _batches(spec, rate, bench, setup) if brief.may_change_batch else []
    sizes = setup.data.index.domains(train.seq_len)
    path = (
        frozen_mix(bench.firsts(online), sizes, online.remix, tokens)
        if online and online.remix
        else None
    )
    mixes = [Variant("mix", "the frozen mix", mix=path.frozen)] if path else []
    bench.train([*batches, *mixes], "trying batches and the mix")

    effects = {one.name: bench.effect(one, baseline) for one in rates if one is not baseline}
    effects |= {one.name: bench.effect(one, rate) for one in batches}
    effects |= {one.name: bench.effect(one, baseline) for one in (*mixes, *arms)}
    better = [one for one in batches if effects[one.name].outcome == "better"]
    batch = min(better, key=bench.badness, default=rate)
    mix = next((one for one in mixes if effects[one.name].outcome != "worse"), baseline)
    final = Variant("final", "", rate.lr_factor, batch.batch_factor, mix.mix, has_trials_seed=True)
    adopted, top = effects.keys() & {rate.name, batch.name, mix.name}, bench
    if brief.law:
        # As the sweep trained them, so that the store has those of the sweep's own recipe.
        top = Bench(design_ladder(*basis)[-_SIZES_CHECKED:], setup, store, out, sink)
        rate_is_free = spec.rank_by == "loss" and baseline in rates
        plain = Variant(
            "final, unpiloted", "", 1 if rate_is_free else rate.lr_factor, has_trials_seed=True
        )
        if confirmation := confirm(final, plain, top, bench.noise):
            effects["final"] = confirmation
            if confirmation.outcome == "worse":
                sink(Notice("The pilots' choices did worse on longer runs, and were dropped."))
                rate = baseline if rate_is_free else rate
                final, adopted = plain, adopted & {rate.name}
    effects |= {name: effects[name].model_copy(update={"is_adopted": True}) for name in adopted}
    gain = math.prod(1 + (effects[name].change or 0) for name in adopted)
    checks, best = checks_of(final if brief.law else batch, gain, brief.law, top)
    record = PilotRecord(
        widths=[rung.shape.hidden for rung in bench.rungs],
        tokens=bench.rungs[-1].tokens[-1],
        seeds=spec.seeds,
        noise=bench.noise.deviation if bench.noise else None,
        effects=list(effects.values()),
        mix=path,
        checks=checks,
    )
    findings = pilot_findings(record, bench, rates, rate, usual_lr(full.hidden), out)
    return Pilots(
        lr=train.lr or tidy(rate.lr_factor * usual_lr(full.hidden)),
        best=best,
        findings=labelled(findings, setup.cluster),
        global_batch=round(train.global_batch * final.batch_factor) if batches else None,
        mix=mix_text(final.mix) if final.mix else None,
        checks=checks,
    )


def _online_mix(spec: PilotSpec, setup: Setup, full_tokens: int, sink: Sink) -> Variant | None:
    sizes = setup.data.index.domains(setup.train.seq_len)
    if not spec.mix.enabled or setup.train.mix or len(sizes) < 2:
        return None
    if len(sizes) > MAX_DOMAINS:
        reason = f"there are more than {MAX_DOMAINS} domains"
    elif limits := limits_of(spec.mix, sizes, full_tokens):
        return Variant("online mix", mix=natural_shares(sizes), remix=limits)
    else:
        reason = (
            f"the full run reads all its data pilot.mix.max_epochs={spec.mix.max_epochs:g} times"
        )
    sink(Notice(f"The domains keep their own sizes as weights, since {reason}."))
    return None


def _best_rate(rates: Sequence[Variant], bench: Bench, rank_by: str, sink: Sink) -> Variant | None:
    """By loss, the usual rate stays unless another is detectably better."""
    finished = [rate for rate in rates if math.isfinite(bench.badness(rate))]
    usual = next((rate for rate in finished if rate.name == BASELINE), None)
    if usual and rank_by == "loss":
        finished = [r for r in finished if r is usual or bench.effect(r, usual).outcome == "better"]

    def score(rate: Variant) -> float:
        sign = -1 if rank_by == "cloze_accuracy" else 1
        scores = [point.scores.get(f"eval/{rank_by}") for point in bench.firsts(rate)]
        return fmean(math.inf if one is None else sign * one for one in scores)

    best = min(finished, key=lambda rate: (score(rate), bench.badness(rate)), default=None)
    if best is not usual and len(rates) > 1 and best in (rates[0], rates[-1]):
        edge = "lowest" if best is rates[0] else "highest"
        sink(
            Notice(f"The best pilot had the {edge} rate tried. Widen pilot.lr_factors to be sure.")
        )
    return best


def _batches(spec: PilotSpec, rate: Variant, bench: Bench, setup: Setup) -> list[Variant]:
    """At the chosen rate, and only those that every size and the full run's layout can take."""

    def suits_the_layout(batch: float) -> bool:
        with suppress(BadInput):
            train = as_piloted(setup.train, setup.layout, int(batch), None)
            micro_batch_for(setup.layout, train.global_batch, train.micro_batch)
            return batch == train.global_batch
        return False

    return [
        Variant(f"batch_x{factor:g}", f"{factor:g} × the batch", rate.lr_factor, factor)
        for factor in sorted({*spec.batch_factors} - {1})
        if suits_the_layout(setup.train.global_batch * factor)
        and (factor > 1 or setup.train.tokens_per_step * factor >= FEWEST_TOKENS_A_STEP)
        and all((rung.batch * factor).is_integer() for rung in bench.rungs)
    ]
