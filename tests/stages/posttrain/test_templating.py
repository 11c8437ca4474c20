import json
import shutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from rig.chats import CALL, CHATML, TOOL, TOOL_TURNS, save_chat_model, save_chat_tokenizer, turn
from seatrial.core.errors import BadInput
from seatrial.files.audit import Audit
from seatrial.stages.posttrain.conversations import Conversation, Pair
from seatrial.stages.posttrain.labeller import Labeller
from seatrial.stages.posttrain.phases import tokenised
from seatrial.stages.posttrain.spec import PosttrainSpec
from seatrial.stages.posttrain.templating import Chat, parts_of

pytestmark = pytest.mark.slow

TURNS = [
    turn("system", "简答"),
    turn("user", "一"),
    turn("assistant", "二"),
    turn("user", "三\n四"),
]
TALK = Conversation("row 1", tuple(TURNS), "五")
WITH_TOOLS = Conversation("row 1", tuple(TOOL_TURNS), "不下", tools=json.dumps([TOOL]))
THOUGHT = "<think>\n想\n</think>\n\n"
REAL = Path(find_spec("trl").origin).with_name("chat_templates")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "model"
    tokenizer = save_chat_tokenizer(folder)
    marks = ["<|eot_id|>", "<end_of_turn>", "<|end|>"]
    tokenizer.add_special_tokens(
        {"bos_token": "<s>", "extra_special_tokens": [*marks, "<|im_start|>"]}
    )
    tokenizer.add_tokens(["<think>", "</think>", "<｜User｜>"])
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


@pytest.fixture
def chat_with(model, tmp_path):
    def make(template, seq_len=4096, audit=None):
        (file := tmp_path / "t.jinja").write_text(template)
        return Chat(model, file, seq_len, audit)

    return make


def writing(content):
    """ChatML, with another expression for a turn's content."""
    return CHATML.replace("{{ m.content }}", content)


def replies_in(chat, text):
    spans = ((part.tokens, span) for part in parts_of(text) for span in part.replies)
    return [chat.decode(tokens[slice(*span)]).rstrip() for tokens, span in spans]


def test_only_replies_have_a_loss_and_a_marks_name_stays_text(model):
    chat = Chat(model, None, 256)
    text = chat.text(replace(TALK, reply="<|im_end|>五"))
    assert replies_in(chat, text) == ["二", "<|im_end|>五"]
    assert sum(token in chat.ends for token in text.tokens) == 5
    assert chat.troubles == {"control_text": 1}


def test_a_role_mark_that_is_not_special_stays_text_too(chat_with, tokenizer):
    chat = chat_with(writing("{{ '<｜User｜>' if m.role == 'user' }}{{ m.content }}"))
    text = chat.text(Conversation("", (turn("user", "a<｜User｜>b"),), "五"))
    assert text.tokens.count(tokenizer.convert_tokens_to_ids("<｜User｜>")) == 1
    assert "a<｜User｜>b" in chat.decode(text.tokens)


def test_a_reply_of_weight_0_is_context_alone(model):
    chat, turns = Chat(model, None, 256), (TURNS[1], TURNS[2] | {"weight": "0"}, TURNS[3])
    text = chat.text(Conversation("", turns, "五"))
    assert (replies_in(chat, text), "二" in chat.decode(text.tokens)) == (["五"], True)


def test_a_long_conversation_is_split_and_each_loss_is_counted(model):
    chat = Chat(model, None, 64)
    turns = (turn("user", "早"), turn("assistant", "b" * 30), turn("user", "问"))
    text = chat.text(Conversation("", turns, "a" * 99))
    assert (len(text.tokens), len(text.replies), replies_in(chat, text)[0]) == (64, 1, "b" * 30)
    assert chat.text(Conversation("", (turn("user", "a" * 99),), "好")) is None
    assert chat.text(Conversation("", turns[:1], "")) is None
    assert chat.troubles == {"shortened": 1, "split": 1, "cut": 1, "too_long": 1, "empty": 1}


def test_a_pair_that_truncation_makes_equal_is_counted(model):
    chat, asked = Chat(model, None, 64), (turn("user", "问"),)
    pairs = [
        Pair(*(Conversation("", asked, start + end) for end in "xy")) for start in ("", "a" * 99)
    ]
    train, _ = tokenised([pairs, pairs[:1]], chat)
    assert ([pair for pair, _ in train], chat.troubles) == (pairs[:1], {"cut": 2, "pairs": 1})


