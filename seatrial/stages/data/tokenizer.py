"""Trains or loads the tokenizer, and turns clean documents into token shards."""

import json
import random
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, tee
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tokenizers import Encoding, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.core.store import key_of
from seatrial.core.writing import sha256_of
from seatrial.files.locations import locate
from seatrial.stages.data.account import Tally
from seatrial.stages.data.documents import Document, Note
from seatrial.stages.data.notes import count_note
from seatrial.stages.data.parts import Work, batches_of, read_part
from seatrial.training.dataset import Shard, Split, TokenIndex

END_OF_TEXT = "<|endoftext|>"
_USUAL_ENDS = (
    *(END_OF_TEXT, "</s>", "<|end_of_text|>", "<eos>", "[SEP]"),
    *("<｜end▁of▁sentence｜>", "<_end>", "[EOS]"),  # DeepSeek's, TeleChat's and Kimi's
)
# A chat model's `eos_token` is often one of these, which never ended a document in its training.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eot|>", "<end_of_turn>", "<|end|>", "<|return|>")
# Words, single digits, runs of punctuation, and space. A run of letters is cut at 24, because
# merging costs the square of its length and unpunctuated Chinese can run on for pages.
_PIECE = r" ?[\p{L}\p{M}]{1,24}|\p{N}| ?[^\s\p{L}\p{M}\p{N}]{1,24}|\s{1,24}(?!\S)|\s"

TOKENS_A_SHARD = 2**28

Cuts = Mapping[str, int]
"""By domain, the highest lot that is held out."""

_PIECE_CHARS = 2000
_CHARS_A_BATCH = 2**18
_WINDOW_CHARS, _WIDEST_WINDOW_CHARS, _MARGIN_TOKENS = 2**16, 2**20, 256


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    end_of_text: str
    doubt: str = ""
    """A notice, if the end mark is not the one that the tokenizer's files name."""

    @property
    def size(self) -> int:
        return max(self.tokenizer.get_vocab().values()) + 1

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Each text's ids, then the end mark. The mark's name inside a text stays text."""
        return [ids.tolist() for ids in self.arrays(texts)]

    def arrays(self, texts: list[str]) -> Iterator[NDArray[np.uint32]]:
        """As `encode`, in four bytes a token however long a text is."""
        self.tokenizer.encode_special_tokens = True
        end = self.tokenizer.token_to_id(self.end_of_text)
        assert end is not None  # both ways of making a vocabulary add it
        short = [text for text in texts if len(text) <= _WINDOW_CHARS]
        encodings = iter(self.tokenizer.encode_batch_fast(short, add_special_tokens=False))
        for text in texts:
            ids = array("I")
            is_short = len(text) <= _WINDOW_CHARS
            for piece in [next(encodings).ids] if is_short else _windows(self.tokenizer, text):
                ids.extend(piece)
            if end in ids and self.end_of_text in text:
                ids = self._spelt_out(ids, end)
            ids.append(end)
            yield np.frombuffer(ids, np.uint32)

    def _spelt_out(self, ids: "array[int]", end: int) -> "array[int]":
        """A SentencePiece model has the mark among its own pieces, and finds it in any text."""
        halves = (self.end_of_text[:1], self.end_of_text[1:])
        spelt = [one.id for half in halves for one in self.tokenizer.model.tokenize(half)]
        return array("I", chain.from_iterable(spelt if one == end else [one] for one in ids))

    @cached_property
    def unknown(self) -> int | None:
        """The id that stands for text with no token, unless it is the end mark's too."""
        model = json.loads(self.tokenizer.to_str())["model"]
        unknown = model.get("unk_id", self.tokenizer.token_to_id(model.get("unk_token") or ""))
        return None if unknown == self.tokenizer.token_to_id(self.end_of_text) else unknown

    def save(self, folder: Path) -> None:
        folder.mkdir()
        self.tokenizer.save(str(folder / "tokenizer.json"))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self.end_of_text}
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), "utf-8")


