import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.data import prose
from seatrial.stages.data.duplicates import NearTwins
from seatrial.stages.data.filters import load_filters
from seatrial.stages.data.normalise import normalise
from seatrial.stages.data.spec import DataSpec


@pytest.mark.parametrize(
    "text", ["10³，而非103！（注）", "def f():\n    return 1", "$x_1$ ①．\ue000"]
)
def test_normalising_keeps_punctuation_superscripts_and_code(text):
    assert normalise(text) == text


def test_normalising_removes_what_cannot_be_seen():
    assert normalise("\ufeffＡ１\u200b甲 \r\n\r\n\r\n\r\n\x1b[32m乙\x00\ud800\n") == "A1甲\n\n乙"


@given(st.text())
def test_normalising_twice_changes_nothing_more(text):
    assert normalise(normalise(text)) == normalise(text)


@pytest.mark.parametrize(
    ("text", "reasons"),
    [
        ("白日依山尽，黄河入海流。", []),
        ("第九条 广告不得使用“全网最低”等用语，不得以“免费领取”诱导消费者。" + prose(0), []),
        (
            "| a | b |\n|"
            + "-" * 20
            + "|\n"
            + "".join(f"| {n}{' ' * 60}| {n * n} |\n" for n in range(60)),
            [],
        ),
        ("返回首页……", ["too_short"]),
        ("限时优惠！加微信免费领取，全网最低价，快来看看吧", ["advertising"]),
        ("这是一句不断重复的话。" * 30, ["repetitive"]),
        ("正常的开头文字" + "锟斤拷" * 3, ["garbled"]),
        ("中华人民共和国宪法是国家的根本法".encode().decode("cp1252", "ignore"), ["garbled"]),
    ],
)
def test_filters_drop_junk_and_keep_verse_statutes_and_tables(text, reasons):
    filters = load_filters(DataSpec().filters)
    assert [name for name, rejects in filters.items() if rejects(text)] == reasons


def test_300_unspaced_characters_with_one_edited_are_duplicates():
    for seed in range(20):
        twins, text = NearTwins(0.8), prose(seed)
        assert twins.find_or_add("first", text) is None
        assert twins.find_or_add("other", prose(seed + 100)) is None
        assert twins.find_or_add("edited", text[:150] + "改" + text[151:]) == "first"


def test_texts_shorter_than_a_shingle_are_not_all_alike():
    twins = NearTwins(0.8)
    assert [twins.find_or_add(text, text) for text in ("你好", "再见")] == [None, None]


def test_long_documents_that_share_only_their_end_are_not_duplicates():
    twins = NearTwins(0.8)
    twins.find_or_add("first", prose(1, 2**16) + prose(0, 5000))
    assert twins.find_or_add("second", prose(2, 2**16) + prose(0, 5000)) is None


def test_a_late_copy_is_found_among_many_pages_of_one_template():
    twins, pages = NearTwins(0.8), [prose(0, 150) + prose(n, 100) for n in range(1, 600)]
    assert not any(twins.find_or_add(str(n), page) for n, page in enumerate(pages))
    assert twins.find_or_add("copy", pages[-1] + "啊") == "598"
