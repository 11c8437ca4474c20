"""Training data on the disk: token shards, the mix of their domains, and SFT examples."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator

from seatrial.core.messages import tr
from seatrial.core.spec import Count, Record, Spec

Split = Literal["train", "val"]
INDEX_FILE = "index.json"
_MAX_OPEN_SHARDS, _MAX_OPEN_A_DOMAIN = 256, 4

MAX_DOMAINS = 128


class Shard(Record):
    file: str
    split: Split
    domain: str
    tokens: int


class TokenIndex(Record):
    format: Literal[1] = 1
    dtype: Literal["<u2", "<u4"]
    vocab: int
    shards: list[Shard]

    @staticmethod
    def dtype_for(vocab: int) -> Literal["<u2", "<u4"]:
        return "<u2" if vocab <= 2**16 else "<u4"

    @classmethod
    def read(cls, folder: Path) -> "TokenIndex":
        return cls.model_validate_json((folder / INDEX_FILE).read_bytes())

    def write(self, folder: Path) -> None:
        (folder / INDEX_FILE).write_text(self.model_dump_json(indent=1), encoding="utf-8")

    def domains(self, longer_than: int) -> dict[str, int]:
        """The training tokens of each domain that has more than `longer_than`."""
        sizes = Counter[str]()
        for shard in self.shards:
            sizes[shard.domain] += shard.tokens * (shard.split == "train")
        return {name: sizes[name] for name in sorted(sizes) if sizes[name] > longer_than}

    def count(self, split: Split) -> int:
        return sum(shard.tokens for shard in self.shards if shard.split == split)


class TokenStream:
    """A split's shards, or one domain's, end to end."""

    def __init__(self, folder: Path, split: Split, domain: str | None = None) -> None:
        index = TokenIndex.read(folder)
        shards = [
            one for one in index.shards if one.split == split and domain in (None, one.domain)
        ]
        # Each map holds a file descriptor, and a process has only so many.
        self._map = lru_cache(_MAX_OPEN_SHARDS if domain is None else _MAX_OPEN_A_DOMAIN)(
            lambda shard: np.memmap(folder / shards[shard].file, index.dtype, mode="r")
        )
        self._starts = np.cumsum([0, *(shard.tokens for shard in shards)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, start: int, length: int) -> NDArray[np.int64]:
        tokens = np.empty(length, np.int64)
        shard = int(np.searchsorted(self._starts, start, side="right")) - 1
        offset, filled = start - self._starts[shard], 0
        while filled < length:
            piece = self._map(shard)[offset : offset + length - filled]
            tokens[filled : filled + len(piece)] = piece
            shard, offset, filled = shard + 1, 0, filled + len(piece)
        return tokens

    def windows(self, starts: Iterable[int], length: int) -> NDArray[np.int64]:
        """Each has `length + 1` tokens: the inputs and, one on, their targets."""
        return np.stack([self.read(start, length + 1) for start in starts])

    def spread_windows(self, most: int, longest: int, multiple: int = 1) -> NDArray[np.int64]:
        """Windows spread evenly, so that each domain weighs as much as its tokens."""
        length = min(longest, len(self) - 1) // multiple * multiple
        available = (len(self) - 1) // length
        count = min(most, available)
        return self.windows((n * available // count * length for n in range(count)), length)


def mix_text(weights: Mapping[str, float]) -> str:
    """A mix as one string, so that it stays one config key whatever domains it names."""
    return json.dumps(dict(sorted(weights.items())), ensure_ascii=False)


def _as_mix_text(given: object) -> str:
    if isinstance(text := given, str):
        pairs = (pair.rpartition(":") for pair in text.strip("{} ").split(","))
        given = {domain.strip(" '\""): weight for domain, _, weight in pairs}
        with suppress(ValueError):
            given = json.loads(text)
    with suppress(ValueError, TypeError, AttributeError):
        weights = {str(name): float(weight) for name, weight in given.items()}  # type: ignore[attr-defined]
        if all(weights) and min(weights.values()) >= 0 < sum(weights.values()) < math.inf:
            return mix_text(weights)
    raise ValueError(tr("it should give domains weights of 0 or more, as in {law:3,web:1}"))


Mix = Annotated[str, BeforeValidator(_as_mix_text)]


class MixLimits(Spec):
    """The least and the greatest share of each domain, in the order of the job's mix."""

    floors: list[float]
    caps: list[float]
    rounds: Count

    def within(self, wishes: Sequence[float]) -> list[float]:
        """Shares that sum to 1, in proportion to the wishes where no limit holds them."""
        wanted, low, high = np.maximum(wishes, 1e-9 * max(wishes)), 0.0, 1e10 / max(wishes)
        for _ in range(100):
            scale = (low + high) / 2
            shares = np.clip(scale * wanted, self.floors, self.caps)
            low, high = (scale, high) if shares.sum() < 1 else (low, scale)
        return (shares / shares.sum()).tolist()


@dataclass(frozen=True)
class MixSchedule:
    """Gives each sample a domain from its number alone, so a resumed run needs no state."""

    shares: Sequence[float]
    first: int = 0
    taken: Sequence[int] = ()
    """By domain, before the sample `first`."""

    def turn(self, sample: int) -> tuple[int, int]:
        """A sample's domain, and how many samples that domain has had before."""
        before, after = self.counts(sample), self.counts(sample + 1)
        return next((n, count) for n, count in enumerate(before) if after[n] > count)

    def counts(self, samples: int) -> list[int]:
        """Each domain's count among the first `samples`. One more sample adds to just one."""
        left, rest = samples - self.first, np.cumsum(self.shares[::-1])[::-1].tolist()
        counts = list(self.taken or [0] * len(rest))
        for domain, share in enumerate(self.shares):
            own = math.floor(left * (share / rest[domain]) + 0.5) if share else 0
            counts[domain], left = counts[domain] + own, left - own
        return counts

    def changed(self, sample: int, shares: Sequence[float]) -> "MixSchedule":
        return MixSchedule(shares, sample, self.counts(sample))


class Text(Record):
    tokens: list[int]
    replies: list[tuple[int, int]] = []
    """Where each reply starts and stops. Only these tokens have a loss."""

    @property
    def scored(self) -> int:
        return sum(stop - start for start, stop in self.replies)

    def last_reply_alone(self) -> "Text":
        return Text(tokens=self.tokens, replies=self.replies[-1:])


class Example(Record):
    format: Literal[1] = 1
    texts: list[Text]
    """One to imitate, or a chosen and a rejected one."""
    reference: list[float] = []
    """For DPO: each reply's log-probability under the model that it starts from."""


class Answer(Record):
    """What inference gives for one text."""

    score: float = 0.0
    """Its replies' log-probability, or from a reward model, its reward."""
    embedding: list[float] = []
    """Of what comes before its last reply."""
    choices: list[float] = []
    """The log-probability of each continuation that was offered."""
    samples: list[list[int]] = []
    """Continuations. One that was finished has its end mark."""


def read_examples(folder: Path, split: str) -> list[Example]:
    return [
        *map(Example.model_validate_json, (folder / f"{split}.jsonl").read_bytes().splitlines())
    ]
