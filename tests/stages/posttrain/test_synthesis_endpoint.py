import json

import pytest

from rig.servers import chat_reply, openai_server
from seatrial.compose import compose
from seatrial.core.errors import BadInput
from seatrial.stages.data.stage import prepare_data
from seatrial.stages.posttrain.knowledge import (
    instructions_of,
)
from seatrial.stages.posttrain.runner import JobRunner
from seatrial.stages.posttrain.spec import SynthesisSpec
from seatrial.stages.posttrain.synthesis import KEY_VARIABLE, ask_endpoint, synthesise
from seatrial.trial.inputs import posttrain_setup

TREE = """
数学:
  加法:
    ask: "{a}+{b}=?"
    numbers: {a: [1, 999], b: [1, 999]}
    answer: a + b
code:
  files: [writing a file, broken code]
"""


@pytest.fixture
def endpoint(tmp_path):
    def answer(body):
        text = body["messages"][0]["content"]
        if body["model"] != "teacher":
            return 404, {"error": {"message": "No such model."}}
        if text.endswith("=?"):
            a, b = map(int, text[:-2].split("+"))
            return chat_reply(f"把两个数逐位相加，满十进一，最后得到的和是 {a + b + a % 2}。")
        code = "def (" if "broken" in text else f"open({str(tmp_path / 'ran')!r}, 'w')"
        return chat_reply(f"```python\n{code}\n```\n" + " ".join(map(str, range(300))))

    with openai_server(answer) as served:
        yield served.url, served.asked


@pytest.mark.slow
def test_an_endpoints_answers_are_checked_labelled_kept_and_never_run(
    endpoint, store, tmp_path, monkeypatch
):
    (url, asked), own = endpoint, "posttrain.synthesis"
    (tree := tmp_path / "tree.yaml").write_text(TREE, "utf-8")
    monkeypatch.setenv(KEY_VARIABLE, "sk-secret")

    def run(generator):
        spec = compose(
            [
                f"{own}.tree={tree}",
                f"{own}.each=12",
                f"{own}.endpoint={url}",
                f"{own}.generator={generator}",
            ]
        )
        return synthesise(
            tmp_path,
            JobRunner(spec.posttrain, posttrain_setup(spec), tmp_path, 64, tmp_path / "out", print),
        )

    kept, findings = run("teacher")
    sums = [one.text for one in instructions_of(str(tree), 12, 0) if one.answer]
    right = [text for text in sums if int(text.split("+")[0]) % 2 == 0]
    assert [one.prompt[0]["content"] for one in kept] == [
        *right,
        "Write a Python function that shows writing a file (files).",
    ]
    dropped = {"wrong_arithmetic": 12 - len(right), "duplicate": 11, "syntax_error": 12}
    assert {
        why: findings.metrics[f"posttrain/synthesis/dropped/{why}"] for why in dropped
    } == dropped
    assert not (tmp_path / "ran").exists()
    assert run("teacher")[0] == kept
    assert [(one.path, one.key) for one in asked] == [
        ("/v1/chat/completions", "Bearer sk-secret")
    ] * 36
    folder = findings.files["posttrain/synthetic"]
    rows = map(json.loads, (folder / "synthetic.jsonl").read_bytes().splitlines())
    assert {(row["origin"], row["generator"]) for row in rows} == {("model-generated", "teacher")}

    (corpus := tmp_path / "web.jsonl").write_text(
        json.dumps({"text": "天地玄黄，宇宙洪荒。日月盈昃，辰宿列张。"})
    )
    data = compose([f"data.path={corpus}", f"data.extra=['{folder}']", "data.vocab=260"]).data
    domains = prepare_data(data, store, tmp_path / "data").account.domains
    assert {one.domain: one.docs_in for one in domains}["model_generated"] == len(kept)
    with pytest.raises(BadInput, match="status 404"):
        run("nobody")


def test_a_caller_without_an_audit_is_told_what_was_dropped(tmp_path):
    told = []
    with openai_server(lambda body: chat_reply("好" * (body["seed"] % 2))) as served:
        spec = SynthesisSpec(generator="teacher", endpoint=served.url)
        assert ask_endpoint(spec, ["甲", "乙"], 0, tmp_path, told.append) == [None, "好"]
    assert told[-1].text.startswith("Left out, empty replies: 1. For example: 甲")
