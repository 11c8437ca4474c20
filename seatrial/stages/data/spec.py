from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from seatrial.core.spec import Count, OneOrMany, Seed, Share, Spec, UserPath


class DataSpec(Spec):
    enabled: bool = True
    """When off, the data must be in the store already."""
    source: Literal["folder", "demo", "random"] = "folder"
    """Documents under `data.path`, the generated demo corpus, or random tokens."""
    path: UserPath | None = None
    """A folder whose subfolders are domains, or one file. Setting it selects `data=folder`."""
    text_key: str | None = None
    """The field of JSON lines that holds the text, such as `doc.body`. Unset: found if plain."""
    filters: Annotated[tuple[str, ...], OneOrMany] = (
        "too_short",
        "garbled",
        "repetitive",
        "advertising",
    )
    """The filters that each document must pass, in order."""
    near_duplicate: Annotated[Share, Field(ge=0.5)] | None = 0.8
    """A document this similar to an earlier one (Jaccard) is dropped. `null` keeps it."""
    val_share: Annotated[float, Field(gt=0, le=0.5)] = 0.02
    """The share of each domain's documents that is held out for validation."""
    tokenizer: str | None = None
    """A `tokenizer.json`, a folder with one, or a Hugging Face name. Unset: train one."""
    vocab: Annotated[Count, Field(ge=257, le=2**20)] = 4096
    """The vocabulary of a trained tokenizer, or of random tokens."""
    random_tokens: Annotated[Count, Field(ge=1000, le=2**30)] = 2**22
    """How many tokens `data=random` makes."""
    seed: Seed = 0
    """Seeds the split and generated data. It is apart from `seed`, so that repeats share data."""

    @model_validator(mode="after")
    def _path_goes_with_folder(self) -> Self:
        if self.path and self.source != "folder":
            raise ValueError(f"data.path cannot be combined with data={self.source}. Drop one.")
        return self