def _windows(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """The whole text's ids, from windows that overlap. The library takes 200 bytes a character.

    A window's first and last tokens may differ from the whole's, by a prefixed space or a cut
    word. So two windows are joined in the middle of their overlap, where they agree.
    """
    start, first, chars = 0, 0, _WINDOW_CHARS
    own = tokenizer.encode(text[:chars], add_special_tokens=False)
    while start + chars < len(text):
        if len(own) - first > 3 * _MARGIN_TOKENS:
            resume = start + _word_start(own, len(own) - 2 * _MARGIN_TOKENS)
            later = tokenizer.encode(
                text[resume : resume + _WINDOW_CHARS], add_special_tokens=False
            )
            joint = _start(own, len(own) - _MARGIN_TOKENS)
            here, there = own.char_to_token(joint), later.char_to_token(start + joint - resume)
            if here is not None and there is not None:
                ids, shared = own.ids, _MARGIN_TOKENS // 2
                if ids[here : here + shared] == later.ids[there : there + shared]:
                    yield ids[first:here]
                    start, first, chars, own = resume, there, _WINDOW_CHARS, later
                    continue
        if chars < _WIDEST_WINDOW_CHARS:
            chars *= 2
        else:  # one word of a million characters is cut
            yield own.ids[first:]
            start, first, chars = start + chars, 0, _WINDOW_CHARS
        own = tokenizer.encode(text[start : start + chars], add_special_tokens=False)
    yield own.ids[first:]


def _word_start(encoding: Encoding, token: int) -> int:
    """Of the token's word, so that a run of digits is grouped as before. Or of the token."""
    start, word = (
        _start(encoding, token),
        encoding.word_to_chars(encoding.token_to_word(token) or 0),
    )
    return word[0] if word and start - word[0] < _MARGIN_TOKENS else start


def _start(encoding: Encoding, token: int) -> int:
    return (encoding.token_to_chars(token) or (0, 0))[0]


def train_tokenizer(texts: Iterable[str], vocab: int) -> Vocabulary:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECE), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return Vocabulary(tokenizer, END_OF_TEXT)


