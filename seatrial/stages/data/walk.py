"""Seeded tokens for a probe that only times the trainer."""

from pathlib import Path

import numpy as np

from seatrial.core.writing import folder_in_one_piece
from seatrial.stages.data.tokenizer import ShardWriter

_TOKENS = 2**22


def write_walk(folder: Path, vocab: int) -> Path:
    """Each token mostly follows from the one before, so there is something to learn."""
    lots = np.random.default_rng(0)
    with folder_in_one_piece(folder) as draft:
        draft.rmdir()
        writer = ShardWriter(draft, vocab)
        writer.add("train", "walk", np.cumsum(lots.choice([1, 1, 1, 5], _TOKENS)) % vocab)
        writer.add("val", "walk", np.cumsum(lots.choice([1, 1, 1, 5], _TOKENS // 16)) % vocab)
        writer.finish()
    return folder
