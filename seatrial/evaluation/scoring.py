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
    generate,
    log_probabilities,
)
from seatrial.evaluation.job import (
    LETTERS,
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
from seatrial.model.serving import in_step

_Part = TypeVar("_Part")

# What follows the reasoning: the words that conclude, and the letter.
_CONCLUSION_TOKENS = 24
# A model that has nothing more to say goes on as the examples do.
_INVENTED_QUESTION = re.compile(r"\n\n.+(?:\n[A-D]\. .*){4}\n(?:答案|Answer)")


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
            return answer_items(task, task.items[chosen], lm, job.batch_tokens, on_pass)
        subject = job.subjects[part.subject]
        return scorer.answers(subject, subject.questions[chosen])

    return answer


@dataclass(frozen=True)
class _Asked:
    prompt: str
    shots: int
    letters: list[Continuation]
    truncated: bool
    reasoning: str | None = None


class QuestionScorer:
    def __init__(self, job: ScoreJob, lm: LanguageModel, on_pass: Callable[[], None]) -> None:
        self._job, self._lm, self._on_pass = job, lm, on_pass
        self._prompting = prompting = job.prompting
        if prompting.chat and not lm.chat:
            raise BadInput("eval.model={} has no chat template. Set eval.chat=false.", job.model)
        self._letters = [prompts.delimiter_of(prompting) + letter for letter in LETTERS]
        self._reasoning_tokens = min(prompting.reasoning_tokens, lm.context // 2)

    def answers(self, subject: Subject, questions: Sequence[Question]) -> list[Prediction]:
        prompting, turns = self._prompting, len(LETTERS) if self._prompting.rotations else 1
        asked = [self._ask(subject, one.rotated(by)) for one in questions for by in range(turns)]
        asked = self._after_reasoning(asked) if self._reasoning_tokens else asked
        clozes = [self._cloze(one) if prompting.cloze else [] for one in questions]
        wanted = [one for group in (*(a.letters for a in asked), *clozes) for one in group]
        logprob = log_probabilities(self._lm, wanted, self._job.batch_tokens, self._on_pass)
        return [
            self._prediction(subject, question, asked[n * turns :][:turns], clozes[n], logprob)
            for n, question in enumerate(questions)
        ]

    def _cloze(self, question: Question) -> list[Continuation]:
        """The options, and then the right one alone, so that no other moves where it begins."""
        stem, options = prompts.cloze_of(question, self._prompting)
        right = [options[LETTERS.index(question.answer)]] if question.answer else []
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
        spare = self._reasoning_tokens and self._reasoning_tokens + _CONCLUSION_TOKENS
        lm = replace(self._lm, context=max(1, self._lm.context - spare))
        is_chat = self._prompting.chat
        for shots in range(self._prompting.shots, -1, -1):
            prompt = self._prompt(subject, question, shots)
            if shots and len(lm.encode([prompt], is_chat)[0]) > lm.context:
                continue  # the cheap test, before four more encodings
            letters = continuations(lm, prompt, [""] if spare else self._letters, is_chat)
            if not letters[0].truncated:
                break
        return _Asked(prompt, shots, letters, letters[0].truncated)

    def _prompt(self, subject: Subject, question: Question, shots: int) -> str:
        prompting, chat = self._prompting, self._lm.chat
        if not (prompting.chat and chat):
            return prompts.letter_prompt(subject, question, prompting, shots)
        turns = prompts.conversation(subject, question, prompting, shots)
        return chat(turns) + prompts.reply_opening(prompting)

    def _after_reasoning(self, asked: list[_Asked]) -> list[_Asked]:
        """The letters are then scored after the reasoning and the words that conclude it."""
        wording = prompts.wording_of(self._prompting)

        def is_done(text: str) -> bool:
            concluded = len(text.partition(wording.conclude)[2].strip()) > 3
            return concluded or bool(_INVENTED_QUESTION.search(text))

        openings = [one.letters[0].tokens for one in asked]
        limits = (self._reasoning_tokens, is_done, self._job.batch_tokens, self._on_pass)
        concluded = []
        for one, reply in zip(asked, generate(self._lm, openings, *limits), strict=True):
            text = _INVENTED_QUESTION.split(reply)[0]
            steps = text.partition(wording.conclude)[0].rstrip()
            whole = f"{one.prompt}{steps}\n{wording.conclude}"
            letters = continuations(self._lm, whole, self._letters, self._prompting.chat)
            concluded.append(replace(one, letters=letters, reasoning=text))
        return concluded

    def _prediction(
        self,
        subject: Subject,
        question: Question,
        asked: list[_Asked],
        cloze: list[Continuation],
        logprob: dict[Continuation, float],
    ) -> Prediction:
        def choice(one: _Asked) -> Letter:
            stated = prompts.stated_letter(one.reasoning or "")
            return stated or best_letter([logprob[letter] for letter in one.letters])

        first, chosen = asked[0], [choice(one) for one in asked]
        # Each byte costs probability, so the shortest option would win if totals were compared.
        texts = prompts.cloze_of(question, self._prompting)[1]
        texts += [texts[LETTERS.index(question.answer or "A")]]
        sizes = [self._bytes(*pair) if pair[1] else 0 for pair in zip(cloze, texts, strict=False)]
        per_byte = [
            logprob[option] / size if size else -math.inf
            for option, size in zip(cloze[: len(LETTERS)], sizes, strict=False)
        ]
        is_keyed = len(cloze) > len(LETTERS)
        rotations = [LETTERS[(LETTERS.index(x) + by) % len(LETTERS)] for by, x in enumerate(chosen)]
        return Prediction(
            subject=subject.handle,
            id=question.id,
            prompt=unfenced(first.prompt),
            prediction=chosen[0],
            answer=question.answer,
            logprobs={x: logprob[one] for x, one in zip(LETTERS, first.letters, strict=True)},
            delimiter=prompts.delimiter_of(self._prompting),
            shots=first.shots,
            truncated=first.truncated,
            cloze_prediction=best_letter(per_byte) if cloze else None,
            cloze_logprobs={x: logprob[one] for x, one in zip(LETTERS, cloze, strict=False)}
            or None,
            answer_logprob=logprob[cloze[-1]] if is_keyed else None,
            answer_bytes=sizes[-1] if is_keyed else None,
            reasoning=first.reasoning,
            stated=None
            if first.reasoning is None
            else bool(prompts.stated_letter(first.reasoning)),
            rotations=rotations if self._prompting.rotations else None,
        )


def answer_items(
    task: Task,
    items: Sequence[Item],
    lm: LanguageModel,
    batch_tokens: int,
    on_pass: Callable[[], None],
) -> list[TaskPrediction]:
    limit = min(task.max_new_tokens, lm.context // 2)
    fitted = [_fitted(task, item, replace(lm, context=lm.context - limit)) for item in items]
    found: Sequence[tuple[str, dict[str, float] | None]]
    if task.kind == "generation":
        stop = re.compile("|".join(map(re.escape, task.stop)) or "(?!)")
        prompts = [texts[""].tokens for _, texts in fitted]
        replies = generate(
            lm,
            prompts,
            limit,
            lambda text: bool(stop.search(text.lstrip())),
            batch_tokens,
            on_pass,
        )
        found = [(stop.split(reply.lstrip())[0].strip(), None) for reply in replies]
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
        )
        for item, (shots, texts), (prediction, perplexities) in zip(
            items, fitted, found, strict=True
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
