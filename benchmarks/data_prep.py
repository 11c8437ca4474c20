"""The data stage's speed, accuracy and growth, on the documents of the folders that are given.

speed     reading, deduplicating and writing, beside datatrove; then our other steps too
planted   edited copies of real documents, against exact Jaccard
growth    the whole stage's time and peak memory on ten times the corpus
large     deduplication of --gigabytes: its speed and peak memory for each of --workers; and of
          a tenth and a fiftieth of the same text, the last beside datatrove
document  the whole stage's peak memory with one document of --megabytes, of each of --kinds
"""

import argparse
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import accumulate, count, pairwise
from pathlib import Path

import numpy as np
import psutil

from seatrial.core.updates import ignore
from seatrial.launch.spec import LauncherSpec
from seatrial.stages.data.account import Account
from seatrial.stages.data.build import clean
from seatrial.stages.data.cleaning import Rules
from seatrial.stages.data.corpus import find_corpus, shards_of
from seatrial.stages.data.lookalikes import folded
from seatrial.stages.data.normalising import normalise
from seatrial.stages.data.parts import Work, read_part
from seatrial.stages.data.pool import open_pool
from seatrial.stages.data.readers import read_documents
from seatrial.stages.data.spec import DataSpec

ONLY_DEDUPLICATION = {"filters": (), "boilerplate": False, "mask": (), "repeated_paragraph": None}
WHOLE_STAGE = """
import sys
from pathlib import Path
from seatrial.core.store import Store
from seatrial.stages.data import spec, stage
stage.prepare_data(spec.DataSpec(path=sys.argv[1]), Store(Path(sys.argv[2])), Path(sys.argv[2]))
"""
DEDUPLICATION = f"""
import sys
from pathlib import Path
sys.path.insert(0, {str(Path(__file__).parent)!r})
from data_prep import ONLY_DEDUPLICATION, cleaned
corpus, home, workers = sys.argv[1:]
print(cleaned(Path(corpus), Path(home), workers=int(workers), **ONLY_DEDUPLICATION)[1])
"""
DOCUMENTS = ("chinese", "chinese-line", "english", "english-line")


def write(folder: Path, texts: list[str], name: str = "", files: int = 16) -> Path:
    folder.mkdir(exist_ok=True)
    for n in range(files):
        lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts[n::files])
        (folder / f"{name}{n}.jsonl").write_text("".join(lines), "utf-8")
    return folder


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.iterdir()) / 1e6


def cleaned(corpus: Path, home: Path | None = None, **changes: object) -> tuple[float, int, Work]:
    """Its seconds, with the workers' start, and the documents that it kept."""
    spec, work = DataSpec(**changes), Work(Path(tempfile.mkdtemp(dir=home or corpus.parent)))
    began = time.perf_counter()
    shards = shards_of(find_corpus(corpus).files)
    with open_pool(spec, LauncherSpec(), work, shards, ignore) as pool:
        kept = clean(shards, Rules(spec), pool).counts["kept"].total()
    return time.perf_counter() - began, kept, work


def datatrove(
    corpus: Path, home: Path, workers: int, arguments: argparse.Namespace
) -> tuple[float, int]:
    peer = [arguments.datatrove_python, Path(__file__).with_name("datatrove_peer.py")]
    command = [*peer, corpus, home / f"peer{workers}", str(workers)]
    seconds, kept = subprocess.check_output(command, stderr=subprocess.DEVNULL).split()
    return float(seconds), int(kept)


def speed(texts: list[str], home: Path, arguments: argparse.Namespace) -> None:
    size = megabytes(corpus := write(home / "speed", texts))
    print(f"{len(texts):,} documents, {size:.1f} MB\n| cores | who | s | MB/s | kept | ratio |")
    for workers in sorted({1, os.cpu_count()}):
        slow, kept = datatrove(corpus, home, workers, arguments)
        rows = {
            "datatrove": (slow, kept),
            "seatrial, the same steps": cleaned(corpus, workers=workers, **ONLY_DEDUPLICATION),
            "seatrial, all its cleaning": cleaned(corpus, workers=workers),
        }
        for who, (seconds, kept, *_) in rows.items():
            figures = f"{seconds:.1f} | {size / seconds:.1f} | {kept:,} | {slow / seconds:.1f}"
            print(f"| {workers} | {who} | {figures} |", flush=True)


