import ast
import hashlib
import random

import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

from rig.data import json_lines, prose, write_files
from seatrial.stages.data import corpus as sharding
from seatrial.stages.data import exchange
from seatrial.stages.data.paragraphs import paragraphs_of, without_paragraphs
from seatrial.stages.data.signatures import ALONE, EXACT, KIN, NEAR, kinds_of, signatures_of
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.data.stage import prepare_data
from seatrial.training.dataset import TokenStream


@pytest.fixture
def prepare(store, tmp_path, monkeypatch):
    monkeypatch.setattr(sharding, "SHARD_BYTES", 2**15)
    monkeypatch.setattr(exchange, "PAIRS_IN_MEMORY", 2**11)

    def run(texts, **changes):
        corpus = write_files(tmp_path / "c", {"x.jsonl": json_lines(texts)})
        spec = DataSpec(**{"path": corpus, "vocab": 257, "filters": (), "workers": 1} | changes)
        return prepare_data(spec, store, tmp_path / "out")

    return run


def rows(data, name):
    return pq.read_table(data.findings.files[f"data/{name}"]).to_pylist()


def duplicates(data):
    """By place: each dropped document's duplicate."""
    return {
        int(row["source"].split(":")[1]) - 1: int(row["detail"].split(":")[1]) - 1
        for row in rows(data, "dropped")
    }


def jaccard(first, second):
    own, other = ({text[at : at + 5] for at in range(len(text) - 4)} for text in (first, second))
    return len(own & other) / len(own | other)


def edited(text, edits, seed):
    places = random.Random(seed).sample(range(len(text)), edits)
    return "".join("改" if at in places else char for at, char in enumerate(text))


@pytest.mark.slow
def test_against_exact_jaccard_the_close_pairs_go_and_the_far_ones_stay(prepare):
    originals = [prose(n) for n in range(200)]
    copies = [edited(text, 1 + n % 25, n) for n, text in enumerate(originals)]
    found = duplicates(prepare(originals + copies))
    similar = [jaccard(*pair) for pair in zip(originals, copies, strict=True)]
    close = {200 + n: n for n in range(200) if similar[n] > 0.9}
    assert len(close) > 20
    assert close.items() <= found.items()
    assert all(
        copy == 200 + duplicate and similar[duplicate] > 0.6 for copy, duplicate in found.items()
    )


def test_texts_shorter_than_a_shingle_are_not_all_alike(prepare):
    assert duplicates(prepare(["你好", "再见", "你好"])) == {2: 0}


def test_a_signature_is_of_the_whole_text_whatever_is_beside_it():
    long, other = (f"{prose(n, 2**16 - 2)}1 2+3{prose(0, 5000)}" for n in (1, 2))
    texts = ["短", long, "", f"1{prose(3)}2", " " * 2**17, other]
    together = signatures_of(texts)
    assert together.tobytes() == b"".join(signatures_of([one]).tobytes() for one in texts)
    assert (together["signature"][1] == together["signature"][5]).mean() < 0.2
    spaced = signatures_of([" \n" * 999 + long])[0]  # so that it is cut in other places
    assert (spaced["signature"] == together[1]["signature"]).all()


def test_signatures_are_the_same_on_every_machine():
    """The figure is recorded. A processor or a library that changes it changes what is dropped."""
    marks = signatures_of([prose(1, 5000), "Sail 12 knots, x = 3²\n`code`"])
    assert hashlib.sha256(marks.tobytes()).hexdigest()[:16] == "77b05ebf273639a2"


def kind_of_pair(first, second):
    marks = signatures_of([first, second])
    return kinds_of(marks[1:], marks[:1], 0.8)[0]


def amid(middle, length=200):
    return f"{prose(1, length)}{middle}{prose(2, length)}"


@pytest.mark.parametrize(
    ("words", "own", "other"),
    [
        ("共有{}吨", "15", "16"),
        ("共有{}吨", "三十", "五十"),
        ("甲有{}个", "3个，乙有5", "5个，乙有3"),
        ("求7{}2的值", "+", "×"),
        ("约为{}米", "10³", "103"),
    ],
    ids=range(5),
)
def test_short_texts_with_other_figures_both_stay_and_long_ones_are_copies(words, own, other):
    short, long = amid(words, 150), amid(words, 1000)
    assert kind_of_pair(short.format(own), short.format(other)) == KIN
    assert kind_of_pair(long.format(own), long.format(other)) == NEAR


