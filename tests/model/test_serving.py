"""The vocabulary's tables, taken a few words at a time. Exams run the same on real ranks."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from rig.jobs import TINY
from seatrial.model import serving


def seeded(views):
    for piece, view in views.items():
        lots = torch.Generator().manual_seed(sum(piece.name.encode()))
        whole = torch.randn(4096, 512, generator=lots) / 8
        view.copy_(whole[piece.rows.start : piece.rows.stop, piece.columns])


@pytest.mark.parametrize("tied", [True, False])
def test_chunks_of_the_vocabulary_give_the_whole_models_logits_and_loss(monkeypatch, tied):
    gathered = []
    monkeypatch.setattr(
        serving, "gather_in_place", lambda whole, own: gathered.append(len(whole.copy_(own)))
    )
    shape = TINY.model_copy(update={"vocab": 1001, "tied": tied})
    alone = SimpleNamespace(index=0, world=1, total=lambda values: values)
    whole, chunked = serving.loaded(shape, seeded), serving.loaded(shape, seeded, among=alone)
    tokens = torch.arange(1001)[None].flip(1)
    logits = whole.head(whole(tokens))
    features = chunked(tokens)
    torch.testing.assert_close(chunked.head(features), logits)
    loss = F.cross_entropy(logits[0], targets := torch.arange(1001))
    torch.testing.assert_close(chunked.head(features, targets), loss)
    assert max(gathered) < shape.vocab * shape.hidden / 2
