import pytest

from seatrial.core.exam import Prompting, Question, Subject, cloze_prompt, letter_prompt


def question(text, answer="B"):
    return Question(id="0", text=text, options=("甲", "乙", "丙", "丁"), answer=answer)


def test_the_prompt_is_c_evals():
    examples = [question("例一"), question("例二")]
    subject = Subject(handle="law", name="法学", category=None, examples=examples, questions=[])
    prompt = letter_prompt(
        subject, question("问", "C"), Prompting(shots=1, subject_names="chinese"), 1
    )
    assert prompt == (
        "以下是中国关于法学考试的单项选择题，请选出其中的正确答案。\n\n"
        "例一\nA. 甲\nB. 乙\nC. 丙\nD. 丁\n答案：B\n\n"
        "问\nA. 甲\nB. 乙\nC. 丙\nD. 丁\n答案："
    )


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
    assert cloze_prompt(question(text)) == prompt
