"""The pilot stage: short runs choose the recipe, which is then checked on the ladder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from seatrial.core.mix import mix_text
from seatrial.core.results import Findings
from seatrial.core.shape import Shape
from seatrial.core.store import Store
from seatrial.core.updates import Sink, ignore
from seatrial.stages.data.contamination import Probe
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.emulation import labelled
from seatrial.stages.pilot.ablations import ablation_variants
from seatrial.stages.pilot.bench import Bench
from seatrial.stages.pilot.findings import pilot_findings
from seatrial.stages.pilot.gate import checks_of, confirmed
from seatrial.stages.pilot.record import Check
from seatrial.stages.pilot.selection import select
from seatrial.stages.pilot.spec import Arm, PilotSpec
from seatrial.stages.pilot.variants import pilot_sizes, tidy
from seatrial.stages.scaling.design import design_ladder
from seatrial.stages.scaling.law import Law, Observation
from seatrial.stages.scaling.spec import ScalingSpec
from seatrial.stages.train.ladder import usual_lr
from seatrial.stages.train.setup import Setup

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
    arms: Sequence[Arm] = ()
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
    width = bench.rungs[-1].shape.hidden
    arms = list(ablation_variants(brief.arms, width, setup, brief.corpus, store, out, sink))
    chosen = select(spec, bench, full, arms, brief.may_change_batch, sink)
    if brief.law:
        # As the sweep trained them, so that the store has those of the sweep's own recipe.
        top = Bench(design_ladder(*basis)[-_SIZES_CHECKED:], setup, store, out, sink)
        chosen = confirmed(chosen, spec, top, bench.noise, sink)
        checks, best = checks_of(chosen.final, chosen.gain, brief.law, top)
    else:
        checks, best = checks_of(chosen.batch, chosen.gain, None, bench)
    findings = pilot_findings(spec, chosen, checks, bench, usual_lr(full.hidden), out)
    batch = round(train.global_batch * chosen.final.batch_factor)
    return Pilots(
        lr=train.lr or tidy(chosen.rate.lr_factor * usual_lr(full.hidden)),
        best=best,
        findings=labelled(findings, setup.cluster),
        global_batch=batch if chosen.has_tried_batches else None,
        mix=mix_text(chosen.final.mix) if chosen.final.mix else None,
        checks=checks,
    )
