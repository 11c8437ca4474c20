"""Which tokens a step trains on. That follows from the seed and the step, whatever the layout."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seatrial.core.jobs import TrainJob
from seatrial.core.mix import Rota
from seatrial.core.tokens import TokenStream
from seatrial.model.split import Axis


class _Shuffled:
    """A stream's windows, in a new order each epoch."""

    def __init__(self, stream: TokenStream, length: int, seed: list[int]) -> None:
        self._stream, self._length, self._seed = stream, length, seed
        self.count = (len(stream) - 1) // length
        self._epoch = -1
        self._order: NDArray[np.int64]
        self._shift = 0

    def window(self, sample: int) -> NDArray[np.int64]:
        epoch, position = divmod(sample, self.count)
        if epoch != self._epoch:
            generator = np.random.default_rng([*self._seed, epoch])
            self._epoch, self._order = epoch, generator.permutation(self.count)
            # The tokens that fill no whole window let each epoch cut the stream elsewhere.
            spare = len(self._stream) - 1 - self.count * self._length
            self._shift = int(generator.integers(spare + 1))
        start = int(self._order[position]) * self._length + self._shift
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
            )
            for number, domain in enumerate(domains)
        ]
        self._rota = Rota([*job.mix.values()] if job.mix else [1.0])

    def train(self, step: int, part: int = 0, parts: int = 1) -> Tensor:
        """One of `parts` equal parts of the global batch of a step, counted from 1."""
        size = self._job.global_batch // parts
        first = (step - 1) * self._job.global_batch + part * size
        turns = map(self._rota.turn, range(first, first + size))
        return torch.from_numpy(np.stack([self._sources[n].window(at) for n, at in turns]))

    def validation(self) -> Tensor:
        job = self._job
        return torch.from_numpy(
            self._val.spread_windows(job.val_sequences, job.seq_len, job.layout.sp)
        )

    def last_to_be_read(self, count: int) -> list[Tensor]:
        """Of each domain, the windows with which its first epoch ends."""
        ends = ((one, range(max(0, one.count - count), one.count)) for one in self._sources)
        return [torch.from_numpy(np.stack([*map(one.window, end)])) for one, end in ends]

    def remix(self, step: int, shares: list[float]) -> None:
        """For the steps after this one."""
        self._rota = self._rota.changed(step * self._job.global_batch, shares)


class Feed:
    """A rank's part of each batch, read a step ahead by a thread of its own."""

    def __init__(self, job: TrainJob, batch: Axis, device: torch.device) -> None:
        self._batches, self._batch, self._pinned = Batches(job), batch, device.type != "cpu"
        self._reader = ThreadPoolExecutor(1, "feed")
        self._ahead: dict[int, Future[Tensor]] = {}
        self.validation = self._batches.validation

    def train(self, step: int) -> Tensor:
        windows = self._ahead.pop(step, None) or self._reader.submit(self._read, step)
        self._ahead = {step + 1: self._reader.submit(self._read, step + 1)}
        return windows.result()

    def first_window(self) -> Tensor:
        """The same on every rank."""
        return self._reader.submit(self._batches.train, 1).result()[:1]

    def last_to_be_read(self, count: int) -> list[Tensor]:
        return self._reader.submit(self._batches.last_to_be_read, count).result()

    def remix(self, step: int, shares: list[float]) -> None:
        self._ahead = {}
        self._reader.submit(self._batches.remix, step, shares).result()

    def close(self) -> None:
        self._reader.shutdown()

    def _read(self, step: int) -> Tensor:
        windows = self._batches.train(step, self._batch.index, self._batch.size)
        return windows.pin_memory() if self._pinned else windows
