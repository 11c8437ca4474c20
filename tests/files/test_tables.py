import datetime
import gzip
import json
import random
import re

import openpyxl
import pytest

from seatrial.core.errors import BadInput
from seatrial.files.audit import Audit
from seatrial.files.names import Columns
from seatrial.files.tables import Row, as_typed, note_unused, read_table

CLEAN = "question,A\n问题一,NA\n问题二,007\n"
QUOTES = ('"', '""')
EXPECTED = [{"question": "问题一", "a": "NA"}, {"question": "问题二", "a": "007"}]


def cells_of(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.cells for row in read_table(tmp_path / "t.csv", ["question", "A"])]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("gbk"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("question,A", " Question , a "),
        "期末考试,\n\n" + CLEAN,
        CLEAN.replace("\n", "\n,\n\n"),
        CLEAN.replace("问题二", "question,A\n问题二"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_cells(tmp_path, content):
    assert cells_of(tmp_path, content) == EXPECTED


@pytest.mark.parametrize("header", ["question, A", '"问题", "A"', "问题, 甲"])
def test_a_space_after_each_separator_goes_whichever_column_is_required(tmp_path, header):
    (file := tmp_path / "t.csv").write_text(f'{header}\nq, "x, y"\n', "utf-8")
    (row,) = read_table(file, ["question"], {"问题": "question", "甲": "a"})
    assert row.cells == {"question": "q", "a": "x, y"}


def test_a_space_that_only_a_cell_has_is_kept(tmp_path):
    assert cells_of(tmp_path, "question,A\nq, x\n") == [{"question": "q", "a": " x"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('question,A\n"two\nlines",x\nshort\n', "line 4 has 1 cell"),
        ("question,A\n1,2,3\n", "line 2 has 3 cells"),
        ('question,A\n"open,x\nmore,y\n', "line 2.*quotes"),
        (("question,A\n" + "问题" * 9 + ",答").encode()[:-1], "line 2 has a damaged character"),
        ("text,A\nq,x\n", "no header with the columns question, A"),
        ("question,A,a\nq,x,y\n", "two columns named a"),
    ],
)
def test_a_broken_table_is_named_by_line(tmp_path, content, message):
    with pytest.raises(BadInput, match=message):
        cells_of(tmp_path, content)


def audited(file, required=("q", "a"), **options):
    rows = read_table(file, required, audit=(audit := Audit()), **options)
    return [[row.cells.get(name) for name in required] for row in rows], audit.counts


BAD_CSV_ROWS = ["one cell", "1,2,3", '"never closed,x', '"said "so" twice",x', "\ufffd,x"]
BAD_JSON_LINES = [
    *('{"q": "cut', "[1]", '{"q": "\\ud83d", "a": "x"}', '{"q": "\ufffd", "a": "x"}'),
    *('{"q": "1", "a": "x", "a": "y"}', '{"q": "1", "a": "x", "A": "y"}'),
    '{"q": "1", "a": "x", "m": [{"k": 1, "k": 2}]}',
]


@pytest.mark.parametrize("name", ["t.csv", "t.txt", "t.jsonl", "t.json", "t.jsonl.gz"])
def test_every_row_is_either_read_or_counted(tmp_path, name):
    for seed in range(30):
        chance = random.Random(seed)
        is_json = "json" in name
        good = [[f"问题 {n}", chance.choice(["甲", "a, b", 'a "b"', "a\nb"])] for n in range(6)]
        lines = [
            json.dumps({"q": q, "a": a}) if is_json else f'{q},"{a.replace(*QUOTES)}"'
            for q, a in good
        ]
        bad = chance.sample(BAD_JSON_LINES if is_json else BAD_CSV_ROWS, 2)
        for place, line in zip(sorted(chance.sample(range(7), 2))[::-1], bad, strict=True):
            lines.insert(place, line)
        content = "\n".join(["q,a"] * (not is_json) + lines).encode()
        (file := tmp_path / name).write_bytes(gzip.compress(content) if "gz" in name else content)
        assert audited(file) == (good, {"left_out/bad_rows": 2}), lines
        for audit in (None, Audit(strict=True)):
            with pytest.raises(BadInput, match=r"line \d"):
                read_table(file, ["q", "a"], audit=audit)


def test_a_bad_row_whose_end_cannot_be_told_refuses_the_table(tmp_path):
    (file := tmp_path / "t.csv").write_text('q,a\n1,2\n"a poem\nsecond line\nthird, line\n')
    with pytest.raises(BadInput, match=r"line 3.*quotes"):
        audited(file)


def test_the_later_lines_of_a_bad_cell_are_no_rows(tmp_path):
    text = 'q,a\n1,"he said "go"\nand left\nfirst, the end"\n2,y\n'
    (file := tmp_path / "t.csv").write_text(text)
    assert audited(file) == ([["2", "y"]], {"left_out/bad_rows": 1})


def test_stray_quotes_do_not_run_unquoted_rows_together(tmp_path):
    rows = [['"Hi" he said', "1"], ['"open', "2"], ["plain", "3"], ['closed"', "4"]]
    (file := tmp_path / "t.tsv").write_text("\n".join(map("\t".join, [["q", "a"], *rows])))
    assert audited(file) == (rows, {"guessed/quotes": 2})


def test_titles_and_repeated_headers_are_counted_and_a_long_cell_is_read(tmp_path):
    (file := tmp_path / "t.csv").write_text(f"My list\nq,a\n1,{'x' * 140_000}\nQ,A\n2,y\n")
    counts = {"left_out/title_rows": 1, "left_out/headers": 1}
    assert audited(file) == ([["1", "x" * 140_000], ["2", "y"]], counts)


RECORDS = [{"q": "一", "a": "1"}, {"q": "二", "a": "2"}]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        RECORDS,
        {"version": 2, "data": RECORDS},
        {"mine": RECORDS},
        {"x1": RECORDS[0], "x2": RECORDS[1]},
        {"q": {"0": "一", "1": "二"}, "a": {"0": 1, "1": 2}},
        {"q": ["一", "二"], "a": ["1", "2"]},
        {"columns": ["q", "a"], "index": [0, 1], "data": [["一", 1], ["二", 2]]},
    ],
)
def test_json_in_its_usual_shapes_gives_the_records(tmp_path, document, indent):
    (file := tmp_path / "t.json").write_text(json.dumps(document, indent=indent))
    assert audited(file) == ([["一", "1"], ["二", "2"]], {})