def load_tokenizer(given: str) -> Vocabulary:
    path = locate(
        given, "data.tokenizer", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    )
    file = path / "tokenizer.json" if path.is_dir() else path
    try:
        tokenizer = Tokenizer.from_str(file.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises the bare class
        raise BadInput(
            "data.tokenizer={} cannot be loaded: {}. Give a tokenizer.json, or a folder with one.",
            given,
            error,
        ) from None
    # These would cut documents short, or add marks that training never sees.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.post_processor = None
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None  # it would give other tokens each time
    end, doubt = _end_mark(tokenizer, file.parent)
    tokenizer.add_special_tokens([end])
    return Vocabulary(tokenizer, end, doubt)


def _end_mark(tokenizer: Tokenizer, folder: Path) -> tuple[str, str]:
    """The token that ends a document, and a notice if that was a choice."""
    config = _json_in(folder / "special_tokens_map.json") | _json_in(
        folder / "tokenizer_config.json"
    )
    named = config.get("eos_token")
    named = named.get("content") if isinstance(named, dict) else named
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    ends = [end for end in _USUAL_ENDS if tokenizer.token_to_id(end) is not None]
    usual = min(ends, key=lambda end: end not in added, default=None)
    is_for_chat = config.get("chat_template") or (folder / "chat_template.jinja").exists()
    if named in _TURN_ENDS and is_for_chat and usual in added:
        return str(usual), tr(
            "The tokenizer's eos_token, {}, ends a turn of a chat. Documents end with {} instead.",
            named,
            usual,
        )
    end = named if named and isinstance(named, str) else usual or END_OF_TEXT
    if tokenizer.token_to_id(end) is not None:
        return end, ""
    return end, tr(
        "The tokenizer has no known end-of-text token, so {} was added. If it has one, name it as "
        "eos_token in a tokenizer_config.json beside it.",
        end,
    )


def _json_in(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


class ShardWriter:
    def __init__(self, folder: Path, vocab: int) -> None:
        folder.mkdir()
        self._folder, self._vocab = folder, vocab
        self._dtype = TokenIndex.dtype_for(vocab)
        self._shards: list[Shard] = []
        self._open: dict[tuple[Split, str], int] = {}

    def add(self, split: Split, domain: str, tokens: ArrayLike) -> None:
        ids = np.asarray(tokens, self._dtype)
        while len(ids):
            position = self._open.get((split, domain))
            if position is None or self._shards[position].tokens == TOKENS_A_SHARD:
                position = self._open[split, domain] = len(self._shards)
                # Numbered, because a domain's name is the user's text.
                file = f"{split}-{position:05d}.bin"
                self._shards.append(Shard(file=file, split=split, domain=domain, tokens=0))
            shard = self._shards[position]
            part, ids = np.split(ids, [TOKENS_A_SHARD - shard.tokens])
            with (self._folder / shard.file).open("ab") as output:
                output.write(part.data)
            self._shards[position] = shard.model_copy(update={"tokens": shard.tokens + len(part)})

    def finish(self) -> TokenIndex:
        index = TokenIndex(dtype=self._dtype, vocab=self._vocab, shards=self._shards)
        index.write(self._folder)
        return index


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
        grouped: dict[tuple[Split, str], list[NDArray[np.uint32]]] = defaultdict(list)
        for ids in vocabulary.arrays([doc.text for doc in batch]):
            doc, split, _ = next(splits)
            grouped[split, doc.domain].append(ids)
            if vocabulary.unknown is not None and (lost := (ids == vocabulary.unknown).sum()):
                name = str(vocabulary.tokenizer.id_to_token(vocabulary.unknown))
                count_note(tally, doc, Note("unknown_tokens", name, int(lost)))
            tally.counts["held_out"][doc.domain] += split == "val"
            held_out += [doc.source] * (split == "val")
        for (split, domain), arrays in grouped.items():
            for ids in arrays if len(arrays[-1]) > _CHARS_A_BATCH else [np.concatenate(arrays)]:
                writer.add(split, domain, ids)
    writer.finish()
    (out / "held_out.json").write_text(json.dumps(held_out), "utf-8")
    tally.write(out)


def join_tokens(work: Work, vocab: int, folder: Path) -> TokenIndex:
    """Joins the tasks' tokens into files that are the same however the corpus was sharded."""
    writer = ShardWriter(folder, vocab)
    parts = [
        (shard.domain, shard.split, tokens / shard.file)
        for tokens in work.files("tokenised", "tokens")
        for shard in TokenIndex.read(tokens).shards
    ]
    # The files at the corpus's top come first. Their domain is named after its folder, whose name
    # may be another on another machine, and so must not decide the order.
    first = parts[0][0] if parts else ""
    for domain, split, file in sorted(parts, key=lambda part: (part[0] != first, *part[:2])):
        writer.add(split, domain, np.fromfile(file, TokenIndex.dtype_for(vocab)))
    return writer.finish()


def _split(work: Work, cuts: Cuts, shard: int) -> Iterator[tuple[Document, Split, int]]:
    folder = work.folder("sifted", shard)
    lots = np.load(folder / "lots.npy")[0].tolist()
    for doc, lot in zip(read_part(folder / "clean.parquet"), lots, strict=True):
        yield doc, "val" if lot <= cuts.get(doc.domain, -1) else "train", lot


def tokens_hash(folder: Path, index: TokenIndex) -> str:
    """Equal on two machines exactly when they would train on the same tokens."""
    return key_of(
        [(shard.split, sha256_of(folder / "tokens" / shard.file)) for shard in index.shards]
    )
