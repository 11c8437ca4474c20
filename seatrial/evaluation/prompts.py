"""Exam prompts, as their own scripts and lm-eval word them, and chat templates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.evaluation.job import LETTERS, Letter, Prompting, Question, Subject
from seatrial.evaluation.replies import after_thinking, stated_answer

Message = dict[str, str]

_BLANK_AT_END = re.compile(r"(?<!_)_{2,}[。．.\s]*\Z")
# A model that has nothing more to say goes on as the examples do.
_INVENTED_QUESTION = re.compile(
    r"\n\n(?:.+\n){1,8}?A\. (.*)(?:\n[B-Z]\. .*){1,25}\n(?:答案|Answer)"
)
# For an answer that is written out: some words before it, and each letter with what joins it.
OPENING_TOKENS, _TOKENS_A_LETTER = 16, 4
# What a header says of one right answer, and of one or more.
_FOR_SEVERAL = {
    "单项选择题": "不定项选择题（有一个或多个正确选项）",
    "(with answers)": "(with answers), each with one or more correct options,",
}

# A noncharacter, which fences the names of special tokens that stand in a message's own text.
FENCE = "\ufdd0"

DATE = "2024-07-26"
"""What a template is told that today is. It is Llama 3.1's own default."""
_DATE_PARTS = {"F": DATE, "Y": "2024", "y": "24", "m": "07", "-m": "7", "B": "July", "b": "Jul"}
_DATE_PARTS |= {"d": "26", "-d": "26", "e": "26", "A": "Friday", "a": "Fri", "Z": "UTC"}
_DATE_PARTS |= {"H": "00", "I": "12", "p": "AM", "M": "00", "S": "00", "T": "00:00:00"}
# transformers passes no functions to a template, so its clock is shadowed by a macro.
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f"|replace('%{code}', '{part}')" for code, part in _DATE_PARTS.items())
    + " }}{% endmacro %}"
)


@dataclass(frozen=True)
class Wording:
    header: str
    before: str = ""
    cue: str = "答案："
    delimiter: str = ""
    strips: bool = False
    think: str = "让我们一步一步思考，\n"
    conclude: str = "所以答案是"
    full_stop: str = "。"


_CEVAL = Wording("以下是中国关于{}考试的单项选择题，请选出其中的正确答案。")
_CMMLU = Wording("以下是关于{}的单项选择题，请直接给出正确答案的选项。")
_MMLU = Wording(
    "The following are multiple choice questions (with answers) about {}.",
    cue="Answer:",
    delimiter=" ",
    think=" Let's think step by step.\n",
    conclude="So the answer is",
    full_stop=".",
)
_WORDINGS = {
    ("ceval", "official"): _CEVAL,
    ("ceval", "lm_eval"): Wording(_CEVAL.header.replace("考试", ""), delimiter=" ", strips=True),
    ("cmmlu", "official"): replace(_CMMLU, before="题目：", cue="答案是："),
    ("cmmlu", "lm_eval"): replace(_CMMLU, delimiter=" ", strips=True),
    # MMLU's own script really has two spaces there.
    ("mmlu", "official"): replace(_MMLU, header=_MMLU.header.replace("{}", " {}")),
    ("mmlu", "lm_eval"): replace(_MMLU, strips=True),
}


def wording_of(prompting: Prompting) -> Wording:
    return _WORDINGS[prompting.exam, prompting.protocol]


def delimiter_of(prompting: Prompting) -> str:
    """What stands before the answer's letter. A chat's reply begins with the letter itself."""
    return (
        "" if prompting.chat and not prompting.reasoning_tokens else wording_of(prompting).delimiter
    )


def letter_prompt(subject: Subject, question: Question, prompting: Prompting, shots: int) -> str:
    header, *turns = (turn["content"] for turn in conversation(subject, question, prompting, shots))
    pairs = zip(turns[:-1:2], turns[1::2], strict=True)
    between = "" if prompting.reasoning_tokens else wording_of(prompting).delimiter
    examples = "".join(f"{asked}{between}{reply}\n\n" for asked, reply in pairs)
    return f"{header}\n\n{examples}{turns[-1]}{reply_opening(prompting)}"


def conversation(
    subject: Subject, question: Question, prompting: Prompting, shots: int
) -> list[Message]:
    wording = wording_of(prompting)
    name = subject.name if prompting.subject_names == "chinese" else subject.handle
    header = wording.header
    for one, several in _FOR_SEVERAL.items() if question.several else ():
        header = header.replace(one, several)
    turns = [("system", header.replace("{}", name))]
    for shot in subject.examples[:shots]:
        reply = str(shot.answer)
        if prompting.reasoning_tokens:
            conclusion = f"{wording.conclude}{wording.delimiter}{reply}{wording.full_stop}"
            reply = f"{wording.think}{shot.explanation}\n{conclusion}"
        turns += [("user", _asked(shot, wording)), ("assistant", reply)]
    turns.append(("user", _asked(question, wording)))
    return [{"role": role, "content": content} for role, content in turns]


