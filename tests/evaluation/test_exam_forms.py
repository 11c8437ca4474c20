"""Questions, options and answers as people and public data sets write them."""

import csv
import io
import json
import random
import zipfile

import openpyxl
import pytest

from rig.data import write_files
from seatrial.core.errors import BadInput
from seatrial.evaluation.spec import EvalSpec
from seatrial.files.audit import Audit
from seatrial.stages.data.contamination import Contamination, probes_of
from seatrial.stages.evaluate import load_exam

RIVERS = ["长江", "黄河", "淮河", "珠江"]
LETTERED = dict(zip("ABCD", RIVERS, strict=True))
HEADER = "id,question,A,B,C,D,answer\n"
TABLE = HEADER + "0,最长？,长江,黄河,淮河,珠江,A\n"


@pytest.fixture
def read(store, tmp_path):
    def read(files, path="", **changes):
        spec = EvalSpec(
            **{"path": write_files(tmp_path / "exam", files) / path, "shots": 0} | changes
        )
        return load_exam(spec, store, audit=(audit := Audit(spec.strict))), audit.counts

    return read


def lines(*records):
    return "".join(json.dumps(one) + "\n" for one in records)


def table(*records):
    writer = csv.DictWriter(text := io.StringIO(), {name: 0 for one in records for name in one})
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, text in sheets.items():
        sheet = book.create_sheet(name)
        for row in csv.reader(text.splitlines()):
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def columns(name, marks="ABCD"):
    return {name.format(mark): river for mark, river in zip(marks, RIVERS, strict=True)}


LABELLED = [f"({letter}){river}" for letter, river in LETTERED.items()]
FORMS = [
    ({**columns("选项{}"), "Correct Answer": "ｂ"}, None),
    ({**columns("{}选项"), "正确答案": "（B）"}, None),
    ({**columns("op{}", "abcd"), "answer": "B. 黄河"}, None),
    ({**columns("Option_{}", "1234"), "key": "黄河"}, None),
    ({**columns("选项{}", "一二三四"), "答案": "2"}, "guessed/answers_from_1"),
    ({"options": LABELLED, "label": "B", "answer": None}, "changed/option_labels"),
    ({"options": RIVERS, "answer": "B", "answer_index": 1, "src": "atlas"}, None),
    ({"options": dict(reversed(LETTERED.items())), "answer": ["B"]}, None),
    ({"choices": {"text": RIVERS, "label": [*"1234"]}, "answerKey": "2"}, None),
    ({"choices": [{"key": x, "value": y} for x, y in LETTERED.items()], "gold": "b"}, None),
    ({"mc1_targets": {"choices": RIVERS, "labels": [0, 1, 0, 0]}}, None),
    ({"target_scores": dict(zip([f"{x} " for x in RIVERS], [0, 1, 0, 0], strict=True))}, None),
    ({"选项": "A．长江 B．黄河 C．淮河 D．珠江", "答案": "选项B"}, None),
    ({"选项": "|".join(RIVERS), "答案": "B"}, "guessed/split_options"),
    ({"question": "哪条？\n" + "\n".join(LABELLED) + "\n答案：B"}, "guessed/inline_options"),
    ({"question": f"哪条？\n{' '.join(LABELLED)}\n答案：B\n解析：它黄"}, "guessed/inline_options"),
    ({"Options": "A 长江\nB 黄河\nC 淮河\nD 珠江", "Answer": "B"}, "guessed/split_options"),
    ({"options": "a ) 长江 , b ) 黄河 , c ) 淮河 , d ) 珠江", "correct": "b"}, None),
    ({"choice": [{"text": x, "correct": x == "黄河"} for x in RIVERS]}, None),
    ({"options": RIVERS, "answer": "B", "answer_index": 3}, "guessed/two_answers"),
    ({**LETTERED, "answer": "B", "image": "map.png"}, "left_out/columns"),
]


@pytest.mark.parametrize(("name", "written"), [("s.jsonl", lines), ("s.csv", table)])
@pytest.mark.parametrize(("record", "noted"), FORMS, ids=range(len(FORMS)))
def test_each_form_is_the_same_question(read, name, written, record, noted):
    (subject,), counts = read({name: written({"question": "哪条？"} | record)})
    (one,) = subject.questions
    assert (one.text, [x.strip() for x in one.options], one.answer) == ("哪条？", RIVERS, "B")
    assert counts == ({noted: 1} if noted else {})


