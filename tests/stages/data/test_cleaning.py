import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.data import prose, write_files
from seatrial.cli.commands import main
from seatrial.core.errors import BadInput
from seatrial.evaluation.job import Question, Subject
from seatrial.stages.data.cleaning import Cleaner, Rules, read_words
from seatrial.stages.data.contamination import probes_of
from seatrial.stages.data.documents import Document
from seatrial.stages.data.filters import load_filters
from seatrial.stages.data.normalising import normalise
from seatrial.stages.data.spec import DataSpec


@pytest.mark.parametrize(
    "text", ["10³，而非103！（注）", "def f():\n    return 1", "$x_1$ ①．\ue000"]
)
def test_normalising_keeps_punctuation_superscripts_and_code(text):
    assert normalise(text) == text


def test_normalising_removes_what_cannot_be_seen():
    assert normalise("\ufeffＡ１\u200b甲 \r\n\r\n\r\n\r\n\x1b[32m乙\x00\ud800\n") == "A1甲\n\n乙"


@pytest.mark.slow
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
        ("中华人民共和国宪法是国家的根本法".encode().decode("gbk", "ignore"), ["garbled"]),
        ("中华人民共和国宪法是国家的根本法".encode("gbk").decode("latin-1"), ["garbled"]),
    ],
)
def test_filters_drop_junk_and_keep_verse_statutes_and_tables(text, reasons):
    filters = load_filters(DataSpec().filters)
    assert [name for name, rejects in filters.items() if rejects(text)] == reasons


def cleaned(text, words=(), exam=(), **changes):
    doc = Cleaner(Rules(DataSpec(**changes), words, exam)).clean(Document("s", "d", text))
    return f"{doc.dropped}: {doc.detail}" if doc.dropped else doc.text


def test_simplifying_is_asked_for_and_changes_only_characters():
    text = "這個程式的資料夾，和那个文件程序"
    assert (cleaned(text), cleaned(text, simplify=True)) == (
        text,
        "这个程式的资料夹，和那个文件程序",
    )


def test_a_pages_furniture_goes_and_a_sentence_or_code_about_it_stays():
    body = f"{prose(0)}\n著作权法不要求作品标明版权所有字样。\n```\n返回首页\n```"
    before = "当前位置：首页 > 新闻\n关于我们 | 联系我们\n"
    after = "\n（责任编辑：某某）\n【打印本页】\n© 2020 某网 版权所有\n京ICP备12345号"
    assert cleaned(before + body + after) == body
    assert cleaned(before + after) == "boilerplate: "


@pytest.mark.parametrize(
    ("typed", "mark"),
    [
        *((x, "<PHONE>") for x in ("13812345678", "+86 138-1234-5678", "１３８１２３４５６７８")),
        *((x, "<PHONE>") for x in ("010-62345678", "(0571) 8234 5678")),
        ("11010519491231002X", "<ID_NUMBER>"),
        ("13812345678@example.com.cn", "<EMAIL>"),
        *((x, x) for x in ("0.13812345678", "1000000000000000003", "138123456789", "2019-2020")),
        *(
            (x, x)
            for x in (
                "git@example.com:a/b",
                "logo@2x.png",
                "x@w.transpose()",
                "15000000000元",
                "ab8f98-0325-42134213-3f2a",
            )
        ),
    ],
)
def test_personal_details_are_masked_and_other_numbers_are_not(typed, mark):
    assert cleaned(f"{prose(0)}是{typed}。") == f"{prose(0)}是{mark}。"
    assert mark == typed or mark not in cleaned(f"{prose(0)}是{typed}。", mask=())


def test_details_are_masked_beside_letters_and_brackets():
    typed = "1.13812345678 vx13812345678 li@example.edu.cn(李)"
    assert cleaned(prose(0) + typed) == f"{prose(0)}1.<PHONE> vx<PHONE> <EMAIL>(李)"


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("學而時習之，不亦說乎？有朋自遠方來，不亦樂乎？", "zh"),
        ("调用 torch nn Linear 的 forward method 即可。\n```\n" + "import os\n" * 99 + "```", "zh"),
        ("これは日本語の文章です。今日は天気がいい。", "ja"),
        ("神奈川県横浜駅前経済産業図書館総務課", "ja"),
        ("대한민국은 민주공화국이다. 주권은 국민에게 있다.", "ko"),
        ("The quick brown fox jumps over the lazy dog, and then it runs away with them.", "en"),
        ("Le chat est assis sur le tapis et regarde les oiseaux dans le jardin voisin.", "fr"),
    ],
)
def test_languages_are_told_apart_and_classical_chinese_is_chinese(text, language):
    assert cleaned(text, filters=(), languages="unknown") == f"language: {language}"
    assert cleaned(text, filters=(), languages=language) == text


def test_a_listed_word_is_found_even_inside_another_and_a_latin_one_only_whole(tmp_path):
    write_files(tmp_path, {"words.txt": "# 注释\r\nASS，a机密\r\n\r\n机密\r\n".encode("gbk")})
    words = read_words(tmp_path / "words.txt")
    assert cleaned(f"{prose(0)}注释 class", words).endswith("class")
    assert cleaned(f"{prose(0)}Ass.", words) == "sensitive: ass"
    assert cleaned(f"{prose(0)}data机密", words) == "sensitive: 机密"


def test_a_question_is_found_however_it_is_laid_out_and_a_common_stem_is_not():
    options = [prose(n, 9) for n in range(4)]
    questions = [
        Question(id=str(n), text=text, options=options, answer="B")
        for n, text in enumerate(["下列说法正确的是____", prose(9, 80)])
    ]
    exam = probes_of(
        [Subject(handle="s", name="", category=None, examples=[], questions=questions)]
    )
    laid_out = "".join(f"\n({x}) {option}" for x, option in zip("ABCD", options, strict=True))
    edited = f"{prose(9, 80)[:40]}改，{prose(9, 80)[41:]}"
    assert cleaned(f"{prose(5)}下列说法正确的是：{laid_out}", exam=exam) == "contaminated: s 0"
    assert cleaned(prose(5) + edited, exam=exam) == "contaminated: s 1"
    assert cleaned(edited, exam=exam, decontaminate=False) == edited
    assert cleaned(text := f"{prose(5)}下列说法正确的是：都不对", exam=exam) == text


def test_one_command_trains_a_classifier_that_drops_what_it_was_shown(tmp_path, capsys):
    def spam(seed):
        return "".join(f"{prose(seed + n, 12)}速来发财" for n in range(3))

    rows = "".join(f"{prose(n, 50)};1\n{spam(n)};0{'.' * (n % 2)}\n" for n in range(30))
    rows += f"{prose(0, 50)};1\n{prose(77)};\n{prose(88)};0\n{prose(88)};1\n"
    write_files(tmp_path, {"x.csv": f"内容;Label\n{rows}".encode("gbk")})
    command = ["classifier", str(tmp_path / "x.csv"), str(file := tmp_path / "spam.safetensors")]
    assert main(command) == 2
    assert "has the labels 1, 0. Say" in capsys.readouterr().err
    assert main([*command, "--drop", "0"]) == 0
    said = capsys.readouterr().out
    assert all(x in said for x in ("earlier text: 1.", "be read: 1.", "different labels: 2."))
    assert "100.0% of the bad and 0.0% of the good" in said
    assert main([*command, "--drop", "0", "--strict"]) == 2
    assert cleaned(spam(99), classifier=file).startswith("classifier")
    assert cleaned(prose(99), classifier=file) == prose(99)
    with pytest.raises(BadInput, match="seatrial classifier"):
        cleaned("", classifier=tmp_path / "x.csv")
