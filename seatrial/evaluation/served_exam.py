"""An exam through an endpoint: the local exam's prompts and records, with a server as the model."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from os.path import commonprefix
from typing import Any, Literal

from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.messages import tr
from seatrial.core.updates import Notice, Sink
from seatrial.evaluation import prompts
from seatrial.evaluation.endpoint import Endpoint, Rejected
from seatrial.evaluation.endpoint_replies import Reply, described
from seatrial.evaluation.job import (
    UNREAD,
    Item,
    Letter,
    Prediction,
    Question,
    ScoreJob,
    Subject,
    Task,
    TaskPrediction,
    best_letter,
)
from seatrial.evaluation.metrics import marked
from seatrial.evaluation.replies import after_thinking, stated_answer
from seatrial.evaluation.served_model import (
    LONG_LISTS,
    USUAL_LISTS,
    Abilities,
    Prompt,
    ServedModel,
    Unanswered,
    explained,
)
from seatrial.evaluation.spec import EvalSpec
from seatrial.files.audit import Audit

KEY_VARIABLE = "SEATRIAL_EVAL_KEY"

Method = Literal["logprobs", "generated", "unanswered"]

# Below this a chat's reply does not begin with its answer: the model is thinking, or explaining.
_LEAST_CHAT_MASS = 0.01


class ServedPrediction(Prediction):
    method: Method


class ServedTaskPrediction(TaskPrediction):
    method: Method


@dataclass(frozen=True)
class ServedExam:
    predictions: list[ServedPrediction | ServedTaskPrediction]
    metrics: dict[str, float]
    method: str


@dataclass(frozen=True)
class _Answer:
    prediction: str
    method: Method
    logprobs: dict[Letter, float] = field(default_factory=dict)
    written: str | None = None
    stated: bool | None = None
    cut_off: bool = False
    perplexities: dict[str, float] | None = None


_UNANSWERED = _Answer(UNREAD, "unanswered")


def sit_served(job: ScoreJob, spec: EvalSpec, audit: Audit, sink: Sink) -> ServedExam:
    """Each reply is cached in `job.answers`, so a second attempt asks only for the rest."""
    endpoint = Endpoint(
        str(spec.endpoint),
        str(spec.model),
        job.answers,
        audit,
        model_key="eval.model",
        key_variable=KEY_VARIABLE,
        at_once=spec.requests,
        timeout_seconds=spec.timeout_seconds,
    )
    known = Abilities()
    longest = job.prompting.thinking_tokens or spec.max_new_tokens

    def sitting(where: str) -> _Sitting:
        return _Sitting(job, spec, ServedModel(endpoint, known, spec.cot, longest), where)

    work: list[Callable[[], _Sitting]] = [
        partial(sitting(f"{one.handle} {question.id}").question, one, question)
        for one in job.subjects
        for question in one.questions
    ]
    if task := job.task:
        work = [partial(sitting(f"{task.name} {x.id}").item, task, x) for x in task.items]
    try:
        sat = endpoint.each(lambda one: one(), work, "answering", sink)
    except Rejected as error:
        raise explained(error, spec.chat) from None
    for one in sat:
        if one.trouble:
            endpoint.count(one.trouble, one.where)
        if one.is_respaced:
            what = tr("answers read from letters that the server lists with other spacing")
            audit.note("guessed", "spacing", what, one.where)
        if task and task.kind == "classification" and one.prediction.prediction == UNREAD:
            what = tr("replies that begin with no label, which count as wrong")
            audit.note("left_out", "unlabelled", what, one.where)
    if "system" in known.lacks:
        what = tr("headers put into the first user turn, since the server takes no system turn")
        audit.note("changed", "headers", what, sat[0].where, len(sat))
    predictions = [one.prediction for one in sat]
    if job.prompting.cloze and not task and "echo" in known.lacks:
        none = dict.fromkeys(
            ["cloze_prediction", "cloze_logprobs", "answer_logprob", "answer_bytes"]
        )
        predictions = [one.model_copy(update=none) for one in predictions]
        sink(Notice(tr("The server gives no log-probabilities of a prompt, so there is no cloze.")))
    methods = Counter(one.method for one in predictions)
    _tell_of_methods(methods, sat, spec, sink)
    metrics = {f"eval/served/{x}": methods[x] for x in ("logprobs", "generated", "unanswered")}
    kept = sum(all(reply.was_cached for reply in one.model.replies) for one in sat)
    metrics |= {"eval/served/unlisted_letters": sum(one.lacks_letters for one in sat)}
    method = ", ".join(sorted(methods.keys() - {"unanswered"}))
    return ServedExam(predictions, {**metrics, "eval/resumed_questions": kept}, method)


def _tell_of_methods(
    methods: Counter[Any], sat: list["_Sitting"], spec: EvalSpec, sink: Sink
) -> None:
    failed = [one for one in sat if one.trouble]
    if failed and (spec.strict or methods["unanswered"] == len(sat)):
        reply = failed[0].trouble or Reply()
        raise RunFailed(
            "{} of {} questions got no usable reply. Among them are {}, such as {} ({}). "
            "The same command with the same out asks those again.",
            len(failed),
            len(sat),
            described(reply.trouble or "empty"),
            failed[0].where,
            reply.reason,
        )
    text = tr(
        "The served model's answers: {:,} by log-probabilities, and {:,} by generated text.",
        methods["logprobs"],
        methods["generated"],
    )
    sink(Notice(text))
    if failed:
        text = tr(
            "{} of {} questions lack a usable reply, and each missing answer counts as wrong. "
            "Set eval.strict=true to stop instead.",
            len(failed),
            len(sat),
        )
        sink(Notice(text, is_urgent=True))


@dataclass
class _Sitting:
    """The answering of one question or item."""

    job: ScoreJob
    spec: EvalSpec
    model: ServedModel
    where: str
    prediction: ServedPrediction | ServedTaskPrediction = field(init=False)
    trouble: Reply | None = None
    is_respaced: bool = False
    lacks_letters: bool = False

    def question(self, subject: Subject, question: Question) -> "_Sitting":
        prompting = self.job.prompting
        most = min(prompting.shots, len(subject.examples))
        turns = range(len(question.options) if prompting.rotations else 1)
        found = [
            self._fitted(most, partial(self._choose, subject, question.rotated(by))) for by in turns
        ]
        shots, first = found[0]
        prompt = self._prompt(subject, question, shots)
        rotations = [question.shifted(one.prediction, by) for by, (_, one) in enumerate(found)]
        self.lacks_letters = 0 < len(first.logprobs) < len(question.letters)
        self.prediction = ServedPrediction(
            subject=subject.handle,
            id=question.id,
            prompt=prompt if isinstance(prompt, str) else "\n\n".join(x["content"] for x in prompt),
            prediction=first.prediction,
            answer=question.answer,
            logprobs=first.logprobs,
            delimiter=prompts.delimiter_of(prompting),
            shots=shots,
            truncated=False,
            reasoning=first.written,
            stated=first.stated,
            cut_off=first.cut_off,
            rotations=rotations if prompting.rotations else None,
            method=first.method,
            **(self._cloze(question) if prompting.cloze and not question.several else {}),
        )
        return self

    def item(self, task: Task, item: Item) -> "_Sitting":
        way = self._generate if task.kind == "generation" else self._classify
        shots, found = self._fitted(len(task.examples), partial(way, task, item))
        text = item.texts.get(found.prediction, next(iter(item.texts.values())))
        plain = TaskPrediction(
            subject=task.name,
            id=item.id,
            prompt="".join(task.examples[:shots]) + text,
            prediction="" if found is _UNANSWERED else found.prediction,
            answers=item.answers,
            shots=shots,
            truncated=False,
            perplexities=found.perplexities,
            cut_off=found.cut_off,
        )
        self.prediction = ServedTaskPrediction(**dict(marked(task, plain)), method=found.method)
        return self

    def _fitted(self, most_shots: int, ask: Callable[[int], _Answer]) -> tuple[int, _Answer]:
        """With as many examples as the server takes. Only it can count their tokens."""
        for shots in range(most_shots, -1, -1):
            try:
                return shots, ask(shots)
            except Unanswered as error:
                if not (shots and error.reply.trouble == "too_long"):
                    self.trouble = self.trouble or error.reply
                    break
        return shots, _UNANSWERED

    def _prompt(self, subject: Subject, question: Question, shots: int) -> Prompt:
        way = prompts.conversation if self.job.prompting.chat else prompts.letter_prompt
        return way(subject, question, self.job.prompting, shots)

    def _choose(self, subject: Subject, question: Question, shots: int) -> _Answer:
        prompting, prompt = self.job.prompting, self._prompt(subject, question, shots)
        if not (prompting.reasoning_tokens or question.several):
            found = self._letters(prompt, question, prompts.delimiter_of(prompting))
            is_answering = (
                not prompting.chat or sum(map(math.exp, found.values())) >= _LEAST_CHAT_MASS
            )
            if found and is_answering:
                return _Answer(max(found, key=found.__getitem__), "logprobs", found)
        limit = prompts.tokens_for_letters(question)
        reply = self.model.write(prompt, prompting.reasoning_tokens or limit)
        text = prompts.own_part(reply.text, [question], prompting)
        stated = stated_answer(text, question.letters, question.options)
        written = f"<think>{reply.reasoning}</think>{text}" if reply.reasoning else text
        is_cut = reply.is_cut and text == reply.text
        answer = _Answer(stated or UNREAD, "generated", {}, written, bool(stated), is_cut)
        if not stated and prompting.guess_unstated and prompting.reasoning_tokens:
            delimiter = "" if prompting.chat else prompts.delimiter_of(prompting)
            if found := self._letters(self._concluding(prompt, text), question, delimiter):
                return replace(answer, prediction=max(found, key=found.__getitem__), logprobs=found)
        return answer

    def _letters(self, prompt: Prompt, question: Question, delimiter: str) -> dict[Letter, float]:
        """A letter that is not listed is less likely than any that is, so one settles it."""
        usual = self.model.likeliest(prompt, USUAL_LISTS)

        def among(listed: dict[str, float], space: str = delimiter) -> dict[Letter, float]:
            return {x: listed[space + x] for x in question.letters if space + x in listed}

        if (found := among(usual)) or not usual:
            return found
        if found := among(longer := self.model.likeliest(prompt, LONG_LISTS)):
            return found
        options = [delimiter + letter for letter in question.letters]
        if isinstance(prompt, str) and (scored := self.model.scored(prompt, options)):
            return {x: one.logprob for x, one in zip(question.letters, scored, strict=True)}
        # A token that is decoded alone may lose its space.
        found = among(longer or usual, "" if delimiter else " ")
        self.is_respaced |= bool(found)
        return found

    def _concluding(self, prompt: Prompt, text: str) -> Prompt:
        """A chat's reply cannot be carried on, so the words that conclude are a new turn."""
        if isinstance(prompt, str):
            return prompt + prompts.concluding(text, self.job.prompting)
        conclude = prompts.wording_of(self.job.prompting).conclude
        reply = {"role": "assistant", "content": text or "…"}
        return [*prompt, reply, {"role": "user", "content": conclude}]

    def _cloze(self, question: Question) -> dict[str, Any]:
        stem, options = prompts.cloze_of(question, self.job.prompting)
        right = [options[question.letters.index(question.answer)]] if question.answer else []
        try:
            # The right one again alone, so that no other moves where it begins.
            scored = self.model.scored(stem, options)
            alone = scored and self.model.scored(stem, right)
        except Unanswered as error:
            self.trouble = self.trouble or error.reply
            return {"cloze_prediction": UNREAD}
        if not scored:
            return {}
        per_byte = [one.logprob / one.bytes if one.bytes else -math.inf for one in scored]
        return {
            "cloze_prediction": best_letter(per_byte),
            "cloze_logprobs": {
                x: one.logprob for x, one in zip(question.letters, scored, strict=True)
            },
            "answer_logprob": alone[0].logprob if alone else None,
            "answer_bytes": alone[0].bytes if alone else None,
        }

    def _generate(self, task: Task, item: Item, shots: int) -> _Answer:
        # The server's own `stop` would end a reply that opens with a new line, or is thinking.
        reply = self.model.write(
            "".join(task.examples[:shots]) + item.texts[""], task.max_new_tokens
        )
        stop = "|".join(map(re.escape, task.stop)) or "(?!)"
        text, *rest = re.split(stop, (after_thinking(reply.text) or "").lstrip())
        return _Answer(text.strip(), "generated", cut_off=reply.is_cut and not rest)

    def _classify(self, task: Task, item: Item, shots: int) -> _Answer:
        examples = "".join(task.examples[:shots])
        if scored := self.model.scored(examples, list(item.texts.values())):
            perplexities = {
                label: math.exp(min(700, -one.logprob / one.tokens)) if one.tokens else math.inf
                for label, one in zip(item.texts, scored, strict=True)
            }
            best = min(perplexities, key=perplexities.__getitem__)
            return _Answer(best, "logprobs", perplexities=perplexities)
        stem, endings = _parted(item)
        if any(_parted(other)[1] != endings for other in (task.items[0], task.items[-1])):
            raise BadInput(
                "The server gives no log-probabilities of a prompt, so the model must write the "
                "label. Put the label last in the prompt of eval.template={}.",
                self.spec.template,
            )
        limit = prompts.OPENING_TOKENS + max(map(len, endings.values()))
        reply = self.model.write(examples + stem, limit)
        text = (after_thinking(reply.text) or "").lstrip()
        written = [label for label, ending in endings.items() if text.startswith(ending)]
        return _Answer(max(written, key=lambda x: len(endings[x]), default=UNREAD), "generated")


def _parted(item: Item) -> tuple[str, dict[str, str]]:
    """What all its labels' texts begin with, and how each goes on."""
    stem = commonprefix(list(item.texts.values()))
    texts = {label: text.rstrip("。. \n") for label, text in item.texts.items()}
    # One label may be the beginning of another, and the model must write some of each.
    stem = stem[: min(map(len, texts.values())) - 1].rstrip(" ")
    return stem, {label: text[len(stem) :].lstrip() for label, text in texts.items()}