def test_a_letter_column_shows_that_the_answer_is_a_text(read):
    record = {"question": "哪型？", "options": [*"BCA"], "answer": "C", "answer_idx": "B"}
    (subject,), counts = read({"s.jsonl": lines(record | {"choice_type": "multi"})})
    assert ([(x.answer, x.several) for x in subject.questions], counts) == ([("B", False)], {})


@pytest.mark.parametrize("key", ["example", "questions"])
def test_an_object_may_list_the_questions(read, key):
    asked = "哪条？\n" + " ".join(LABELLED)
    records = [{"question": asked * n, "answer": [*"BC"[:n]]} for n in (1, 2)]
    (subject,), counts = read({"s.json": json.dumps({key: records})})
    assert ([x.answer for x in subject.questions], counts["left_out/bad_rows"]) == (["B"], 1)


@pytest.mark.parametrize("is_keyed", [True, False])
def test_answers_in_brackets_are_not_shown_to_the_model(read, is_keyed):
    rows = [{"题目": f"P(A)是（ {x} ）", **LETTERED, "答案": x * is_keyed} for x in "BC"]
    (subject,), counts = read({"s.csv": table(*rows)})
    assert [(x.text, x.answer) for x in subject.questions] == [("P(A)是（ ）", x) for x in "BC"]
    assert counts == {"changed/shown_answers": 2}


def test_other_splits_and_other_types_are_not_asked(read):
    rows = [("val", "单选题", "A"), ("train", "单选题", "B"), ("val", "排序题", "BADC")]
    records = [{"题目": "问", **LETTERED, "split": x, "题型": y, "答案": z} for x, y, z in rows]
    (subject,), counts = read({"s.csv": table(*records)})
    assert [one.answer for one in subject.questions] == ["A"]
    assert counts == {"left_out/other_splits": 1, "left_out/bad_rows": 1}


def test_a_workbooks_numbers_are_as_it_shows_them(read):
    (book := openpyxl.Workbook()).active.append(["question", "answer", *"ABCD"])
    book.active.append(["几？", "A", 1 / 3, -1.5, 2.5, 0.125])
    for cell, form in zip(book.active[2][2:], ["# ?/?", "# ??/??", "0", "0.00"], strict=True):
        cell.number_format = form
    book.save(file := io.BytesIO())
    (one,) = read({"s.xlsx": file.getvalue()})[0][0].questions
    assert one.options == ("1/3", "-1 1/2", "3", "0.13")


def test_arcs_first_form_has_the_options_inside_the_question(read):
    choices = [{"text": river, "label": letter} for letter, river in LETTERED.items()]
    record = {"question": {"stem": "哪条？", "choices": choices}, "answerKey": "D"}
    (one,) = read({"s.jsonl": lines(record)})[0][0].questions
    assert (one.text, one.right_options) == ("哪条？", ["珠江"])


def test_the_number_of_options_varies_by_question(read):
    more = {"E": "None", "F": "NA", "G": "1/2", "H": "007"}
    records = [LETTERED | more | {"answer": "H"}, LETTERED | {"answer": "A"}]
    records.append({"A": "对", "B": "错", "answer": "FALSE"})
    (subject,), counts = read({"s.csv": table(*({"题干": "问"} | one for one in records))})
    assert [one.right_options for one in subject.questions] == [["007"], ["长江"], ["错"]]
    assert (subject.questions[0].options[4:], counts) == (tuple(more.values()), {})


@pytest.mark.parametrize(
    "options",
    [
        ["A、B", "B、C", "C、D"],
        ["(a)和(b)", "(b)和(c)", "(c)和(d)"],
        ["A.D. 100", "B.C. 200"],
        ["A 型", "B 型", "C 型"],
        ["A. Lincoln", "G. Washington", "C. Darwin"],
        ["C. elegans", "A. thaliana", "B. subtilis"],
        ["1.5", "2.5", "3.5"],
    ],
)
def test_letters_that_are_no_labels_stay(read, options):
    (subject,), counts = read(
        {"s.jsonl": lines({"question": "?", "choices": options, "answer": "A"})}
    )
    assert ([*subject.questions[0].options], counts) == (options, {})


def test_letters_in_a_stem_are_no_options(read):
    stem = "A、B两地相距多远？"
    (subject,), _ = read({"s.csv": table({"题目": f"{stem} A、1 B、2 C、3", "答案": "C"})})
    assert (subject.questions[0].text, subject.questions[0].options) == (stem, ("1", "2", "3"))


