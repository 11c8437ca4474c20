"""Post-training's batches. They stand where pre-training has windows of tokens."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn

from seatrial.core.jobs import TrainJob
from seatrial.core.lessons import Lesson, read_lessons
from seatrial.model.objectives import lesson_losses, padded, text_scores


@dataclass(frozen=True)
class Lessons:
    """Some of a batch."""

    job: TrainJob
    whole: Sequence[Lesson]
    own: Sequence[Lesson]
    notes: Counter[str] = field(default_factory=Counter)
    """Sums over the lessons that this rank has been through."""

    def __len__(self) -> int:
        return len(self.own)

    def __getitem__(self, part: slice) -> "Lessons":
        return replace(self, own=self.own[part])

    def split(self, size: int) -> list["Lessons"]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    def cut(self, device: torch.device) -> tuple[Tensor, Callable[[Tensor, nn.Module], Tensor]]:
        """The decoder's inputs, and what makes a loss of its output."""
        shape, tuning = self.job.shape, self.job.tuning
        assert tuning is not None
        texts = [text for lesson in self.own for text in lesson.texts]
        mean_reply = fmean(lesson.texts[0].scored for lesson in self.whole)

        def loss(features: Tensor, head: nn.Module) -> Tensor:
            scores = text_scores(texts, features, head, shape.is_scorer).view(len(self), -1)
            losses, notes = lesson_losses(tuning, self.own, scores, mean_reply)
            self.notes.update({name: values.sum().item() for name, values in notes.items()})
            return losses.mean()

        # Experts are balanced over a row's padding too, so that must not depend on the split.
        longest = max(len(text.tokens) for lesson in self.whole for text in lesson.texts)
        return padded(texts, longest if shape.experts else 0, device), loss

    @property
    def work(self) -> tuple[int, int]:
        """The whole batch's tokens and model FLOPs, without padding."""
        shape, texts = self.job.shape, [text for lesson in self.whole for text in lesson.texts]
        lengths, head = [len(text.tokens) for text in texts], 6 * shape.hidden * shape.outputs
        blocks = sum(length * shape.layers * shape.block_flops(length) for length in lengths)
        return sum(lengths), blocks + head * sum(shape.is_scorer or text.scored for text in texts)


class LessonFeed:
    """A step's lessons follow from the seed and the step, whatever the layout."""

    def __init__(self, job: TrainJob, part: int, parts: int) -> None:
        self._job, self._part, self._size = job, part, job.global_batch // parts
        self._train, self._val = (read_lessons(job.tokens, split) for split in ("train", "val"))
        self._order = lru_cache(2)(
            lambda epoch: np.random.default_rng([job.seed, epoch]).permutation(len(self._train))
        )

    def train(self, step: int) -> Lessons:
        batch = self._job.global_batch
        places = (divmod(n, len(self._train)) for n in range((step - 1) * batch, step * batch))
        whole = [self._train[self._order(epoch)[place]] for epoch, place in places]
        return Lessons(self._job, whole, whole[self._part * self._size :][: self._size])

    def validation(self) -> Lessons:
        return Lessons(self._job, self._val, self._val)

    def close(self) -> None:
        """It holds nothing open."""
