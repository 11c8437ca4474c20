"""The final recipe must do on the ladder what was predicted, or the full run does not start."""

from collections.abc import Sequence
from dataclasses import replace

from seatrial.core.errors import Diverged, RunFailed
from seatrial.core.updates import Notice, Sink
from seatrial.stages.pilot.bench import BASELINE, Bench
from seatrial.stages.pilot.effects import Noise, effect_of
from seatrial.stages.pilot.record import Check
from seatrial.stages.pilot.selection import Selection
from seatrial.stages.pilot.spec import PilotSpec
from seatrial.stages.pilot.variants import Variant
from seatrial.stages.scaling.law import Law, Observation

_WAY_PAST = (
    "The full run was not started. To run it anyway, set pilot.gate=false, with another out."
)


def confirmed(
    chosen: Selection, spec: PilotSpec, bench: Bench, noise: Noise | None, sink: Sink
) -> Selection:
    """What short runs favour, long ones may not. A rate chosen by the user or an exam stays."""
    usual = next((r for r in chosen.rates if r.name == BASELINE and spec.rank_by == "loss"), None)
    final, rate = chosen.final, usual or chosen.rate
    plain = Variant("final, unpiloted", "", rate.lr_factor, has_trials_seed=True)
    is_same = replace(plain, name=final.name) == final
    bench.train([final] if is_same else [final, plain], "checking the final recipe")
    if is_same:
        return chosen
    about = "all of the pilots' choices, on the ladder's longest runs"
    effect = effect_of(final.name, about, bench.losses(final.name), bench.losses(plain.name), noise)
    chosen = replace(chosen, effects=chosen.effects | {final.name: effect})
    if effect.outcome != "worse":
        return chosen
    sink(Notice("The pilots' choices did worse on longer runs, and were dropped."))
    return replace(chosen, rate=rate, final=plain, adopted=chosen.adopted & {rate.name})


def checks_of(
    final: Variant, gain: float, law: Law | None, bench: Bench
) -> tuple[list[Check], Observation | None]:
    """With the largest pilot, if none diverged."""
    losses = [point.val_loss for point in bench.firsts(final)]
    checks, unique = [], bench.setup.data.index.count("train")
    for rung, loss in zip(bench.rungs, losses, strict=True):
        params, tokens = rung.shape.matmul_params, rung.tokens[-1]
        if law:
            low, high = sorted(law.loss(params, tokens, unique) * factor for factor in (1, gain))
            checks.append(
                Check(width=rung.shape.hidden, tokens=tokens, loss=loss, low=low, high=high)
            )
    return checks, Observation(params, tokens, loss, unique) if loss and all(losses) else None


def objection(spec: PilotSpec, best: Observation | None, checks: Sequence[Check]) -> str | None:
    if best is None:
        return "A pilot of the final recipe diverged. Lower train.lr or pilot.lr_factors."
    worst = max(checks, key=lambda check: abs(check.miss or 0), default=None)
    if worst is None or abs(worst.miss or 0) <= spec.max_miss:
        return None
    return (
        f"At width {worst.width} the final recipe had a loss of {worst.loss:.3f}, and "
        f"{worst.low:.3f} to {worst.high:.3f} was predicted: a miss of {worst.miss:+.1%}, past "
        f"pilot.max_miss={spec.max_miss:g}. Lengthen scaling.tokens or pilot.tokens."
    )


def stop(reason: str, best: Observation | None) -> RunFailed:
    return (RunFailed if best else Diverged)(f"{reason} {_WAY_PAST}")
