"""The final recipe must do on the ladder what was predicted, or the full run does not start."""

from collections.abc import Sequence

from seatrial.core.errors import Diverged, RunFailed
from seatrial.stages.pilot.bench import Bench
from seatrial.stages.pilot.record import Check
from seatrial.stages.pilot.spec import PilotSpec
from seatrial.stages.pilot.variants import Variant
from seatrial.stages.scaling.design import Rung
from seatrial.stages.scaling.law import Law, Observation

_SIZES_CHECKED = 2
_WAY_PAST = (
    "The full run was not started. To run it anyway, set pilot.gate=false, with another out."
)


def check_on_ladder(
    final: Variant, nearest: Variant, gain: float, ladder: list[Rung], law: Law | None, bench: Bench
) -> tuple[list[Check], Observation | None]:
    """With the largest pilot. Without a law, the short pilots of `nearest` stand for them."""
    rungs = ladder[-_SIZES_CHECKED:] if law else bench.rungs
    if law:
        bench.train([final], "checking the final recipe", rungs)
    losses = [point.val_loss for point in bench.firsts(final if law else nearest)]
    checks, unique = [], bench.setup.data.index.count("train")
    for rung, loss in zip(rungs, losses, strict=True):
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
