"""Runs an exam on the ranks. Each part's answers are a file, so an exam can resume."""

import math
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

from seatrial.core.errors import BadInput
from seatrial.core.events import Finished, Scored
from seatrial.core.spec import Record
from seatrial.core.writing import write_records
from seatrial.distributed.rank import Rank
from seatrial.evaluation import prompts
from seatrial.evaluation.inference import (
    Continuation,
    GivesNaN,
    continuations,
    log_probabilities,
    replies_to,
)
from seatrial.evaluation.job import (
    UNREAD,
    Item,
    Letter,
    Part,
    Prediction,
    Question,
    ScoreJob,
    Subject,
    Task,
    TaskPrediction,
    best_letter,
)
from seatrial.evaluation.language_model import LanguageModel, load_language_model
from seatrial.evaluation.prompts import unfenced
from seatrial.evaluation.replies import after_thinking, has_block, open_block, stated_answer
from seatrial.model.serving import in_step

_Part = TypeVar("_Part")

# What follows the reasoning: the words that conclude, and the letter.
_CONCLUSION_TOKENS = 24


def score(job: ScoreJob, rank: Rank) -> None:
    score_parts(job, rank)
    rank.emit(Finished(job=job.name, status="ok"))


def what_is_left(
    parts: Sequence[_Part], file_of: Callable[[_Part], Path], rank: Rank
) -> list[_Part]:
    """As rank 0 sees it, since each host has its own view of a shared folder."""
    lacking = rank.total([rank.index == 0 and not file_of(part).exists() for part in parts])
    return [part for part, lacks in zip(parts, lacking, strict=True) if lacks]


