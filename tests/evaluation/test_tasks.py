import json

import pytest

from rig.data import real, write_files
from seatrial.core.errors import BadInput
from seatrial.evaluation.spec import EvalSpec
from seatrial.evaluation.tasks import read_task

TEMPLATE = "kind: classification\nprompt: '{label}：{text}'\nanswer: y\nlabels: {no: 差, 1: 好}\n"


def read(folder, template=TEMPLATE, records="text,y\n{label},no\n妙,1\n", shots=0):
    write_files(folder, {"t.yaml": template, "dev.csv": records, "train.csv": "text,y\n佳,1\n"})
    spec = EvalSpec(
        name="task", template=str(folder / "t.yaml"), split="dev", shots=shots, strict=True
    )
    return read_task(folder, spec)


def test_each_label_gives_a_text_and_braces_in_a_record_stay(tmp_path):
    task = read(tmp_path, TEMPLATE.encode("gbk"), shots=1)
    assert task.examples == ["好：佳\n\n"]
    assert task.items[0].texts == {"no": "差：{label}", "1": "好：{label}"}
    assert [item.answers for item in task.items] == [["no"], ["1"]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"records": "text,y\n妙,2\n"}, r"dev\.csv, line 2 has the label '2'"),
        ({"records": "txt,y\n妙,1\n"}, "no header with the columns text"),
        ({"template": TEMPLATE.replace("{label}", "")}, "in its prompt"),
        ({"template": "kind: ["}, "cannot be read as YAML"),
        ({"template": TEMPLATE + "promt: x"}, "promt"),
        (
            {
                "template": "{kind: generation, prompt: '{text}', answer: keys}",
                "records": "text,key\n妙,1\n",
            },
            "Did you mean key",
        ),
        ({"shots": 2}, r"Set eval\.shots=0"),
    ],
)
def test_a_broken_task_is_refused(tmp_path, changes, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, **changes)


def test_every_question_of_cmrc_2018_is_read():
    folder = real("corpus_json/encyclopedia")
    task = read_task(folder, EvalSpec(name="task", template="cmrc2018", split="dev", shots=1))
    (file,) = folder.glob("*dev*.json")
    asked = [one for passage in json.loads(file.read_bytes()) for one in passage["qas"]]
    assert [item.id for item in task.items] == [one["query_id"] for one in asked]
    assert task.items[0].texts[""].endswith(f"问：{asked[0]['query_text']}\n答：")
    assert task.items[0].answers == asked[0]["answers"]


def test_squads_answers_and_questions_that_share_an_id(tmp_path):
    asked = [
        {"问（一）": "甲", "a": {"text": ["北京", "京"]}},
        {"问（一）": "乙", "a": [{"text": True}]},
    ]
    files = {"t.yaml": "{kind: generation, each: qas, prompt: '{问（一）}', answer: a}"}
    files["validation-00000-of-00001.jsonl"] = json.dumps([{"id": "p", "qas": asked}])
    spec = EvalSpec(name="task", template=str(tmp_path / "t.yaml"), shots=0)
    items = read_task(write_files(tmp_path, files), spec).items
    assert [(one.id, one.answers) for one in items] == [("p", ["北京", "京"]), ("p#2", ["true"])]
