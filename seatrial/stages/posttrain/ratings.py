"""Which of a row's replies is better: by its column, score, rank, label or the winner's name."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from os.path import commonprefix
from string import ascii_letters, digits
from typing import Any, Literal

from seatrial.core.errors import BadInput
from seatrial.core.messages import ngettext, tr
from seatrial.files.names import column_name, columns_of, spelling
from seatrial.files.numbers import parse_number
from seatrial.files.rows import Row, as_typed
from seatrial.stages.posttrain.layouts import RowReader
from seatrial.stages.posttrain.turns import are_turns, named, transcript

_QUALITIES = {
    **dict.fromkeys(("true", "yes", "good", "high", "desirable", "chosen", "positive"), 1.0),
    **dict.fromkeys(("好", "高", "优", "是", "赞", "满意"), 1.0),
    **dict.fromkeys(("medium", "fair", "ok", "中", "一般"), 0.5),
    **dict.fromkeys(("false", "no", "bad", "low", "undesirable", "rejected", "negative"), 0.0),
    **dict.fromkeys(("差", "低", "否", "坏", "踩", "不满意"), 0.0),
}
_SIDE = re.compile(r"(.*?)([a-h]|\d{1,2})")
_NAME = re.compile(r"[a-h]|\d{1,2}")
_WINNERS = ("winner", "chosen", "label")
_TIE = re.compile(r"tie|draw|equal|same|both|neither|none|平|相同|一样|都")


@dataclass(frozen=True)
class Judged:
    replies: Sequence[Any]
    qualities: Sequence[float]
    """Higher is better."""
    rivals: Literal["row", "prompt", "file"] = "row"
    """Where the replies are that these can be held against."""


def winners_in(rows: Sequence[Row]) -> set[int]:
    """A whole file shows whether its winners are counted from 0 or from 1, or are a scale."""
    typed = [next(filter(None, map(row.cells.get, _WINNERS)), "") for row in rows]
    typed += [row.cells.get("rejected", "") for row in rows if _names_replies(row)]
    return {int(one) for one in map(_winner_of, typed) if re.fullmatch(r"-?\d{1,3}", one)}


def judged(reader: RowReader, winners: set[int]) -> Judged:
    row = reader.row
    sides = _sides((*row.cells, *row.nested))
    columns = sides.get("output") or sides.get("messages") or {}
    if {"chosen", "rejected"} <= {*row.cells, *row.nested}:
        if not ((len(columns) > 1 or reader.has("outputs")) and _names_replies(row)):
            return _pair(reader, reader.value("chosen"))
        reader.used.add("rejected")
    elif reader.has("rejected") and reader.has("output"):  # ms-swift's
        return _pair(reader, reader.value("output"))
    elif reader.has("rejected") and reader.is_answered:
        return _pair(reader, None)
    if len(columns) > 1:
        return _side_by_side(reader, columns, sides, winners)
    if "info" in row.nested and not (reader.asking or reader.has("messages")):  # what is summarised
        nested = dict(row.nested)
        nested["prompt"] = nested.pop("info")
        reader.row = replace(row, nested=nested)
    name = "outputs" if reader.has("outputs") else "output"
    is_labelled = any(_is_one(reader, one) for one in ("label", "rank"))
    replies = reader.value(name) if is_labelled and name == "output" else reader.listed(name)
    if isinstance(replies, list) and len(replies) > 1 and not _is_conversation(replies):
        return _listed(reader, replies, winners)
    if not is_labelled and not (isinstance(replies, list) and replies):
        raise _no_preference()
    if not is_labelled:  # a list of one, which has no rival
        return Judged([replies], [0])
    if _is_one(reader, "label"):
        return Judged([replies], [_quality(reader.value("label"))], "file")
    return Judged([replies], [-_rank(reader.value("rank"))], "prompt")


def _names_replies(row: Row) -> bool:
    """Whether `chosen` and `rejected` hold the letters or numbers of other columns' replies."""
    typed = [row.cells.get(name, "").strip() for name in ("chosen", "rejected")]
    if not all(_NAME.fullmatch(_winner_of(x)) for x in typed):
        return False
    others = {x.strip() for name, x in row.cells.items() if name not in ("chosen", "rejected")}
    listed = row.structured("outputs") or ()
    return not all(x in others or x in listed for x in typed)


