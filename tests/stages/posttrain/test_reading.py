import csv
import json
import random

import pytest

from rig.chats import CALL, TOOL, TOOL_TURNS, turn
from rig.data import real
from seatrial.core.errors import BadInput
from seatrial.files.audit import Audit
from seatrial.stages.posttrain.conversations import (
    Conversation,
    pairs_of,
    read_instructions,
    read_preferences,
)

TURNS = [
    turn("system", "简答"),
    turn("user", "一"),
    turn("assistant", "二"),
    turn("user", "三\n四"),
]
SHAREGPT = [
    {"from": x, "value": y} for x, y in (("human", "一"), ("gpt", "二"), ("human", "三\n四"))
]
HH = "\n\nHuman: 一\n\nAssistant: 二\n\nHuman: 三\n四\n\nAssistant:"
ALPACA = {"instruction": "三", "input": "四", "system": "简答", "history": [["一", "二"]]}


@pytest.fixture
def file(tmp_path):
    def write(*rows):
        lines = (json.dumps(row, ensure_ascii=False) for row in rows)
        (tmp_path / "rows.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
        return tmp_path / "rows.jsonl"

    return write


@pytest.mark.parametrize(
    "row",
    [
        ALPACA | {"output": 1.5},
        {
            "instruction": "三",
            "question": "四",
            "system_prompt": "简答",
            "history": '[["一", "二"]]',
        }
        | {"answer": "short", "response": "1.5"},
        {"system": "简答", "conversations": [*SHAREGPT, {"from": "gpt", "value": "1.5"}]},
        {"Messages": [*TURNS, turn(" Ａssistant", "1.5"), turn("user", "never answered")]},
        {"指令": "三", "输入": "四", "系统提示词": "简答", "历史": [["一", "二"]], "输出": "1.5"},
        {"system": "简答", "data": ["一", "二", "三\n四", "1.5"]},
        {"system": "简答", "text": f"{HH} 1.5"},
        {"system": "简答", "messages": TURNS[1:3], "query": "三\n四", "response": "1.5"},
        {"prompt": "一", "answer": "1", "messages": [*TURNS, turn("assistant", "1.5")]},
        {
            "text": "".join(
                f"<|im_start|>{x['role']}\n{x['content']}<|im_end|>\n"
                for x in [*TURNS, turn("assistant", 1.5)]
            )
        },
        {
            "conversation": [
                {"system": "简答", "input": "一", "output": "二"},
                {"human": "三\n四", "assistant": 1.5},
            ]
        },
        {
            "messages": [
                turn("developer", "简答"),
                *TURNS[1:3],
                turn("user", [{"type": "text", "text": x} for x in "三四"]),
                turn("assistant", [{"type": "output_text", "text": "1.5"}]),
            ]
        },
        {"prompt": TURNS, "completion": [turn("assistant", "1.5")]},
    ],
)
def test_every_layout_gives_the_same_conversation(file, row):
    (found,) = read_instructions(file(row))
    assert (list(found.prompt), found.reply) == (TURNS, "1.5")


def test_a_spreadsheet_of_questions_is_read(tmp_path):
    (table := tmp_path / "a.csv").write_bytes("问题;回答\r\n几点？;007\r\n".encode("gbk"))
    assert [(one.prompt[0]["content"], one.reply) for one in read_instructions(table)] == [
        ("几点？", "007")
    ]


@pytest.mark.parametrize(
    "rows",
    [
        [ALPACA | {"chosen": "好", "rejected": "坏"}],
        [ALPACA | {"output": ["好", "坏"]}],
        [ALPACA | {"responses": ["坏", "好"], "ranks": [2, 1]}],
        [ALPACA | {"候选回答": ["坏", "好"], "奖励": [-2.5, -1]}],
        [ALPACA | {"responses": ["坏", "好"], "best": "b"}],
        [
            ALPACA
            | {"completions": [{"response": x, "overall_score": n} for n, x in enumerate("坏好")]}
        ],
        [ALPACA | {"response_a": "坏", "response_b": "好", "winner": "model_b"}],
        [ALPACA | {"回答A": "坏", "回答B": "好", "偏好": "回答B"}],
        [ALPACA | {"response_0": "坏", "response_1": "好", "better_response_id": 1}],
        [ALPACA | {"output_1": "好", "output_2": "坏", "preference": 1}],
        [ALPACA | {"response1": "好", "response2": "坏", "overall_preference": -2}],
        [ALPACA | {"answer_a": "坏", "answer_b": "好", "score_a": 3, "score_b": 10}],
        [ALPACA | {"response": x, "helpfulness": n, "verbosity": -n} for n, x in enumerate("坏好")],
        [ALPACA | {"response": "坏", "rank": 2}, ALPACA | {"response": "好", "rank": 1}],
        [
            {"prompt": TURNS, "completion": [turn("assistant", x)], "label": x == "好"}
            for x in "坏好"
        ],
        [{"system": "简答", "chosen": f"{HH} 好", "rejected": f"{HH} 坏"}],
        [{"system": "简答", "prompt": HH, "chosen": " 好", "rejected": " 坏"}],
        [
            {
                "system": "简答",
                "prompt": HH,
                "turns": 2,
                "answers": [{"answer": "坏", "rank": 2}, {"answer": "好", "rank": 1}],
            }
        ],
        [
            {
                "input": {"messages": TURNS},
                "preferred_output": [turn("assistant", "好")],
                "non_preferred_output": [turn("assistant", "坏")],
            }
        ],
        [
            {
                "system": "简答",
                "conversations": SHAREGPT,
                "chosen": {"from": "gpt", "value": "好"},
                "rejected": {"from": "gpt", "value": "坏"},
            }
        ],
        [
            {
                "system": "简答",
                "prompt": '["一", "三\\n四"]',
                "response_a": '["二", "坏"]',
                "response_b": '["二", "好"]',
                "winner_model_a": 0,
                "winner_model_b": 1,
            }
        ],
        [ALPACA | {"responses": [{"content": "坏", "score": 1}, {"content": "好", "score": 5}]}],
        [ALPACA | {"responses": ["坏", "好"], "scores": "[1, 5]"}],
        [ALPACA | {"responses": ["坏", "好"], "scores": [1, 5]}],
        [ALPACA | {"output": "坏", "label": "4,25"}, ALPACA | {"output": "好", "label": "４．５"}],
        [ALPACA | {"output": "坏", "label": "low"}, ALPACA | {"output": "好", "label": True}],
        [
            {
                "chosen": [*TURNS, turn("assistant", "好")],
                "rejected": [*TURNS, turn("assistant", "坏")],
            }
        ],
    ],
)
def test_pairs_lists_and_labels_give_the_same_pair(file, rows):
    (pair,) = pairs_of(read_preferences(file(*rows)))
    assert (list(pair.chosen.prompt), pair.chosen.reply, pair.rejected.reply) == (TURNS, "好", "坏")
    assert pair.shares_prompt


def test_labels_without_a_rival_meet_another_prompts(file):
    rows = [{"prompt": str(n), "output": str(n), "label": n % 2} for n in range(6)]
    pairs = pairs_of(read_preferences(file(*rows)))
    assert [
        (int(p.chosen.reply) % 2, int(p.rejected.reply) % 2, p.shares_prompt) for p in pairs
    ] == [(1, 0, False)] * 3


@pytest.mark.parametrize(
    ("read", "row", "message"),
    [
        (read_instructions, {"text": "x"}, "line 1 has no question with its reply"),
        (read_instructions, ALPACA | {"output": ["a", "b"]}, "as posttrain.preferences"),
        (read_instructions, {"messages": [turn("judge", "x")]}, "a turn of 'judge'"),
        (read_instructions, {"messages": [turn("user", [{"type": "image"}])]}, "type 'image'"),
        (
            read_preferences,
            ALPACA | {"response_a": "a", "response_b": "b", "winner": "c"},
            "winner 'c'",
        ),
        (read_preferences, ALPACA | {"responses": ["a", "b"], "ranks": [1]}, "and 1 score"),
        (read_instructions, {"messages": [turn("user", [])]}, "is no text"),
        (read_instructions, ALPACA | {"history": ["a"], "output": "b"}, "has a history"),
        (read_preferences, ALPACA | {"output": "a"}, "states no preference"),
        (read_preferences, ALPACA | {"output": "a", "label": "meh"}, "the label 'meh'"),
        (read_preferences, ALPACA | {"output": "a", "label": "1,234"}, "the label '1,234'"),
        (read_preferences, ALPACA | {"output": ["a", "a"]}, "prefers no reply"),
    ],
)
def test_a_bad_row_is_named(file, read, row, message):
    with pytest.raises(BadInput, match=message):
        read(file(row))


def test_the_open_assistant_files_are_read_whole():
    assert (
        len(read_instructions(real("posttrain/oaast_sft_zh.json"), audit=(audit := Audit()))) == 689
    )
    assert len(read_preferences(real("posttrain/oaast_rm_zh.json"), audit=audit)) == 775
    assert audit.counts == {}


def test_all_that_follows_from_one_question_is_split_alike():
    long, short = Conversation("", tuple(TURNS), "a"), Conversation("", (turn("user", " 一"),), "b")
    assert long.lot(0) == short.lot(0) != short.lot(1)


def test_a_limit_takes_rows_from_all_over_the_file(file):
    rows = file(*({"prompt": "问", "output": n, "chosen": n, "rejected": "无"} for n in range(9)))
    assert [one.reply for one in read_instructions(rows, 3)] == ["0", "3", "6"]
    assert [one.chosen.reply for one in pairs_of(read_preferences(rows, 3))] == ["0", "3", "6"]


def audited(read, path):
    return read(path, audit=(audit := Audit())), audit


def replies_of(groups, audit=None):
    return [(pair.chosen.reply, pair.rejected.reply) for pair in pairs_of(groups, audit)]


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_a_tables_cell_may_hold_the_turns_however_long(tmp_path, write):
    with (table := tmp_path / "a.csv").open("w", newline="") as out:
        cell = write([*TURNS, turn("assistant", "长" * 150_000)])
        csv.writer(out).writerows([["id", "messages"], [7, cell]])
    (found,), audit = audited(read_instructions, table)
    assert (list(found.prompt), found.reply, audit.counts) == (TURNS, "长" * 150_000, {})


def test_json_that_is_a_reply_stays_text(file):
    (found,) = read_instructions(file({"prompt": "[1, 2]", "output": '["a", "b"]'}))
    assert (found.prompt[0]["content"], found.reply) == ("[1, 2]", '["a", "b"]')


@pytest.mark.parametrize(
    "row",
    [
        {"Question": "问", "Complex_CoT": "想", "Response": "答"},
        {"问题": "问", "思考过程": "<think>想</think>", "回答": "答"},
        {"input": [turn("user", "问")], "output": "<think>\n想\n</think>\n\n答", "reasoning": "on"},
        {"messages": [turn("user", "问"), turn("assistant", "答", reasoning_content="想")]},
        {
            "messages": [
                turn("user", "问"),
                turn(
                    "assistant",
                    [{"type": "thinking", "thinking": "想"}, {"type": "text", "text": "答"}],
                ),
            ]
        },
    ],
)
def test_reasoning_opens_the_reply(file, row):
    assert read_instructions(file(row))[0].reply == "<think>\n想\n</think>\n\n答"


_QUOTED = {"type": "function", "function": {"name": "forecast", "arguments": '{"days": 3}'}}
_USE = {"type": "tool_use", "name": "forecast", "input": {"days": 3}}


@pytest.mark.parametrize(
    ("tools", "call", "result"),
    [
        ([TOOL], turn("assistant", None, tool_calls=[_QUOTED]), turn("tool", "晴")),
        ([TOOL], turn("assistant", "", tool_calls=[CALL]), turn("ipython", "晴")),
        (
            [TOOL["function"]],
            turn("assistant", None, function_call=_QUOTED["function"]),
            turn("function", "晴"),
        ),
        (
            json.dumps([TOOL["function"]]),
            {"from": "function_call", "value": json.dumps(CALL["function"])},
            {"from": "observation", "value": "晴"},
        ),
        (
            [TOOL],
            turn("assistant", [_USE]),
            turn("user", [{"type": "tool_result", "content": "晴"}]),
        ),
    ],
)
def test_tool_calls_are_read_alike_and_their_numbers_stay_numbers(file, tools, call, result):
    turns = [turn("user", "下雨吗"), call, result, turn("assistant", "不下")]
    rows = [{"tools": tools, "messages": turns[:stop]} for stop in (4, 2)]
    (whole, opening), audit = audited(read_instructions, file(*rows))
    assert (list(whole.prompt), json.loads(whole.tools), audit.counts) == (TOOL_TURNS, [TOOL], {})
    assert (opening.reply, json.loads(opening.calls)) == ("", [CALL])


def test_parquet_gives_no_call_the_arguments_of_another(tmp_path):
    import pyarrow
    import pyarrow.parquet

    calls = [CALL, {"type": "function", "function": {"name": "clock", "arguments": {"zone": "Z"}}}]
    rows = [
        {"messages": [turn("user", "问"), turn("assistant", None, tool_calls=[x])]} for x in calls
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert [json.loads(x.calls)[0] for x in read_instructions(tmp_path / "a.parquet")] == calls


def test_what_is_left_out_or_joined_is_counted_with_its_place(file):
    turns = [turn("assistant", "欢迎"), turn("user", "一"), turn("user", "二", name="甲")]
    turns += [turn("assistant", "三"), turn("user", "四"), turn("assistant", "五", weight=0)]
    path = file({"messages": turns, "topic": "数"}, {"messages": "?"})
    (found,), audit = audited(read_instructions, path)
    assert found.turns == [turn("user", "一\n二"), turn("assistant", "三")]
    assert audit.counts == {
        "left_out/turn_fields": 1,
        "left_out/turns": 3,
        "changed/joined_turns": 1,
        "left_out/bad_rows": 1,
        "left_out/columns": 1,
    }
    assert all("rows.jsonl, line" in notice for notice in audit.notices)
    with pytest.raises(BadInput, match="line 2"):
        read_instructions(path, audit=Audit(strict=True))


def test_a_pair_of_plain_texts_has_their_common_beginning_for_its_prompt(file):
    row = {"chosen": "Ripe limes are green.", "rejected": "Ripe limes are loud."}
    groups, audit = audited(read_preferences, file(row, row | {"rejected": "Ripe limes are grey."}))
    pair, close = pairs_of(groups)
    assert [x["content"] for x in pair.chosen.turns] == ["Ripe limes are", " green."]  # as in TRL
    assert (close.rejected.reply, audit.counts) == (" grey.", {"guessed/prompts": 2})


def test_ties_and_unrated_replies_make_no_pair_and_are_counted(file):
    rows = [
        {"prompt": "1", "response_a": "a", "response_b": "b", "winner": "tie (bothbad)"},
        {"prompt": "2", "responses": ["c", "d", "e", "f"], "scores": [1, 1, 2, "N/A"]},
        {"prompt": "3", "chosen": "g", "rejected": "h", "score_chosen": 1, "score_rejected": 2},
        {"prompt": "4", "chosen": "i", "rejected": ["j", "k"]},
    ]
    groups, audit = audited(read_preferences, file(*rows))
    assert sorted(map("".join, replies_of(groups, audit))) == ["ec", "ed", "gh", "ij", "ik"]
    assert audit.counts == {
        "left_out/unrated": 1,
        "guessed/against_scores": 1,
        "left_out/unpaired": 2,
    }


@pytest.mark.parametrize("winners", [(0, 1), (1, 2), (1, 2, 0)])
def test_the_whole_file_shows_where_its_winners_are_counted_from(file, winners):
    rows = ({"prompt": "问", "response_a": "a", "response_b": "b", "label": n} for n in winners)
    groups, audit = audited(read_preferences, file(*rows))
    assert replies_of(groups) == [("a", "b"), ("b", "a")]
    assert audit.counts == {"guessed/winners": len(winners)}


def test_shps_label_of_1_is_for_the_first_reply(file):
    row = {"history": "问", "human_ref_A": "好", "human_ref_B": "坏", "labels": 1}
    assert replies_of(read_preferences(file(row))) == [("好", "坏")]


def test_a_list_beside_unknown_numbers_is_not_taken_as_ranked_in_silence(file):
    _, audit = audited(
        read_preferences, file({"prompt": "问", "responses": [*"ab"], "elo": [1, 9]})
    )
    assert audit.counts == {"guessed/order": 1, "left_out/columns": 1}


@pytest.mark.parametrize("is_flat", [True, False])
def test_a_tree_gives_its_ranks_and_each_reply_one_loss(file, is_flat):
    def node(text, rank=None, *replies, deleted=False):
        role = "prompter" if text[0] == "q" else "assistant"
        own = {"message_id": text, "text": text, "role": role, "rank": rank, "deleted": deleted}
        return own | {"replies": [*replies]}

    def flat(one, parent=None):
        yield {name: x for name, x in one.items() if name != "replies"} | {"parent_id": parent}
        yield from (row for reply in one["replies"] for row in flat(reply, one["text"]))

    follow_up = node("q2", None, node("c", 1), node("d", 0), node("e", 2, deleted=True))
    root = node("q1", None, node("a", 1), node("b", 0, follow_up))
    path = file(*flat(root)) if is_flat else file({"prompt": root})
    assert replies_of(read_preferences(path)) == [("b", "a"), ("d", "c")]
    found, audit = audited(read_instructions, path)
    trained = [x["content"] for one in found for x in one.turns[1::2] if "weight" not in x]
    assert (trained, audit.counts) == ([*"abcd"], {"left_out/tree_replies": 1})


@pytest.mark.parametrize("read", [read_instructions, read_preferences])
def test_no_text_vanishes_uncounted(file, read):
    draw, words = random.Random(0), []

    def word():
        words.append(f"w{len(words)}w")
        return words[-1]

    def turns():
        roles = draw.choices(
            ["user", "assistant", "system", "tool"], [5, 5, 1, 1], k=draw.randint(1, 4)
        )
        return [
            turn(x, word(), **draw.choice([{}, {}, {"weight": 0}, {"thinking": None}]))
            for x in roles
        ]

    makers = {
        **dict.fromkeys(["system", "指令", "input", "question", "answer", "cot", "notes"], word),
        **dict.fromkeys(["messages", "history"], turns),
        **dict.fromkeys(["prompt", "output"], lambda: draw.choice([word, turns])()),
        "responses": lambda: [word(), word()],
        "label": lambda: draw.randint(0, 1),
    }
    sound, read_whole = {"prompt": "问", "output": "好", "chosen": "好", "rejected": "坏"}, 0
    for _ in range(300):
        words.clear()
        row = {name: makers[name]() for name in draw.sample([*makers], draw.randint(2, 5))}
        if read is read_preferences and draw.random() < 0.5:
            row |= {side: draw.choice([word, turns])() for side in ("chosen", "rejected")}
        found, audit = audited(read, file(row, sound))
        if "left_out/bad_rows" not in audit.counts:
            read_whole += 1
            seen = repr(found) + repr(audit.entries)
            columns = "".join(getattr(audit.entries.get("left_out/columns"), "examples", []))
            kept = json.dumps([x for name, x in row.items() if name not in columns])
            assert [one for one in words if one in kept and one not in seen] == [], str(row)
    assert read_whole > 75
