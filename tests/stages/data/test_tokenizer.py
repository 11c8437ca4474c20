"""The same text gives the same tokens, however long it is and wherever it lies."""

import json
import unicodedata

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from rig.data import prose, write_files
from seatrial.core.store import Store
from seatrial.stages.data import tokenizer as module
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.data.stage import prepare_data
from seatrial.stages.data.tokenizer import Vocabulary, load_tokenizer, train_tokenizer

TEXT = "".join(f"{prose(n, 90)} word {n**3}  and\n\n" for n in range(60))


@pytest.fixture(scope="module")
def trained():
    return train_tokenizer([TEXT], 600)


def sentencepiece():
    pieces = ["<unk>", "</s>", "▁", "▁word", "12", "123", *sorted({*TEXT, *"</s>"})]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(["</s>"])
    return Vocabulary(tokenizer, "</s>")


@pytest.mark.parametrize(
    "text",
    [TEXT, "".join(filter(str.isalpha, TEXT)), "1234" * 1500, " " * 5000 + TEXT],
    ids=range(4),
)
def test_windows_give_the_tokens_of_the_whole(monkeypatch, trained, text):
    monkeypatch.setattr(module, "_WINDOW_CHARS", 700)
    monkeypatch.setattr(module, "_MARGIN_TOKENS", 32)
    for vocabulary in (trained, sentencepiece()):
        assert vocabulary.encode([text])[0][:-1] == vocabulary.tokenizer.encode(text).ids


def test_the_end_marks_name_in_a_text_ends_no_document(trained):
    for vocabulary in (trained, sentencepiece()):
        (ids,) = vocabulary.encode([f"word {vocabulary.end_of_text} word"])
        assert ids.count(ids[-1]) == 1


def test_a_tokenizers_own_dropout_limits_and_marks_are_turned_off(tmp_path, trained):
    odd = Tokenizer.from_str(trained.tokenizer.to_str())
    odd.model.dropout = 0.5
    odd.enable_truncation(9)
    odd.enable_padding(length=10**4)
    odd.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    odd.save(file := str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(file).encode([TEXT]) == trained.encode([TEXT])


@pytest.mark.parametrize(
    ("config", "end", "is_told"),
    [
        ({"eos_token": "<|im_end|>", "chat_template": "x"}, "<|endoftext|>", True),
        ({"eos_token": {"content": "<|im_end|>"}}, "<|im_end|>", False),
        ({"eos_token": "<new>"}, "<new>", True),
    ],
)
def test_a_document_does_not_end_as_a_chats_turn_does(tmp_path, trained, config, end, is_told):
    (own := Tokenizer.from_str(trained.tokenizer.to_str())).add_special_tokens(["<|im_end|>"])
    files = {"tokenizer.json": own.to_str(), "tokenizer_config.json": json.dumps(config)}
    vocabulary = load_tokenizer(str(write_files(tmp_path, files)))
    assert (vocabulary.end_of_text, bool(vocabulary.doubt)) == (end, is_told)


def prepared(folder, files, **settings):
    spec = DataSpec(path=write_files(folder, files), vocab=300, workers=1, **settings)
    return prepare_data(spec, Store(folder.parent / "store"), folder.parent)


def test_neither_the_folders_name_nor_how_names_are_spelt_changes_the_tokens(tmp_path):
    names = ["top.txt", "m/é.txt", "m/f.txt", "m/g.txt", "m/ü.txt", "m/v.txt"]
    hashes = {
        prepared(
            tmp_path / top,
            {unicodedata.normalize(form, name): prose(n) for n, name in [*enumerate(names)][::way]},
        ).account.tokens_hash
        for top, form, way in (("a", "NFC", 1), ("z", "NFD", -1))
    }
    assert len(hashes) == 1


def test_text_that_the_tokenizer_has_no_token_for_is_counted(tmp_path):
    sentencepiece().save(tmp_path / "given")
    files = {f"{n}.txt": f"{prose(n, 90)}한" for n in range(3)}
    data = prepared(tmp_path / "c", files, tokenizer=str(tmp_path / "given"))
    assert data.account.notes == {"unknown_tokens": 3}