def test_one_object_is_one_record_and_two_splits_are_refused(tmp_path):
    (file := tmp_path / "t.json").write_text(
        json.dumps({"q": "1", "a": "2", "turns": [{"role": "user"}]}, indent=1)
    )
    assert audited(file) == ([["1", "2"]], {})
    file.write_text(json.dumps({"train": RECORDS, "test": RECORDS}))
    with pytest.raises(BadInput, match="several keys: train, test"):
        audited(file)


def test_every_sheet_with_the_header_is_read_and_the_rest_is_counted(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["How to fill this in"])
    day = datetime.date(2024, 3, 4)
    for name, rows in {
        "一": [["q", "a", "added"], ["1", "x", day], ["2", day, day], ["3", "=1+1", day]],
        "二": [["Title"], ["a", "q"], ["y", "4"], [None, "5"], ["z", "6"]],
        "old": [["q", "a"], ["7", "w"]],
    }.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book["old"].sheet_state = "hidden"
    book["二"].merge_cells("A3:A4")
    book["二"].row_dimensions[5].hidden = True
    book.save(file := tmp_path / "t.xlsx")
    assert audited(file) == (
        [["1", "x"], ["4", "y"], ["5", "y"], ["6", "z"]],
        {"left_out/sheets": 2, "left_out/bad_rows": 2, "left_out/title_rows": 1}
        | {"guessed/lost_columns": 1, "guessed/hidden_rows": 1, "guessed/merged_cells": 1},
    )
    assert [row.sheet for row in read_table(file, ["q"], audit=Audit())][-4:] == [*"一二二二"]


def test_an_old_workbook_is_read_and_another_kind_is_refused_by_name(tmp_path):
    xlwt = pytest.importorskip("xlwt", reason="it writes the .xls file")
    sheet = (book := xlwt.Workbook()).add_sheet("s")
    for row, cells in enumerate([["q", "a"], ["问", 7], [2.5, True]]):
        for column, value in enumerate(cells):
            sheet.write(row, column, value)
    book.save(file := tmp_path / "t.xls")
    assert audited(file) == ([["问", "7"], ["2.5", "TRUE"]], {})
    with pytest.raises(BadInput, match=r"a \.ods file"):
        audited(file.rename(tmp_path / "t.ods"))


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ('[{"n": 3, "ok": true}]', [{"n": 3, "ok": True}]),
        ("[{'n': -3.5, 'ok': None, 's': \"it's\"}]", [{"n": -3.5, "ok": None, "s": "it's"}]),
        ("['a' 'b c'\n 'd']", ["a", "b c", "d"]),
        (
            "{'text': array(['a'], dtype=object), 'at': array([1, 2])}",
            {"text": ["a"], "at": [1, 2]},
        ),
        ("[1] is a citation", None),
        ("['a', print(1)]", None),
        ("plain", None),
    ],
)
def test_a_cell_that_holds_a_list_or_an_object_can_be_had_parsed(cell, value):
    assert Row("", {"x": cell}).structured("x") == value


def test_structured_numbers_are_numbers_that_keep_their_text(tmp_path):
    (file := tmp_path / "t.jsonl").write_text('{"x": [2.50, 3, "4"]}')
    found = read_table(file, [])[0].structured("x")
    assert (json.dumps(found), [*map(as_typed, found)]) == ('[2.5, 3, "4"]', ["2.50", "3", "4"])


def test_unused_columns_are_counted_unless_they_are_empty_or_ids(tmp_path):
    (file := tmp_path / "t.csv").write_text(
        ",序号,q,Hint,empty,,user_id\n0,1,x,h,,stray,u\n", "utf-8"
    )
    note_unused(read_table(file, ["q"]), ["q"], audit := Audit())
    assert audit.counts == {"left_out/columns": 2}
    assert "Hint is 'h'" in audit.notices[0]


def test_a_note_in_a_header_is_passed_over_only_if_it_changes_nothing():
    names = Columns({"答案": "answer", "answer": "answer", "tokens": "tokens"})
    typed = ["*答案（必填）", "答案 (Answer)", "答案（模型）", "Tokens (B)"]
    assert [*map(names.ours, typed)] == ["answer", "answer", None, None]
    counted = names.with_units(re.compile("b"))
    for header in ("Tokens (B)", "tokens_b", "Tokens/B", "tokens [in B]"):
        assert (counted.ours(header), counted.unit_of(header)) == ("tokens", "b")
