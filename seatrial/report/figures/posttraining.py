"""Post-training's figures."""

from collections.abc import Iterator

from seatrial.core.results import Result
from seatrial.report.figures.figure import Figure, figure
from seatrial.report.figures.scores import beside

PHASES = {"sft": "SFT", "reward": "Reward model", "dpo": "DPO"}
_ACCURACIES = {"reward": "Reward model's accuracy", "preference": "Preference accuracy"}


def posttraining(result: Result) -> Iterator[Figure]:
    made = "model-generated, of {posttrain/synthesis/instructions:,} instructions"
    yield from figure(result, "posttrain/synthesis/kept", "Synthetic samples kept", ",", made)
    held_out = "and {posttrain/sft_held_out:,} held out"
    yield from figure(result, "posttrain/sft_samples", "SFT samples chosen", ",", held_out)
    picked = (
        "{posttrain/sft_loss_before:.3f} before; the weights of step {posttrain/sft_picked_step}"
    )
    yield from figure(result, "posttrain/sft_loss_after", "Held-out SFT loss", ".3f", picked)
    for name, label in _ACCURACIES.items():
        note = "held out; chance is 50%"
        yield from figure(result, f"posttrain/{name}_accuracy", label, ".1%", note)
    for side in ("chosen", "rejected"):
        name = f"posttrain/{side}_logprob"
        note = f"a held-out token; {{{name}_before:.3f}} before DPO"
        yield from figure(result, f"{name}_after", f"{side.title()} log-probability", ".3f", note)
    for phase, label in PHASES.items():
        own = f"posttrain/{phase}"
        note = f"MFU {{{own}/mfu:.3f}}; goodput {{{own}/goodput:.0%}}; restarts: {{{own}/restarts}}"
        name = f"{own}/tokens_per_s"
        quartiles = f"quartiles {{{name}_p25:,.0f}} to {{{name}_p75:,.0f}}"
        yield from figure(result, name, f"{label}, tokens a second", ",.0f", note, quartiles)
    yield from beside(
        result, "posttrain/after", "posttrain/before", "after post-training", "before"
    )
