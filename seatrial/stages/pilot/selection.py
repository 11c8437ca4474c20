"""Two rounds of short runs select the recipe: first the rate, then the batch and the mix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from seatrial.core.errors import Diverged
from seatrial.core.shape import Shape
from seatrial.core.updates import Notice, Sink
from seatrial.stages.pilot.bench import BASELINE, Bench
from seatrial.stages.pilot.candidates import batch_variants, online_mix, rate_variants
from seatrial.stages.pilot.mixing import frozen_mix
from seatrial.stages.pilot.record import Effect, MixPath
from seatrial.stages.pilot.spec import PilotSpec
from seatrial.stages.pilot.variants import Variant


@dataclass(frozen=True)
class Selection:
    rates: list[Variant]
    """All that were tried."""
    rate: Variant
    batch: Variant
    """The best at that rate, which may be the rate's own variant."""
    final: Variant
    """The rate, the batch and the mix together."""
    effects: dict[str, Effect]
    adopted: set[str]
    """The names of the effects that are in the final recipe."""
    has_tried_batches: bool
    mix_path: MixPath | None

    @property
    def gain(self) -> float:
        """The factor by which the short runs say that the final recipe changes the loss."""
        return math.prod(1 + (self.effects[name].change or 0) for name in self.adopted)


def select(
    spec: PilotSpec,
    bench: Bench,
    full: Shape,
    arms: Sequence[Variant],
    may_change_batch: bool,
    sink: Sink,
) -> Selection:
    """The arms of ablations are judged beside the others, and are never adopted."""
    setup, train = bench.setup, bench.setup.train
    tokens = setup.full_steps(full) * train.tokens_per_step
    baseline = Variant(BASELINE, seeds=spec.seeds, also_half=any(arm.data for arm in arms))
    rates = rate_variants(spec, baseline, setup, full)
    online = online_mix(spec, setup, tokens, sink)
    bench.train([baseline, *rates, *filter(None, [online]), *arms], "training the pilots")

    rate = _best_rate(rates, bench, spec.rank_by, sink) or (rates[0] if train.lr else None)
    if rate is None:
        raise Diverged("Every pilot diverged. Lower pilot.lr_factors, or set train.lr.")
    batches = batch_variants(spec, rate, bench, setup) if may_change_batch else []
    path = None
    if online and online.remix:
        sizes = setup.data.index.domains(train.seq_len)
        path = frozen_mix(bench.firsts(online), sizes, online.remix, tokens)
    mixes = [Variant("mix", "the frozen mix", mix=path.frozen)] if path else []
    bench.train([*batches, *mixes], "trying batches and the mix")

    effects = {one.name: bench.effect(one, baseline) for one in rates if one is not baseline}
    effects |= {one.name: bench.effect(one, rate) for one in batches}
    effects |= {one.name: bench.effect(one, baseline) for one in (*mixes, *arms)}
    better = [one for one in batches if effects[one.name].outcome == "better"]
    batch = min(better, key=bench.badness, default=rate)
    mix = next((one for one in mixes if effects[one.name].outcome != "worse"), baseline)
    final = Variant("final", "", rate.lr_factor, batch.batch_factor, mix.mix, has_trials_seed=True)
    adopted = effects.keys() & {rate.name, batch.name, mix.name}
    return Selection(rates, rate, batch, final, effects, adopted, bool(batches), path)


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
