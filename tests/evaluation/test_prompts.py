import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from seatrial.evaluation.job import Prompting, Question, Subject
from seatrial.evaluation.prompts import cloze_of, letter_prompt, stated_letter, written_out
from seatrial.model.tokenizer import tokenizer_in


def question(text, answer="B"):
    options = ("甲", "乙", "丙", "丁")
    return Question(id="0", text=text, options=options, answer=answer, explanation="1. 因为")


def prompting(**changes):
    return Prompting(shots=1, subject_names="chinese", **changes)


OPTIONS = "\nA. 甲\nB. 乙\nC. 丙\nD. 丁\n"
CEVAL = "以下是中国关于法学考试的单项选择题，请选出其中的正确答案。\n\n"
CMMLU = "以下是关于法学的单项选择题，请直接给出正确答案的选项。\n\n"
MMLU = "The following are multiple choice questions (with answers) about {}.\n\n"
THINK = "答案：让我们一步一步思考，\n"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, f"{CEVAL}例一{OPTIONS}答案：B\n\n 问{OPTIONS}答案："),
        (
            {"protocol": "lm_eval"},
            f"{CEVAL.replace('考试', '')}例一{OPTIONS}答案： B\n\n问{OPTIONS}答案：",
        ),
        (
            {"reasoning_tokens": 9},
            f"{CEVAL}例一{OPTIONS}{THINK}1. 因为\n所以答案是B。\n\n 问{OPTIONS}{THINK}1.",
        ),
        ({"exam": "cmmlu"}, f"{CMMLU}题目：例一{OPTIONS}答案是：B\n\n题目： 问{OPTIONS}答案是："),
        ({"exam": "mmlu"}, f"{MMLU.format(' 法学')}例一{OPTIONS}Answer: B\n\n 问{OPTIONS}Answer:"),
    ],
)
def test_each_prompt_is_its_exams_own(changes, expected):
    examples = [question("例一"), question("例二")]
    subject = Subject(handle="law", name="法学", category=None, examples=examples, questions=[])
    assert letter_prompt(subject, question(" 问", "C"), prompting(**changes), 1) == expected


@pytest.mark.parametrize(
    ("reasoning", "letter"),
    [
        ("A不对。所以答案是C。", "C"),
        ("答案是A？不，答案应该是（B）", "B"),
        ("So the answer is (D).", "D"),
        ("所以答案是B。答案A不对", "B"),
        ("答案是ATP", None),
        ("选项A和B都有道理", None),
    ],
)
def test_the_answer_that_a_reasoning_states(reasoning, letter):
    assert stated_letter(reasoning) == letter


@pytest.mark.parametrize("by", range(4))
def test_a_rotation_keeps_the_right_option_right(by):
    turned = question("问").rotated(by)
    assert turned.options["ABCD".index(turned.answer)] == "乙"
    assert turned.options[0] == "甲乙丙丁"[by]


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        ("首都是____。", "首都是"),
        ("____是首都。", "____是首都。\n答案："),
        ("首先____，然后____。", "首先____，然后____。\n答案："),
        ("首都在哪里？", "首都在哪里？\n答案："),
        ("____", "____\n答案："),
    ],
)
def test_an_option_fills_a_final_blank_and_otherwise_answers(text, prompt):
    assert cloze_of(question(text), prompting())[0] == prompt


@pytest.mark.parametrize("named", ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizerFast"])
def test_a_folder_is_tokenised_as_its_file_says_and_on_any_day(tmp_path, named):
    text, own = "共 2024 个①②，cafe\u0301", Tokenizer(models.BPE())
    own.pre_tokenizer, own.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    own.train_from_iterator([text], trainers.BpeTrainer(special_tokens=["<|endoftext|>"]))
    own.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), own.pre_tokenizer])
    own.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": named, "chat_template": "{{ strftime_now('%d %b %Y') }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = tokenizer_in(tmp_path)
    tokenizer.save_pretrained(tmp_path / "saved")
    for one in (tokenizer, tokenizer_in(tmp_path / "saved")):
        assert one.encode(text, add_special_tokens=False) == own.encode(text).ids
        assert one.decode(own.encode(text).ids) == text
    assert written_out(tokenizer, "", [{"role": "user", "content": "?"}]) == "26 Jul 2024"
