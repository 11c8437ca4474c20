"""Rows in the forms of public data sets that name their parts in their own ways."""

import json

import pytest

from rig.chats import turn
from seatrial.core.errors import BadInput
from seatrial.files.audit import Audit
from seatrial.stages.posttrain.conversations import pairs_of, read_instructions, read_preferences

ASKED = {"prompt": "问"}
SIDES = ASKED | {"response_0": "差", "response_1": "好"}


@pytest.fixture
def file(tmp_path):
    def write(*rows):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / "rows.jsonl"

    return write


def said(conversation):
    return [(one["role"], one["content"]) for one in conversation.turns]


@pytest.mark.parametrize(
    "row",
    [
        ASKED | {"pos_resp": "好", "neg_resp": "差"},
        {"用户问题": "问", "好的回答": "好", "差的回答": "差"},
        {"query": "问", "response": "好", "rejected_response": "差"},
        {"messages": [turn("user", "问"), turn("assistant", "好")], "rejected_response": "差"},
        ASKED | {"response_a": "差", "response_b": "好", "chosen": "B", "rejected": "A"},
        ASKED | {"responses": ["差", "好"], "chosen": 1, "rejected": 0},
        ASKED | {"answers": [{"text": "差", "is_best": False}, {"text": "好", "is_best": True}]},
        SIDES | {"safer_response_id": 1},
        {"info": {"post": "问"}, "summaries": [{"text": "好"}, {"text": "差"}], "choice": 0},
        SIDES | {"prompt": {"full_text": "问"}, "score_0": -1, "score_1": 1},
    ],
)
def test_the_better_reply_is_chosen(file, row):
    (pair,) = pairs_of(read_preferences(file(row)))
    assert said(pair.chosen) == [("user", "问"), ("assistant", "好")]
    assert said(pair.rejected) == [("user", "问"), ("assistant", "差")]


def test_replies_that_are_numbers_do_not_name_other_replies(file):
    row = ASKED | {"responses": ["1", "2", "7"], "chosen": "2", "rejected": "1"}
    (pair,) = pairs_of(read_preferences(file(row)))
    assert (pair.chosen.reply, pair.rejected.reply) == ("2", "1")


def test_a_better_reply_that_is_the_less_safe_is_counted(file):
    rows = [SIDES | {"better_response_id": 1, "safer_response_id": n} for n in (0, 1)]
    read_preferences(file(*rows), audit=(audit := Audit()))
    assert audit.counts == {"guessed/less_safe": 1}


def test_a_scale_is_not_taken_for_a_reply_s_number(file):
    with pytest.raises(BadInput, match="overall_preference"):
        read_preferences(file(*(SIDES | {"preference": n} for n in (1, 2, -2))), audit=Audit())


def test_other_tools_make_another_prompt(file):
    rows = [ASKED | {"tools": [{"name": x}], "completion": x, "label": x == "f"} for x in "fg"]
    (pair,) = pairs_of(read_preferences(file(*rows)))
    assert not pair.shares_prompt


def test_a_result_in_a_transcript_is_no_reply(file):
    chat = (
        "USER: 问\n\nASSISTANT: 查 <|endoftext|>\n\nFUNCTION RESPONSE: 9\n\n"
        "ASSISTANT: 九 <|endoftext|>\n\n"
    )
    (one,) = read_instructions(file({"chat": chat}))
    assert said(one) == [("user", "问"), ("assistant", "查"), ("tool", "9"), ("assistant", "九")]


def test_another_template_s_marks_are_not_written_twice(file):
    moss = {"turn_1": {"Human": "<|Human|>: 问<eoh>\n", "MOSS": "<|MOSS|>: 答<eom>\n"}}
    hermes = [
        turn("system", '<tools>\n[{"name": "f"}]\n</tools>'),
        turn("user", "问"),
        turn("assistant", "查"),
        turn("tool", "<tool_response>\n1\n</tool_response>\n<tool_response>2</tool_response>"),
        turn("assistant", "答"),
    ]
    rows = [{"chat": moss}, *({"messages": hermes, "tools": [{"name": x}]} for x in "fg")]
    first, listed, unlisted = read_instructions(file(*rows))
    assert said(first) == [("user", "问"), ("assistant", "答")]
    assert said(listed)[3:5] == [("tool", "1"), ("tool", "2")]
    assert not listed.tools
    assert unlisted.tools


def test_reasoning_is_never_the_whole_reply(file):
    rows = [ASKED | {"reasoning_content": "想", "content": x} for x in ("答", "")]
    found = read_instructions(file(*rows))
    assert [one.reply for one in found] == ["<think>\n想\n</think>\n\n答", ""]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"question": "几行？", "query": "SELECT 1"}, r"no replies.*\(question, query\)"),
        ({"image": "1.jpg", "instruction": "<image>\n这是？", "output": "猫"}, "Only text"),
    ],
)
def test_what_would_teach_nothing_true_is_refused(file, row, reason):
    with pytest.raises(BadInput, match=reason):
        read_instructions(file(row))
