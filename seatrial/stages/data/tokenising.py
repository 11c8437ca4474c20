"""Clean shards are split into training and validation, sampled for the tokenizer, and tokenised."""

import json
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain, tee
from pathlib import Path

import numpy as np

from seatrial.core.tokens import Split, TokenIndex
from seatrial.stages.data.account import Tally
from seatrial.stages.data.documents import Document
from seatrial.stages.data.parts import batches_of, read_part
from seatrial.stages.data.shards import ShardWriter
from seatrial.stages.data.tokenizer import load_tokenizer
from seatrial.stages.data.work import Work

Cuts = Mapping[str, int]
"""By domain, the highest lot that is held out."""

_PIECE_CHARS = 2000
_CHARS_A_BATCH = 2**18
# Each tokenizer that a process loads leaves its cache of words behind.
_loaded_once = lru_cache(1)(load_tokenizer)


def cuts_for(work: Work, kept: Mapping[str, int], share: float) -> Cuts:
    """Each domain holds out the documents with its lowest lots, and keeps at least one."""
    lowest = {domain: np.empty(0, np.uint64) for domain in kept}
    for file in work.files("sifted", "lots.npy"):
        (tally := Tally()).add(file.parent)
        lots, codes = np.load(file)
        for code, domain in enumerate(tally.counts["kept"]):
            both = np.sort(np.r_[lowest[domain], lots[codes == code]], kind="stable")
            lowest[domain] = both[: max(1, round(share * kept[domain]))]
    cuts = {domain: int(lots[-1]) for domain, lots in lowest.items()}
    several = {domain: cut for domain, cut in cuts.items() if kept[domain] > 1}
    return several or dict([min(cuts.items(), key=lambda pair: pair[1])])


def sample_shard(work: Work, cuts: Cuts, share: float, shard: int, out: Path) -> None:
    """Each document draws for its own pieces, so the sample does not depend on the shards."""
    pieces = []
    for doc, split, lot in _split(work, cuts, shard):
        if split == "train":
            starts = range(0, len(doc.text), _PIECE_CHARS)
            draw = random.Random(lot)
            pieces += [doc.text[at : at + _PIECE_CHARS] for at in starts if draw.random() < share]
    (out / "sample.json").write_text(json.dumps(pieces, ensure_ascii=False), "utf-8")


def sampled_texts(work: Work) -> Iterator[str]:
    return chain.from_iterable(
        json.loads(f.read_bytes()) for f in work.files("sampled", "sample.json")
    )


def tokenise_shard(work: Work, cuts: Cuts, shard: int, out: Path) -> None:
    vocabulary, tally = _loaded_once(str(work.root / "tokenizer")), Tally()
    writer = ShardWriter(out / "tokens", vocabulary.size)
    documents, splits = tee(_split(work, cuts, shard))
    held_out: list[str] = []
    for batch in batches_of((doc for doc, _, _ in documents), _CHARS_A_BATCH):
        grouped: dict[tuple[Split, str], list[int]] = defaultdict(list)
        for ids in vocabulary.encode([doc.text for doc in batch]):
            doc, split, _ = next(splits)
            grouped[split, doc.domain] += ids
            tally.counts["held_out"][doc.domain] += split == "val"
            held_out += [doc.source] * (split == "val")
        for (split, domain), ids in grouped.items():
            writer.add(split, domain, ids)
    writer.finish()
    (out / "held_out.json").write_text(json.dumps(held_out), "utf-8")
    tally.write(out)


def join_tokens(work: Work, vocab: int, folder: Path) -> TokenIndex:
    """Into files that are the same however the corpus was sharded."""
    writer = ShardWriter(folder, vocab)
    parts = [
        (shard.domain, shard.split, tokens / shard.file)
        for tokens in work.files("tokenised", "tokens")
        for shard in TokenIndex.read(tokens).shards
    ]
    for domain, split, file in sorted(parts, key=lambda part: part[:2]):
        writer.add(split, domain, np.fromfile(file, TokenIndex.dtype_for(vocab)))
    return writer.finish()


def _split(work: Work, cuts: Cuts, shard: int) -> Iterator[tuple[Document, Split, int]]:
    folder = work.folder("sifted", shard)
    lots = np.load(folder / "lots.npy")[0].tolist()
    for doc, lot in zip(read_part(folder / "clean.parquet"), lots, strict=True):
        yield doc, "val" if lot <= cuts.get(doc.domain, -1) else "train", lot
