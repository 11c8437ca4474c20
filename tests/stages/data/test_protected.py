"""Cleaning leaves code, formulas, numbers and tables whole, and look-alikes hide nothing."""

import ast
import json
import random
import sysconfig
import unicodedata
from pathlib import Path
from xml.etree import ElementTree

import pyarrow.parquet as pq
import pytest

from rig.data import prose
from seatrial.core.store import Store
from seatrial.stages.data.account import Account
from seatrial.stages.data.cleaning import Cleaner, Rules
from seatrial.stages.data.documents import Document, Note
from seatrial.stages.data.lookalikes import RADICALS, folded
from seatrial.stages.data.protected import protected_spans
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.data.stage import prepare_data

NOTICE = "Copyright 2020 Somebody. All rights reserved."
SOURCES = {
    "python": f'"""Sums.\n\n{NOTICE}\n"""\nimport os\n\n\nWIDE = "ＡＢ\u2028\xa0⼈"  \nN = 2',
    "c": f"/*\n{NOTICE}\n*/\n#include <stdio.h>\n#define P 13812345678\n\n\nint main() {{\n}}",
    "java": f"// {NOTICE}\npackage a.b;\n\n\npublic class A {{\n  long n = 15000000001;\n}}",
    "go": f'// {NOTICE}\npackage main\n\nimport "fmt"\n\n\nfunc main() {{\n\tf(18446744073)\n}}',
    "rust": "use std::io;\n\n\nfn main() {\n    let n = [13812345678, 2];\n}",
    "javascript": "import a from 'b';\n\n\nconst labels = [\n  '返回首页',\n  '關於我們'\n];",
    "shell": "#!/bin/sh\nssh root@build.example.com ls\n\n\ngit clone git@example.com:a/b.git",
    "sql": "SELECT name, total\nFROM orders\n\n\nWHERE id IN (13812345678, 7);",
    "ruby": "require 'json'\n\n\nclass Shop\n  SEED = 13812345678\nend",
    "yaml": "steps:\n  - name: all rights reserved\n\n\n    seed: 13812345678",
    "minified": "!function(){" + "a[0]=0;b(13812345678);" * 99 + "}()",
    "json": '{\n  "timestamp": 15012345678,\n  "sizes": [13812345678]\n}',
    "matrices": "import torch\n\n\n@torch.no_grad\ndef f(x, w):\n    return x@self.net + x@w.data",
    "spam list": 'WORDS = [\n    "限时优惠",\n    "免费领取",\n    "全网最低",\n]',
    "mojibake": 'def test_debris():\n    assert mend("锟斤拷\ufffd\ufffd") == "烫烫烫"',
    "zeros": "GRID = [\n" + "    [0, 0, 0, 0, 0, 0, 0, 0],\n" * 200 + "]",
}


def cleaner(words=(), probes=(), **changes):
    return Cleaner(Rules(DataSpec(**changes), words, probes))


def cleaned(text, source="x.jsonl:1", **changes):
    doc = cleaner(**changes).clean(Document(source, "d", text))
    return doc.dropped or doc.text


@pytest.mark.parametrize("language", SOURCES)
def test_a_source_file_comes_through_unchanged(language):
    code = SOURCES[language]
    assert protected_spans(code) == [(0, len(code))]
    assert cleaned(code, simplify=True, languages="zh") == code


@pytest.mark.parametrize("language", [name for name in SOURCES if name != "python"])
def test_fenced_code_comes_through_while_the_prose_around_it_is_cleaned(language):
    block = f"````\n{SOURCES[language]}\n````"
    text = f"{prose(0)}請撥13912345678 \n\n\n\n{block}\n返回首页"
    assert cleaned(text, simplify=True) == f"{prose(0)}请拨<PHONE>\n\n{block}"


def test_real_python_files_keep_their_syntax_trees():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    for file in random.Random(0).sample([x for x in files if x.stat().st_size < 15_000], 20):
        before = file.read_text("utf-8")
        after = cleaned(before, mask=("phone", "id_number"))
        assert ast.dump(ast.parse(after)) == ast.dump(ast.parse(before)), file
        assert ast.parse(cleaned(before)).body