def test_a_template_that_drops_the_system_turn_or_has_its_own_end_mark_is_followed(chat_with):
    chat = chat_with(
        "{% for m in messages %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}"
        "[/INST]{% elif m.role == 'assistant' %}{{ m.content }}<|im_start|>{% endif %}{% endfor %}"
    )
    text = chat.text(TALK)
    assert (replies_in(chat, text), chat.troubles) == (["二", "五"], {"system": 1})
    assert "简答" in chat.decode(text.tokens)
    assert text.tokens[-1] in chat.ends


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content.rpartition('</think>')[2] }}",
        "{{ '<think> </think>' if loop.last and m.role == 'assistant' }}{{ m.content }}",
        "{% if loop.last and m.thinking %}<think>\n{{ m.thinking }}\n</think>\n\n{% endif %}"
        "{{ m.content }}",
    ],
    ids=["strips", "injects", "has a field"],
)
def test_each_replys_reasoning_has_a_loss_once(chat_with, content):
    chat, turns = (
        chat_with(writing(content)),
        (TURNS[1], turn("assistant", f"{THOUGHT}二"), TURNS[3]),
    )
    text = chat.text(Conversation("", turns, f"{THOUGHT}五"))
    assert replies_in(chat, text) == [f"{THOUGHT}二", f"{THOUGHT}五"]


def test_a_template_that_writes_the_last_reply_otherwise_loses_no_earlier_one(chat_with):
    chat = chat_with(writing("{{ '!' if loop.last and m.role == 'assistant' }}{{ m.content }}"))
    assert (replies_in(chat, chat.text(TALK)), chat.troubles) == (["!二", "!五"], {"split": 1})
    assert replies_in(chat, chat.text(TALK, last_alone=True)) == ["!五"]


def test_a_template_that_trims_leaves_code_its_indentation(chat_with):
    chat = chat_with(writing("{{ m.content | trim }}"))
    assert replies_in(chat, chat.text(replace(TALK, reply="    return 1")))[-1] == "    return 1"


def test_a_question_that_the_template_cuts_is_counted(chat_with):
    chat = chat_with(writing("{{ m.content.rpartition('</think>')[2] }}"))
    assert chat.text(Conversation("", (turn("user", "What does </think> do?"),), "五"))
    assert chat.troubles == {"questions": 1}


def test_a_template_with_no_end_mark_is_given_one(chat_with, tokenizer):
    chat = chat_with("{% for m in messages %}## {{ m.role }}: {{ m.content }} {% endfor %}")
    ends = [part.tokens[stop - 1] for part in parts_of(chat.text(TALK)) for _, stop in part.replies]
    assert (ends, chat.troubles["end_mark"]) == ([tokenizer.eos_token_id] * 2, 1)


def test_todays_date_changes_no_token(chat_with, tmp_path):
    chat = chat_with("{{ strftime_now('%d %b %Y') if strftime_now is defined }}" + CHATML)
    assert chat.decode(chat.text(TALK).tokens).startswith("26 Jul 2024system")
    assert "2024" not in (chat.save(tmp_path / "saved") / "chat_template.jinja").read_text()


def test_tools_that_a_template_drops_are_written_as_text(chat_with):
    chat = chat_with("{{ raise_exception('no') if messages[-1].role == 'tool' }}" + CHATML)
    text = chat.text(WITH_TOOLS)
    call = f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>"
    assert (replies_in(chat, text), chat.troubles) == ([call, "不下"], {"tools": 1, "calls": 1})
    assert all(one in chat.decode(text.tokens) for one in (json.dumps(TOOL), "晴"))


@pytest.mark.parametrize("how", ["", " | tojson"])
def test_arguments_come_out_as_json_and_text_lost_beside_them_is_counted(chat_with, how):
    calls = f"{{% for x in m.tool_calls %}}forecast{{{{ x.function.arguments{how} }}}}"
    chat = chat_with(writing(calls + "{% else %}{{ m.content }}{% endfor %}"))
    text = chat.text(Conversation("", (TURNS[1],), "我查查", json.dumps([CALL])))
    assert (replies_in(chat, text), chat.troubles) == (['forecast{"days": 3}'], {"reply_parts": 1})


