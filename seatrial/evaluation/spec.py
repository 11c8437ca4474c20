"""The exam's settings."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import Self

from seatrial.core.messages import tr
from seatrial.core.spec import Count, CountOrZero, Dtype, OneOrMany, Spec, UserPath
from seatrial.evaluation.job import Prompting
from seatrial.files.locations import path_or_name

_NEW_TOKENS, _THINKING_TOKENS = 512, 4096


class EvalSpec(Spec):
    enabled: bool = True
    """Whether `run` ends with the exam."""
    name: Literal["demo", "ceval", "cmmlu", "mmlu", "task"] = "ceval"
    """The exam, which sets the prompts' wording. Set it as `eval=NAME`."""
    path: Annotated[str | None, BeforeValidator(path_or_name)] = None
    """A folder, a zip, one table, or a data set's `owner/name`. Alone, it selects `eval=ceval`."""
    template: str | None = None
    """A task's YAML file, or a shipped one's name. Setting it selects `eval=task`."""
    model: str | None = None
    """A Hugging Face folder or name, a run's folder, or a checkpoint. Unset: the trial's model."""
    endpoint: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    """An OpenAI-compatible URL, such as `http://host:8000/v1`, which serves `eval.model`."""
    requests: Annotated[Count, Field(le=256)] = 8
    """How many the endpoint is sent at once."""
    timeout_seconds: Annotated[Count, Field(le=86_400)] = 600
    """The longest wait for one of the endpoint's replies."""
    step: Count | None = None
    """With a run's folder, the step of the checkpoint to score."""
    split: str = "val"
    """The split whose questions are asked."""
    shots: CountOrZero = 5
    """Examples from `dev` before each question."""
    subjects: Annotated[Annotated[tuple[str, ...], Field(min_length=1)] | None, OneOrMany] = None
    """Handles, such as `[law,logic]`. Unset: all."""
    limit: Count | None = None
    """Only this many questions of each subject are asked."""
    answers_from: Annotated[CountOrZero, Field(le=1)] | None = None
    """The first option's number, 0 or 1, where answers are numbers. Unset: as the answers show."""
    strict: bool = False
    """Refuse an exam with a row that cannot be read. Otherwise it is left out and counted."""
    subject_names: Literal["chinese", "handle"] = "chinese"
    """What the prompt's header calls the subject."""
    protocol: Literal["official", "lm_eval"] = "official"
    """The prompts and the averaging: the exam's own, or those of lm-eval."""
    cot: bool = False
    """Chain of thought: the model reasons before it answers."""
    max_new_tokens: Count = _NEW_TOKENS
    """The most that it may reason for. At the default, a reply with a think block may take 4096."""
    guess_unstated: bool = False
    """If a reasoning states no answer, take the likeliest letter. Otherwise it is wrong."""
    chat: bool = False
    """Put the prompt through the model's chat template, with each example as a turn."""
    rotations: bool = False
    """Ask each question in all rotations of its options."""
    cloze: bool | None = None
    """Score the options' own texts too. Unset: yes, but not under `lm_eval`."""
    graph: UserPath | None = None
    """A table of triples. The exam is then scored again, with their paths before each question."""
    graph_paths: Annotated[Count, Field(le=100)] = 5
    """The most paths in a prompt."""
    graph_hops: Annotated[Count, Field(le=6)] = 2
    """The most triples in a path."""
    every: CountOrZero = 0
    """Steps between exams during the full run. With 0 there are none."""
    ranks: Count | None = None
    """How many share out the questions. Unset: the layout's."""
    shard: bool | None = None
    """Whether each rank holds only its share of the weights. Unset: if they are over 128 MiB."""
    precision: Dtype = "fp32"
    """Of the model. In half precision, a near tie can fall either way with the batching."""
    batch_tokens: Count = 512
    """New tokens in a forward pass."""

    @model_validator(mode="after")
    def _goes_together(self) -> Self:
        if (self.name == "task") != bool(self.template):
            raise ValueError(tr("eval=task and eval.template go together. Set both, or neither."))
        if self.endpoint and (self.step or not self.model):
            raise ValueError(
                tr("eval.endpoint needs the served name as eval.model, and takes no eval.step.")
            )
        if self.cot and self.protocol == "lm_eval":
            raise ValueError(
                tr("lm-eval has no chain of thought for these exams. Set eval.cot=false.")
            )
        only_exams = {
            "cot": self.cot,
            "chat": self.chat,
            "rotations": self.rotations,
            "subjects": self.subjects,
        }
        if self.template and (key := next((k for k, v in only_exams.items() if v), None)):
            raise ValueError(
                tr("eval.{} is for multiple-choice exams, not for a template. Drop it.", key)
            )
        return self

    @property
    def prompting(self) -> Prompting:
        return Prompting(
            shots=self.shots,
            subject_names=self.subject_names,
            exam=self.name if self.name in ("cmmlu", "mmlu") else "ceval",
            protocol=self.protocol,
            chat=self.chat,
            reasoning_tokens=self.max_new_tokens * self.cot,
            thinking_tokens=_THINKING_TOKENS * (self.max_new_tokens == _NEW_TOKENS),
            guess_unstated=self.guess_unstated,
            rotations=self.rotations,
            cloze=self.protocol != "lm_eval" if self.cloze is None else self.cloze,
        )

    def describe_protocol(self) -> str:
        """Runs are compared only if this is the same."""
        parts = [
            self.protocol,
            self.split,
            f"up to {self.shots} examples",
            f"{self.subject_names} names",
        ]
        parts += [f"chain of thought of up to {self.max_new_tokens} tokens"] * self.cot
        parts += ["stated answers only"] * (self.cot and not self.guess_unstated)
        return ", ".join(parts + ["chat template"] * self.chat)
