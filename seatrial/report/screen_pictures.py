"""A screen's map of nodes, matrix of links and traces. They need no charting library."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any, NamedTuple

from seatrial.core.messages import tr
from seatrial.report.screen import gravest_first
from seatrial.stages.screen.record import Node, Pair, Screen
from seatrial.stages.screen.standards import QUANTITIES

_MOST_BLOCKS = 32
_MOST_FINDINGS = 200
_TRACED = {
    "tflops": "TFLOP/s",
    "watts": tr("Power, W"),
    "celsius": tr("Temperature, °C"),
    "mhz": tr("Clock, MHz"),
}
_COLOURS = ("#b3261e", "#d9822b", "#7b3fa0", "#1769aa", "#8a6000")
_WIDTH, _HEIGHT = 340, 120


class Cell(NamedTuple):
    row: int
    column: int
    grade: int
    """0 is the worst, and 2 is sound."""
    pair: Pair
    share: float
    """Of its tier's median, on its worst rail."""


class Trace(NamedTuple):
    title: str
    top: float
    seconds: float
    lines: list[tuple[str, str, str]]
    """Each one's name, colour and points."""


def pictures_of(screen: Screen) -> dict[str, Any]:
    racks = defaultdict(list)
    for node in screen.nodes:
        racks[node.rack].append(node)
    ordered = [node for rack in racks.values() for node in rack if not node.is_earlier]
    each = max(1, math.ceil(len(ordered) / _MOST_BLOCKS))
    named = gravest_first(screen)
    return {
        "racks": racks,
        "findings": [(host, one.part, one) for host, one in named[:_MOST_FINDINGS]],
        "more": len(named[_MOST_FINDINGS:]),
        "changed": [node for node in screen.nodes if node.was not in (None, node.outcome)],
        "blocks": [node.host for node in ordered[::each]],
        "block_size": each,
        "cells": _cells(screen, {node.host: n // each for n, node in enumerate(ordered)}),
        "traces": [*_traces(ordered)],
        "quantities": QUANTITIES,
    }


def _cells(screen: Screen, blocks: dict[str, int]) -> list[Cell]:
    """Each square shows the worst pair between two blocks of nodes."""
    worst: dict[tuple[int, int], Cell] = {}
    for pair in screen.pairs:
        names = ["uplink" if pair.is_across else f"link/{n}" for n in range(len(pair.gb_per_s))]
        rails = [
            (rate / standard.usual, rate < standard.limit)
            for name, rate in zip(names, pair.gb_per_s, strict=True)
            if (standard := screen.standards.get(name))
        ]
        share = min(rails, default=(0, True))[0]
        grade = 0 if share < 0.5 else 1 if pair.is_cut or any(low for _, low in rails) else 2
        first, second = (blocks[host] for host in pair.hosts)
        for place in ((first, second), (second, first)):
            if place not in worst or (grade, share) < (worst[place].grade, worst[place].share):
                worst[place] = Cell(*place, grade, pair, share)
    return [*worst.values()]


def _traces(nodes: Sequence[Node]) -> Iterator[Trace]:
    """The fleet's median, and the slowest of the nodes that did not pass."""
    nodes = [node for node in nodes if node.windows]
    doubted = [node for node in nodes if node.findings]
    doubted.sort(key=lambda node: node.figures.get("matmul", 0))
    for key, title in _TRACED.items():
        usual = [
            (median(w.seconds for w in windows), median(values))
            for windows in zip(*(node.windows for node in nodes), strict=False)
            if (values := [x for w in windows if (x := getattr(w, key)) is not None])
        ]
        lines = [(tr("the fleet's median"), "#1d2733", usual)]
        for node, colour in zip(doubted, _COLOURS, strict=False):
            own = [(w.seconds, x) for w in node.windows if (x := getattr(w, key)) is not None]
            lines.append((node.host, colour, own))
        points = [point for *_, own in lines for point in own]
        if points and all(ends := [max(values) for values in zip(*points, strict=True)]):
            seconds, top = ends[0], 1.1 * ends[1]
            drawn = [(name, colour, _path(own, seconds, top)) for name, colour, own in lines]
            yield Trace(title, top, seconds, drawn)


def _path(points: Sequence[tuple[float, float]], right: float, top: float) -> str:
    return " ".join(f"{_WIDTH * x / right:.1f},{_HEIGHT * (1 - y / top):.1f}" for x, y in points)
