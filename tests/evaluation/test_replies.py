import pytest

from seatrial.evaluation.replies import stated_answer

OPTIONS = ("长江", "黄河", "42", "珠江")


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (r"起初以为答案是B，再算一遍。结果：$\boxed{D}$", "D"),
        (r"\[ \boxed{\text{(B)}} \]", "B"),
        (r"\boxed{\textbf{B. 黄河}}", "B"),
        (r"\boxed{42}", "C"),
        ("**Answer: D**\n" + r"since \boxed{\langle H\rangle \ll \Delta E}", "D"),
        ("答案是黄河。", "B"),
        ("答案是B黄河", "B"),
        ("故选：Ｃ．", "C"),
        ("【答案】C【解析】A项错误", "C"),
        ("**最终答案**：\n\n**C. 42**", "C"),
        ("### 答案\nB", "B"),
        ("正确选项为 B 项，A项不对", "B"),
        ("答案是C，A不对", "C"),
        ("答案是C，其他都不对", "C"),
        ("答案是A……不对，应该是 **C**。", "C"),
        ("The answer is A. Wait, that misreads it.\n\n**C**", "C"),
        ("The correct answer is d.", "D"),
        ("The answer is C, A is wrong.", "C"),
        ("The answer is A because it is longest.", "A"),
        ("ANSWER: $B$", "B"),
        ('{"answer": "B"}', "B"),
        ("<answer>B</answer>", "B"),
        ("I considered (A), but it is incorrect. Final answer: D.", "D"),
        ("The answer is B. If the answer is A, it floods.", "B"),
        ("选B，不选A。", "B"),
        ("C", "C"),
        (" (c)\n", "C"),
        ("B. 黄河\n它是第二长河。", "B"),
        ("最长的是 **A** 这一条。", "A"),
        ("只有选项B正确。", "B"),
        ("<think>答案是A</think>\n\nC", "C"),
        ("答案是A</think>答案是B", "B"),
        ("答案是DBA", "ABD"),
        ("答案：A、C和D。", "ACD"),
        ("The answers are (A) and (C).", "AC"),
        ("A, C", "AC"),
        ("答案是A、B、C三项", "ABC"),
        ("答案是A、C都正确", "AC"),
        ("答案是B，A、C、D都是干扰项", "B"),
        ("答案为B，C项偷换概念", "B"),
        ("The answer is B, A and C are wrong.", "B"),
        ("答案：B\n解析：很多同学会选择C。", "B"),
        ("The answer is B. If it asked for the longest, the answer would be A.", "B"),
        ("If it is the second, the answer is B.", "B"),
        ("正確答案為B", "B"),
        ("<thought>答案是A</thought>B", "B"),
        ("<|channel|>analysis<|message|>Answer: A<|end|><|channel|>final<|message|>B", "B"),
        ("analysisThe answer is A.assistantfinalB", "B"),
        ("我们需要选择A、B、C、D中的一个。", None),
        ("<think>答案是A，再想想", None),
        ("<think>答案是A</think>不知道。", None),
        ("The answer is A bit unclear.", None),
        ("The answer is a river.", None),
        ("A river is meant.", None),
        ("Answer seems unclear", None),
        ("The answer is not B.", None),
        ("It is not **B**.", None),
        ("I don't think the answer is B.", None),
        ("答案不是A。", None),
        ("如果答案是A，就矛盾了", None),
        ("答案是A，但不对。", None),
        ("答案是A。其实答案是B或C", None),
        ("答案是A。不，答案是E。", None),
        ("答案是B超", None),
        ("A、B两地相距很远", None),
        ("A. 长江：最长\nB. 黄河：第二", None),
        ("**A**: long\n**B**: yellow", None),
        ("A正确，B正确", None),
        ("", None),
    ],
)
def test_the_last_answer_that_is_stated(reply, answer):
    assert stated_answer(reply, "ABCD", OPTIONS) == answer


def test_ten_options_have_an_i_that_is_no_pronoun():
    assert stated_answer("The answer is (I).", "ABCDEFGHIJ") == "I"
    assert stated_answer("Answer: I cannot tell", "ABCDEFGHIJ") is None


def test_a_block_that_the_template_opened_must_be_closed():
    assert stated_answer("答案是A", "ABCD", began_thinking=True) is None
    assert stated_answer("答案是A</think>B", "ABCD", began_thinking=True) == "B"