@pytest.mark.parametrize(
    ("options", "keys", "changes", "answers", "noted"),
    [
        (RIVERS, [0, 3], {}, "A D", None),
        (RIVERS, [1, 3], {}, "B D", "guessed/answers_from_0"),
        (RIVERS, [1, 3], {"answers_from": 1}, "A C", None),
        (RIVERS, [1, 4], {}, "A D", "guessed/answers_from_1"),
        (RIVERS, ["0.0", "2.0"], {}, "A C", None),
        (RIVERS, [0, 0, 4], {}, "A A", "left_out/bad_rows"),
        (RIVERS, [-1, -1], {}, "None None", None),
        ([2, 4, 6, 8], [2, 8], {}, "A D", None),
        (["Mg", "C", "Al", "S"], ["C", "A"], {}, "C A", None),
        (["O", "A", "B", "AB"], ["A", "O", "AB"], {}, "B A D", None),
        (["No", "Yes"], [True, False], {}, "B A", None),
        (RIVERS, ["dba", "A，C", ["C", "B"], "A"], {}, "ABD AC BC A", "guessed/several_answers"),
        (
            RIVERS,
            [[0, 2], [0, 1, 0, 1], ["淮河", "长江"]],
            {},
            "AC BD AC",
            "guessed/several_answers",
        ),
    ],
)
def test_answers_are_read_as_the_whole_table_writes_them(
    read, options, keys, changes, answers, noted
):
    records = [{"question": f"{n}?", "choices": options, "answer": x} for n, x in enumerate(keys)]
    (subject,), counts = read({"s.jsonl": lines(*records)}, **changes)
    assert " ".join(str(one.answer) for one in subject.questions) == answers
    assert [*counts] == [noted] * bool(noted)
    assert {one.several for one in subject.questions} == {noted == "guessed/several_answers"}


def test_a_questions_type_says_whether_several_may_be_right(read):
    rows = [
        {"题目": "问", **LETTERED, "题型": kind, "答案": "A"} for kind in ("单选题", "多项选择题")
    ]
    assert [one.several for one in read({"s.csv": table(*rows)})[0][0].questions] == [False, True]


def test_questions_without_options_get_theirs_from_their_answers(read):
    wrong = {f"Incorrect Answer {n}": river for n, river in enumerate(RIVERS[1:], 1)}
    rows = [{"Question": f"{n}?", "Correct Answer": "长江", **wrong} for n in range(9)]
    files = {"a.csv": table(*rows), "b.jsonl": lines({"question": "Wet?", "answer": False})}
    (shuffled, judged), counts = read(files)
    assert {(*one.right_options, len(one.options)) for one in shuffled.questions} == {("长江", 4)}
    assert len({one.answer for one in shuffled.questions}) > 1
    assert judged.questions[0].right_options == ["False"]
    assert counts == {"changed/shuffled_options": 9, "guessed/true_or_false": 1}


def test_a_passage_is_kept_and_gives_its_question_away(read):
    passage = "甲河比乙河长三百里，乙河又比丙河长二百里，丁河最短。"
    exam, counts = read(
        {"s.csv": table({"材料": passage, "题目": "谁长？", **LETTERED, "答案": "A"})}
    )
    assert (exam[0].questions[0].with_passage, counts) == (f"{passage}\n谁长？", {})
    assert Contamination(probes_of(exam)).questions_in(f"题：{passage}谁长？") == ["s 0"]


def test_sheets_are_subjects_or_splits(read):
    exam, counts = read({"a.xlsx": workbook(地理=TABLE, 历史=TABLE, 说明="请作答")}, "a.xlsx")
    assert ([one.handle for one in exam], counts) == (["历史", "地理"], {"left_out/sheets": 1})
    splits = workbook(dev=TABLE.replace("最长", "最清"), val=TABLE)
    (subject,), counts = read({"b.xlsx": splits}, "b.xlsx", shots=1)
    assert ([x.text for x in subject.examples + subject.questions], counts) == (
        ["最清？", "最长？"],
        {},
    )


def test_every_file_of_a_split_is_read_or_named(read):
    names = ("geo_val.csv", "geo_val - Copy.csv", "geo_val（2）.csv", "law.txt", "copy_editing.csv")
    files = dict.fromkeys(names, TABLE) | {"geo_val (3).csv": TABLE * 2, "README.md": "?"}
    files |= {"notes.txt": "记得核对", "art.docx": "?", "part (1).csv": TABLE}
    exam, counts = read({f"val/{name}": text for name, text in files.items()} | {"old.csv": TABLE})
    assert [one.handle for one in exam] == ["copy_editing", "geo", "law", "part"]
    lost = {"copies": 2, "changed_copies": 1, "unread_files": 2, "other_files": 1}
    assert counts == {f"left_out/{name}": count for name, count in lost.items()}


