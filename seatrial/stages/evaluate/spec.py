from typing import Annotated, Literal

from pydantic import Field

from seatrial.core.spec import Count, CountOrZero, OneOrMany, Spec, UserPath


class EvalSpec(Spec):
    enabled: bool = True
    """Whether `run` ends with the exam."""
    name: Literal["demo", "ceval"] = "ceval"
    """The exam. Set it as `eval=NAME`."""
    path: UserPath | None = None
    """A folder in C-Eval's layout. Setting it selects `eval=ceval`."""
    model: str | None = None
    """A Hugging Face folder, a run's folder, or `owner/name`. Unset: the trial's model."""
    split: str = "val"
    """The subfolder whose questions are asked."""
    shots: CountOrZero = 5
    """Examples from `dev` before each question."""
    subjects: Annotated[Annotated[tuple[str, ...], Field(min_length=1)] | None, OneOrMany] = None
    """Handles, such as `[law,logic]`. Unset: all."""
    subject_names: Literal["chinese", "handle"] = "chinese"
    """What the prompt's header calls the subject."""
    protocol: Literal["official"] = "official"
    """The prompts and the averaging of C-Eval's leaderboard."""
    batch_tokens: Count = 2048
    """Tokens in a forward pass."""
