"""Packs texts into one row as a tree, so that what they begin with in common is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seatrial.core.prefixes import common_length
from seatrial.model.visibility import Keys

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Row:
    tokens: Tensor
    positions: Tensor
    mask: Tensor | None
    """Which of the past's and the row's tokens each sees. None: a plain text with no past."""
    past: Keys
    reads: Tensor
    """The tokens whose logits are wanted."""


class Pack:
    """Texts must come in sorted order, so that each shares the most with the one before."""

    def __init__(self, prefix: Tokens = (), past: Keys | None = None) -> None:
        self._past, self._known = past or [], len(prefix)
        self.last, self.last_path = prefix, list(range(len(prefix)))
        """The latest text, and the column of each of its tokens."""
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._branches: list[tuple[list[int], int]] = []

    def __len__(self) -> int:
        return len(self._tokens)

    def shared_with(self, text: Tokens, first_read: int) -> int:
        """The past has no logits, so a token that is read is never taken from it."""
        shared = common_length(self.last, text)
        is_in_past = first_read < shared and self.last_path[first_read] < self._known
        return first_read if is_in_past else shared

    def add(self, text: Tokens, first_read: int) -> list[int]:
        """Returns the column of each of its tokens."""
        shared, start = self.shared_with(text, first_read), self._known + len(self)
        if shared < len(text):
            self._branches.append((self.last_path[:shared], len(text) - shared))
        self._tokens += text[shared:]
        self._positions += range(shared, len(text))
        self.last = text
        self.last_path = [*self.last_path[:shared], *range(start, start + len(text) - shared)]
        return self.last_path

    def row(self, read_columns: Sequence[int], device: torch.device) -> Row:
        return Row(
            tokens=torch.tensor(self._tokens, device=device),
            positions=torch.tensor(self._positions, device=device),
            mask=self._mask().to(device) if self._known or len(self._branches) > 1 else None,
            past=self._past,
            reads=torch.tensor(read_columns, device=device) - self._known,
        )

    def following(self, text: Tokens, first_read: int, present: Keys) -> "Pack":
        """The next pack, whose past is what `text` shares with this one's last."""
        shared = min(common_length(self.last, text), first_read)
        if not shared:
            return Pack()
        columns = torch.tensor(self.last_path[:shared], device=present[0][0].device)
        return Pack(text[:shared], [(k[:, :, columns], v[:, :, columns]) for k, v in present])

    def _mask(self) -> Tensor:
        mask, start = torch.zeros(len(self), self._known + len(self), dtype=torch.bool), 0
        for stem, length in self._branches:
            rows, own = slice(start, start + length), self._known + start
            mask[rows, stem] = True
            mask[rows, own : own + length] = torch.ones(length, length, dtype=torch.bool).tril()
            start += length
        return mask