def test_a_mapping_beside_a_zip_names_its_subjects(read):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("val/geo_val.csv", TABLE)
        archive.writestr("val/art_val.ods", "?")
    mapping = json.dumps({"geo": {"name": "地理", "category": "Other"}}, indent=1)
    (subject,), counts = read({"exam.zip": packed.getvalue(), "mapping.json": mapping})
    assert (subject.name, subject.category) == ("地理", "Other")
    assert counts == {"left_out/unread_files": 1}


def test_an_example_is_never_a_question_and_too_few_are_counted(read):
    solved = (
        HEADER + "0, 最长? ,黄河,长江,淮河,珠江,B\n1,最清？,甲,乙,丙,丁,C\n2,坏,甲,乙,丙,丁,Z\n"
    )
    (subject,), counts = read({"val/geo.csv": TABLE, "dev/geo.csv": solved}, shots=2)
    assert [one.text for one in subject.examples] == ["最清？"]
    assert [*counts] == [
        "left_out/leaked_examples",
        "changed/few_examples",
        "left_out/examples_bad_rows",
    ]
    with pytest.raises(BadInput, match="are its own questions"):
        read({"dev/geo.csv": TABLE}, shots=1)


@pytest.mark.parametrize("seed", range(20))
def test_every_row_is_asked_as_it_was_written_or_counted(read, seed):
    draw, records, sound = random.Random(seed), [], []
    for n in range(30):
        options = draw.sample(
            ["None", "NA", "1/2", "007", "是", "a,b", '"', *RIVERS], draw.randint(2, 10)
        )
        key = draw.choice("ABCDEFGHIJ"[: len(options)])
        record = {"id": draw.randrange(25), "question": f"{n}?", "options": options, "answer": key}
        fault = draw.choice(
            [{"question": " "}, {"answer": "Z"}, {"answer": ""}, {"options": [1]}] + [{}] * 9
        )
        records += [record | fault] * draw.choice([1, 1, 1, 2])
        sound += [] if fault else [(f"{n}?", tuple(options), key)]
    name, written = draw.choice([("s.jsonl", lines), ("s.csv", table)])
    (subject,), counts = read({name: written(*records)})
    assert [(one.text, one.options, one.answer) for one in subject.questions] == sound
    assert len({one.id for one in subject.questions}) == len(sound)
    assert len(sound) + sum(n for x, n in counts.items() if x.startswith("left_out")) == len(
        records
    )


PASSAGE, ASKED, ANSWERS = "黄河流经九省。", "流经几省？", ["九省", "九"]
SPANS = [{"text": text, "answer_start": 4} for text in ANSWERS]
HUB = {"id": "q", "context": PASSAGE, "question": ASKED}
HUB["answers"] = {"text": ANSWERS, "answer_start": [4, 4]}
SQUAD = {"id": "p", "context": PASSAGE, "qas": [{"id": "q", "question": ASKED, "answers": SPANS}]}
FIRST = {"context_id": "p", "context_text": PASSAGE}
FIRST["qas"] = [{"query_id": "q", "query_text": ASKED, "answers": ANSWERS}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cmrc2018_dev.json", json.dumps([FIRST])),
        ("dev.json", json.dumps({"version": "1", "data": [{"id": "t", "paragraphs": [SQUAD]}]})),
        ("data/validation-00000-of-00001.jsonl", lines(HUB)),
        ("dev.csv", table(HUB)),
    ],
    ids=["first", "squad", "hub", "csv"],
)
def test_cmrc_2018_is_read_in_each_of_its_forms(read, name, text):
    task, counts = read({name: text}, name="task", template="cmrc2018", split="dev")
    (item,) = task.items
    assert (item.id, item.answers) == ("q", ANSWERS)
    assert item.texts == {"": f"阅读文章：{PASSAGE}\n问：{ASKED}\n答："}
    assert [*counts] == ["guessed/splits"] * ("validation" in name)


def test_a_tasks_bad_and_unanswered_questions_are_counted(read):
    records = lines(HUB, {"context": PASSAGE}, HUB | {"answers": []})
    task, counts = read({"dev.jsonl": records}, name="task", template="cmrc2018", split="dev")
    assert (len(task.items), counts) == (2, {"left_out/bad_rows": 1, "left_out/unanswered": 1})
