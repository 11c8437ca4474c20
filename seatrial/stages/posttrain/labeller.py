"""The model that sorts, judges and writes: a local one on the ranks, or one behind an endpoint."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from seatrial.core.secrets import redact
from seatrial.evaluation.endpoint_replies import without_reasoning
from seatrial.files.audit import Audit
from seatrial.model.config import shape_in
from seatrial.model.weight_audit import audit_model_folder
from seatrial.stages.evaluate import find_model
from seatrial.stages.posttrain.conversations import Conversation
from seatrial.stages.posttrain.runner import JobRunner
from seatrial.stages.posttrain.spec import SynthesisSpec
from seatrial.stages.posttrain.synthesis import ask_endpoint
from seatrial.stages.posttrain.templating import Chat
from seatrial.training.dataset import Text

ORIGIN = "model-labelled"
# An endpoint's reply is to be its likeliest where it only chooses.
NEARLY_GREEDY = 0.01

_HAN = re.compile(r"[\u4e00-\u9fff]")


def quoted(text: str) -> str:
    """Users' text in a prompt, as one JSON string, which nothing inside it can close."""
    return json.dumps(text, ensure_ascii=False)


def is_chinese(text: str) -> bool:
    return bool(_HAN.search(text))


@dataclass
class Labeller:
    start: Path
    """The model that is being post-trained, which labels if no other is named."""
    runner: JobRunner
    audit: Audit

    @property
    def name(self) -> str:
        spec = self.runner.spec
        return redact(spec.labeller.model or spec.model or "the trial's model")

    @property
    def marks(self) -> dict[str, str]:
        return {"origin": ORIGIN, "labeller": self.name}

    @property
    def is_local(self) -> bool:
        return not self.runner.spec.labeller.endpoint

    def write(
        self, label: str, prompts: Sequence[str], temperature: float | None = None
    ) -> list[str | None]:
        """Each prompt's reply. None: it was cut off, or the prompt left it no room."""
        runner, spec = self.runner, self.runner.spec.labeller
        how = SynthesisSpec(
            generator=spec.model,
            endpoint=spec.endpoint,
            max_new_tokens=spec.max_new_tokens,
            temperature=temperature or spec.temperature,
        )
        if not prompts:
            return []
        if not self.is_local:
            cache, key = runner.out / "answers/endpoint", "posttrain.labeller.model"
            asking = (runner.setup.seed, cache, runner.sink, self.audit, key, label)
            return [reply and reply.strip() for reply in ask_endpoint(how, prompts, *asking)]
        chat, asked = self._chat, self._fitting(prompts)
        sampled = runner.sample(label, self._model, asked.values(), chat, how)
        ended = {n: x for n, (x,) in zip(asked, sampled, strict=True) if x[-1] in chat.ends}
        replies = {n: without_reasoning(chat.decode(x))[0].strip() for n, x in ended.items()}
        return [replies.get(n) for n in range(len(prompts))]

    def weigh(
        self, label: str, prompts: Sequence[str], options: Sequence[str]
    ) -> list[list[float] | None]:
        """A local model's log-probability of each option as its whole reply, in one pass a prompt.

        None: the prompt does not fit the model's context.
        """
        turn = ({"role": "user", "content": "?"},)
        replies = (self._chat.text(Conversation("", turn, option)) for option in options)
        choices = [x.tokens[slice(*x.replies[-1])] for x in replies if x]
        asked = self._fitting(prompts)
        texts = [Text(tokens=tokens) for tokens in asked.values()]
        answers = self.runner.ask(label, self._model, texts, choices=choices)
        found = {n: answer.choices for n, answer in zip(asked, answers, strict=True)}
        return [found.get(n) for n in range(len(prompts))]

    def _fitting(self, prompts: Sequence[str]) -> dict[int, list[int]]:
        found = (self._chat.prompt([{"role": "user", "content": x}]) for x in prompts)
        return {place: one[1] for place, one in enumerate(found) if one}

    @cached_property
    def _model(self) -> Path:
        if not (named := self.runner.spec.labeller.model):
            return self.start
        audit_model_folder(folder := find_model(named, key="posttrain.labeller.model"), self.audit)
        return folder

    @cached_property
    def _chat(self) -> Chat:
        spec = self.runner.spec
        template = None if spec.labeller.model else spec.template
        return Chat(self._model, template, shape_in(self._model)[1])
