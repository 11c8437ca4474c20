"""Trains a byte-level BPE, or takes the user's tokenizer, and saves it in Hugging Face's form."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from seatrial.core.errors import BadInput
from seatrial.stages.hub import locate

END_OF_TEXT = "<|endoftext|>"
_USUAL_ENDS = (END_OF_TEXT, "</s>", "<|end_of_text|>", "<eos>", "[SEP]")
# Words, single digits, runs of punctuation, and space. A run of letters is cut at 24, because
# merging costs the square of its length and unpunctuated Chinese can run on for pages.
_PIECE = r" ?[\p{L}\p{M}]{1,24}|\p{N}| ?[^\s\p{L}\p{M}\p{N}]{1,24}|\s{1,24}(?!\S)|\s"


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    end_of_text: str

    @property
    def size(self) -> int:
        return max(self.tokenizer.get_vocab().values()) + 1

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Each text's ids, then the end mark. The mark's name inside a text stays text."""
        self.tokenizer.encode_special_tokens = True
        end = self.tokenizer.token_to_id(self.end_of_text)
        assert end is not None  # both ways of making a vocabulary add it
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [[*encoding.ids, end] for encoding in encodings]

    def save(self, folder: Path) -> None:
        folder.mkdir()
        self.tokenizer.save(str(folder / "tokenizer.json"))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self.end_of_text}
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), "utf-8")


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
    path = locate(given, "data.tokenizer", ["tokenizer.json", "tokenizer_config.json"])
    file = path / "tokenizer.json" if path.is_dir() else path
    try:
        tokenizer = Tokenizer.from_str(file.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises the bare class
        raise BadInput(
            f"data.tokenizer={given} cannot be loaded: {error}. "
            "Give a tokenizer.json, or a folder with one."
        ) from None
    # These would cut documents short, or add marks that training never sees.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.post_processor = None
    ends = (end for end in _USUAL_ENDS if tokenizer.token_to_id(end) is not None)
    end = _configured_end(file.with_name("tokenizer_config.json")) or next(ends, END_OF_TEXT)
    tokenizer.add_special_tokens([end])
    return Vocabulary(tokenizer, end)


def _configured_end(config: Path) -> str | None:
    try:
        end = json.loads(config.read_bytes())["eos_token"]
        return end["content"] if isinstance(end, dict) else end
    except (OSError, ValueError, KeyError, TypeError):
        return None
