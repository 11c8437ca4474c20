"""The data loaders. A step's batch follows from the seed and the step, whatever the layout."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from statistics import fmean
from typing import Generic, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from seatrial.distributed.mesh import Axis
from seatrial.training.dataset import Example, MixSchedule, Text, TokenStream, read_examples
from seatrial.training.job import TrainJob, Tuning
from seatrial.training.shuffle import Shuffle, order_of

_Batch = TypeVar("_Batch")


class _Shuffled:
    """A stream's windows, in a new order each epoch."""

    def __init__(self, stream: TokenStream, length: int, seed: list[int], kind: Shuffle) -> None:
        self._stream, self._length, self._seed, self._kind = stream, length, seed, kind
        self.count = (len(stream) - 1) // length
        self._epoch = -1
        self._order: Callable[[int], int]
        self._shift = 0

    def window(self, sample: int) -> NDArray[np.int64]:
        epoch, position = divmod(sample, self.count)
        if epoch != self._epoch:
            generator = np.random.default_rng([*self._seed, epoch])
            self._epoch, self._order = epoch, order_of(self.count, generator, self._kind)
            # The tokens that fill no whole window let each epoch cut the stream elsewhere.
            spare = len(self._stream) - 1 - self.count * self._length
            self._shift = int(generator.integers(spare + 1))
        start = self._order(position) * self._length + self._shift
        return self._stream.read(start, self._length + 1)


class Batches:
    """Each row is a window of `seq_len + 1` tokens: the inputs and, one on, their targets."""

    def __init__(self, job: TrainJob) -> None:
        self._job = job
        self._val = TokenStream(job.val_tokens or job.tokens, "val")
        domains: list[str | None] = [*job.mix] if job.mix else [None]
        self._sources = [
            _Shuffled(
                TokenStream(job.tokens, "train", domain),
                job.seq_len,
                [job.seed] if domain is None else [job.seed, 1 + number, 1],
                job.shuffle,
            )
            for number, domain in enumerate(domains)
        ]
        self._schedule = MixSchedule([*job.mix.values()] if job.mix else [1.0])

    def train(self, step: int, part: int = 0, parts: int = 1) -> Tensor:
        """One of `parts` equal parts of the global batch of a step, counted from 1."""
        size = self._job.global_batch // parts
        first = (step - 1) * self._job.global_batch + part * size
        turns = map(self._schedule.turn, range(first, first + size))
        return torch.from_numpy(np.stack([self._sources[n].window(at) for n, at in turns]))

    def validation(self) -> Tensor:
        job, pieces = self._job, len(self._job.layout.sequence_pieces)
        return torch.from_numpy(self._val.spread_windows(job.val_sequences, job.seq_len, pieces))

    def last_to_be_read(self, count: int) -> list[Tensor]:
        """For each domain, the windows with which its first epoch ends."""
        ends = ((one, range(max(0, one.count - count), one.count)) for one in self._sources)
        return [torch.from_numpy(np.stack([*map(one.window, end)])) for one, end in ends]

    def remix(self, step: int, shares: list[float]) -> None:
        """Sets the domains' shares for the steps after this one."""
        self._schedule = self._schedule.changed(step * self._job.global_batch, shares)


class Prefetcher(Generic[_Batch]):
    """A thread that reads the next step's batch during this one."""

    def __init__(self, read: Callable[[int], _Batch]) -> None:
        self._read, self._thread = read, ThreadPoolExecutor(1, "data loader")
        self._ahead: dict[int, Future[_Batch]] = {}
        self.submit, self.close = self._thread.submit, self._thread.shutdown

    def take(self, step: int) -> _Batch:
        batch = self._ahead.pop(step, None) or self.submit(self._read, step)
        self._ahead = {step + 1: self.submit(self._read, step + 1)}
        return batch.result()

    def forget(self) -> None:
        self._ahead = {}


class DataLoader:
    """The pre-training data loader. It gives this rank's part of each batch."""

    def __init__(self, job: TrainJob, batch: Axis, device: torch.device) -> None:
        self._batches, self._batch, self._pinned = Batches(job), batch, device.type != "cpu"
        self._reader = Prefetcher(self._read)
        self.train, self.close = self._reader.take, self._reader.close
        self.validation = self._batches.validation

    def first_window(self) -> Tensor:
        """The first sequence of the first batch, which is the same on every rank."""
        return self._reader.submit(self._batches.train, 1).result()[:1]

    def last_to_be_read(self, count: int) -> list[Tensor]:
        return self._reader.submit(self._batches.last_to_be_read, count).result()

    def remix(self, step: int, shares: list[float]) -> None:
        self._reader.forget()
        self._reader.submit(self._batches.remix, step, shares).result()

    def _read(self, step: int) -> Tensor:
        windows = self._batches.train(step, self._batch.index, self._batch.size)
        return windows.pin_memory() if self._pinned else windows