def _pair(reader: RowReader, chosen: Any) -> Judged:
    """With None for `chosen`, it is the last reply of the row's conversation."""
    sides = [chosen, reader.value("rejected")]
    if reader.has("chosen_score") and reader.has("rejected_score"):
        better, worse = (_quality(reader.value(f"{x}_score")) for x in ("chosen", "rejected"))
        if better <= worse:
            what = tr("pairs taken as their columns say, though `chosen` has no higher score")
            reader.note("guessed", "against_scores", what, f"{better:g} ≤ {worse:g}")
    has_prompt = reader.asking or reader.has("messages") or reader.has("history")
    if not has_prompt and all(isinstance(x, str) and not transcript(x) for x in sides):
        prompt = commonprefix(sides).rstrip(ascii_letters + digits).rstrip()  # no half of a word
        if prompt.strip():
            what = tr("pairs with no prompt, whose common beginning is taken for one")
            reader.note("guessed", "prompts", what, repr(prompt[-80:]))
            asked = {"role": "user", "content": prompt}
            sides = [[asked, {"role": "assistant", "content": x[len(prompt) :]}] for x in sides]
    if all(map(_are_texts, sides)) and sides[0][:1] == sides[1][:1]:  # [question, reply]
        sides = [reader.turns(side, "user") for side in sides]
    good, bad = (side if _are_texts(side) else [side] for side in sides)
    return Judged([*good, *bad], [1] * len(good) + [0] * len(bad))


@lru_cache(maxsize=64)
def _sides(names: tuple[str, ...]) -> dict[str, dict[str, str]]:
    """Columns such as `response_a` and `score_2`, by what they hold and by their side."""
    found: dict[str, dict[str, str]] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        if side := _SIDE.fullmatch(spelling(name)):
            ours = "output" if side[1] == "humanref" else columns_of("conversations").ours(side[1])
            found.setdefault(ours or "", {})[side[2]] = name
    return found


def _side_by_side(
    reader: RowReader, columns: dict[str, str], sides: dict[str, dict[str, str]], winners: set[int]
) -> Judged:
    replies = [reader.value(name) for name in columns.values()]
    if "human_ref_a" in columns.values():  # SHP: `history` is the post, and 1 says that A won
        cells = dict(reader.row.cells)
        cells["prompt"] = cells.pop("history", "")
        reader.row = replace(reader.row, cells=cells)
        label = _quality(reader.value("label"))
        return Judged(replies, [label, 1 - label])
    questions, answers = (
        reader.row.structured("prompt"),
        [*map(reader.row.structured, columns.values())],
    )
    if _are_texts(questions) and all(_are_texts(x) and len(x) == len(questions) for x in answers):
        reader.used.add("prompt")  # Chatbot Arena lists each round's question and reply
        replies = [[[*both] for both in zip(questions, own, strict=True)] for own in answers]
    if reader.has("overall_preference") and len(replies) == 2:
        lean = _quality(reader.value("overall_preference"))
        return Judged(replies, [-lean, lean])
    if any(map(reader.has, _WINNERS)):
        return Judged(replies, _by_winner(reader, [*columns], winners))
    for kind, sign in (("winner", 1), ("label", 1), ("rank", -1)):
        if columns.keys() <= (own := sides.get(kind, {})).keys():
            reader.used.add("winner_tie")
            filled = [side for side, name in columns.items() if reader.has(name)]
            qualities = [sign * _quality(reader.value(own[side])) for side in filled]
            return Judged(
                [x for side, x in zip(columns, replies, strict=True) if side in filled], qualities
            )
    raise _no_preference()


def _listed(reader: RowReader, replies: list[Any], winners: set[int]) -> Judged:
    records = [named(one) for one in replies if isinstance(one, dict)]
    if len(records) == len(replies):
        replies = [{k: x for k, x in one.items() if k not in ("label", "rank")} for one in records]
    for kind in ("label", "rank"):
        given = reader.listed(kind) if reader.has(kind) and not _is_one(reader, kind) else None
        if given is None and any(kind in one for one in records):
            given = [one.get(kind) for one in records]
        if given is not None:
            return _scored(reader, replies, given, kind)
    if reader.has("winner") or _is_one(reader, "label") or _is_one(reader, "chosen"):
        return Judged(replies, _by_winner(reader, [""] * len(replies), winners))
    others = {name: [one.get(name) for one in records] for name in (records or [{}])[0]}
    others |= {
        name: reader.row.structured(name) for name in (*reader.row.cells, *reader.row.nested)
    }
    if unknown := [x for x, own in others.items() if _are_numbers(own) and x not in reader.used]:
        what = tr("lists taken as best first, beside a field that may say otherwise")
        reader.note("guessed", "order", what, unknown[0])
    return Judged(replies, range(0, -len(replies), -1))


