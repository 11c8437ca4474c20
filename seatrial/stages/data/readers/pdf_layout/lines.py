"""Runs of text become lines, with their fractions, powers and indices."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from seatrial.stages.data.readers.pdf_layout.pages import Rule, Run

# Ligatures, Kangxi radicals and italic letters, which fonts give for the plain characters.
_VARIANTS = re.compile(
    "[\ufb00-\ufb06\u2e80-\u2fdf\u210e\U0001d434-\U0001d467\U0001d6e2-\U0001d71b]"
)
_UNSPACED = re.compile("[\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]")
_BIG_OPERATORS = ("∑", "∏", "∫", "⋃", "⋂", "lim", "max", "min")
_BRACKETS = frozenset("()[]{}|√")
_WIDEST_SPACE = 0.8
_BUCKET_POINTS = 8


@dataclass(slots=True)
class Line:
    """Runs side by side. Until `across` has joined them, no wide gap lies within one."""

    runs: list[Run]
    left: float
    right: float
    baseline: float
    size: float

    @property
    def top(self) -> float:
        return self.baseline - 0.8 * self.size

    @property
    def middle(self) -> float:
        return self.baseline - 0.3 * self.size

    @property
    def bottom(self) -> float:
        return self.baseline + 0.2 * self.size

    @property
    def is_code(self) -> bool:
        return self.runs[0].is_code and all(
            run.is_code or not run.text.isascii() for run in self.runs
        )

    @property
    def text(self) -> str:
        text, edge = "", self.left
        for is_script, group in groupby(self.runs, lambda run: bool(self._script(run))):
            runs = list(group)
            if not is_script:
                text += _spelt(runs, edge, text[-1:])
            for tag in ("sub", "sup") if is_script else ():
                if own := [run for run in runs if self._script(run) == tag]:
                    text += f"<{tag}>{_spelt(own, own[0].left, '').strip()}</{tag}>"
            edge = max(edge, *(run.right for run in runs))
        # PDFium gives a character beyond U+FFFF as two halves.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return _VARIANTS.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text).strip()

    def _script(self, run: Run) -> str:
        rise = (self.baseline - run.baseline) / self.size
        if run.size > 0.9 * self.size or -0.08 < rise < 0.15:
            return ""
        return "sup" if rise > 0 else "sub"


def _spelt(runs: list[Run], edge: float, before: str) -> str:
    text = before
    for run in runs:
        # Justified Chinese has gaps that are no spaces.
        least = 0.6 if is_unspaced(text[-1:]) and is_unspaced(run.text[0]) else 0.18
        is_apart = run.left - edge > least * run.size and not run.text.startswith(" ")
        text, edge = text + " " * is_apart + run.text, max(edge, run.right)
    return text[len(before) :]


def is_unspaced(chars: str) -> bool:
    """Whether one of them is of a script that puts no space between words."""
    return bool(_UNSPACED.search(chars))


def lines_of(runs: Iterable[Run]) -> list[Line]:
    """Sweeps from the left, and gives each run to the line that it carries on."""
    lines: list[Line] = []
    near: defaultdict[int, list[Line]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.left):
        bucket = int(run.baseline // _BUCKET_POINTS)
        for one in (buckets := range(bucket - 2, bucket + 3)):
            near[one] = [line for line in near[one] if run.left - line.right < 2 * line.size]
        fitting = [line for one in buckets for line in near[one] if _carries_on(line, run)]
        if not fitting:
            lines.append(line := Line([], run.left, run.right, run.baseline, run.size))
            near[bucket].append(line)
        else:
            line = min(fitting, key=lambda line: abs(line.baseline - run.baseline))
        is_sign = run.text.strip() in _BRACKETS or run.text.strip() in _BIG_OPERATORS
        if not is_sign and (run.size > 1.1 * line.size or _is_bracket(line)):
            line.baseline, line.size = run.baseline, run.size
        line.runs.append(run)
        line.right = max(line.right, run.right)
    return _with_limits(lines)


def _is_bracket(line: Line) -> bool:
    return len(line.runs) == 1 and line.runs[0].text in _BRACKETS


def _carries_on(line: Line, run: Run) -> bool:
    small, large = sorted((line.size, run.size))
    gap, step = (run.left - line.right) / large, abs(line.baseline - run.baseline) / large
    if step < 0.3:
        return gap < _WIDEST_SPACE
    # A tall bracket stands off the baseline, and lifts its power.
    if run.text in _BRACKETS or _is_bracket(line):
        return step < 0.75 and -0.3 < gap < _WIDEST_SPACE
    if line.runs[-1].text in _BRACKETS and run.size < 0.9 * line.size and -0.3 < gap < 0.2:
        return abs(line.runs[-1].baseline - run.baseline) < large
    is_short = run.size == small or line.right - line.left < 4 * small
    return small < 0.9 * large and step < 0.68 and gap < 0.45 and is_short


def _with_limits(lines: list[Line]) -> list[Line]:
    """What stands over and under a sum's sign becomes its power and index."""
    signs = [
        (line, run) for line in lines for run in line.runs if run.text.strip() in _BIG_OPERATORS
    ]
    for line, sign in signs:
        for other in lines:
            is_centred = abs(other.left + other.right - sign.left - sign.right) < sign.size
            is_near = abs(other.baseline - line.baseline) < 1.7 * line.size
            if is_centred and is_near and other.size < 0.9 * line.size and sign in line.runs:
                after = line.runs.index(sign) + 1
                line.runs[after:after], other.runs = other.runs, []
    return [line for line in lines if line.runs]


