"""The pilots' record, as metrics and files."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from seatrial.core.files import write_atomically, write_csv
from seatrial.core.results import Findings
from seatrial.core.tokens import TokenStream
from seatrial.stages.data.tokenizer import load_tokenizer
from seatrial.stages.pilot.bench import BASELINE, Bench
from seatrial.stages.pilot.record import Check, PilotRecord
from seatrial.stages.pilot.selection import Selection
from seatrial.stages.pilot.spec import PilotSpec
from seatrial.stages.pilot.variants import Variant, tidy
from seatrial.stages.train.points import score_columns
from seatrial.stages.train.setup import Setup

_OUTCOMES = {"better": 1, "no detectable difference": 0, "worse": -1}


def pilot_findings(
    spec: PilotSpec, chosen: Selection, checks: list[Check], bench: Bench, full_lr: float, out: Path
) -> Findings:
    record = PilotRecord(
        widths=[rung.shape.hidden for rung in bench.rungs],
        tokens=bench.rungs[-1].tokens[-1],
        seeds=spec.seeds,
        noise=bench.noise.deviation if bench.noise else None,
        effects=[
            effect.model_copy(update={"is_adopted": name in chosen.adopted})
            for name, effect in chosen.effects.items()
        ],
        mix=chosen.mix_path,
        checks=checks,
    )
    write_atomically(file := out / "pilots.json", record.model_dump_json(indent=1))
    misses = [check.miss for check in record.checks if check.miss is not None]
    baseline = [loss for loss in bench.losses(BASELINE)[record.widths[-1]] if loss]
    bits = _bits_a_byte_for_a_nat(bench.setup)
    measured = {
        "pilot/best_loss": bench.firsts(chosen.rate)[-1].val_loss,
        "pilot/best_lr": tidy(bench.rungs[-1].lr * chosen.rate.lr_factor),
        "pilot/seed_noise": record.noise,
        "pilot/baseline_bits_per_byte": fmean(baseline) * bits if baseline and bits else None,
        "pilot/miss": max(misses, key=abs, default=None),
    }
    modelled: dict[str, float] = {}
    for effect in record.effects:
        name, ends = f"pilot/{effect.name}", ("", "_low", "_high")
        changes = (effect.change, effect.low, effect.high)
        measured[f"{name}/outcome"] = _OUTCOMES[effect.outcome]
        measured |= {f"{name}/change{end}": one for end, one in zip(ends, changes, strict=True)}
        for end, share in zip(ends, effect.saved or (), strict=False):
            modelled[f"{name}/training_saved{end}"] = share
    return Findings(
        measured={name: value for name, value in measured.items() if value is not None},
        modelled=modelled,
        files={"pilot/pilots": file, "pilot/runs": _rates_table(bench, chosen.rates, full_lr, out)},
    )


def _rates_table(bench: Bench, rates: Sequence[Variant], full_lr: float, out: Path) -> Path:
    runs = [
        (rung, rate.lr_factor, bench.firsts(rate)[place])
        for place, rung in enumerate(bench.rungs)
        for rate in rates
    ]
    scores = score_columns([point for *_, point in runs])
    rows = [
        (tidy(rung.lr * factor), tidy(full_lr * factor), point.val_loss, *more, rung.shape.hidden)
        for (rung, factor, point), *more in zip(runs, *scores.values(), strict=True)
    ]
    return write_csv(out / "runs.csv", ["lr", "full_lr", "loss", *scores, "hidden"], rows)


def _bits_a_byte_for_a_nat(setup: Setup) -> float | None:
    """Of the very windows that a validation reads."""
    if not setup.data.tokenizer:
        return None
    stream, train = TokenStream(setup.data.tokens, "val"), setup.train
    targets = stream.spread_windows(train.val_sequences, train.seq_len)[:, 1:]
    texts = load_tokenizer(str(setup.data.tokenizer)).tokenizer.decode_batch(targets.tolist())
    # A character that a window's edge has cut is about a byte of it.
    size = sum(len(text.replace("\ufffd", "?").encode()) for text in texts)
    return targets.size / max(1, size) / math.log(2)