def shingles(text: str) -> set[str]:
    bare = "".join(folded(normalise(text)).split())
    return {bare[at : at + 5] for at in range(max(1, len(bare) - 4))}


def jaccard(first: str, second: str) -> float:
    own, other = shingles(first), shingles(second)
    return len(own & other) / len(own | other)


def planted(texts: list[str], home: Path, _: argparse.Namespace) -> None:
    draw, pairs = random.Random(0), []
    long_enough = [n for n, text in enumerate(texts) if 60 <= len(text) <= 20_000]
    texts = list(texts)
    for original in draw.sample(long_enough, min(4000, len(long_enough))):
        chars = list(texts[original])
        for _ in range(1 + int(len(chars) * 0.08 * draw.random() ** 3)):
            at = draw.randrange(len(chars))
            chars[at] = draw.choice(["", draw.choice(chars), chars[at] + draw.choice(chars)])
        pairs.append((original, len(texts)))
        texts.append("".join(chars))
    *_, work = cleaned(write(home / "planted", texts, files=1), **ONLY_DEDUPLICATION)
    duplicates = {
        int(doc.source.rpartition(":")[2]) - 1: int(doc.detail.rpartition(":")[2]) - 1
        for file in work.files("sifted", "dropped.parquet")
        for doc in read_part(file)
        if doc.dropped.endswith("duplicate")
    }
    close = [copy for original, copy in pairs if jaccard(texts[original], texts[copy]) > 0.9]
    far = sum(jaccard(texts[one], texts[duplicate]) <= 0.6 for one, duplicate in duplicates.items())
    found = sum(copy in duplicates for copy in close)
    print(f"Of {len(close):,} pairs above 0.9, {found:,} were found.")
    print(f"Of {len(duplicates):,} documents removed, {far} had a duplicate of 0.6 or less.")


def copies_of(texts: list[str]) -> Iterator[list[str]]:
    """The texts, and then ever more with their Han characters and letters shuffled.

    So no copy is like another, but each also has a twentieth of the one before: half of those
    documents as they were, and half with a word more.
    """
    yield (before := texts)
    codes = np.frombuffer("".join(texts).encode("utf-32-le", "replace"), "<u4")
    edges = [*pairwise(accumulate(map(len, texts), initial=0))]
    draw, table = np.random.default_rng(0), np.arange(0x110000, dtype="<u4")
    han = np.unique(codes[(codes >= 0x4E00) & (codes < 0xA000)])
    while True:
        for letters in (han, np.arange(ord("a"), ord("z") + 1)):
            table[letters] = draw.permutation(letters)
        whole = table[codes].tobytes().decode("utf-32-le")
        again = [before[n] + "转载" * (n % 2) for n in draw.permutation(len(texts))[::20]]
        yield [*(before := [whole[start:stop] for start, stop in edges]), *again]


def measured(*command: object, addresses: int | None = None) -> tuple[float, float, float, str]:
    """A script's seconds, the CPU seconds and peak MiB of all its processes, and its output."""

    def limit() -> None:
        if addresses:
            resource.setrlimit(resource.RLIMIT_AS, (addresses, addresses))

    began, peak, used = time.perf_counter(), 0, sum(os.times()[2:4])
    script = [sys.executable, "-c", *map(str, command)]
    with psutil.Popen(script, stdout=subprocess.PIPE, text=True, preexec_fn=limit) as run:
        for look in count():
            if run.poll() is not None:
                break
            if look % 20 == 0:  # finding them costs far more than asking them
                family = [run, *run.children(recursive=True)]
            peak = max(peak, sum(map(memory_of, family)))
            time.sleep(0.05)
        seconds, output = time.perf_counter() - began, run.stdout.read()
    if run.returncode:
        sys.exit("The stage failed.")
    return seconds, sum(os.times()[2:4]) - used, peak / 2**20, output


def growth(texts: list[str], home: Path, _: argparse.Namespace) -> None:
    figures = []
    for copies in (1, 10):
        for n, copy in zip(range(copies), copies_of(texts), strict=False):
            corpus = write(home / f"x{copies}", copy, f"{n}-")
        seconds, _cpu, peak, _output = measured(WHOLE_STAGE, corpus, home / f"s{copies}")
        figures.append((seconds, peak))
        print(f"{megabytes(corpus):.0f} MB: {seconds:.1f} s, {peak:.0f} MiB", flush=True)
    print(
        "Time grew {:.1f}×, and memory {:.2f}×.".format(
            *(b / a for a, b in zip(*figures, strict=True))
        )
    )


