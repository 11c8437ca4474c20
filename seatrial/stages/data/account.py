"""What became of every document: in = kept + dropped, by domain and reason."""

from collections import Counter
from typing import Literal

from seatrial.core.spec import Record

ACCOUNT_FILE = "account.json"


class DomainAccount(Record):
    domain: str
    kept: int
    held_out: int
    """Of the kept documents, those in the validation split."""
    dropped: dict[str, int]
    chars: int
    tokens: int

    @property
    def docs_in(self) -> int:
        return self.kept + sum(self.dropped.values())


class Account(Record):
    format: Literal[1] = 1
    domains: list[DomainAccount]
    tokens_hash: str
    tokenizer_hash: str | None = None
    first_unreadable: str | None = None

    @property
    def dropped(self) -> Counter[str]:
        return sum((Counter(domain.dropped) for domain in self.domains), Counter())
