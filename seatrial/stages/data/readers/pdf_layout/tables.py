"""Finds tables by their tags, by their grids, or by the blank channels between their columns."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from typing import Any

from seatrial.stages.data.readers.pdf_layout.lines import Line, across, joined, rows_of, text_of
from seatrial.stages.data.readers.pdf_layout.pages import Cell, Rule, Run

MARKER = re.compile(r"[•◦▪■●○‣·*–\uf0a7\uf0b7-]|[(\[（]?(\d{1,3}|[a-zA-Z]|[ivx]{1,4})[.)\]）、]")
_FORMULA = re.compile(r"\\frac|[∑∫]|^[=≤≥≈]|[=≤≥≈]$|^\([\d.]+\)$")
_CAPTION = re.compile(r"(续?表|图|Table|TABLE|Figure|Fig\.) ?[\dIVX]")
_TOUCHING, _NARROWEST_CELL = 3.0, 5.0
_MOST_RULES = 600

Row = list[Line]
Interval = tuple[float, float]
Cells = dict[tuple[Any, int], list[Run]]
"""By row and column."""


@dataclass
class Table:
    rows: list[list[str]]
    left: float
    right: float
    top: float
    bottom: float
    tag: tuple[int, ...] | None = None
    """Its place in the tree of tags, if it has one."""
    row_tags: list[tuple[int, ...]] = field(default_factory=list)

    def extend(self, more: "Table") -> None:
        """By its part on the next page, which may repeat the header, and finish a row."""
        skipped = int(more.rows[0] == self.rows[0])
        rows, tags = more.rows[skipped:], more.row_tags[skipped:]
        is_rest = rows and sum(map(bool, rows[0])) <= (1 if rows[0][0] else len(rows[0]) / 2)
        is_cut = tags[:1] == self.row_tags[-1:] if self.tag else is_rest
        if rows and is_cut:
            pairs = zip_longest(self.rows[-1], rows.pop(0), fillvalue="")
            self.rows[-1] = [joined(first, second).strip() for first, second in pairs]
        self.rows += rows
        self.row_tags += tags


def _table(cells: Cells, width: int = 0) -> Table:
    runs = [run for own in cells.values() for run in own]
    columns = range(width) if width else sorted({column for _, column in cells})
    return Table(
        [
            [text_of(cells.get((row, column), ())) for column in columns]
            for row in sorted({row for row, _ in cells})
        ],
        min(run.left for run in runs),
        max(run.right for run in runs),
        min(run.baseline - 0.8 * run.size for run in runs),
        max(run.baseline + 0.2 * run.size for run in runs),
    )


def tagged_tables(runs: list[Run]) -> tuple[list[Table], list[Run]]:
    """And the other runs. A table that goes on in the page's next column is two."""
    by_tag: defaultdict[tuple[int, ...], list[tuple[Cell, Run]]] = defaultdict(list)
    rest, tables = [run for run in runs if not run.cell], []
    for run in sorted(runs, key=lambda run: run.left):
        if run.cell:
            by_tag[run.cell.table].append((run.cell, run))
    for tag, own in by_tag.items():
        if (width := 1 + max(cell.column for cell, _ in own)) == 1:  # a box around text
            rest += [run for _, run in own]
            continue
        parts: list[Cells] = [defaultdict(list)]
        counts = Counter(cell.row for cell in {cell for cell, _ in own})
        edge, reached, fullest = 0.0, 0, max(counts.values())
        for cell, run in own:
            if cell.column < reached >= fullest - 1 and run.left > edge + 0.8 * run.size:
                parts.append(defaultdict(list))
                reached = 0
            parts[-1][cell.row, cell.column].append(run)
            edge, reached = max(edge, run.right), max(reached, cell.column)
        for part in parts:
            moved = _by_position(part, width)
            tables.append(table := _table(moved) if moved else _table(part, width))
            table.tag, table.row_tags = tag, sorted({row for row, _ in part})
    return tables, rest


