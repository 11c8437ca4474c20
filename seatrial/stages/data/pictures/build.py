"""Prepares pairs. Pictures are decoded once, so that every cluster trains on the same pixels."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import BadInput
from seatrial.core.store import key_of
from seatrial.core.writing import sha256_of
from seatrial.model.config import PICTURE_MARK
from seatrial.stages.data.account import ACCOUNT_FILE, Account, DomainAccount, Tally
from seatrial.stages.data.documents import Document
from seatrial.stages.data.pictures.reading import Pair, pixels_of, read_pairs
from seatrial.stages.data.pictures.seeded import seeded_pairs
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.data.tokenizer import ShardWriter, Vocabulary, tokens_hash, train_tokenizer
from seatrial.training.captions import PICTURES_FILE, PictureIndex, ends_file, pixels_file
from seatrial.training.dataset import Split

_DOMAIN = "pictures"
_SPLITS: tuple[Split, ...] = ("train", "val")
_AT_ONCE, _THREADS = 256, 8


def build_pictures(spec: DataSpec, given: Vocabulary | None, folder: Path) -> None:
    size, tally = spec.image_size or 0, Tally()
    captions = _write_pixels(spec, size, folder, tally)
    unreadable = tally.samples.get("unreadable")
    problem = f"{unreadable[0].source}: {unreadable[0].detail}" if unreadable else None
    if not any(captions.values()):
        details = f" {problem}." if problem else ""
        raise BadInput("data.path={} holds no picture with a caption.{}", spec.path, details)
    if not all(captions.values()):
        raise BadInput(
            "data.val_share={} leaves no picture to train or to validate on. Change it, or add "
            "pictures.",
            spec.val_share,
        )
    vocabulary = given or train_tokenizer(captions["train"], spec.vocab - 1)
    if not given:
        vocabulary.tokenizer.add_special_tokens([PICTURE_MARK])
    vocabulary.save(folder / "tokenizer")
    writer, longest = ShardWriter(tokens := folder / "tokens", vocabulary.size), 0
    for split, texts in captions.items():
        pixels_file(folder, split).rename(pixels_file(tokens, split))
        lengths = [0]
        for start in range(0, len(texts), _AT_ONCE):
            encoded = vocabulary.encode(texts[start : start + _AT_ONCE])
            writer.add(split, _DOMAIN, np.concatenate(encoded))
            lengths += map(len, encoded)
        np.cumsum(lengths).astype("<i8").tofile(ends_file(tokens, split))
        longest = max(longest, *lengths)
    counts = {split: len(texts) for split, texts in captions.items()}
    pictures = PictureIndex(size=size, counts=counts, longest_caption=longest)
    (tokens / PICTURES_FILE).write_text(pictures.model_dump_json(), "utf-8")
    index = writer.finish()
    domain = DomainAccount(
        domain=_DOMAIN,
        kept=sum(counts.values()),
        held_out=counts["val"],
        dropped=tally.dropped[_DOMAIN],
        chars=sum(len(text) for texts in captions.values() for text in texts),
        tokens=sum(map(index.count, _SPLITS)),
    )
    pixels = [sha256_of(pixels_file(tokens, split)) for split in _SPLITS]
    account = Account(
        domains=[domain],
        tokens_hash=key_of(tokens_hash(folder, index), pixels),
        tokenizer_hash=key_of(vocabulary.tokenizer.to_str()),
        first_unreadable=problem,
        samples=tally.samples,
    )
    (folder / ACCOUNT_FILE).write_text(account.model_dump_json(indent=1), "utf-8")


def _write_pixels(spec: DataSpec, size: int, folder: Path, tally: Tally) -> dict[Split, list[str]]:
    """Gives the captions. A picture's pixels choose its split, so its copies are never in both."""
    captions: dict[Split, list[str]] = {split: [] for split in _SPLITS}
    pairs = read_pairs(spec) if spec.path else seeded_pairs(spec.random_pictures, size, spec.seed)
    with ExitStack() as stack:
        files = {one: stack.enter_context(pixels_file(folder, one).open("wb")) for one in _SPLITS}
        for pair, pixels in _decoded(pairs, size):
            if isinstance(pixels, str):
                why = "unreadable" if pair.caption else "no_caption"
                tally.drop(Document(pair.source, _DOMAIN, pair.caption, why, pixels))
                continue
            digest = hashlib.sha256(f"{spec.seed}/".encode() + pixels.tobytes()).digest()
            is_held_out = int.from_bytes(digest[:4], "little") < spec.val_share * 2**32
            files[split := _SPLITS[is_held_out]].write(pixels.tobytes())
            captions[split].append(pair.caption)
    return captions


def _decoded(pairs: Iterator[Pair], size: int) -> Iterator[tuple[Pair, NDArray[np.uint8] | str]]:
    with ThreadPoolExecutor(_THREADS) as pool:
        while some := [*islice(pairs, _AT_ONCE)]:
            decoded = pool.map(lambda pair: pixels_of(pair, size) if pair.caption else "", some)
            yield from zip(some, decoded, strict=True)
