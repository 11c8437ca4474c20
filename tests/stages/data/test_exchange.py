"""The exchange between tasks, and what is said when a worker dies."""

import os
import random
import signal
import sys
from collections import Counter
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from rig.data import prose, write_files
from seatrial.core.errors import RunFailed
from seatrial.core.updates import ignore
from seatrial.launch.spec import LauncherSpec
from seatrial.stages.data import exchange
from seatrial.stages.data.build import clean
from seatrial.stages.data.cleaning import Rules
from seatrial.stages.data.corpus import find_corpus
from seatrial.stages.data.documents import CorpusFile
from seatrial.stages.data.exchange import GroupFiles, pairs_of, read_sorted, write_sorted
from seatrial.stages.data.parts import Work, read_part
from seatrial.stages.data.pool import Pool, open_pool
from seatrial.stages.data.spec import DataSpec


@pytest.mark.parametrize("seed", range(5))
def test_pairs_come_back_as_a_stable_sort_gives_them_with_no_key_divided(
    tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(exchange, "PAIRS_IN_MEMORY", 40)
    monkeypatch.setattr(exchange, "_LEAST_PAIRS_A_READ", 4)
    draw, written = random.Random(seed), []
    keys = [0, 2**64 - 1, *[2**63] * 20, *(draw.getrandbits(64) for _ in range(80))]
    for number, size in enumerate((0, 7, 300, 150)):
        pairs = [[draw.choice(keys), draw.getrandbits(64)] for _ in range(size)]
        blocks = (np.array(pairs[at : at + 9], np.uint64) for at in range(0, size, 9))
        write_sorted(tmp_path / f"{number}.bin", blocks)
        written += pairs
    for bounds in (range(2**64), range(2**63), range(2**63, 2**64), range(5, 6)):
        blocks = [block.tolist() for block in read_sorted(sorted(tmp_path.iterdir()), bounds)]
        expected = sorted((pair for pair in written if pair[0] in bounds), key=lambda pair: pair[0])
        assert [pair for block in blocks for pair in block] == expected
        assert set(Counter(key for block in blocks for key in dict(block)).values()) <= {1}


def test_a_record_is_found_in_its_group_even_after_an_empty_one(tmp_path):
    files = {str(n): np.array(one, "<u8").tobytes() for n, one in enumerate([[5, 6], [], [7]])}
    with closing(GroupFiles(sorted(write_files(tmp_path, files).iterdir()), [0, 2, 2])) as table:
        assert table.records(pairs_of([2, 0, 1], [0] * 3)[:, 0], "<u8").tolist() == [7, 5, 6]


@pytest.fixture(scope="module")
def opened():
    """The paths that Python opens. A hook cannot be removed, so it is switched off."""
    paths, is_on = [], [True]
    sys.addaudithook(lambda event, values: is_on and event == "open" and paths.append(values[0]))
    yield paths
    is_on.clear()


def test_opens_grow_as_the_shards_do_and_the_result_is_the_same(tmp_path, opened):
    texts = [f"{prose(n % 50)}{'改' * (n % 3)}\n{prose(n % 4, 40)}" for n in range(128)]
    corpus = write_files(tmp_path / "c", {f"{n:03d}.txt": one for n, one in enumerate(texts)})
    files, opens, results = find_corpus(corpus).files, {}, []
    files = [CorpusFile(one.location, one.source, "", one.size, encoding="utf-8") for one in files]
    for count in (4, 64):
        work, size = Work(tmp_path / str(count)), len(files) // count
        shards = [files[at : at + size] for at in range(0, len(files), size)]
        clean(shards, Rules(DataSpec(filters=())), Pool(work, None, ignore))
        opens[count] = sum(str(path).startswith(str(work.root)) for path in opened) / count
        parts = [work.files("sifted", f"{name}.parquet") for name in ("clean", "dropped")]
        documents = (doc for part in parts for file in part for doc in read_part(file))
        results.append(sorted(documents, key=lambda doc: doc.source))
    assert results[0] == results[1]
    assert sum(not doc.dropped for doc in results[0]) == 50
    assert 10 < opens[64] <= opens[4]


@pytest.mark.slow
def test_a_worker_that_is_killed_names_its_file_and_the_fix(tmp_path):
    shards = [[CorpusFile("", name, "", size)] for name, size in [("书.txt", 38e6), ("b.txt", 9)]]
    with open_pool(DataSpec(workers=1), LauncherSpec(), Work(tmp_path), shards, ignore) as pool:
        task = lambda sign, _: sign and os.kill(os.getpid(), sign)  # noqa: E731
        with pytest.raises(RunFailed, match=r"were: 书\.txt \(38\.0 MB\)\. Run .* data\.exclude"):
            pool.run("phase", "cleaning", task, [signal.SIGKILL, 0], shards)


def test_a_task_that_runs_out_of_memory_names_its_file(tmp_path):
    def allocate(size, _):
        bytearray(size)

    shards = [[CorpusFile("", name, "", 1)] for name in ("a.txt", "b.txt")]
    run = partial(Pool(Work(tmp_path), None, ignore).run, "phase", "cleaning", allocate)
    with pytest.raises(RunFailed, match=r"were: b\.txt"):
        run([1, 2**60], shards)
