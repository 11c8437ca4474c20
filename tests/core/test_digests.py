import hashlib
import os
import time

import pytest

from rig.data import write_corpus, write_files
from seatrial.core import digests
from seatrial.core import store as stores
from seatrial.core.writing import sha256_of
from seatrial.stages.data.corpus import corpus_hash, find_corpus


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that are read."""
    names = []
    monkeypatch.setattr(digests, "sha256_of", lambda at: names.append(at.name) or sha256_of(at))
    return names


def settle():
    time.sleep(digests.TICK_NS / 1e9)


def test_only_a_changed_file_is_hashed_again_though_it_keeps_its_size_and_date(
    tmp_path, store, hashed
):
    corpus = find_corpus(folder := write_corpus(tmp_path / "corpus", documents=4))
    settle()
    first = corpus_hash(corpus, store)
    assert (corpus_hash(corpus, store), len(hashed)) == (first, 4)
    before = (file := folder / "a/2.txt").stat()
    file.write_bytes(file.read_bytes()[::-1])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert corpus_hash(corpus, store) != first
    assert hashed[4:] == ["2.txt"]
    assert corpus_hash(corpus, store) == corpus_hash(corpus)


def test_a_file_written_in_this_tick_is_not_remembered(tmp_path, store, monkeypatch):
    file = write_files(tmp_path, {"a": "one"}) / "a"
    now = time.time_ns() | 1
    monkeypatch.setattr(digests, "_status_of", lambda _: (3, now, now, 1))
    monkeypatch.setattr(digests, "TICK_NS", 10**12)
    store.digests(tmp_path, ["a"])
    file.write_text("two")
    assert store.digests(tmp_path, ["a"]) == {"a": hashlib.sha256(b"two").hexdigest()}


@pytest.mark.parametrize("content", ["", "[]", '{"a": 1}', '{"a": [[1'])
def test_a_damaged_memory_costs_only_time(tmp_path, content):
    write_files(tmp_path, {"a": "one", "memory": content})
    found = digests.digests_of(tmp_path, ["a"], tmp_path / "memory")
    assert found == {"a": hashlib.sha256(b"one").hexdigest()}


def test_a_large_entry_is_sampled_and_damage_once_found_is_not_forgotten(
    store, hashed, monkeypatch
):
    monkeypatch.setattr(stores, "RECHECKED_BYTES", 4)
    folder, _ = store.obtain("data", "k", lambda at: write_files(at, dict.fromkeys("abc", "four")))
    hashed.clear()
    assert (store.find("data", "k"), len(hashed)) == (folder, 1)
    statuses = {file: digests._status_of(file) for file in folder.iterdir()}
    monkeypatch.setattr(digests, "_status_of", statuses.get)  # as when the disk itself errs
    (folder / "b").write_text("foul")
    assert any(store.find("data", "k") is None for _ in range(100))
    assert not any(store.find("data", "k") for _ in range(10))