@pytest.mark.parametrize(
    "block",
    [
        "$$\nx = 13812345678 y\n$$",
        "\\begin{align}\nall rights reserved &= 13812345678\n\\end{align}",
        "| 年 | 产值 |\n| --- | --- |\n| 甲 | 13812345678 |\n| 版权所有 | 2 |",
        "| 商品 | 活动 |\n| --- | --- |\n" + "| 伞 | 包邮 优惠券 |\n" * 90 + "| 鞋 | 无 |",
        "省\t产值\t注\n甲\t13812345678\t\n乙\t15912345678\t",
        "year,bytes,n\n2020,13812345678,1\n2021,15912345678,2",
        "150 2000 3000\n13812345678 15912345678",
        "    total = f(13812345678)  \n\n\n    print(total)",
    ],
)
def test_formulas_tables_and_indented_code_are_found_and_kept(block):
    text = f"{prose(0)}\n\n{block}\n\n{prose(1)}"
    assert [text[start:stop] for start, stop in protected_spans(text)] == [block]
    assert cleaned(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "    春天来了，河水涨了。\n    柳树也发了芽。",
        "a=3，b=4，求斜边的长度。",
        "<div>今天天气很好，我们去公园。</div>",
        "(a) the buyer shall pay the price;\n(b) the seller shall deliver the goods;",
        "~~~\n一条花边之后的文字。",
        "It costs $5, and\nfor all that it is cheap.",
    ],
)
def test_prose_is_not_taken_for_code(text):
    assert protected_spans(text) == []


@pytest.mark.parametrize(
    "text",
    [
        *("π≈3.14159265358", "比值为1.61803398874", "商是2.13812345678", "时间戳：15012345678"),
        *("ISBN 978-7-010-62345678", "13812345678 + 1", "2^34=17179869184", "$n, 13812345678$"),
        *("订单编号110105194912310021", "17179869184 bytes", "`f(13812345678)`", "A@B.mT"),
        *("https://example.com/item/13812345678", "+@pytest.mark.slow", "lib@1.2.min.js"),
        *("postgres://app:pw@db.example.com/x", "scp a me@example.com:/tmp", "第一章" + "·" * 40),
        *("\n净利润 18812345678 17712345678", "全年营收为13812345678。", "\n应当标明“版权所有”。"),
    ],
)
def test_what_only_looks_like_a_personal_detail_or_debris_stays(text):
    assert cleaned(f"{prose(0)}{text}") == f"{prose(0)}{text}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("| 姓名 | 电话 | 产值 |\n| 甲 | 13812345678 | 15912345678 |", "| <PHONE> | 15912345678 |"),
        ("| 张三 | 13812345678 |\n| 李四 | 13912345678 |", "| 李四 | <PHONE> |"),
        ("| 甲 | 乙 |\n| 王 | 110105194912310011 |", "| 王 | <ID_NUMBER> |"),
        ("电话=13812345678，或**13912345678**", "电话=<PHONE>，或**<PHONE>**"),
        ("手机13812345678万先生 13912345678/15912345678", "<PHONE>万先生 <PHONE>/<PHONE>"),
        ("```\n联系人 张三 13812345678\n```", "张三 <PHONE>"),
        ("写信到 `li@example.com` 即可", "`<EMAIL>`"),
        ("王先生13812345678年龄35岁，13912345678 人工客服", "<PHONE>年龄35岁，<PHONE> 人工"),
        ("张三 138 1234 5678 139 1234 5678", "<PHONE> <PHONE>"),
        ("张三 13812345678 / 13912345678", "<PHONE> / <PHONE>"),
        ("2023-05-01 138 1234 5678 张三", "01 <PHONE>"),
        ("Pay $100 to Bob, 13812345678, or $50", "<PHONE>"),
        ("编号：110105194912310011", "<ID_NUMBER>"),
        ("12:00:00 INFO login user=13812345678 ip=x", "user=<PHONE>"),
        ("    Zhang San 13812345678", "San <PHONE>"),
        ("| 负责人 | 备注 |\n| 张三 | 13812345678 |", "<PHONE>"),
        ("I use ssh and you can write to bob@corp.agency", "<EMAIL>"),
        ("bob@corp.com(work) https://a.cn?u=bob@corp.cn", "<EMAIL>(work) https://a.cn?u=<EMAIL>"),
    ],
)
def test_personal_details_are_masked_in_tables_and_beside_signs(text, expected):
    assert expected in cleaned(f"{prose(0)}\n\n{text}")


@pytest.mark.parametrize(
    ("code", "parse"),
    [
        ('"""By\nwang@corp.cn\n"""\nimport a  # 13812345678\nsend("x\\nwang@corp.cn")', ast.parse),
        ("import a\nphone = 13812345678\nb = '13812345678'\nn = a // 15912345678", ast.parse),
        ('{\n  "mobile": 13812345678,\n  "mail": "wang@corp.cn"\n}', json.loads),
        ('<user tel="13812345678">\n  <mail>wang@corp.cn</mail>\n</user>', ElementTree.fromstring),
    ],
)
def test_personal_details_in_code_go_and_it_still_parses(code, parse):
    parse(after := cleaned(code))
    assert "13812345678" not in after
    assert "wang" not in after
    assert after.count("\n") == code.count("\n")
    assert ("15912345678" in after, "\\n" in after) == ("15912345678" in code, "\\n" in code)


