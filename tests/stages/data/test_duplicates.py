import random

import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

from rig.data import json_lines, prose, write_files
from seatrial.stages.data import corpus as sharding
from seatrial.stages.data.deduplication import signatures_of
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.data.stage import prepare_data
from seatrial.training.dataset import TokenStream


@pytest.fixture
def prepare(store, tmp_path, monkeypatch):
    monkeypatch.setattr(sharding, "SHARD_BYTES", 2**15)

    def run(texts, **changes):
        corpus = write_files(tmp_path / "c", {"x.jsonl": json_lines(texts)})
        spec = DataSpec(**{"path": corpus, "vocab": 257, "filters": (), "workers": 1} | changes)
        return prepare_data(spec, store, tmp_path / "out")

    return run


def rows(data, name):
    return pq.read_table(data.findings.files[f"data/{name}"]).to_pylist()


def duplicates(data):
    """By place: each dropped document's duplicate."""
    return {
        int(row["source"].split(":")[1]) - 1: int(row["detail"].split(":")[1]) - 1
        for row in rows(data, "dropped")
    }


def jaccard(first, second):
    own, other = ({text[at : at + 5] for at in range(len(text) - 4)} for text in (first, second))
    return len(own & other) / len(own | other)


def edited(text, edits, seed):
    places = random.Random(seed).sample(range(len(text)), edits)
    return "".join("改" if at in places else char for at, char in enumerate(text))


@pytest.mark.slow
def test_against_exact_jaccard_the_close_pairs_go_and_the_far_ones_stay(prepare):
    originals = [prose(n) for n in range(200)]
    copies = [edited(text, 1 + n % 25, n) for n, text in enumerate(originals)]
    found = duplicates(prepare(originals + copies))
    similar = [jaccard(*pair) for pair in zip(originals, copies, strict=True)]
    close = {200 + n: n for n in range(200) if similar[n] > 0.9}
    assert len(close) > 20
    assert close.items() <= found.items()
    assert all(
        copy == 200 + duplicate and similar[duplicate] > 0.6 for copy, duplicate in found.items()
    )


def test_texts_shorter_than_a_shingle_are_not_all_alike(prepare):
    assert duplicates(prepare(["你好", "再见", "你好"])) == {2: 0}


def test_a_signature_is_of_the_whole_text_whatever_is_beside_it():
    long, other = (prose(n, 2**16) + prose(0, 5000) for n in (1, 2))
    together = signatures_of(["短", long, prose(3), other])["signature"]
    assert (
        together[1:3] == [signatures_of([one])["signature"][0] for one in (long, prose(3))]
    ).all()
    assert (together[1] == together[3]).mean() < 0.2


@pytest.mark.slow
def test_a_late_copy_is_found_among_many_pages_of_one_template(prepare):
    pages = [prose(0, 150) + prose(n, 100) for n in range(1, 600)]
    assert duplicates(prepare([*pages, pages[300] + "啊"])) == {599: 300}


def test_documents_that_are_kept_though_alike_are_not_held_out(prepare):
    alike = [edited(prose(n // 2), 1, n) for n in range(60)]
    data = prepare(alike + [prose(n) for n in range(100, 140)], near_duplicate=None, val_share=0.3)
    stream = TokenStream(data.tokens, "val")

    held_out = Tokenizer.from_file(str(data.tokenizer / "tokenizer.json")).decode(
        stream.read(0, len(stream))
    )
    assert (data.account.domains[0].held_out, data.account.domains[0].kept) == (30, 100)
    assert not [text for text in alike if text in held_out]


def test_a_common_paragraph_stays_in_the_first_document_that_is_kept(prepare):
    common, rare, code = prose(90, 40), prose(91, 40), f"```\n{prose(92, 40)}\n```"
    texts = [prose(0, 900), f"{prose(0, 900)}\n{common}"]
    texts += [f"{prose(n)}\n\n{common}\n\n{code}" for n in (2, 3, 4)]
    texts += [f"{prose(n)}\n{rare}" for n in (5, 6)] + [f"{common}\n短"]
    data = prepare(texts, near_duplicate=0.9)
    shortened = [f"{prose(n)}\n\n{code}" for n in (3, 4)]
    assert [row["text"] for row in rows(data, "clean")] == [
        texts[0],
        texts[2],
        *shortened,
        *texts[5:7],
    ]
    assert data.account.edits == {"repeated_paragraph": 2}


def test_an_article_on_two_sites_is_a_duplicate_once_their_footers_are_gone(prepare):
    data = prepare(
        [f"{prose(n, 150)}\n{prose(setup, 90)}" for setup in (98, 99) for n in range(20)]
    )
    assert duplicates(data) == {20 + n: n for n in range(1, 20)}