def rows_of(lines: Iterable[Line]) -> list[list[Line]]:
    """Lines that share a baseline, from the top and from the left."""
    rows: list[list[Line]] = []
    for line in sorted(lines, key=lambda line: line.baseline):
        if not rows or line.baseline - rows[-1][0].baseline > 0.3 * line.size:
            rows.append([])
        rows[-1].append(line)
    return [sorted(row, key=lambda line: line.left) for row in rows]


def across(row: list[Line]) -> Line:
    widest = max(row, key=lambda line: line.right - line.left)
    runs = [run for line in row for run in line.runs]
    return Line(runs, row[0].left, max(line.right for line in row), widest.baseline, widest.size)


def joined(first: str, second: str) -> str:
    """Two lines of one paragraph."""
    is_close = not first or is_unspaced(first[-1:] + second[:1]) or re.search(r"\w-$", first[-2:])
    return first + " " * (not is_close) + second


def text_of(runs: Iterable[Run]) -> str:
    text = ""
    for row in rows_of(lines_of(runs)):
        text = joined(text, across(row).text)
    return text


def with_fractions(
    runs: list[Run], rules: list[Rule], upright: list[Rule]
) -> tuple[list[Run], list[Rule]]:
    """A rule is a fraction's if it is as wide as the text that is centred over and under it."""
    runs, others = sorted(runs, key=lambda run: run.middle), []
    middles = [run.middle for run in runs]
    for rule in sorted(rules, key=lambda rule: rule.stop - rule.start):
        start, stop = bisect_left(middles, rule.at - 30), bisect_right(middles, rule.at + 30)
        near = [
            run
            for run in runs[start:stop]
            if rule.start - 1.5 <= run.left and run.right <= rule.stop + 1.5
        ]
        size = max((run.size for run in near), default=0)
        over = [run for run in near if 0 < rule.at - run.middle < 1.25 * size]
        under = [run for run in near if 0 <= run.middle - rule.at < 1.25 * size]
        if not (over and under and _fills(over, under, rule, size)) or _is_border(rule, upright):
            others.append(rule)
            continue
        text = rf"$\frac{{{_as_tex(over)}}}{{{_as_tex(under)}}}$"
        whole = Run(text, rule.start, rule.stop, rule.at + 0.28 * size, size, cell=over[0].cell)
        used = {id(run) for run in (*over, *under)}
        left = [whole, *(run for run in runs[start:stop] if id(run) not in used)]
        runs[start:stop] = left = sorted(left, key=lambda run: run.middle)
        middles[start:stop] = [run.middle for run in left]
    return runs, sorted(others)


def _is_border(rule: Rule, upright: list[Rule]) -> bool:
    return any(
        post.start - 2 < rule.at < post.stop + 2 and abs(post.at - rule.start) < 2.5
        for post in upright
    )


def _fills(over: list[Run], under: list[Run], rule: Rule, size: float) -> bool:
    margins = [
        (min(run.left for run in runs) - rule.start, rule.stop - max(run.right for run in runs))
        for runs in (over, under)
    ]
    return (
        all(abs(left - right) < 0.4 * size for left, right in margins)
        and min(left + right for left, right in margins) < 0.5 * size
        and over[0].cell == under[0].cell
        and len(lines_of(over)) == len(lines_of(under)) == 1
        # An underlined word sits on its rule.
        and (
            rule.at - max(over, key=lambda run: run.size).baseline > 0.16 * size
            or not re.search(r"[^\W\d]{3}", text_of(over))
        )
    )


def _as_tex(runs: list[Run]) -> str:
    text = text_of(runs).replace("$", "").replace("<sup>", "^{").replace("<sub>", "_{")
    return re.sub("</su[bp]>", "}", text)
