"""The right field is read, and whatever a reader leaves out or guesses is counted."""

import csv
import gzip
import io
import json
import random
import tarfile
import zipfile
from collections import Counter

import pytest

from rig.data import prose, write_files
from seatrial.core.errors import BadInput
from seatrial.core.store import Store
from seatrial.core.updates import Notice
from seatrial.stages.data.corpus import find_corpus
from seatrial.stages.data.readers import read_documents
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.data.stage import prepare_data

LONG, OTHER = prose(0, 120), prose(1, 60)


def read(folder, files, key=None):
    docs = list(read_documents(find_corpus(write_files(folder, files)).files, {"*": key}))
    notes = Counter(note.kind for doc in docs for note in doc.notes for _ in range(note.count))
    return [doc.dropped or doc.text for doc in docs], notes


def lines(*records):
    return {"x.jsonl": "\n".join(map(json.dumps, records))}


@pytest.mark.parametrize(
    ("record", "notes"),
    [
        ({"id": "a" * 64, "url": "https://a.cn/" + "b" * 9000, "text": LONG}, {}),
        ({"text": "题", "content": LONG}, {"other_fields": 1}),
        ({"text": "", "body": LONG}, {}),
        ({"text": LONG, "content": f"<html>{LONG * 9}</html>"}, {"other_fields": 1}),
        ({"article": LONG, "summary": {"text": OTHER[:50]}}, {"other_fields": 1}),
        ({"picture": "QUJD" * 9000, "说明": LONG}, {}),
        ({"name": "ab", "稿件": LONG}, {"text_field": 1}),
        ({"title": "题", "text": LONG, "notes": [OTHER]}, {"other_fields": 2}),
    ],
    ids=range(8),
)
def test_the_text_is_told_from_titles_links_and_markup(tmp_path, record, notes):
    assert read(tmp_path, lines(record)) == ([LONG], notes)


def test_a_question_is_not_taken_without_its_answer_and_the_two_can_be_joined(tmp_path):
    files = lines({"answer": "是", "question": LONG})
    with pytest.raises(BadInput, match="no plain text field"):
        read(tmp_path, files)
    assert read(tmp_path, files, "question+answer") == ([f"{LONG}\n是"], {})


def test_records_may_differ_in_their_field(tmp_path):
    records = [{"text": LONG}, {"正文": OTHER}, {"text": ["甲", None, "乙"]}, {"title": "题"}]
    assert read(tmp_path, lines(*records)) == (
        [LONG, OTHER, "甲\n乙", "unreadable"],
        {"other_text_field": 1},
    )


def test_a_conversation_keeps_every_turn_in_either_form(tmp_path):
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "问"}]},
        {"role": "assistant", "content": LONG},
    ]
    assert read(tmp_path, lines({"messages": turns})) == ([f"问\n{LONG}"], {"conversations": 1})


@pytest.mark.parametrize(
    ("name", "content", "texts", "notes"),
    [
        (
            "x.csv",
            'id,text\n1,"a \\"b, c\\" d"\n2,C:\\data\n3,"two\n\\"lines\\""\n4,"D:\\\\"\n',
            ['a "b, c" d', "C:\\data", 'two\n"lines"', "D:\\"],
            {"backslash_quotes": 3},
        ),
        ("x.csv", 'id,text\n1,"C:\\"\n2,"a ""b"""\n', ["C:\\", 'a "b"'], {}),
        ("x.tsv", 'n\ttext\n7\t"a\n8\tb\n9\tc"\n', ['"a', "b", 'c"'], {"plain_quotes": 1}),
        ("x.tsv", 'n\ttext\n7\t"if a:\n\tb"\n', ["if a:\n\tb"], {}),
        ("x.csv", 'n,text\n7,"a\nb, c"\n', ["a\nb, c"], {}),
        ("x.csv", f"text,text\n{LONG},{OTHER}\n", [LONG], {"other_fields": 1}),
        ("a.py", "import os\n", ["import os\n"], {}),
        ("x.txt.gz", gzip.compress(b"one ") + gzip.compress(b"two"), ["one two"], {}),
        ("x.txt", "a\ufffdb", ["a\ufffdb"], {"unknown_characters": 1}),
    ],
    ids=range(9),
)
def test_each_way_of_saving_gives_the_text_as_it_was(tmp_path, name, content, texts, notes):
    assert read(tmp_path, {name: content}) == (texts, notes)


