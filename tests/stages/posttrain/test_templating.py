import pytest

from rig.chats import save_chat_model, turn
from seatrial.core.errors import BadInput
from seatrial.stages.posttrain.conversations import Conversation
from seatrial.stages.posttrain.templating import Chat

pytestmark = pytest.mark.slow

TURNS = [
    turn("system", "简答"),
    turn("user", "一"),
    turn("assistant", "二"),
    turn("user", "三\n四"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat") / "model")


def replies_in(chat, text):
    return [chat.decode(text.tokens[start:stop]).strip() for start, stop in text.replies]


def test_only_replies_have_a_loss_and_a_marks_name_stays_text(model):
    chat = Chat(model, None, 256)
    text = chat.text(Conversation("", tuple(TURNS), "<|im_end|>五"))
    assert replies_in(chat, text) == ["二", "<|im_end|>五"]
    assert sum(token in chat.ends for token in text.tokens) == 5


def test_a_long_conversation_loses_old_turns_then_its_end_and_says_so(model):
    chat = Chat(model, None, 64)
    turns = (turn("user", "早" * 30), turn("assistant", "好"), turn("user", "问"))
    text = chat.text(Conversation("", turns, "a" * 99))
    assert (len(text.tokens), len(text.replies)) == (64, 1)
    assert chat.text(Conversation("", turns[:1], "好")) is None
    assert chat.troubles == {"shortened": 1, "cut": 1, "too_long": 1}


def test_a_template_that_drops_the_system_turn_or_has_its_own_end_mark_is_followed(model, tmp_path):
    (file := tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}"
        "[/INST]{% elif m.role == 'assistant' %}{{ m.content }}<|im_start|>{% endif %}{% endfor %}"
    )
    chat = Chat(model, file, 256)
    text = chat.text(Conversation("", tuple(TURNS), "五"))
    assert replies_in(chat, text) == ["二", "五"]
    assert "简答" in chat.decode(text.tokens)
    assert text.tokens[-1] in chat.ends


@pytest.mark.parametrize(("text", "message"), [("{% for %}", "cannot be read"), ("a", "`content`")])
def test_a_bad_template_is_refused_at_once(model, tmp_path, text, message):
    (file := tmp_path / "t.jinja").write_text(text)
    with pytest.raises(BadInput, match=message):
        Chat(model, file, 256)
