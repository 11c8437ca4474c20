"""How much texts, or their tokens, begin with in common."""

from collections.abc import Hashable, Sequence


def common_length(*texts: Sequence[Hashable]) -> int:
    differences = (
        at for at, column in enumerate(zip(*texts, strict=False)) if len(set(column)) > 1
    )
    return next(differences, min(map(len, texts)))