DISGUISES = {
    "radicals": lambda text: text.translate(str.maketrans("人车马长", "⼈⻋⻢⻓")),
    "compatibility ideographs": lambda text: text.replace("路", "\uf937"),
    "traditional": lambda text: text.translate(str.maketrans("车马长们时着", "車馬長們時著")),
    "full width": lambda text: text.replace("office", "ｏｆｆｉｃｅ"),
    "invisible": lambda text: "\u200d\xad\u2063".join(text),
    "ligatures": lambda text: text.replace("ffi", "ﬃ"),
    "homoglyphs": lambda text: text.translate(str.maketrans("oceP", "οсеР")),
    "styled": lambda text: text.replace("o", "𝐨"),
}


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_look_alikes_hide_neither_a_question_nor_a_word_nor_a_copy(disguise):
    question = "人们驾着马车走长路去 Post office 时，路人问马车长几尺，office 的人说路长"
    assert (hidden := disguise(question)) != question
    assert folded(hidden) == folded(question)
    assert cleaned(prose(0) + hidden, probes=(("q", question),)) == "contaminated"
    assert cleaned(prose(0) + question, probes=(("q", hidden),)) == "contaminated"
    assert cleaned(prose(0) + hidden, words=("马车走长路去 post office",)) == "sensitive"


def test_radicals_become_their_characters_and_powers_stay():
    kangxi = "".join(map(chr, range(0x2F00, 0x2F30)))
    assert cleaned(f"{kangxi}⻄⺠10³") == unicodedata.normalize("NFKC", kangxi) + "西民10³"
    assert all(
        unicodedata.category(RADICALS[x]) == "Lo" for x in RADICALS if unicodedata.name(x, "")
    )
    assert folded("10³") != folded("103")


def test_an_advert_is_one_in_traditional_characters_and_in_tags():
    advert = "限時優惠！點擊連結免費領取，全網最低價"
    assert {cleaned(advert), cleaned(f"<div>{advert}</div>")} == {"advertising"}
    assert cleaned("    buy this thing today\n" * 99) == "repetitive"


def test_a_question_and_a_word_are_found_across_the_cuts_of_a_long_line():
    filler, question = prose(1, 2**12) * 64, prose(2, 30)
    text = filler[: 2**18 - 15] + question + " " + filler[:999]
    assert cleaned(text, filters=()) == text
    assert cleaned(text, filters=(), probes=(("q", question),)) == "contaminated"
    assert cleaned(text, filters=(), words=(question,)) == "sensitive"


def test_every_change_is_counted_and_shown_without_a_personal_detail():
    pieces = [
        *"⼈Ａﬁ\u200b\xa0\uf937 \n們",
        "\n\n\n",
        "\n返回首页\n",
        "，13812345678，",
        " a@b.com ",
    ]
    pieces += ["\n```\n", "\n| a |", "\n    x = 1", "$$", '"""', "电话１３８１２３４５６７８，"]
    draw = random.Random(0)
    for seed in range(300):
        text = prose(seed, 20) + "".join(draw.choices(pieces, k=draw.randrange(5))) + "完"
        own = cleaner(simplify=True)
        doc = own.clean(Document("s", "d", text, notes=(Note("any", "电话13812345678"),)))
        assert (doc.text != text) == bool(own.edits), text
        assert {kind for kind, _ in own.examples} == own.edits.keys()
        shown = "".join(x.text for _, x in own.examples) + doc.notes[0].example
        assert "13812345678" not in unicodedata.normalize("NFKC", shown), text


def test_files_that_share_their_imports_keep_them_and_the_account_shows_each_edit(tmp_path):
    head = "from collections import Counter, OrderedDict\n\n\n"
    files = [f"{head}def f{n}():\n    return Counter('{prose(n, 40)}')" for n in range(4)]
    lines = (json.dumps({"content": text}) + "\n" for text in [*files, prose(9) + "⼤⼩"])
    (corpus := tmp_path / "code.jsonl").write_text("".join(lines))
    spec = DataSpec(path=corpus, vocab=300, workers=1)
    findings = prepare_data(spec, Store(tmp_path / "store"), tmp_path / "out").findings
    clean = Path(findings.files["data/clean"])
    assert pq.read_table(clean)["text"].to_pylist() == [*files, prose(9) + "大小"]
    assert findings.metrics["data/edits/radicals"] == 2
    assert Account.read(clean.parent).samples["edits/radicals"][0].text.endswith("⼤⼩")
