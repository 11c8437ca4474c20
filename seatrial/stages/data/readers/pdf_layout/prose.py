"""Lines and tables in reading order become Markdown, joined across columns and pages."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from seatrial.stages.data.documents import Note
from seatrial.stages.data.readers.markdown import markdown_table
from seatrial.stages.data.readers.pdf_layout.lines import Line, is_unspaced, joined
from seatrial.stages.data.readers.pdf_layout.tables import MARKER, Table

_SENTENCE_END = re.compile(r"[。！？：；.!?:][”’\")）」』]?$")
_OPENING = re.compile(r"第[一二三四五六七八九十百千零\d]+[条章节编]\s|[•◦▪●]")
_WORD = re.compile(r"[^\W\d_]{1,40}(?:-[^\W\d_]{1,40})?")
# Not within a link or a compound, whose hyphens are their own.
_BROKEN = re.compile(r"(?<![\w/.-])([^\W\d_]{1,40})-$")
_HEADINGS = ((1.7, "# "), (1.35, "## "), (1.15, "### "))
_NARROWEST_EMS, _HEADING_CHARS = 8, 120


@dataclass
class Flow:
    """What one column of one page holds."""

    items: list[Line | Table]
    left: float
    right: float
    is_wide: bool
    """Whether its longest line can be taken for the margin. A poem's cannot."""


def markdown_of(flows: list[Flow], body_size: float, notes: list[Note]) -> str:
    pairs = (pair for flow in flows for pair in pairwise(flow.items))
    pitches = Counter(
        round((b.baseline - a.baseline) / a.size, 1)
        for a, b in pairs
        if isinstance(a, Line) and isinstance(b, Line) and a.right - a.left > 12 * a.size
    )
    usual = [
        pitch for pitch, n in pitches.items() if pitch > 0.9 and 4 * n >= max(pitches.values())
    ]
    blocks = list(_blocks(flows, leading := min(usual, default=1.5), notes))
    lines = (line for block in blocks if isinstance(block, list) for line, _ in block)
    words = {word for line in lines for word in _WORD.findall(line.text.lower())[1:-1]}
    parts = []
    for block, after in pairwise([*blocks, []]):
        is_close = not after or _are_close(block, after, leading)
        parts += [_written(block, body_size, words, notes), "\n" if is_close else "\n\n"]
    return "".join(parts)


Block = Table | list[tuple[Line, Flow]]


def _blocks(flows: list[Flow], leading: float, notes: list[Note]) -> Iterator[Block]:
    block: Block = []
    for flow in flows:
        for item in flow.items:
            if isinstance(item, Table):
                if isinstance(block, Table) and _goes_on(block, item, item is flow.items[0]):
                    if item.rows[0] == block.rows[0]:
                        notes.append(Note("running_heads", " ".join(item.rows[0])))
                    block.extend(item)
                    continue
            elif isinstance(block, list) and block and _is_wrapped(block, item, flow, leading):
                block.append((item, flow))
                continue
            if block:
                yield block
            block = item if isinstance(item, Table) else [(item, flow)]
    if block:
        yield block


def _are_close(block: Block, after: Block, leading: float) -> bool:
    """Whether no blank space parts them, as with the lines of a poem or a list."""
    if isinstance(block, Table) or isinstance(after, Table):
        return False
    (last, flow), (line, other) = block[-1], after[0]
    is_alike = flow is other and abs(last.size - line.size) < 0.5 and last.is_code == line.is_code
    return is_alike and line.baseline - last.baseline < 1.2 * leading * line.size


def _goes_on(table: Table, more: Table, is_first: bool) -> bool:
    if table.tag and table.tag == more.tag:
        return True
    is_alike = len(table.rows[0]) == len(more.rows[0]) and not (table.tag and more.tag)
    widths = sorted(one.right - one.left for one in (table, more))
    return is_first and is_alike and (widths[0] > 0.6 * widths[1] or table.rows[0] == more.rows[0])


def _is_wrapped(block: list[tuple[Line, Flow]], line: Line, flow: Flow, leading: float) -> bool:
    last, own = block[-1]
    size, text, before = last.size, line.text, last.text
    pitch = (line.baseline - last.baseline) / size if own is flow else leading
    if line.is_code and block[0][0].is_code:
        return pitch < 4
    if abs(line.size - size) > 0.12 * size or pitch > 1.25 * leading + 0.1 or _OPENING.match(text):
        return False
    first = text.split(" ", 1)[0]
    latin = next((n for n, char in enumerate(first) if is_unspaced(char)), len(first))
    is_full = own.right - last.right < (2.2 + 0.62 * latin) * size
    if not is_full or last.right - last.left < _NARROWEST_EMS * size:
        return False
    indent = (line.left - flow.left) - (last.left - own.left)
    if not _SENTENCE_END.search(before):
        is_listed = MARKER.fullmatch(first) and MARKER.match(block[0][0].text)
        return not is_listed and (own.is_wide or not before.endswith("，"))
    is_new = MARKER.match(text) or indent > 0.7 * size or own is not flow
    return own.is_wide and not is_new and own.right - last.right < (1 + 0.5 * latin) * size


def _written(block: Block, body_size: float, words: set[str], notes: list[Note]) -> str:
    if isinstance(block, Table):
        return markdown_table(block.rows)
    if all(line.is_code for line, _ in block):
        left = min(line.left - flow.left for line, flow in block)
        steps = [0, *(b.baseline - a.baseline for (a, _), (b, _) in pairwise(block))]
        least = min((step for step in steps if step > 0), default=1)
        code = (
            "\n" * (step > 1.6 * least)
            + " " * round((line.left - flow.left - left) / (0.6 * line.size))
            + line.text
            for (line, flow), step in zip(block, steps, strict=True)
        )
        return "\n".join(["```", *code, "```"])
    parts = [block[0][0].text]
    for line, _ in block[1:]:
        text = line.text
        head, tail = _BROKEN.search(parts[-1]), _WORD.match(text)
        if head and tail and _is_one_word(head[1], tail[0], words):
            notes.append(Note("hyphens", f"{head[0]} {tail[0]}"))
            parts[-1] = parts[-1][:-1]
        else:
            text = joined(end := parts[-1][-2:], text)[len(end) :]
        parts.append(text)
    size = min(line.size for line, _ in block) / body_size
    mark = next((mark for least, mark in _HEADINGS if size > least), "")
    text = "".join(parts)
    return mark * (len(text) < _HEADING_CHARS and not text.endswith((".", "。"))) + text


def _is_one_word(head: str, tail: str, words: set[str]) -> bool:
    """The document's other words tell `well-known` from `net-work`."""
    if not (tail[0].islower() and head[-1].islower()):
        return False
    head = head.lower()
    return head + tail in words or not (f"{head}-{tail}" in words or {head, tail} <= words)