def test_a_tar_gives_its_documents_and_counts_its_other_files(tmp_path):
    files = {"a.txt": LONG, "b.png": "x", "c/d.jsonl": json.dumps({"text": OTHER}), "._a.txt": "x"}
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        tar.add(write_files(tmp_path / "in", files), "in")
    whole = packed.getvalue()
    assert read(tmp_path / "a", {"x.tgz": whole}) == ([LONG, OTHER], {"archived_files": 1})
    assert read(tmp_path / "b", {"x.tar.gz": whole[:-60]})[0][-1] == "unreadable"


def test_a_word_file_keeps_its_notes_numbers_and_boxes(tmp_path):
    def run(text):
        return f"<r><t>{text}</t></r>"

    item = '<p><pPr><numPr><numId val="1"/></numPr></pPr>{}</p>'.format
    cells = f"<tc><p>{run('甲')}</p></tc>"
    cells += f"<sdt><sdtContent><tc><p>{run('乙')}</p></tc></sdtContent></sdt>"
    box = f"<r><txbxContent><p>{run('框')}</p></txbxContent></r>"
    parts = {
        "document": item(run("总则") + '<r><footnoteReference id="2"/></r>')
        + item(run("附则") + "<del><r><delText>旧</delText></r></del>" + box)
        + f'<tbl><tr>{cells}</tr></tbl><p><r><OLEObject ProgID="Equation.3"/></r></p>',
        "footnotes": f'<footnote id="2"><p>{run("注")}</p></footnote>',
        "header1": f"<p>{run('页眉')}</p>",
        "numbering": '<abstractNum abstractNumId="0"><lvl><start val="19"/><lvlText val="第%1条"/>'
        '<numFmt val="chineseCounting"/></lvl></abstractNum>'
        '<num numId="1"><abstractNumId val="0"/></num>',
    }
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, inner in parts.items():
            archive.writestr(f"word/{name}.xml", f'<root xmlns="w">{inner}</root>')
    (text,), notes = read(tmp_path, {"x.docx": packed.getvalue()})
    assert [line for line in text.split("\n") if line] == [
        *("第十九条 总则[^f2]", "第二十条 附则", "框", "| 甲 | 乙 |", "| --- | --- |", "[^f2]: 注")
    ]
    assert notes == {"comments": 1, "embedded_objects": 1, "running_heads": 1}


@pytest.mark.parametrize("seed", range(20))
def test_every_long_string_is_in_a_document_or_is_counted(tmp_path, seed):
    draw, records = random.Random(seed), [{"text": LONG * 9}]
    names = ["text", "content", "title", "extra", "body", "messages"]
    shapes = (lambda x: x, lambda x: [x], lambda x: {"text": x}, lambda x: [{"value": x}])
    for number in range(20):
        own = enumerate(draw.sample(names, draw.randint(1, 3)))
        records.append({k: draw.choice(shapes)(f"<{number}.{n}>{OTHER}") for n, k in own})
    files = find_corpus(write_files(tmp_path, lines(*records))).files
    docs = list(read_documents(files, {}))
    for number, record in enumerate(records[1:]):
        own = [doc for doc in docs if doc.source.split(":")[1].split(".")[0] == str(number + 2)]
        kept = sum(doc.text.count(f"<{number}.") for doc in own)
        noted = sum(n.count for doc in own for n in doc.notes if n.kind == "other_fields")
        assert kept + noted == len(record) or [doc.dropped for doc in own] == ["unreadable"]


@pytest.mark.parametrize("separator", [",", "\t"])
def test_whatever_pythons_csv_writes_is_read_back(tmp_path, separator):
    draw = random.Random(0)
    texts = ["x" + "".join(draw.choices('ab ,\t"\\\n', k=8)) + "y" for _ in range(300)]
    csv.writer(table := io.StringIO(), delimiter=separator).writerows(
        [("id", "text"), *enumerate(texts)]
    )
    assert read(tmp_path, {"x.csv": table.getvalue()}) == (texts, {})


def test_the_stage_shows_each_count_with_an_example(tmp_path):
    files = lines(*({"title": "题", "text": prose(n)} for n in range(3)))
    spec, heard = DataSpec(path=write_files(tmp_path / "c", files), vocab=300, workers=1), []
    data = prepare_data(spec, Store(tmp_path / "store"), tmp_path, heard.append)
    assert data.findings.metrics["data/read/other_fields"] == 3
    assert any("x.jsonl:1: title" in one.text for one in heard if isinstance(one, Notice))