def large(texts: list[str], home: Path, arguments: argparse.Namespace) -> None:
    """Times are of a new process, from its imports to the last file of kept documents."""
    (whole := arguments.keep or home / "large").mkdir(parents=True, exist_ok=True)
    if megabytes(whole) < 1000 * arguments.gigabytes:
        for n, copy in enumerate(copies_of(texts)):
            if megabytes(write(whole, copy, f"{n:04d}-", 2)) >= 1000 * arguments.gigabytes:
                break
    print("| MB | cores | who | s | CPU s | MB/s | peak MiB | kept |")
    files, speeds = sorted(whole.iterdir()), {}
    for share in arguments.shares:
        (corpus := home / f"share{share}").mkdir()
        for file in files[: 2 * max(1, round(len(files) / share / 2))]:
            (corpus / file.name).symlink_to(file.resolve())
        size = megabytes(corpus)
        for workers in arguments.workers:
            (work := home / "work").mkdir()
            seconds, cpu, peak, kept = measured(DEDUPLICATION, corpus, work, workers)
            shutil.rmtree(work)
            speeds[workers] = size / seconds
            figures = f"{seconds:.1f} | {cpu:.1f} | {size / seconds:.1f} | {peak:.0f}"
            print(f"| {size:.0f} | {workers} | seatrial | {figures} | {int(kept):,} |", flush=True)
            if share >= 50:
                seconds, theirs = datatrove(corpus, home, workers, arguments)
                figures = f"{seconds:.1f} | | {size / seconds:.1f} | | {theirs:,}"
                print(f"| {size:.0f} | {workers} | datatrove | {figures} |", flush=True)
        if len(speeds) > 1:
            ratio = speeds[max(speeds)] / speeds[min(speeds)]
            print(f"{max(speeds)} cores are {ratio:.2f} times as fast as {min(speeds)}.")


def document(texts: list[str], home: Path, arguments: argparse.Namespace) -> None:
    """Under `ulimit -v 4500000`, with the default cleaning. A `-line` has no line break.

    Each begins with an emoji, so that Python keeps four bytes for every character.
    """
    for kind in arguments.kinds:
        language, _, is_one_line = kind.partition("-")
        own = texts
        if language == "english":
            lines = (line for text in texts for line in text.split("\n"))
            own = [line for line in lines if line[:1].isalpha() and line.isascii()]
        size, content = int(arguments.megabytes * 1e6), bytearray("😀".encode())
        for copy in copies_of(own):
            text = "\n".join(copy) + "\n"
            content += (text.replace("\n", " ") if is_one_line else text).encode(errors="replace")
            if len(content) >= size:
                break
        corpus = write(home / kind, texts[:40], files=1)
        (corpus / "one.txt").write_text(content[:size].decode(errors="ignore"), "utf-8")
        store = home / "store"
        seconds, _, peak, _ = measured(WHOLE_STAGE, corpus, store, addresses=4500000 * 2**10)
        chars = sum(one.chars for one in Account.read(store).domains)
        print(f"{kind}: {seconds:.0f} s, {peak:.0f} MiB, {chars:,} characters kept", flush=True)
        shutil.rmtree(store)


def memory_of(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0


def main() -> None:
    parts = {part.__name__: part for part in (speed, planted, growth, large, document)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--datatrove-python", default=sys.executable)
    parser.add_argument("--gigabytes", type=float, default=3)
    parser.add_argument("--keep", type=Path, help="a folder that keeps that text for next time")
    parser.add_argument("--shares", type=int, nargs="*", default=[1, 10, 50], help="10: a tenth")
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 1])
    parser.add_argument("--megabytes", type=float, default=60)
    parser.add_argument("--kinds", nargs="+", choices=DOCUMENTS, default=DOCUMENTS)
    arguments = parser.parse_args()
    files = [file for folder in arguments.folders for file in find_corpus(folder).files]
    texts = [doc.text for doc in read_documents(files, {}) if doc.text.strip()]
    with tempfile.TemporaryDirectory() as home:
        for name in arguments.parts:
            print(f"\n{name}", flush=True)
            parts[name](texts, Path(home), arguments)


if __name__ == "__main__":
    main()