def reply_opening(prompting: Prompting) -> str:
    """What the model is given to go on from."""
    return f"{wording_of(prompting).think}1." if prompting.reasoning_tokens else ""


def tokens_for_letters(question: Question) -> int:
    return OPENING_TOKENS + _TOKENS_A_LETTER * len(question.options)


def own_part(text: str, questions: Sequence[Question], prompting: Prompting) -> str:
    """A reply to one of these, up to where a plain prompt's examples show that an answer ends."""
    if prompting.chat or (reply := after_thinking(text)) is None:
        return text
    # A reply may go through its own options, which is no invented question.
    own = tuple(one.options[0].partition("\n")[0] or "\n" for one in questions)
    ends = [x.start() for x in _INVENTED_QUESTION.finditer(reply) if not x[1].startswith(own)]
    if prompting.shots:  # otherwise a conclusion may yet be corrected
        ends += [
            x.end() for x in re.finditer(rf"{wording_of(prompting).conclude}.*(?=\n\n)", reply)
        ]
    if not prompting.reasoning_tokens and "\n\n" in reply.lstrip():
        ends.append(reply.index("\n\n", len(reply) - len(reply.lstrip())))
    return text[: len(text) - len(reply) + min(ends, default=len(reply))]


def concluding(reasoning: str, prompting: Prompting) -> str:
    """The reasoning, with the words after which its letter would stand."""
    conclude = wording_of(prompting).conclude
    steps = reasoning.rpartition(conclude)[0] if conclude in reasoning else reasoning
    return f"{steps.rstrip()}\n{conclude}"


def stated_letter(reasoning: str, letters: Sequence[Letter] = LETTERS) -> Letter | None:
    """The last letter that the reasoning gives as its answer."""
    return stated_answer(reasoning, letters)


def cloze_of(question: Question, prompting: Prompting) -> tuple[str, list[str]]:
    """The cloze prompt and each option's text. A final blank is filled in."""
    is_english = prompting.exam == "mmlu"
    options = [" " * is_english + option for option in question.options]
    blank = _BLANK_AT_END.search(question.text)
    # With an earlier blank too, the option would not follow on from the sentence.
    if blank and blank.start() > 0 and "__" not in (stem := question.text[: blank.start()]):
        stem = question.with_passage.removesuffix(question.text) + stem
        return stem.rstrip() if is_english else stem, options
    return f"{question.with_passage}\n{(_MMLU if is_english else _CEVAL).cue}", options


def _asked(question: Question, wording: Wording) -> str:
    labelled = zip(question.letters, question.options, strict=True)
    options = "".join(f"\n{letter}. {text}" for letter, text in labelled)
    text = question.with_passage.strip() if wording.strips else question.with_passage
    return f"{wording.before}{text}{options}\n{wording.cue}"


def encode(tokenizer: Any, texts: Sequence[str], is_chat: bool) -> list[list[int]]:
    def tokens(text: str, as_text: bool) -> list[int]:
        return tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=as_text, verbose=False
        )

    pieces = (text.split(FENCE) if is_chat else ["", text] for text in texts)
    return [
        [t for n, piece in enumerate(one) if piece for t in tokens(piece, n % 2 == 1)]
        for one in pieces
    ]


def unfenced(text: str) -> str:
    return text.replace(FENCE, "")


def tells_the_date(template: object) -> bool:
    return "strftime_now" in str(template)


def templated(
    tokenizer: Any, turns: Sequence[Message], tools: list[Any] | None = None, **variables: Any
) -> str:
    """The same on any day. It opens a reply, unless the turns end with one."""
    source = tokenizer.get_chat_template(None, tools)
    return tokenizer.apply_chat_template(
        turns,
        tools=tools,
        chat_template=_STOPPED_CLOCK * tells_the_date(source) + source,
        tokenize=False,
        add_generation_prompt=turns[-1]["role"] != "assistant",
        **variables,
    )


def written_out(tokenizer: Any, fix: str, turns: Sequence[Message], **variables: Any) -> str:
    """Applies the chat template, to turns in which special tokens' names stay text."""
    specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    names = re.compile("|".join(map(re.escape, specials)) or "(?!)")
    fenced = [
        turn | {"content": names.sub(rf"{FENCE}\g<0>{FENCE}", unfenced(turn["content"]))}
        for turn in turns
    ]
    tries = [fenced]
    if fenced[0]["role"] == "system":  # some templates have no such turn
        tries.append(without_system_turn(fenced))
    for tried in tries:
        try:
            return templated(tokenizer, tried, **variables)
        except Exception as error:  # whatever the template raises
            problem = error
    raise BadInput("The chat template fails: {}. {}", problem, fix)


def without_system_turn(turns: Sequence[Message]) -> list[Message]:
    """Moves the system prompt into the first user turn."""
    header, first, *rest = turns
    return [first | {"content": f"{header['content']}\n\n{first['content']}"}, *rest]