def _by_position(cells: Cells, width: int) -> Cells | None:
    """Browsers give an empty cell no tag, so in a short row a cell's place gives its column."""
    if all((row, width - 1) in cells for row, _ in cells):
        return None
    spans = {
        place: (min(run.left for run in runs), max(run.right for run in runs))
        for place, runs in cells.items()
    }
    ends: list[float] = []
    for left, right in sorted(spans[place] for place in cells if not _is_wide(cells[place])):
        if not ends or left > ends[-1]:
            ends.append(right)
        ends[-1] = max(ends[-1], right)
    if len(ends) < max(Counter(row for row, _ in cells).values()):
        return None
    moved: Cells = {}
    for place, runs in sorted(cells.items(), key=lambda pair: pair[0]):
        column = place[1] if _is_wide(runs) else bisect_left(ends, spans[place][0])
        moved.setdefault((place[0], column), []).extend(runs)
    return _under_their_heads(moved)


def _is_wide(runs: list[Run]) -> bool:
    return bool(runs[0].cell and runs[0].cell.is_wide)


def ruled_tables(
    runs: list[Run], level: list[Rule], upright: list[Rule]
) -> tuple[list[Table], list[Run]]:
    """And the other runs. A drawing with more rules than a table has is left as text."""
    tables = []
    for rules, posts in _grids(level, upright) if len(level) + len(upright) < _MOST_RULES else ():
        xs = _apart([*(one.at for one in posts), *(x for one in rules for x in one[1:])])
        ys = _apart([*(one.at for one in rules), *(y for one in posts for y in one[1:])])
        inside = [
            run
            for run in runs
            if xs[0] < (run.left + run.right) / 2 < xs[-1] and ys[0] < run.middle < ys[-1]
        ]
        cells: defaultdict[tuple[int, int], list[Run]] = defaultdict(list)
        for run in inside:
            x, y = run.left + 0.3 * run.size, run.middle
            # A merged cell's text goes to its first row and column.
            wall = max((p.at for p in posts if p.at < x and p.start < y < p.stop), default=xs[0])
            roof = max((r.at for r in rules if r.at < y and r.start < x < r.stop), default=ys[0])
            cells[bisect_right(ys, roof + 0.1), bisect_right(xs, wall + 0.1)].append(run)
        if len({column for _, column in cells}) > 1 and not _has_unruled_rows(cells):
            tables.append(_table(cells))
            used = set(map(id, inside))
            runs = [run for run in runs if id(run) not in used]
    return tables, runs


def _grids(level: list[Rule], upright: list[Rule]) -> list[tuple[set[Rule], list[Rule]]]:
    grids: list[tuple[set[Rule], list[Rule]]] = []
    for post in upright:
        rules = {
            rule
            for rule in level
            if post.start - _TOUCHING <= rule.at <= post.stop + _TOUCHING
            and rule.start - _TOUCHING <= post.at <= rule.stop + _TOUCHING
        }
        posts = [post]
        for other in [grid for grid in grids if grid[0] & rules]:
            grids.remove(other)
            rules, posts = rules | other[0], posts + other[1]
        grids += [(rules, posts)] * bool(rules)
    return [grid for grid in grids if len(grid[1]) > 1 or len(grid[0]) > 2]


def _apart(places: list[float]) -> list[float]:
    kept: list[float] = []
    for place in sorted(places):
        kept += [place] * (not kept or place - kept[-1] > _NARROWEST_CELL)
    return kept


def _has_unruled_rows(cells: Cells) -> bool:
    """Whether only the header is ruled off, so that one band holds many full rows."""
    baselines: defaultdict[int, list[set[int]]] = defaultdict(list)
    for (row, _), runs in cells.items():
        baselines[row].append({round(run.baseline) for run in runs})
    return len(baselines) <= 3 and any(
        len(own) > 1 and len(set.intersection(*own)) >= max(3, 0.8 * max(map(len, own)))
        for own in baselines.values()
    )


