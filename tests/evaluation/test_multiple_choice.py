import csv
import json

import pytest

from rig.data import real, write_exam
from seatrial.core.errors import BadInput
from seatrial.evaluation.metrics import groups_of
from seatrial.evaluation.multiple_choice import known_subjects, read_exam
from seatrial.evaluation.spec import EvalSpec

ROW = [0, "问", "NA", "None", "1.50", "007", "A"]


def read(folder, **changes):
    return read_exam(folder, EvalSpec(**{"shots": 0} | changes))


def test_options_stay_as_typed_and_a_lower_case_answer_counts(tmp_path):
    (subject,) = read(write_exam(tmp_path, {"law": [[*ROW[:-1], " b"]]}))
    assert subject.questions[0].options == ("NA", "None", "1.50", "007")
    assert subject.questions[0].answer == "B"


@pytest.mark.parametrize(
    ("rows", "changes", "message"),
    [
        ([ROW, [1, *ROW[1:-1], "E"]], {}, r"law_val\.csv, line 3 has the answer 'E'"),
        ([ROW, [1, *ROW[1:-1], ""]], {}, "line 3 has the answer ''"),
        ([], {}, "no questions"),
        ([ROW], {"subjects": "lwa"}, "Did you mean law"),
        ([ROW], {"split": "vals"}, "Did you mean val"),
        ([ROW], {"shots": 5}, r"Set eval\.shots=0"),
    ],
)
def test_a_broken_exam_is_refused_with_its_place(tmp_path, rows, changes, message):
    with pytest.raises(BadInput, match=message):
        read(write_exam(tmp_path, {"law": rows}), strict=True, **changes)


@pytest.mark.parametrize(("split", "questions"), [("val", 1346), ("test", 12_342)])
@pytest.mark.slow
def test_all_of_c_eval_is_read(split, questions):
    subjects = read(real("ceval"), split=split, shots=5)
    assert len(subjects) == 52
    assert sum(len(subject.questions) for subject in subjects) == questions
    assert {subject.handle: subject.name for subject in subjects}[
        "computer_network"
    ] == "计算机网络"
    assert {q.answer is None for s in subjects for q in s.questions} == {split == "test"}


@pytest.mark.parametrize("name", ["cmmlu", "mmlu"])
def test_the_other_exams_are_read_in_their_own_layouts(name):
    subjects = read(real(name), name=name, split="test", shots=5)
    for subject, file in zip(subjects, sorted(real(name).glob("test/*.csv")), strict=True):
        with file.open(encoding="utf-8", newline="") as opened:
            rows = list(csv.reader(opened))[name == "cmmlu" :]
        found = [[one.text, *one.options, one.answer] for one in subject.questions]
        assert found == [row[-6:] for row in rows]
        assert subject.name != subject.handle or name == "mmlu"


def test_the_shipped_names_and_categories_are_c_evals():
    mapping = json.loads((real("ceval") / "subject_mapping.json").read_bytes())
    shipped = {handle: facts[:2] for handle, facts in known_subjects("ceval").items()}
    assert shipped == {handle: facts[1:] for handle, facts in mapping.items()}
    groups = groups_of(read(real("ceval")), "ceval")
    assert sorted(map(len, groups.values())) == [8, 10, 11, 11, 20]


@pytest.mark.parametrize(("protocol", "text"), [("official", "甲\n乙"), ("lm_eval", "甲\r\n乙")])
def test_crlf_inside_a_cell_stays_only_for_lm_eval_which_keeps_it(tmp_path, protocol, text):
    (subject,) = read(write_exam(tmp_path, {"law": [[0, "甲\r\n乙", *ROW[2:]]]}), protocol=protocol)
    assert subject.questions[0].text == text