def _scored(reader: RowReader, replies: Sequence[Any], given: Any, kind: str) -> Judged:
    if not isinstance(given, list) or len(given) != len(replies):
        count = len(given) if isinstance(given, list) else 1
        raise ValueError(
            ngettext(
                "has {} replies and {} score",
                "has {} replies and {} scores",
                count,
                len(replies),
                count,
            )
        )
    kept = []
    for reply, one in zip(replies, given, strict=True):
        if one is None or as_typed(one).lower() in ("", "n/a", "nan"):
            reader.note(
                "left_out", "unrated", tr("replies that have no score or rank"), str(reply)[:80]
            )
        else:
            kept.append((reply, -_rank(one) if kind == "rank" else _quality(one)))
    typed = spelling(reader.row.typed.get("rank", ""))
    best = max((quality for _, quality in kept), default=0)
    places = [best - quality for _, quality in kept]
    if (
        kind == "rank"
        and typed in ("ranking", "排序")
        and places != sorted(range(len(places)), key=places.__getitem__)
    ):
        what = tr("rankings taken as each reply's rank, and not as the replies' numbers in order")
        reader.note("guessed", "rankings", what, str(given))
    return Judged([reply for reply, _ in kept], [quality for _, quality in kept])


def _by_winner(reader: RowReader, sides: Sequence[str], winners: set[int]) -> list[float]:
    """`sides` are the replies' letters or numbers, where their columns have such."""
    typed = as_typed(reader.value(next(filter(reader.has, _WINNERS))))
    winner, count = _winner_of(typed), len(sides)
    if {-2, 2} <= winners:
        raise ValueError(
            tr(
                "has a scale for its winner. If below 0 the first reply is better, name the "
                "column `overall_preference`"
            )
        )
    if _winner_of(safer := reader.row.cells.get("safer_response_id", typed)) != winner:
        what = tr("pairs taken by the better reply, though the other is marked as safer")
        reader.note("guessed", "less_safe", what, f"safer_response_id={safer}")
    place = None
    if winner.isdecimal():
        # In a file with both 0 and the last number, 0 names no reply.
        first = 1 if count in winners else 0 if 0 in winners else int(sides[0] != "0")
        place = int(winner) - first
        if sides[0] != str(first) or place < 0 or -1 in winners:
            what = tr("winners given as a number, which is taken to count from {}", first)
            reader.note("guessed", "winners", what, typed)
    elif len(winner) == 1 and "a" <= winner <= "h":
        place = ord(winner) - ord("a")
    elif _TIE.match(winner) or winner in ("0.5", "1.5"):
        place = -1
    if place is None or place >= count:
        raise ValueError(tr("has the winner {!r}. Give a reply's letter or number, or tie", typed))
    return [float(one == place) for one in range(count)]


def _winner_of(typed: str) -> str:
    """`a` for `model_a`, and `1` for `Response 1` or `1.0`."""
    word = column_name(typed[:40]).removesuffix(".0")
    own = re.fullmatch(
        r"(?:model|response|answer|output|assistant|模型|回答|回复)[ _-]?([a-h]|\d+)", word
    )
    return own[1] if own else word


def _is_one(reader: RowReader, name: str) -> bool:
    return reader.has(name) and reader.row.structured(name) is None


def _is_conversation(replies: Sequence[Any]) -> bool:
    return are_turns(replies) and len({str(named(one)["role"]) for one in replies}) > 1


def _are_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(one, str) for one in value)


def _are_numbers(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(one, int | float) for one in value)


def _no_preference() -> ValueError:
    return ValueError(
        tr(
            "states no preference. Give `chosen` and `rejected`, a list in `output` with the "
            "best first, or a reply with its `label`"
        )
    )


def _rank(given: object) -> float:
    if column_name(as_typed(given)) in _QUALITIES:
        raise ValueError(
            tr("has the rank {!r}. Give a number, with the lowest for the best", given)
        )
    return _quality(given)


def _quality(given: object) -> float:
    label = column_name(typed := as_typed(given))
    with suppress(ValueError, BadInput):
        number = parse_number(label, "label", None) if "," in label else label
        if math.isfinite(value := float(_QUALITIES.get(label, number))):
            return value
    raise ValueError(tr("has the label {!r}. Give a number, or good, medium or bad", typed))