def score_parts(job: ScoreJob, rank: Rank, may_give_nan: bool = False) -> None:
    """Returns once every rank's parts are done. One that may give NaN, and does, is left empty."""
    parts = sorted(what_is_left(job.parts, lambda p: p.file, rank), key=lambda p: -len(p.places))
    total, mine = job.size, parts[rank.index :: rank.world]
    left, own = (sum(len(part.places) for part in some) for some in (parts, mine))
    if not parts:
        return
    lm = load_language_model(job, rank)
    answer = _answerer(job, lm, rank)
    rank.emit(Scored(job=job.name, done=total - left, total=total))
    with in_step(lm.sharded, rank):
        for done, part in zip(accumulate(len(part.places) for part in mine), mine, strict=True):
            answers: Sequence[Record] = []
            with suppress(*[GivesNaN] * may_give_nan):
                answers = answer(part)
            write_records(part.file, answers)
            # The other ranks are taken to keep pace.
            rank.emit(Scored(job=job.name, done=total - left + left * done // own, total=total))
    # Not in a collective, which would time out behind a rank with more to do.
    for part in parts:
        while not part.file.exists():
            time.sleep(0.1)
        rank.heartbeat.progress()


def _answerer(job: ScoreJob, lm: LanguageModel, rank: Rank) -> Callable[[Part], Sequence[Record]]:
    on_pass = rank.heartbeat.progress
    scorer = QuestionScorer(job, lm, on_pass)

    def answer(part: Part) -> Sequence[Record]:
        chosen = slice(part.places.start, part.places.stop)
        if task := job.task:
            thinking = job.prompting.thinking_tokens
            return answer_items(task, task.items[chosen], lm, job.batch_tokens, on_pass, thinking)
        subject = job.subjects[part.subject]
        return scorer.answers(subject, subject.questions[chosen])

    return answer


@dataclass(frozen=True)
class _Asked:
    question: Question
    prompt: str
    shots: int
    letters: list[Continuation]
    """Until a reply is written, only the prompt for it."""
    truncated: bool
    reasoning: str | None = None
    stated: Letter | None = None
    cut_off: bool = False


class QuestionScorer:
    def __init__(self, job: ScoreJob, lm: LanguageModel, on_pass: Callable[[], None]) -> None:
        self._job, self._lm, self._on_pass = job, lm, on_pass
        self._prompting = prompting = job.prompting
        if prompting.chat and not lm.chat:
            raise BadInput("eval.model={} has no chat template. Set eval.chat=false.", job.model)
        self._reasoning_tokens = min(prompting.reasoning_tokens, lm.context // 2)
        self._thinks, self._open_block = False, None
        if prompting.chat and lm.chat:
            # Qwen3's template shows its think block only when it is told to leave it empty.
            turns = [{"role": "user", "content": "?"}]
            usual, brief = lm.chat(turns), lm.chat(turns, enable_thinking=False)
            self._thinks = has_block(brief.rpartition("?")[2])
            opened = usual if self._reasoning_tokens else brief
            self._open_block = open_block(opened.rpartition("?")[2])

    def answers(self, subject: Subject, questions: Sequence[Question]) -> list[Prediction]:
        turns = [len(one.options) if self._prompting.rotations else 1 for one in questions]
        asked = [
            self._ask(subject, one.rotated(by))
            for one, count in zip(questions, turns, strict=True)
            for by in range(count)
        ]
        written = iter(self._written([one for one in asked if self._new_tokens(one.question)]))
        asked = [next(written) if self._new_tokens(one.question) else one for one in asked]
        clozes = [self._cloze(one) for one in questions]
        wanted = [one for group in (*(a.letters for a in asked), *clozes) for one in group]
        logprob = log_probabilities(self._lm, wanted, self._job.batch_tokens, self._on_pass)
        return [
            self._prediction(subject, question, asked[end - count : end], cloze, logprob)
            for question, cloze, count, end in zip(
                questions, clozes, turns, accumulate(turns), strict=True
            )
        ]

    def _new_tokens(self, question: Question) -> int:
        """The limit of its reply. With none, the likeliest letter is the answer."""
        for_letters = prompts.tokens_for_letters(question)
        return self._reasoning_tokens or question.several * min(for_letters, self._lm.context // 2)

    def _letters(self, question: Question) -> list[str]:
        return [prompts.delimiter_of(self._prompting) + letter for letter in question.letters]

    def _cloze(self, question: Question) -> list[Continuation]:
        """The options, and then the right one alone, so that no other moves where it begins."""
        if question.several or not self._prompting.cloze:
            return []
        stem, options = prompts.cloze_of(question, self._prompting)
        right = [options[question.letters.index(question.answer)]] if question.answer else []
        found = continuations(self._lm, stem, options)
        return found + (continuations(self._lm, stem, right) if right else [])

    def _bytes(self, option: Continuation, text: str) -> int:
        """The bytes of the scored text. Part of a character decodes to one U+FFFD a byte."""
        if option.scored and (option.merged or option.truncated):
            text = self._lm.decode(list(option.tokens[-option.scored :]))
            text = text.replace("\ufffd", "?")
        return len(text.encode()) if option.scored else 0

    def _ask(self, subject: Subject, question: Question) -> _Asked:
        """The prompt, with as many few-shot examples as the context holds."""
        spare = self._new_tokens(question) + _CONCLUSION_TOKENS * bool(self._reasoning_tokens)
        lm = replace(self._lm, context=max(1, self._lm.context - spare))
        is_chat = self._prompting.chat
        for shots in range(min(self._prompting.shots, len(subject.examples)), -1, -1):
            prompt = self._prompt(subject, question, shots)
            if shots and len(lm.encode([prompt], is_chat)[0]) > lm.context:
                continue  # the cheap test, before an encoding for each letter
            letters = continuations(lm, prompt, [""] if spare else self._letters(question), is_chat)
            if not letters[0].truncated:
                break
        return _Asked(question, prompt, shots, letters, letters[0].truncated)

    def _prompt(self, subject: Subject, question: Question, shots: int) -> str:
        prompting, chat = self._prompting, self._lm.chat
        if not (prompting.chat and chat):
            return prompts.letter_prompt(subject, question, prompting, shots)
        turns = prompts.conversation(subject, question, prompting, shots)
        if self._reasoning_tokens:  # a model that thinks begins in its own way
            return chat(turns) + ("" if self._thinks else prompts.reply_opening(prompting))
        # Inside a think block a letter would be the start of a thought, and no answer.
        closing = f"\n{self._open_block}\n\n" if self._open_block else ""
        return chat(turns, enable_thinking=False) + closing

    def _written(self, asked: list[_Asked]) -> list[_Asked]:
        """With their replies. Letters are scored after a reasoning and the words that conclude."""
        if not asked:
            return []
        prompting, questions = self._prompting, [one.question for one in asked]
        is_thinking = bool(self._open_block and self._reasoning_tokens)
        limit = max(self._new_tokens(one.question) for one in asked)
        replies = replies_to(
            self._lm,
            [one.letters[0].tokens for one in asked],
            max(limit, prompting.thinking_tokens * is_thinking),
            lambda text: prompts.own_part(text, questions, prompting) != text,
            self._job.batch_tokens,
            self._on_pass,
            prompting.thinking_tokens,
        )
        written = []
        for one, reply in zip(asked, replies, strict=True):
            question, whole = one.question, one.prompt
            text = prompts.own_part(reply.text, [question], prompting)
            if self._reasoning_tokens:
                whole += prompts.concluding(text, prompting)
            written.append(
                replace(
                    one,
                    letters=continuations(self._lm, whole, self._letters(question), prompting.chat),
                    reasoning=text,
                    stated=stated_answer(text, question.letters, question.options, is_thinking),
                    cut_off=reply.cut_off,
                )
            )
        return written

    def _prediction(
        self,
        subject: Subject,
        question: Question,
        asked: list[_Asked],
        cloze: list[Continuation],
        logprob: dict[Continuation, float],
    ) -> Prediction:
        def choice(one: _Asked) -> Letter:
            if one.reasoning is None or (self._prompting.guess_unstated and not one.stated):
                return best_letter([logprob[letter] for letter in one.letters])
            return one.stated or UNREAD

        first, chosen, letters = asked[0], [choice(one) for one in asked], question.letters
        # Each byte costs probability, so the shortest option would win if totals were compared.
        texts = prompts.cloze_of(question, self._prompting)[1]
        texts += [texts[letters.index((question.answer or "A")[0])]]
        sizes = [self._bytes(*pair) if pair[1] else 0 for pair in zip(cloze, texts, strict=False)]
        per_byte = [
            logprob[option] / size if size else -math.inf
            for option, size in zip(cloze[: len(letters)], sizes, strict=False)
        ]
        is_keyed = len(cloze) > len(letters)
        rotations = [question.shifted(answer, by) for by, answer in enumerate(chosen)]
        return Prediction(
            subject=subject.handle,
            id=question.id,
            prompt=unfenced(first.prompt),
            prediction=chosen[0],
            answer=question.answer,
            logprobs={x: logprob[one] for x, one in zip(letters, first.letters, strict=True)},
            delimiter=prompts.delimiter_of(self._prompting),
            shots=first.shots,
            truncated=first.truncated,
            cloze_prediction=best_letter(per_byte) if cloze else None,
            cloze_logprobs={x: logprob[one] for x, one in zip(letters, cloze, strict=False)}
            or None,
            answer_logprob=logprob[cloze[-1]] if is_keyed else None,
            answer_bytes=sizes[-1] if is_keyed else None,
            reasoning=first.reasoning,
            stated=None if first.reasoning is None else bool(first.stated),
            cut_off=first.cut_off,
            closed_thinking=bool(self._open_block and not self._reasoning_tokens),
            rotations=rotations if self._prompting.rotations else None,
        )


def answer_items(
    task: Task,
    items: Sequence[Item],
    lm: LanguageModel,
    batch_tokens: int,
    on_pass: Callable[[], None],
    thinking_tokens: int = 0,
) -> list[TaskPrediction]:
    limit = min(task.max_new_tokens, lm.context // 2)
    fitted = [_fitted(task, item, replace(lm, context=lm.context - limit)) for item in items]
    found: Sequence[tuple[str, dict[str, float] | None]]
    cut_off = [False] * len(items)
    if task.kind == "generation":
        stop = re.compile("|".join(map(re.escape, task.stop)) or "(?!)")
        prompts = [texts[""].tokens for _, texts in fitted]

        def pieces(text: str) -> list[str]:
            return stop.split((after_thinking(text) or "").lstrip())

        limits = (batch_tokens, on_pass, thinking_tokens)
        replies = replies_to(lm, prompts, limit, lambda text: len(pieces(text)) > 1, *limits)
        found = [(pieces(reply.text)[0].strip(), None) for reply in replies]
        cut_off = [reply.cut_off for reply in replies]
    else:
        found = _classified([texts for _, texts in fitted], lm, batch_tokens, on_pass)
    return [
        TaskPrediction(
            subject=task.name,
            id=item.id,
            prompt="".join(task.examples[:shots]) + item.texts[prediction if perplexities else ""],
            prediction=prediction,
            answers=item.answers,
            shots=shots,
            truncated=any(text.truncated for text in texts.values()),
            perplexities=perplexities,
            cut_off=is_cut,
        )
        for item, (shots, texts), (prediction, perplexities), is_cut in zip(
            items, fitted, found, cut_off, strict=True
        )
    ]


def _fitted(task: Task, item: Item, lm: LanguageModel) -> tuple[int, dict[str, Continuation]]:
    """The item's texts, after as many few-shot examples as the context holds."""
    for shots in range(len(task.examples), -1, -1):
        examples = "".join(task.examples[:shots])
        if task.kind == "generation":  # a prompt that is too long keeps its end, which asks
            texts = continuations(lm, examples + item.texts[""], [""])
        else:
            texts = continuations(lm, examples, list(item.texts.values()))
        if not texts[0].truncated:
            break
    return shots, dict(zip(item.texts, texts, strict=True))


def _classified(
    items: list[dict[str, Continuation]],
    lm: LanguageModel,
    batch_tokens: int,
    on_pass: Callable[[], None],
) -> list[tuple[str, dict[str, float]]]:
    wanted = (text for texts in items for text in texts.values())
    logprob = log_probabilities(lm, wanted, batch_tokens, on_pass)
    perplexities = [
        {
            label: math.exp(min(700, -logprob[one] / one.scored)) if one.scored else math.inf
            for label, one in texts.items()
        }
        for texts in items
    ]
    return [(min(each, key=each.__getitem__), each) for each in perplexities]