def with_unruled_tables(lines: list[Line], rules: list[Rule]) -> Iterator[Line | Table]:
    """One column's lines from the top, with those that form a table as one."""
    rows, done, at = rows_of(lines), 0, 0
    while at < len(rows):
        if _is_split(rows[at]):
            start, stop = _extent(rows, at, done, rules)
            if table := _unruled(rows[start:stop], rules):
                yield from map(across, rows[done:start])
                yield table
                done = stop
            at = max(at, stop - 1)
        at += 1
    yield from map(across, rows[done:])


def _is_split(row: Row) -> bool:
    """Whether it has cells. A list's marker is none, nor is a comment beside code."""
    is_listed = len(row) == 2 and MARKER.fullmatch(row[0].text)
    return len(row) > 1 and not is_listed and not all(line.is_code for line in row)


def _narrowed(channels: list[Interval], row: Row) -> list[Interval]:
    """What the row leaves free of them. A centred cell may cut one in two."""
    for run in [run for line in row for run in line.runs] if len(row) > 1 else row:
        channels = [
            part
            for left, right in channels
            for part in (
                [(left, right)]
                if run.right <= left or right <= run.left
                else [(left, run.left), (run.right, right)]
            )
            if part[1] - part[0] > 0.2 * run.size
        ]
    return channels


def _extent(rows: list[Row], seed: int, earliest: int, rules: list[Rule]) -> tuple[int, int]:
    """Grows from a row, down and then up, while every channel stays open."""
    channels = seen = [(first.right, second.left) for first, second in pairwise(rows[seed])]
    left, right = rows[seed][0].left, rows[seed][-1].right
    ends = []
    for step, limit in ((1, len(rows)), (-1, earliest - 1)):
        end, tried, pitch = seed, channels, 0.0
        for at in range(seed + step, limit, step):
            row, before = rows[at], rows[at - step]
            narrower = _narrowed(tried, row)
            apart = abs(row[0].baseline - before[0].baseline) / row[0].size
            is_open = all(any(a <= c and d <= b for c, d in narrower) for a, b in seen)
            if not is_open or apart > 3.6 or not 0.7 < row[0].size / rows[seed][0].size < 1.2:
                break
            if len(row) == 1 and _CAPTION.match(row[0].text):
                break
            tried = narrower
            # A lone line at either end belongs to it only as part of a wrapped cell.
            is_first_cell = row[0].left < channels[0][0]
            is_wrapped = apart < (max(1.0, 0.97 * pitch) if is_first_cell else max(1.9, pitch))
            y = row[0].middle + 1.6 * step * row[0].size
            is_ruled = _levels(rules, left, right, *sorted((row[0].middle, y)))
            is_ruled = is_ruled if step > 0 or not is_first_cell else []
            has_cells = _is_split(row) and any(row[0].left < b <= row[-1].right for _, b in tried)
            if has_cells or is_ruled or (is_wrapped and end == at - step):
                end, channels = at, tried
                pitch = max(pitch, min(apart, 2.0))
        ends.append(end)
    return ends[1], ends[0] + 1


def _levels(rules: list[Rule], left: float, right: float, top: float, bottom: float) -> list[float]:
    """The heights of the rules that run across this box."""
    start, stop = (bisect_left(rules, (y, 0, 0)) for y in (top, bottom))
    return [one.at for one in rules[start:stop] if one.start < left + 9 and right - 9 < one.stop]


def _walls(channels: list[Interval], gaps: list[Interval], lines: list[Line]) -> list[float]:
    """A space in the longest cell is a channel too. It parts columns only if nothing else does."""
    middles = [(left + right) / 2 for left, right in channels]
    crossings = {x: sum(line.left < x < line.right for line in lines) for x in middles}
    walls = [x for x in middles if not crossings[x] and any(a < x < b for a, b in gaps)]
    for _, x in sorted(zip((a - b for a, b in channels), middles, strict=True)):
        own = [(a, b) for a, b in gaps if a < x < b and not any(a < wall < b for wall in walls)]
        walls += [x] * (len(own) >= crossings[x] > 0)
    return sorted(walls)