@pytest.mark.parametrize(
    ("text", "own", "other", "kind"),
    [
        (amid("{}"), "人工与大海", "⼈⼯与⼤海", EXACT),
        (amid("{}"), "国家的发展", "國家的\u200b發展", EXACT),
        (amid("{}"), "open sea 12", "ореn ｓｅａ １２", EXACT),
        (amid("{}", 20), "两行", "两\n行", NEAR),
        (amid("共有15吨{}"), "货物", "矿石", NEAR),
        ("{}\n" + amid("共有15吨"), "2021-03-04 08:30", "2022年11月9日", NEAR),
        (amid("共有15吨") + "{}", "", "\n已有 4821 人读过", NEAR),
        ("{}" + amid("共有15吨", 2000), "浏览 83", "阅读 97", NEAR),
        (amid("\n```\nok = left and right\n```\n") + "{}", "", "\n转自别处", NEAR),
    ],
    ids=range(9),
)
def test_a_copy_is_found_through_look_alikes_dates_and_footers(text, own, other, kind):
    assert kind_of_pair(text.format(own), text.format(other)) == kind


def test_long_texts_in_a_small_alphabet_are_not_alike_for_having_every_shingle():
    one, other = ("".join(random.Random(n).choices("acgt", k=20_000)) for n in (1, 2))
    assert jaccard(one, other) == 1
    assert (kind_of_pair(one, other), kind_of_pair(one, edited(one, 5, 0))) == (ALONE, NEAR)


def test_code_keeps_the_lines_that_other_files_have_too(prepare):
    shared = (
        "from collections import Counter, OrderedDict\nLIMIT = Counter(OrderedDict(apples=1))\n"
    )
    files = [f"{shared}\n\n\ndef f{n}():\n    return {prose(n, 60)!r}" for n in range(5)]
    footers = ["本站的文章由个人整理，" * 4, "本站的文章由個⼈整理，" * 4] * 2
    table = "港口的名称 | 所在的省份和城市 | 去年全年的货物吞吐量和集装箱吞吐量\n甲 | 乙 | 丙"
    pages = [f"{prose(n)}\n\n{footer}\n\n{table}" for n, footer in enumerate(footers, 9)]
    kept = [row["text"] for row in rows(prepare(files + pages), "clean")]
    assert kept == [*files, pages[0], *(f"{prose(n)}\n\n{table}" for n in (10, 11, 12))]
    assert all(map(ast.parse, kept[:5]))


def test_only_the_gap_that_a_paragraph_leaves_is_closed():
    gone, code = prose(0, 40), "```\na = 1\n\n\n\nb = 2\n```"
    keys = {key for key, *_ in paragraphs_of(gone, "")}
    text = f"{gone}\n\n甲\n{gone}\n乙\n\n{gone}\n{gone}\n{code}\n\n{gone}"
    assert without_paragraphs(text, "", keys) == (f"甲\n乙\n\n{code}", 5, gone)


@pytest.mark.slow
def test_a_late_copy_is_found_among_many_pages_of_one_template(prepare):
    pages = [prose(0, 150) + prose(n, 100) for n in range(1, 600)]
    assert duplicates(prepare([*pages, pages[300] + "啊"])) == {599: 300}


def test_documents_that_are_kept_though_alike_are_not_held_out(prepare):
    alike = [edited(prose(n // 2), 1, n) for n in range(60)]
    data = prepare(alike + [prose(n) for n in range(100, 140)], near_duplicate=None, val_share=0.3)
    stream = TokenStream(data.tokens, "val")

    held_out = Tokenizer.from_file(str(data.tokenizer / "tokenizer.json")).decode(
        stream.read(0, len(stream))
    )
    assert (data.account.domains[0].held_out, data.account.domains[0].kept) == (30, 100)
    assert not [text for text in alike if text in held_out]


def test_a_common_paragraph_stays_in_the_first_document_that_is_kept(prepare):
    common, rare, code = prose(90, 40), prose(91, 40), f"```\n{prose(92, 40)}\n```"
    texts = [prose(0, 900), f"{prose(0, 900)}\n{common}"]
    texts += [f"{prose(n)}\n\n{common}\n\n{code}" for n in (2, 3, 4)]
    texts += [f"{prose(n)}\n{rare}" for n in (5, 6)] + [f"{common}\n短"]
    data = prepare(texts, near_duplicate=0.9)
    shortened = [f"{prose(n)}\n\n{code}" for n in (3, 4)]
    assert [row["text"] for row in rows(data, "clean")] == [
        texts[0],
        texts[2],
        *shortened,
        *texts[5:7],
    ]
    assert data.account.edits == {"repeated_paragraph": 2}


def test_an_article_on_two_sites_is_a_duplicate_once_their_footers_are_gone(prepare):
    data = prepare(
        [f"{prose(n, 150)}\n{prose(setup, 90)}" for setup in (98, 99) for n in range(20)]
    )
    assert duplicates(data) == {20 + n: n for n in range(1, 20)}