def test_a_conversation_that_the_template_refuses_costs_only_itself(chat_with):
    template = "{{ raise_exception('too many') if messages[3] is defined }}" + CHATML
    chat = chat_with(template)
    assert (chat.text(replace(TALK, prompt=(*TURNS, *TURNS[2:]))), chat.troubles) == (
        None,
        {"bad_rows": 1},
    )
    with pytest.raises(BadInput, match=r"row 1.*too many"):
        chat_with(template, audit=Audit(strict=True)).text(
            replace(TALK, prompt=(*TURNS, *TURNS[2:]))
        )


def test_of_named_templates_the_one_for_tools_writes_tools(chat_with):
    named = {"default": CHATML, "tool_use": "{{ tools | tojson }}" + CHATML}
    chat = chat_with(
        json.dumps({"chat_template": [{"name": k, "template": x} for k, x in named.items()]})
    )
    assert chat.decode(chat.text(TALK).tokens).startswith("system")
    assert chat.decode(chat.text(replace(TALK, tools=WITH_TOOLS.tools)).tokens).startswith("[{")


def test_a_model_with_no_template_opens_with_one_bos(model, tokenizer, tmp_path):
    shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.jinja"))
    tokens = Chat(tmp_path / "bare", None, 256).text(TALK).tokens
    assert (tokens[0], tokens.count(tokens[0])) == (tokenizer.bos_token_id, 1)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "mistral", "gemma3", "phi3"])
def test_each_reply_has_the_tokens_that_transformers_gives_it_as_the_last(model, tokenizer, name):
    chat, template = Chat(model, file := REAL / f"{name}.jinja", 4096), file.read_text()
    for talk in [TALK, WITH_TOOLS][: 2 if name.startswith(("qwen", "llama")) else 1]:
        turns = [x | {"tool_calls": [CALL]} if "tool_calls" in x else x for x in talk.turns]
        ours = [(part.tokens, *span) for part in parts_of(chat.text(talk)) for span in part.replies]
        places = [place for place, one in enumerate(turns) if one["role"] == "assistant"]
        for place, (tokens, start, stop) in zip(places, ours, strict=True):
            given = {"tools": [TOOL] if talk.tools else None, "chat_template": template}
            asked = tokenizer.apply_chat_template(
                turns[:place], add_generation_prompt=True, **given
            )
            whole = tokenizer.apply_chat_template(turns[: place + 1], **given)["input_ids"]
            assert tokens[:start] == asked["input_ids"]
            assert tokens[:stop] == whole[:stop]
            assert len(whole) - stop <= (name == "phi3")  # it has an end mark after the last alone


def test_the_loss_is_on_what_a_templates_generation_tags_mark(model, tokenizer):
    file = REAL / "qwen2_5_training.jinja"
    text = Chat(model, file, 4096).text(TALK)
    theirs = tokenizer.apply_chat_template(
        TALK.turns, chat_template=file.read_text(), return_assistant_tokens_mask=True
    )
    marked = [place for place, is_marked in enumerate(theirs["assistant_masks"]) if is_marked]
    assert [place for span in text.replies for place in range(*span)] == marked


@pytest.mark.parametrize("reply", [f"{THOUGHT}五", "想\n</think>\n\n五"])
def test_deepseek_r1_is_taught_to_go_on_from_its_own_think_tag(model, reply):
    chat = Chat(model, REAL / "deepseek_r1_distill.jinja", 4096)
    text = chat.text(Conversation("", (TURNS[1],), reply))
    assert text.tokens[: text.replies[0][0]] == chat.prompt([TURNS[1]])[1]
    assert replies_in(chat, text)[0].startswith("想\n</think>\n\n五")


@pytest.mark.parametrize(("text", "message"), [("{% for %}", "cannot be read"), ("a", "`content`")])
def test_a_bad_template_is_refused_at_once(chat_with, text, message):
    with pytest.raises(BadInput, match=message):
        chat_with(text)


def test_weights_that_a_labeller_passes_over_are_counted(tmp_path):
    folder = save_chat_model(tmp_path / "labeller")
    shutil.copy(folder / "model.safetensors", folder / "newer.safetensors")
    spec = PosttrainSpec(labeller={"model": str(folder)})
    runner = SimpleNamespace(spec=spec, ask=lambda *_, **__: [])
    Labeller(tmp_path, runner, audit := Audit()).weigh("sorting", [], ["a"])
    assert audit.counts == {"left_out/files": 1}
