"""The rates, batches and mix that the pilots try."""

from contextlib import suppress

from seatrial.core.errors import BadInput
from seatrial.core.layout_rules import micro_batch_for
from seatrial.core.mix import MAX_DOMAINS
from seatrial.core.shape import Shape
from seatrial.core.updates import Notice, Sink
from seatrial.stages.pilot.bench import Bench
from seatrial.stages.pilot.mixing import limits_of, natural_shares
from seatrial.stages.pilot.spec import PilotSpec
from seatrial.stages.pilot.variants import Variant
from seatrial.stages.train.ladder import FEWEST_TOKENS_A_STEP, usual_lr
from seatrial.stages.train.setup import Setup, as_piloted


def rate_variants(spec: PilotSpec, baseline: Variant, setup: Setup, full: Shape) -> list[Variant]:
    """Lowest first. A rate that the user set is the only one."""
    lr = setup.train.lr
    factors = [lr / usual_lr(full.hidden)] if lr else sorted(set(spec.lr_factors))
    return [
        baseline if f == 1 else Variant(f"lr_x{f:g}".replace("+", ""), f"{f:g} × the rate", f)
        for f in factors
    ]


def batch_variants(spec: PilotSpec, rate: Variant, bench: Bench, setup: Setup) -> list[Variant]:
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


def online_mix(spec: PilotSpec, setup: Setup, full_tokens: int, sink: Sink) -> Variant | None:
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
