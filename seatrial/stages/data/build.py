"""Fills one entry of the store with prepared data."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from seatrial.core.errors import BadInput
from seatrial.core.files import sha256_of
from seatrial.core.store import key_of
from seatrial.core.tokens import Split, TokenIndex
from seatrial.core.updates import Progress, Sink
from seatrial.stages.data.account import ACCOUNT_FILE, Account, DomainAccount
from seatrial.stages.data.cleaning import Cleaned, clean, clean_documents, lot_of
from seatrial.stages.data.documents import Corpus, Document
from seatrial.stages.data.shards import ShardWriter
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.data.tokenizer import Vocabulary, train_tokenizer

# BPE's trainer holds its text in memory. It needs far more for a large vocabulary than a small.
_SAMPLE_CHARS_A_TOKEN = 500
_SAMPLE_PIECE_CHARS = 2000
_CHARS_A_BATCH = 2**20


def build_from_text(
    corpus: Corpus, given: Vocabulary | None, spec: DataSpec, folder: Path, sink: Sink
) -> None:
    cleaned = clean(corpus, spec, folder, sink)
    split_of = _splitter(cleaned, spec)
    if given is None:
        training = (doc.text for doc in clean_documents(folder) if split_of(doc) == "train")
        share = spec.vocab * _SAMPLE_CHARS_A_TOKEN / cleaned.chars
        sink(Progress("training the tokenizer", 0, 0))
        vocabulary = train_tokenizer(_even_sample(training, share), spec.vocab)
    else:
        vocabulary = given
    vocabulary.save(folder / "tokenizer")

    writer = ShardWriter(folder / "tokens", vocabulary.size)
    chars: Counter[str] = Counter()
    held_out: Counter[str] = Counter()
    for batch in _batches(clean_documents(folder)):
        grouped: dict[tuple[Split, str], list[int]] = defaultdict(list)
        for doc, ids in zip(batch, vocabulary.encode([doc.text for doc in batch]), strict=True):
            split = split_of(doc)
            grouped[split, doc.domain] += ids
            chars[doc.domain] += len(doc.text)
            held_out[doc.domain] += split == "val"
        for (split, domain), ids in grouped.items():
            writer.add(split, domain, ids)
        sink(Progress("tokenising", chars.total(), cleaned.chars))
    index = writer.finish()

    domains = [
        DomainAccount(
            domain=domain,
            kept=len(cleaned.lots.get(domain, ())),
            held_out=held_out[domain],
            dropped=cleaned.dropped.get(domain, {}),
            chars=chars[domain],
            tokens=sum(shard.tokens for shard in index.shards if shard.domain == domain),
        )
        for domain in sorted({*cleaned.lots, *cleaned.dropped})
    ]
    account = Account(
        domains=domains,
        tokens_hash=_tokens_hash(folder, index),
        tokenizer_hash=sha256_of(folder / "tokenizer" / "tokenizer.json"),
        first_unreadable=cleaned.first_unreadable,
    )
    (folder / ACCOUNT_FILE).write_text(account.model_dump_json(indent=1), "utf-8")


def build_random(spec: DataSpec, folder: Path) -> None:
    generator = np.random.default_rng(spec.seed)
    writer = ShardWriter(folder / "tokens", spec.vocab)
    val = max(2, round(spec.random_tokens * spec.val_share))
    writer.add("train", "random", generator.integers(spec.vocab, size=spec.random_tokens - val))
    writer.add("val", "random", generator.integers(spec.vocab, size=val))
    account = Account(domains=[], tokens_hash=_tokens_hash(folder, writer.finish()))
    (folder / ACCOUNT_FILE).write_text(account.model_dump_json(indent=1), "utf-8")


def _splitter(cleaned: Cleaned, spec: DataSpec) -> Callable[[Document], Split]:
    """Each domain holds out the documents with its lowest lots, and keeps at least one."""
    kept = sum(map(len, cleaned.lots.values()))
    if kept < 2:
        dropped = sum(cleaned.dropped.values(), Counter[str]())
        reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.most_common())
        raise BadInput(
            f"data.path={spec.path} gives {kept} usable documents (dropped: {reasons or 'none'}), "
            "and training and validation need one each. Add documents."
            + (
                f" The first unreadable one is {first}."
                if (first := cleaned.first_unreadable)
                else ""
            )
        )
    highest_held_out = {
        domain: sorted(lots)[max(1, round(spec.val_share * len(lots))) - 1]
        for domain, lots in cleaned.lots.items()
        if len(lots) > 1
    }
    if not highest_held_out:  # every domain is a single document
        domain = min(cleaned.lots, key=cleaned.lots.__getitem__)
        highest_held_out[domain] = cleaned.lots[domain][0]
    return lambda doc: (
        "val" if lot_of(doc.text, spec.seed) <= highest_held_out.get(doc.domain, -1) else "train"
    )


def _even_sample(texts: Iterable[str], share: float) -> Iterator[str]:
    """Pieces that make up `share` of the text, from every part of it."""
    owed = 1.0
    for text in texts:
        for start in range(0, len(text), _SAMPLE_PIECE_CHARS):
            piece = text[start : start + _SAMPLE_PIECE_CHARS]
            owed += share * len(piece)
            if owed > 0:
                owed -= len(piece)
                yield piece


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch, chars = [], 0
    for doc in documents:
        batch.append(doc)
        chars += len(doc.text)
        if chars >= _CHARS_A_BATCH:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _tokens_hash(folder: Path, index: TokenIndex) -> str:
    """Equal on two machines exactly when they would train on the same tokens."""
    return key_of(
        [(shard.split, sha256_of(folder / "tokens" / shard.file)) for shard in index.shards]
    )
