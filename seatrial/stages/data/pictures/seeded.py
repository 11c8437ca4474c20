"""Seeded pictures of a coloured figure, whose captions can be foretold only by looking."""

from collections.abc import Iterator

import numpy as np

from seatrial.stages.data.pictures.reading import Pair

_COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 180, 60),
    "blue": (50, 70, 220),
    "yellow": (235, 220, 50),
    "purple": (150, 50, 190),
    "orange": (245, 140, 30),
}
_GROUNDS = {"black": 15, "grey": 125, "white": 235}
_FIGURES = ("square", "disc", "cross", "ring")
_ROWS, _COLUMNS = ("top", "middle", "bottom"), ("left", "centre", "right")
_GRAIN = 20


def seeded_pairs(count: int, size: int, seed: int) -> Iterator[Pair]:
    """In whole numbers alone, so that every machine draws the same pixels."""
    generator, radius = np.random.default_rng(seed), max(1, size // 7)
    for number in range(count):
        colour, ground, figure, row, column = (
            [*options][generator.integers(len(options))]
            for options in (_COLOURS, _GROUNDS, _FIGURES, _ROWS, _COLUMNS)
        )
        down = np.abs(np.arange(size) - (2 * _ROWS.index(row) + 1) * size // 6)[:, None]
        across = np.abs(np.arange(size) - (2 * _COLUMNS.index(column) + 1) * size // 6)
        is_near, square = np.maximum(down, across) <= radius, down**2 + across**2
        inside = {
            "square": is_near,
            "disc": square <= radius**2,
            "cross": is_near & (3 * np.minimum(down, across) <= radius),
            "ring": (square <= radius**2) & (2 * square >= radius**2),
        }[figure]
        pixels = np.where(inside[..., None], _COLOURS[colour], _GROUNDS[ground])
        grainy = (pixels + generator.integers(-_GRAIN, _GRAIN, pixels.shape)).clip(0, 255)
        caption = f"On {ground}, a {colour} {figure} at the {row} {column}."
        yield Pair(str(number), grainy.astype(np.uint8), caption)