def document_starts(windows: Tensor, end: int) -> list[list[int]]:
    """In each window's inputs. A document's end mark is its last token."""
    return [[0, *(np.flatnonzero(row[:-2] == end) + 1).tolist()] for row in windows.numpy()]


def padded(texts: Sequence[Text], at_least: int, device: torch.device) -> Tensor:
    """The texts' tokens, padded on the right, where no real token attends."""
    length = max(at_least, *(len(text.tokens) for text in texts))
    rows = [text.tokens + [0] * (length - len(text.tokens)) for text in texts]
    return torch.tensor(rows, device=device)


def text_scores(
    texts: Sequence[Text], features: Tensor, head: nn.Module, is_scorer: bool
) -> Tensor:
    """Each text's reward, or its replies' log-probability."""
    if is_scorer:
        return head(features[range(len(texts)), [len(text.tokens) - 1 for text in texts]]).float()
    sums = []
    for text, row in zip(texts, features, strict=True):
        places = [place for start, stop in text.replies for place in range(start, stop)]
        targets = torch.tensor([text.tokens[place] for place in places], device=row.device)
        sums.append(-len(places) * head(row[None, [place - 1 for place in places]], targets))
    return torch.stack(sums)


def example_losses(
    tuning: Tuning, examples: Sequence[Example], scores: Tensor, mean_reply: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each example's loss, and what is logged beside it. `scores` has a row for each.

    `mean_reply` is the whole batch's, so that its mean loss weighs each token alike, however the
    batch is split among ranks and passes.
    """
    likelihood = -scores[:, 0] / mean_reply
    if tuning.objective == "sft":
        return likelihood, {}
    if tuning.objective == "reward":
        margins, name = scores[:, 0] - scores[:, 1], "reward"
        losses = -F.logsigmoid(margins)
    else:
        gains = scores - scores.new_tensor([example.reference for example in examples])
        margins, name = gains[:, 0] - gains[:, 1], "logprob"
        losses = -F.logsigmoid(tuning.beta * margins) + tuning.nll_weight * likelihood
    sides = {f"chosen_{name}": scores[:, 0], f"rejected_{name}": scores[:, 1]}
    return losses, sides | {"accuracy": (margins > 0).float()}


@dataclass(frozen=True)
class ExampleBatch:
    """A batch of SFT examples or preference pairs, and the part of it that a rank takes."""

    job: TrainJob
    whole: Sequence[Example]
    own: Sequence[Example]
    notes: Counter[str] = field(default_factory=Counter)
    """Sums over the examples that this rank has been through."""

    def __len__(self) -> int:
        return len(self.own)

    def __getitem__(self, part: slice) -> "ExampleBatch":
        return replace(self, own=self.own[part])

    def split(self, size: int) -> list["ExampleBatch"]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    def cut(self, device: torch.device) -> tuple[Tensor, Callable[[Tensor, nn.Module], Tensor]]:
        """The decoder's inputs, and what makes a loss of its output."""
        shape, tuning = self.job.shape, self.job.tuning
        assert tuning is not None
        texts = [text for example in self.own for text in example.texts]
        mean_reply = fmean(example.texts[0].scored for example in self.whole)

        def loss(features: Tensor, head: nn.Module) -> Tensor:
            scores = text_scores(texts, features, head, shape.is_scorer).view(len(self), -1)
            losses, notes = example_losses(tuning, self.own, scores, mean_reply)
            self.notes.update({name: values.sum().item() for name, values in notes.items()})
            return losses.mean()

        # Experts are balanced over a row's padding too, so that must not depend on the split.
        longest = max(len(text.tokens) for example in self.whole for text in example.texts)
        return padded(texts, longest if shape.experts else 0, device), loss

    @property
    def work(self) -> tuple[int, int]:
        """The whole batch's tokens and model FLOPs, without padding."""
        shape, texts = self.job.shape, [text for example in self.whole for text in example.texts]
        lengths, head = [len(text.tokens) for text in texts], 6 * shape.hidden * shape.outputs
        blocks = sum(length * shape.blocks_flops(length) for length in lengths)
        return sum(lengths), blocks + head * sum(shape.is_scorer or text.scored for text in texts)


class ExampleLoader:
    """The data loader for SFT and preference pairs."""

    def __init__(self, job: TrainJob, part: int, parts: int) -> None:
        self._job, self._part, self._size = job, part, job.global_batch // parts
        self._train, self._val = (read_examples(job.tokens, split) for split in ("train", "val"))
        self._order = lru_cache(2)(
            lambda epoch: np.random.default_rng([job.seed, epoch]).permutation(len(self._train))
        )

    def train(self, step: int) -> ExampleBatch:
        batch = self._job.global_batch
        places = (divmod(n, len(self._train)) for n in range((step - 1) * batch, step * batch))
        whole = [self._train[self._order(epoch)[place]] for epoch, place in places]
        return ExampleBatch(self._job, whole, whole[self._part * self._size :][: self._size])

    def validation(self) -> ExampleBatch:
        return ExampleBatch(self._job, self._val, self._val)

    def close(self) -> None:
        """It holds nothing open."""
