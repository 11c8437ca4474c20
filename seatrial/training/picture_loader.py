"""The data loader for pictures with captions. Only a caption's tokens have a loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from seatrial.distributed.mesh import Axis
from seatrial.model.decoder import Illustrated
from seatrial.training.captions import Pairs
from seatrial.training.data_loader import Prefetcher
from seatrial.training.job import TrainJob
from seatrial.training.shuffle import order_of


@dataclass(frozen=True)
class PictureBatch:
    pictures: Tensor
    captions: Tensor
    """Padded to one more than the places that the picture leaves."""
    scored: Tensor
    filled: float
    """The scored share of the whole batch's places, so that any split weighs tokens alike."""

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, part: slice) -> "PictureBatch":
        return self._with(lambda tensor: tensor[part])

    def split(self, size: int) -> list["PictureBatch"]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    def pin_memory(self) -> "PictureBatch":
        return self._with(Tensor.pin_memory)

    def mismatched(self) -> "PictureBatch":
        """Each caption with another's picture: a far one's, since neighbours may be alike."""
        return replace(self, pictures=self.pictures.roll(len(self) // 2, 0))

    def cut(
        self, device: torch.device
    ) -> tuple[Illustrated, Callable[[Tensor, nn.Module], Tensor]]:
        """The decoder's inputs, and what makes a loss of its output."""
        own = self._with(lambda tensor: tensor.to(device, non_blocking=True))

        def loss(features: Tensor, head: nn.Module) -> Tensor:
            # The last patch foretells the caption's first token.
            foretelling = features[:, -own.captions.shape[1] :]
            return head(foretelling, own.captions, own.scored) / self.filled

        return Illustrated(own.pictures, own.captions[:, :-1]), loss

    def _with(self, change: Callable[[Tensor], Tensor]) -> "PictureBatch":
        return PictureBatch(
            change(self.pictures), change(self.captions), change(self.scored), self.filled
        )


class PictureLoader:
    def __init__(self, job: TrainJob, batch: Axis, device: torch.device) -> None:
        self._job, self._batch, self._pinned = job, batch, device.type != "cpu"
        self._train, self._val = Pairs(job.tokens, "train"), Pairs(job.tokens, "val")
        self._order = lru_cache(2)(
            lambda epoch: order_of(
                len(self._train), np.random.default_rng([job.seed, epoch]), job.shuffle
            )
        )
        self._reader = Prefetcher(self._read)
        self.train, self.close = self._reader.take, self._reader.close

    def validation(self) -> PictureBatch:
        count = min(self._job.val_sequences, len(self._val))
        numbers = np.arange(count) * len(self._val) // count
        return self._batch_of(self._val, numbers, numbers)

    def first_window(self) -> PictureBatch:
        """The first pair of the first batch, which is the same on every rank."""
        first = self._reader.submit(self._numbers, 1).result()[:1]
        return self._batch_of(self._train, first, first)

    def _numbers(self, step: int) -> NDArray[np.int64]:
        size = self._job.global_batch
        places = (divmod(n, len(self._train)) for n in range((step - 1) * size, step * size))
        return np.array([self._order(epoch)(place) for epoch, place in places])

    def _read(self, step: int) -> PictureBatch:
        whole = self._numbers(step)
        batch = self._batch_of(self._train, whole[self._batch.share(len(whole))], whole)
        return batch.pin_memory() if self._pinned else batch

    def _batch_of(
        self, pairs: Pairs, own: NDArray[np.int64], whole: NDArray[np.int64]
    ) -> PictureBatch:
        room = self._job.seq_len - self._job.shape.patches + 1
        captions = np.zeros((len(own), room), np.int64)
        for row, number in zip(captions, own.tolist(), strict=True):
            caption = pairs.caption(number)[:room]
            row[: len(caption)] = caption
        pictures = np.stack([*map(pairs.picture, own.tolist())])
        scored = np.arange(room) < pairs.lengths(own)[:, None]
        filled = float(np.minimum(pairs.lengths(whole), room).mean()) / room
        tensors = [torch.from_numpy(np.asarray(one)) for one in (pictures, captions, scored)]
        return PictureBatch(tensors[0], tensors[1], tensors[2], filled)
