"""The final recipe must do on the ladder what was predicted, or the full run does not start."""

from collections.abc import Sequence
from dataclasses import replace

from seatrial.core.errors import Diverged, RunFailed
from seatrial.stages.pilot.bench import Bench
from seatrial.stages.pilot.effects import Noise, effect_of
from seatrial.stages.pilot.record import Check, Effect
from seatrial.stages.pilot.spec import PilotSpec
from seatrial.stages.pilot.variants import Variant
from seatrial.stages.scaling.law import Law, Observation

_WAY_PAST = (
    "The full run was not started. To run it anyway, set pilot.gate=false, with another out."
)


def confirm(final: Variant, plain: Variant, bench: Bench, noise: Noise | None) -> Effect | None:
    """What short runs favour, long ones may not. None if the pilots changed nothing."""
    is_same = replace(plain, name=final.name) == final
    bench.train([final] if is_same else [final, plain], "checking the final recipe")
    if is_same:
        return None
    about = "all of the pilots' choices, on the ladder's longest runs"
    return effect_of(final.name, about, bench.losses(final.name), bench.losses(plain.name), noise)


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
