from pathlib import Path
from typing import Annotated

from pydantic import Field, model_validator
from typing_extensions import Self

from seatrial.core.messages import tr
from seatrial.core.spec import Count, Positive, Share, Spec, UserPath

Part = Annotated[Share, Field(lt=1)]


class SynthesisSpec(Spec):
    tree: str | None = None
    """A YAML file of knowledge points, or `starter`. Unset: nothing is synthesised."""
    each: Annotated[Count, Field(le=10_000)] = 4
    """Instructions for each point."""
    generator: str | None = None
    """The model that answers: a folder or a name, or the endpoint's. Unset: the starting model."""
    endpoint: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    """An OpenAI-compatible URL, such as `http://host:8000/v1`. Unset: generate here."""
    max_new_tokens: Count = 256
    """An answer that has not ended by then is dropped."""
    temperature: Positive = 0.5
    """Of the answers."""

    @model_validator(mode="after")
    def _names_its_model(self) -> Self:
        if self.endpoint and not self.generator:
            raise ValueError(
                tr(
                    "posttrain.synthesis.endpoint needs the name of its model. Set "
                    "posttrain.synthesis.generator."
                )
            )
        return self


class LabellerSpec(Spec):
    model: str | None = None
    """It sorts, judges and writes: a folder, a name or an endpoint's. Unset: the starting model."""
    endpoint: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    """An OpenAI-compatible URL, such as `http://host:8000/v1`. Unset: it runs here."""
    categories: UserPath | None = None
    """A YAML file of each ability's kinds of question. Unset: the 25 that are shipped."""
    labels: UserPath | None = None
    """Questions with their categories, such as an earlier run's. The labeller sorts the rest."""
    max_new_tokens: Count = 1024
    """A reply that has not ended by then is dropped."""
    temperature: Positive = 0.7
    """Of the answers and templates that it writes."""

    @model_validator(mode="after")
    def _names_its_model(self) -> Self:
        if self.endpoint and not self.model:
            raise ValueError(
                tr(
                    "posttrain.labeller.endpoint needs the name of its model. Set "
                    "posttrain.labeller.model."
                )
            )
        return self


class AbilitiesSpec(Spec):
    enabled: bool = False
    """Whether only the SFT samples that most improve their ability are kept."""
    share: Annotated[Share, Field(gt=0)] = 0.5
    """The share of each ability's samples that is kept."""
    held_out: UserPath | None = None
    """Samples that show the abilities wanted. Unset: the held-out part of `posttrain.sft`."""


class GoldenSpec(Spec):
    enabled: bool = False
    """Whether the labeller writes answers to a template for each kind of question."""
    questions: UserPath | None = None
    """A table of questions. Unset: those of `posttrain.sft`, whose replies are then replaced."""
    templates: UserPath | None = None
    """A YAML file of templates, such as an earlier run's. Those that it lacks are derived."""
    examples: Annotated[Count, Field(le=32)] = 4
    """Questions of a kind whose answers are judged, to derive its template."""
    drafts: Annotated[Count, Field(le=32)] = 3
    """Answers that the labeller drafts to each, which compete with the file's own."""


class FilterSpec(Spec):
    enabled: bool = True
    """Whether the SFT samples are scored, and the worst dropped."""
    max_ifd: Positive | None = 1.0
    """The most that a reply's loss may be, over its loss without the instruction."""
    perplexity: Part = 0.02
    """The share with the highest perplexity, which is dropped."""
    learnability: Part = 0.05
    """The share that a trial run learns least, which is dropped. With 0 there is no such run."""


class PhaseSpec(Spec):
    enabled: bool = True
    """Whether this phase runs."""
    epochs: Positive | None = None
    """Passes over its examples. Unset: 1, and more in the demo."""
    steps: Count | None = None
    """In place of the epochs."""
    lr: Positive | None = None
    """Unset: the usual rate for the width, over 10 for SFT, 20 for rewards and 100 for DPO."""


class DpoSpec(PhaseSpec):
    beta: Positive = 0.1
    """How strongly the model is held to the one that it starts from."""
    nll_weight: Annotated[float, Field(ge=0)] = 1.0
    """The weight of the chosen replies' own loss a token."""


class SamplingSpec(Spec):
    enabled: bool = True
    """West-of-N: the reward model's best and worst of the model's own replies become a pair."""
    replies: Annotated[Count, Field(ge=2, le=64)] = 12
    """Replies to each prompt."""
    prompts: Count = 64
    """The most prompts, from the training part of `posttrain.preferences`."""
    max_new_tokens: Count = 128
    """The longest reply."""
    temperature: Positive = 1.0
    """Of the replies."""


class PosttrainSpec(Spec):
    enabled: bool = False
    """Whether `run` post-trains its model, before the exam."""
    model: str | None = None
    """A Llama-family folder or name, or a run's folder. Unset: one that the trial trains."""
    sft: UserPath | None = None
    """Instructions: Alpaca, ShareGPT or `messages`. With no file and no tree, the demo's."""
    preferences: UserPath | None = None
    """Pairs, ranked lists or quality labels."""
    template: UserPath | None = None
    """A Jinja chat template. Unset: the model's own, or else a plain one."""
    strict: bool = False
    """Whether a row that cannot be read or templated refuses its file. Otherwise it is counted."""
    limit: Count | None = None
    """Only this many rows of each file are used, for a short run."""
    val_share: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    """The share of the prompts that is held out, the same ones in both files."""
    seq_len: Annotated[Count, Field(ge=16)] = 1024
    """The most tokens of a conversation, if the model's context allows."""
    global_batch: Count = 8
    """Conversations or pairs a step, over all ranks."""
    micro_batch: Count | None = None
    """Those that a rank takes in one pass. Unset: about 1,024 tokens' worth."""
    validations: Count = 4
    """How often a phase is validated. SFT and the reward model keep their best."""
    select: Annotated[Share, Field(gt=0)] = 0.9
    """The share of the SFT samples that clustering keeps. With 1 there is none."""
    synthesis: SynthesisSpec = SynthesisSpec()
    labeller: LabellerSpec = LabellerSpec()
    golden: GoldenSpec = GoldenSpec()
    abilities: AbilitiesSpec = AbilitiesSpec()
    filter: FilterSpec = FilterSpec()
    tune: PhaseSpec = PhaseSpec()
    reward: PhaseSpec = PhaseSpec()
    sampling: SamplingSpec = SamplingSpec()
    dpo: DpoSpec = DpoSpec()

    @property
    def is_demo(self) -> bool:
        return not (self.sft or self.preferences or self.synthesis.tree or self.golden.questions)

    @property
    def uses_labeller(self) -> bool:
        return self.golden.enabled or self.abilities.enabled

    @property
    def unused_sections(self) -> set[str]:
        """No hash holds these, so that a run from before they existed keeps its own."""
        return set() if self.uses_labeller else {"labeller", "golden", "abilities"}

    @model_validator(mode="after")
    def _uses_what_it_is_given(self) -> Self:
        for name, part in (("golden", self.golden), ("abilities", self.abilities)):
            if not part.enabled and any(isinstance(value, Path) for _, value in part):
                raise ValueError(
                    tr("A file of posttrain.{} needs posttrain.{}.enabled=true.", name, name)
                )
        return self
