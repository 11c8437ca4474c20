"""Which SFT samples are worth training on: by their scores, and then by clustering."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from seatrial.stages.posttrain.spec import FilterSpec

_CLUSTERS_A_ROOT = 4


@dataclass
class Sample:
    """A row of the scores' file."""

    source: str
    is_held_out: bool
    perplexity: float | None = None
    ifd: float | None = None
    """Its reply's loss, over that loss without the instruction. Above 1, the instruction hurts."""
    learnability: float | None = None
    """The share of its loss that a trial run on all the samples takes away."""
    cluster: int | None = None
    dropped: str | None = None


def drop_the_worst(samples: Sequence[Sample], spec: FilterSpec) -> None:
    own = [sample for sample in samples if not sample.is_held_out]
    hardest = sorted(own, key=lambda sample: -(sample.perplexity or 0))
    dullest = sorted(own, key=lambda sample: sample.learnability or 0)
    worst = {
        "ifd": [one for one in own if (one.ifd or 0) > (spec.max_ifd or math.inf)],
        "perplexity": hardest[: int(spec.perplexity * len(own))],
        "learnability": dullest[: int(spec.learnability * len(own))],
    }
    for reason, found in worst.items():
        for sample in found:
            sample.dropped = sample.dropped or reason


def keep_representatives(
    samples: Sequence[Sample], embeddings: Sequence[Sequence[float]], share: float, seed: int
) -> None:
    """The clusters take turns to give their most central sample, so crowded ones lose the most."""
    from sklearn.cluster import MiniBatchKMeans
    from sklearn.preprocessing import normalize

    rows = [n for n, one in enumerate(samples) if not (one.is_held_out or one.dropped)]
    if (keep := math.ceil(share * len(rows))) == len(rows):
        return
    vectors = np.array(embeddings)[rows]
    vectors = normalize(vectors - vectors.mean(0))
    count = min(keep, round(_CLUSTERS_A_ROOT * math.sqrt(len(rows))))
    with warnings.catch_warnings(action="ignore"):  # equal prompts leave clusters empty
        # By default it would dissolve the small clusters, which are the ones to keep.
        model = MiniBatchKMeans(count, random_state=seed, reassignment_ratio=0).fit(vectors)
    distances = np.linalg.norm(vectors - model.cluster_centers_[model.labels_], axis=1)
    taken, turns = np.zeros(count, int), np.empty(len(rows), int)
    for place in np.argsort(distances, kind="stable"):
        samples[rows[place]].cluster = cluster = int(model.labels_[place])
        turns[place], taken[cluster] = taken[cluster], taken[cluster] + 1
    for place in np.lexsort((distances, turns))[keep:]:
        samples[rows[place]].dropped = "clustering"