def _unruled(rows: list[Row], rules: list[Rule]) -> Table | None:
    lines = [line for row in rows for line in row]
    left, right = min(line.left for line in lines), max(line.right for line in lines)
    channels, gaps = [(left, right)], []
    for row in rows:
        channels = _narrowed(channels, row)
        gaps += [(first.right, second.left) for first, second in pairwise(row)]
    walls = _walls(channels, gaps, lines)
    levels = _levels(rules, left, right, lines[0].top - 15, lines[-1].bottom + 15)
    filled = [{bisect_right(walls, run.left) for one in row for run in one.runs} for row in rows]
    split = sum(len(columns) > 1 for columns in filled)
    is_formula = sum(any(_FORMULA.search(one.text) for one in row) for row in rows) > 0.8 * split
    if not walls or split < (2 if levels or len(walls) > 1 else 3) - bool(len(levels) > 2):
        return None
    if is_formula and len(levels) < 2:
        return None
    cells: defaultdict[tuple[int, int], list[Run]] = defaultdict(list)
    for number, row in zip(_row_numbers(rows, filled, levels), rows, strict=True):
        for run in (run for line in row for run in line.runs):
            cells[number, bisect_right(walls, run.left)].append(run)
    return _table(cells) if _is_dense(_under_their_heads(cells)) else None


def _is_dense(cells: Cells) -> bool:
    """The labels of a drawing leave most cells empty."""
    rows, columns = (len(set(places)) for places in zip(*cells, strict=True))
    top, first = map(min, zip(*cells, strict=True))
    edges = sum(row == top or column == first for row, column in cells)
    return columns > 1 and (len(cells) > 0.5 * rows * columns or edges >= rows + columns - 2)


def _under_their_heads(cells: Cells) -> Cells:
    """A centred head may stand clear of its column's short cells, and is no column of its own."""
    top = min(row for row, _ in cells)
    heads, bodies = ({c for row, c in cells if (row == top) is own} for own in (True, False))
    for column in sorted(heads - bodies):
        if free := [one for one in (column - 1, column + 1) if one in bodies - heads]:
            cells[top, free[0]] = cells.pop((top, column))
            heads.add(free[0])
    return cells


def _row_numbers(rows: list[Row], filled: list[set[int]], levels: list[float]) -> list[int]:
    """Rules part the rows. Without them, a cell's own lines are closer together than rows are."""
    baselines = [row[0].baseline for row in rows]
    bands = [bisect_right(levels, y - 0.3 * rows[0][0].size) for y in baselines]
    is_banded = len(set(bands)) > 3
    pitches, latest = [], dict[int, float]()
    for y, columns in zip(baselines, filled, strict=True):
        pitches.append(min((y - latest[one] for one in columns if one in latest), default=1e9))
        latest |= dict.fromkeys(columns, y)
    least = min((one for one in pitches if one > 0.9 * rows[0][0].size), default=0)
    close = [columns for columns, one in zip(filled, pitches, strict=True) if one < least + 1]
    steps = zip(pairwise(baselines), pairwise(bands), strict=True)
    has_gaps = any(
        b - a >= least + 1 and (is_banded or band == later) for (a, b), (band, later) in steps
    )
    fewest = max(2, 0.6 * max(map(len, filled))) if has_gaps else 2
    full = sum(0 in columns and len(columns) >= fewest for columns in close)
    is_even = full >= (0.8 if has_gaps else 0.4) * len(close)
    numbers = [0]
    for at in range(1, len(rows)):
        step = baselines[at] - baselines[at - 1]
        is_new = step >= least + 1 or (is_even and step > 0.75 * least and 0 in filled[at])
        numbers.append(numbers[-1] + (is_new or bands[at] != bands[at - 1]))
    return numbers
