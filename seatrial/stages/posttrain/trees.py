"""Open Assistant's trees of messages, flat or nested, as rows in the usual layouts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from seatrial.core.messages import tr
from seatrial.files.audit import Audit
from seatrial.files.rows import Row, as_typed

_DEEPEST = 200


@dataclass
class _Node:
    where: str
    fields: dict[str, Any]
    children: list["_Node"] = field(default_factory=list)
    is_given: bool = False

    @property
    def is_reply(self) -> bool:
        return self.fields.get("role") == "assistant"

    @property
    def turn(self) -> dict[str, Any]:
        return {"role": self.fields.get("role"), "content": self.fields.get("text")}


def is_tree(rows: Sequence[Row]) -> bool:
    return all({"message_id", "role", "text"} <= row.cells.keys() or _root(row) for row in rows[:1])


def rows_of_trees(rows: Sequence[Row], as_ranks: bool, audit: Audit) -> list[Row]:
    """A row for each question's ranked replies, or else for each thread.

    Threads share their beginnings, and a reply has its loss in the first one alone.
    """
    nodes, roots = _linked(rows)
    found: list[Row] = []
    stack = [[root] for root in reversed(_kept(roots))]
    while stack:
        if len(path := stack.pop()) < _DEEPEST:
            stack += [[*path, child] for child in reversed(_kept(path[-1].children))]
        found += _ranked(path) if as_ranks else _thread(path)
    for node in (one for one in nodes if one.is_reply and not one.is_given):
        what = tr("replies in a tree that are deleted, cut off from its root or without a rival")
        audit.note("left_out", "tree_replies", what, node.where)
    return found


def _root(row: Row) -> dict[str, Any] | None:
    own = row.nested.get("prompt")
    return own if isinstance(own, dict) and {"role", "text", "replies"} <= own.keys() else None


def _linked(rows: Sequence[Row]) -> tuple[list[_Node], list[_Node]]:
    nodes = [_Node(row.where, _root(row) or dict(row.cells)) for row in rows]
    below = defaultdict(list)
    for node in nodes:
        below[node.fields.get("parent_id") or ""].append(node)
    roots = below.pop("", [])
    for node in nodes:  # it grows by the nested ones
        nested = [
            _Node(node.where, x) for x in node.fields.get("replies") or () if isinstance(x, dict)
        ]
        node.children = below.pop(str(node.fields.get("message_id")), []) + nested
        nodes += nested
    return nodes, roots


def _kept(nodes: Sequence[_Node]) -> list[_Node]:
    return [x for x in nodes if as_typed(x.fields.get("deleted")).lower() != "true"]


def _ranked(path: Sequence[_Node]) -> Iterator[Row]:
    replies = [
        x for x in _kept(path[-1].children) if x.is_reply and x.fields.get("rank") not in (None, "")
    ]
    if len(replies) > 1:
        for reply in replies:
            reply.is_given = True
        outputs = [{"content": x.fields.get("text"), "rank": x.fields["rank"]} for x in replies]
        yield Row(path[-1].where, {}, {"messages": [x.turn for x in path], "outputs": outputs})


def _thread(path: Sequence[_Node]) -> Iterator[Row]:
    goes_on = any(_kept(question.children) for question in _kept(path[-1].children))
    if path[-1].is_reply and not goes_on:
        turns = [one.turn | {"weight": int(not one.is_given)} for one in path]
        for one in path:
            one.is_given = True
        yield Row(path[-1].where, {}, {"messages": turns})
