"""Answers multiple-choice questions: by letter, after reasoning, and by cloze."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from seatrial.core import prompts
from seatrial.core.chat import unfenced
from seatrial.core.errors import BadInput
from seatrial.core.exam import LETTERS, Letter, Prediction, Question, Subject, best_letter
from seatrial.core.jobs import ScoreJob
from seatrial.worker.exam.examinees import Examinee
from seatrial.worker.exam.generation import generate
from seatrial.worker.exam.likelihood import Continuation, continuations, log_probabilities

# What follows the reasoning: the words that conclude, and the letter.
_CONCLUSION_TOKENS = 24
# A model that has nothing more to say goes on as the examples do.
_INVENTED_QUESTION = re.compile(r"\n\n.+(?:\n[A-D]\. .*){4}\n(?:答案|Answer)")


@dataclass(frozen=True)
class _Asked:
    prompt: str
    shots: int
    letters: list[Continuation]
    truncated: bool
    reasoning: str | None = None


class Sitting:
    def __init__(self, job: ScoreJob, examinee: Examinee, on_pass: Callable[[], None]) -> None:
        self._job, self._examinee, self._on_pass = job, examinee, on_pass
        self._prompting = prompting = job.prompting
        if prompting.chat and not examinee.chat:
            raise BadInput(f"eval.model={job.model} has no chat template. Set eval.chat=false.")
        self._letters = [prompts.delimiter_of(prompting) + letter for letter in LETTERS]
        self._reasoning_tokens = min(prompting.reasoning_tokens, examinee.context // 2)

    def answers(self, subject: Subject, questions: Sequence[Question]) -> list[Prediction]:
        prompting, turns = self._prompting, len(LETTERS) if self._prompting.rotations else 1
        asked = [self._ask(subject, one.rotated(by)) for one in questions for by in range(turns)]
        asked = self._after_reasoning(asked) if self._reasoning_tokens else asked
        clozes = [self._cloze(one) if prompting.cloze else [] for one in questions]
        wanted = [one for group in (*(a.letters for a in asked), *clozes) for one in group]
        logprob = log_probabilities(self._examinee, wanted, self._job.batch_tokens, self._on_pass)
        return [
            self._prediction(subject, question, asked[n * turns :][:turns], clozes[n], logprob)
            for n, question in enumerate(questions)
        ]

    def _cloze(self, question: Question) -> list[Continuation]:
        """The options, and then the right one alone, so that no other moves where it begins."""
        stem, options = prompts.cloze_of(question, self._prompting)
        right = [options[LETTERS.index(question.answer)]] if question.answer else []
        found = continuations(self._examinee, stem, options)
        return found + (continuations(self._examinee, stem, right) if right else [])

    def _bytes(self, option: Continuation, text: str) -> int:
        """Of what was scored. A piece of a character decodes to one U+FFFD a byte."""
        if option.scored and (option.merged or option.truncated):
            text = self._examinee.decode(list(option.tokens[-option.scored :]))
            text = text.replace("\ufffd", "?")
        return len(text.encode()) if option.scored else 0

    def _ask(self, subject: Subject, question: Question) -> _Asked:
        """With as many whole examples as the context holds."""
        spare = self._reasoning_tokens and self._reasoning_tokens + _CONCLUSION_TOKENS
        examinee = replace(self._examinee, context=max(1, self._examinee.context - spare))
        is_chat = self._prompting.chat
        for shots in range(self._prompting.shots, -1, -1):
            prompt = self._prompt(subject, question, shots)
            if shots and len(examinee.encode([prompt], is_chat)[0]) > examinee.context:
                continue  # the cheap test, before four more encodings
            letters = continuations(examinee, prompt, [""] if spare else self._letters, is_chat)
            if not letters[0].truncated:
                break
        return _Asked(prompt, shots, letters, letters[0].truncated)

    def _prompt(self, subject: Subject, question: Question, shots: int) -> str:
        prompting, chat = self._prompting, self._examinee.chat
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
        for one, reply in zip(asked, generate(self._examinee, openings, *limits), strict=True):
            text = _INVENTED_QUESTION.split(reply)[0]
            steps = text.partition(wording.conclude)[0].rstrip()
            whole = f"{one.prompt}{steps}\n{wording.conclude}"
            letters = continuations(self._examinee, whole, self._letters, self._prompting.chat)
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
