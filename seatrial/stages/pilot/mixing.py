"""The limits of the data mix, and the weights that are frozen from the pilots' paths."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from seatrial.core.mix import MixLimits
from seatrial.stages.pilot.record import MixPath
from seatrial.stages.pilot.spec import MixSpec
from seatrial.stages.train.points import Point

_ROUNDS = 12


def natural_shares(sizes: Mapping[str, int]) -> dict[str, float]:
    total = sum(sizes.values())
    return {domain: size / total for domain, size in sizes.items()}


def limits_of(spec: MixSpec, sizes: Mapping[str, int], full_tokens: float) -> MixLimits | None:
    """None where the full run reads the corpus so often that no domain may be raised."""
    if spec.max_epochs * sum(sizes.values()) <= full_tokens:
        return None
    return MixLimits(
        floors=[spec.floor * share for share in natural_shares(sizes).values()],
        caps=[min(1.0, spec.max_epochs * size / max(1, full_tokens)) for size in sizes.values()],
        rounds=_ROUNDS,
    )


def frozen_mix(
    runs: Sequence[Point], sizes: Mapping[str, int], limits: MixLimits, full_tokens: float
) -> MixPath | None:
    """From the second half of each path, once the first rush of learning is over."""
    if not (paths := [[*run.mixes.values()] for run in runs if run.val_loss and run.mixes]):
        return None
    natural, rounds = natural_shares(sizes), min(map(len, paths))
    mean = [{name: fmean(path[n][name] for path in paths) for name in sizes} for n in range(rounds)]
    late = np.array([[*shares.values()] for shares in mean[rounds // 2 :]]).mean(0)
    shares = np.array([*natural.values()])
    # Whole doublings: anything finer is noise, and would give each cluster a recipe of its own.
    doublings = np.round(np.log2(late / shares))
    frozen = dict(zip(sizes, limits.within((shares * 2**doublings).tolist()), strict=True))
    return MixPath(
        natural=natural,
        steps={n / (rounds + 1): one for n, one in enumerate([natural, *mean])},
        frozen={name: float(f"{share:.4g}") for name, share in frozen.items()},
        epochs={name: share * full_tokens / sizes[name] for name, share in frozen.items()},
    )
