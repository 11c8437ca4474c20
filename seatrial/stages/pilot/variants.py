"""A variant is one recipe, which the pilots train at each of their sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.core.jobs import TrainJob
from seatrial.core.mix import MixLimits
from seatrial.core.shape import Shape
from seatrial.core.spec import changed
from seatrial.core.store import key_of
from seatrial.stages.data.stage import PreparedData
from seatrial.stages.pilot.spec import PilotSpec
from seatrial.stages.scaling.design import Rung, design_ladder, rung_for
from seatrial.stages.scaling.spec import ScalingSpec
from seatrial.stages.train.ladder import shape_of, without_sizes
from seatrial.stages.train.points import branched
from seatrial.stages.train.setup import Setup
from seatrial.stages.train.spec import ModelSpec, TrainSpec

_TRAINING_KEYS = ("train.optimizer.", "train.noise.", "train.mix", "train.precision")
_FIXED_KEYS = (
    *("model.hidden", "model.vocab", "model.context"),
    *("data.vocab", "data.tokenizer", "data.val_share", "data.seed", "data.source", "data.path"),
    *("data.enabled", "data.workers", "data.scheduler", "data.strict", "data.random_tokens"),
)


@dataclass(frozen=True)
class Variant:
    name: str
    about: str = ""
    lr_factor: float = 1.0
    batch_factor: float = 1.0
    mix: dict[str, float] | None = None
    remix: MixLimits | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)
    data: PreparedData | None = None
    """What it trains on, if not the trial's data. It is validated on the trial's."""
    seeds: int = 1
    has_trials_seed: bool = False
    also_half: bool = False
    """Its first seed has a branch of half the length."""


def pilot_sizes(
    spec: PilotSpec, ladder: ScalingSpec, model: ModelSpec, train: TrainSpec, vocab: int
) -> list[Rung]:
    rungs = design_ladder(ladder, model, train, vocab)
    widths = [spec.width] if spec.width else spec.widths or [r.shape.hidden for r in rungs[:2]]
    length = [spec.tokens or rungs[-1].tokens[0]]
    return [rung_for(width, length, ladder, model, train, vocab) for width in sorted(set(widths))]


def check_arm_key(key: str) -> None:
    if key in _FIXED_KEYS or not key.startswith(("model.", "data.", *_TRAINING_KEYS)):
        raise BadInput(
            f"an arm cannot change {key}. Arms share their sizes, rates, tokenizer and held-out "
            "text. They may change other keys of model and data, and train.optimizer, train.noise, "
            "train.mix and train.precision."
        )


def section(changes: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {k.partition(".")[2]: v for k, v in changes.items() if k.startswith(f"{name}.")}


def arm_shape(
    changes: Mapping[str, Any], model: ModelSpec, train: TrainSpec, width: int, vocab: int
) -> Shape:
    own = changed(without_sizes(model), section(changes, "model"))
    return shape_of(own, width, vocab, train.seq_len)


def jobs_of(variant: Variant, rungs: Sequence[Rung], setup: Setup, out: Path) -> list[TrainJob]:
    """By size, then seed. A branch of half the length comes before its whole."""
    train = changed(setup.train, section(variant.changes, "train"))
    extras: dict[str, object] = {"remix": variant.remix}
    extras |= {"mix": variant.mix} if variant.mix else {}
    if variant.data:
        extras |= {
            "tokens": variant.data.tokens.absolute(),
            "val_tokens": setup.data.tokens.absolute(),
        }
    jobs = []
    for rung in rungs:
        width, tokens = rung.shape.hidden, rung.tokens[-1]
        shape = arm_shape(variant.changes, setup.model, train, width, setup.data.index.vocab)
        lr, batch = tidy(rung.lr * variant.lr_factor), round(rung.batch * variant.batch_factor)
        for repeat in range(variant.seeds):
            name = f"{variant.name}, width {width}" + f", repeat {repeat}" * bool(repeat)
            # Runs that shared a seed would share their luck, and Student's test would not hold.
            seed = setup.seed if variant.has_trials_seed else int(key_of(setup.seed, name)[:7], 16)
            lengths = {f"{name}, half": tokens / 2} if variant.also_half and not repeat else {}
            chain = [
                replace(setup, train=train, seed=seed)
                .point(label, shape, length, lr, max(1, batch))
                .model_copy(update=extras)
                for label, length in (lengths | {name: tokens}).items()
            ]
            jobs += branched(chain, out, setup) if lengths else chain
    return jobs


def tidy(rate: float) -> float:
    """Rounded, so that the pilot at the usual rate is the sweep's own point and is reused."""
    return float(f"{rate:.6g}")
