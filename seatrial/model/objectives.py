"""Post-training's losses, on what the decoder gives for a padded batch of texts."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seatrial.core.lessons import Lesson, Text, Tuning


def padded(texts: Sequence[Text], at_least: int, device: torch.device) -> Tensor:
    """On the right, where no real token sees it."""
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


def lesson_losses(
    tuning: Tuning, lessons: Sequence[Lesson], scores: Tensor, mean_reply: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each lesson's loss, and what is logged beside it. `scores` has a row a lesson.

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
        gains = scores - scores.new_tensor([lesson.reference for lesson in lessons])
        margins, name = gains[:, 0] - gains[:, 1], "logprob"
        losses = -F.logsigmoid(tuning.beta * margins) + tuning.nll_weight * likelihood
    sides = {f"chosen_{name}": scores[:, 0], f"rejected_{name}": scores[:, 1]}
    return losses, sides | {"accuracy": (margins > 0).float()}
