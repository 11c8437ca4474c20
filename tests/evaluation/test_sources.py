"""One exam, in every form that it may come in."""

import csv
import io
import json
import shutil
import zipfile
from datetime import date

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from rig.data import write_exam, write_files
from seatrial.core.errors import BadInput
from seatrial.evaluation.spec import EvalSpec
from seatrial.files import tables
from seatrial.stages.evaluate import load_exam

HEADER = ["id", "question", *"ABCD", "answer"]
ROWS = [
    ["0", "中华人民共和国的首都是____。", "NA", "None", "1.50", "007", "A"],
    ["1", '他说"好"，\n然后;走了', "=1+1", "TRUE", " 乙", "1e3", "D"],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


@pytest.fixture
def read(store):
    return lambda path, **changes: load_exam(
        EvalSpec(**{"path": path, "shots": 0} | changes), store
    )


@pytest.fixture
def clean(read, tmp_path):
    return read(write_exam(tmp_path / "clean", {"law": ROWS}))


def delimited(rows, separator=",", end="\n"):
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=end).writerows(rows)
    return text.getvalue()


def workbook(rows, formats=None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell in (cell for row in book.active for cell in row if isinstance(cell.value, str)):
        cell.data_type = "s"
    for place, form in (formats or {}).items():
        book.active[place].number_format = form
    book.save(file := io.BytesIO())
    return file.getvalue()


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


TITLED = [["法学试题"], [], [name.swapcase() for name in HEADER], ROWS[0], [""] * 7, ROWS[1]]
NUMERIC = [HEADER, [0, *ROWS[0][1:4], 1.5, 7, "a"], ROWS[1]]
HUB_MMLU = [{"question": r[1], "choices": r[2:6], "answer": "ABCD".index(r[6])} for r in ROWS]
FORMS = {
    "gbk": ("val/law_val.csv", delimited([HEADER, *ROWS], end="\r\n").encode("gbk")),
    "utf16_tabs": ("val/law_val.csv", delimited([HEADER, *ROWS], "\t").encode("utf-16")),
    "bom_title": ("VAL/Law_Val.CSV", delimited(TITLED, ";").encode("utf-8-sig")),
    "chinese_header": ("law.csv", delimited([["编号", "题目", *"ABCD", "答案"], *ROWS])),
    "cmmlu": ("val/law.csv", delimited([["", "Question", *"ABCD", "Answer"], *ROWS])),
    "xlsx": ("law.xlsx", workbook(TITLED)),
    "xlsx_numbers": ("law.xlsx", workbook(NUMERIC, {"E2": "0.00", "F2": "000"})),
    "jsonl": ("law_val.jsonl", "\n\n".join(map(json.dumps, RECORDS)).replace('"1.50"', "1.50")),
    "json": ("law.json", json.dumps(RECORDS)),
    "hub_ceval": ("law/val-00000-of-00001.parquet", parquet(RECORDS)),
    "hub_mmlu": ("law/validation-00000-of-00001.parquet", parquet(HUB_MMLU)),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_exam_in_a_folder_and_in_a_zip(read, clean, tmp_path, form):
    folder = write_files(tmp_path / "试题", dict([FORMS[form]]))
    assert read(folder) == clean
    assert read(shutil.make_archive(tmp_path / "exam", "zip", tmp_path, "试题")) == clean
    assert [list(question.options) for question in clean[0].questions] == [r[2:6] for r in ROWS]


def test_one_table_is_an_exam_and_finds_its_examples_beside_it(read, tmp_path):
    write_exam(tmp_path / "exam", {"law": ROWS[:1]})
    write_exam(tmp_path / "exam", {"law": ROWS[1:]}, "dev")
    assert read(tmp_path / "exam/val/law_val.csv", shots=1) == read(tmp_path / "exam", shots=1)


def test_mmlu_has_no_header(read, clean, tmp_path):
    write_files(tmp_path / "mmlu", {"test/law_test.csv": delimited(row[1:] for row in ROWS)})
    assert read(tmp_path / "mmlu", name="mmlu", split="test")[0].questions == clean[0].questions


def test_a_zips_entries_stay_inside_the_store(read, clean, tmp_path):
    with zipfile.ZipFile(tmp_path / "exam.zip", "w") as archive:
        archive.writestr("../../../../val/law_val.csv", delimited([HEADER, *ROWS]))
    assert read(tmp_path / "exam.zip") == clean
    assert not (tmp_path / "val").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("law.jsonl", json.dumps(RECORDS[0]) + "\n{", r"law\.jsonl, line 2 is not JSON"),
        ("law.jsonl", "[" * 100_000, "nested too deeply"),
        ("law.json", json.dumps([RECORDS[0] | dict.fromkeys("BCD")]), "record 1 does not have 2"),
        ("law.xlsx", workbook([HEADER, [*ROWS[0][:5], date(2020, 1, 2), "A"]]), "line 2.*cell F2"),
        ("law.jsonl", json.dumps(RECORDS[0] | {"A": "\ud83d"}), "half of a character"),
        ("law.jsonl", json.dumps(RECORDS[0] | {"answer": ["A", "E"]}), "the answer 'A, E'"),
        ("law.xlsx", "a,b", "cannot be read as a workbook"),
        ("law.parquet", "a,b", "cannot be read as Parquet"),
        ("law.zip", "a,b", "cannot be unpacked"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_a_broken_file_is_named_with_its_place(read, tmp_path, name, content, message):
    with pytest.raises(BadInput, match=message):
        read(write_files(tmp_path, {name: content}) / name, strict=True)


def test_a_zip_that_unpacks_past_the_limit_is_refused(read, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_UNPACKED_MIB", 1)
    with zipfile.ZipFile(tmp_path / "exam.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("val/law_val.csv", " " * 2**21)
    with pytest.raises(BadInput, match="more than 1 MiB"):
        read(tmp_path / "exam.zip")


def test_a_data_set_is_found_by_its_name_in_the_hubs_cache(read, clean, tmp_path, monkeypatch):
    commit, (name, content) = "0" * 40, FORMS["hub_ceval"]
    files = {"refs/main": commit, f"snapshots/{commit}/{name}": content}
    write_files(tmp_path / "hub/datasets--school--exam", files)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert read("school/exam") == clean
    with pytest.raises(BadInput, match="could not be fetched"):
        read("school/other")


def test_a_splits_folder_is_read_whole_and_nothing_beside_it(read, clean, tmp_path):
    table = delimited([[*HEADER, "序号", "subject"], *([*row, 9, row[6]] for row in ROWS)])
    names = ("val/law_val.csv", "val/unit_test.csv", "val/all.csv", "old/law_val.csv")
    others = {"val/law_val.xlsx": workbook([HEADER]), "val/meta.json": "{}"}
    folder = write_files(tmp_path / "exam", dict.fromkeys(names, table) | others)
    found = {subject.handle: subject.questions for subject in read(folder)}
    assert found == dict.fromkeys(("all", "law", "unit_test"), clean[0].questions)
    with pytest.raises(BadInput, match="both hold law"):
        read(write_files(folder, {"val/law.csv": table}))


@pytest.mark.parametrize(
    ("text", "line"),
    [('q,a,b,c,d,A\nq,"a"x,b,c,d,A', 2), ("q;a;b;c;d;A\n" + "q,a,b,c,d,A\n" * 2, 1)],
)
def test_a_broken_row_is_named_without_a_header_too(read, tmp_path, text, line):
    with pytest.raises(BadInput, match=f"line {line}"):
        read(write_files(tmp_path / "mmlu", {"val/law.csv": text}), name="mmlu", strict=True)
