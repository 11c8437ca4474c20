"""Fills one entry of the store with prepared data."""

import ctypes
import os
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from seatrial.core.errors import BadInput
from seatrial.core.messages import ngettext, tr
from seatrial.core.updates import Notice, Progress, Sink
from seatrial.core.writing import folder_in_one_piece, sha256_of
from seatrial.launch.spec import LauncherSpec
from seatrial.stages.data.account import ACCOUNT_FILE, Account, DomainAccount, Tally
from seatrial.stages.data.cleaning import Rules
from seatrial.stages.data.corpus import Corpus, shards_of
from seatrial.stages.data.deduplication import (
    compare_partition,
    count_partition,
    gather_repeats,
    groups_of,
    index_group,
    partitions_for,
    relate_group,
)
from seatrial.stages.data.documents import CorpusFile
from seatrial.stages.data.exchange import Group
from seatrial.stages.data.parts import HELD_OUT, Work
from seatrial.stages.data.pool import Pool, Shards, open_pool
from seatrial.stages.data.shard_tasks import Place, clean_shard, deduplicate_shard, trim_shard
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.data.tokenizer import (
    Vocabulary,
    cuts_for,
    join_tokens,
    load_tokenizer,
    sample_shard,
    sampled_texts,
    tokenise_shard,
    tokens_hash,
    train_tokenizer,
)
from seatrial.training.dataset import TokenIndex

# BPE's trainer holds its text in memory. It needs far more for a large vocabulary than a small.
_SAMPLE_CHARS_A_TOKEN = 500


def build_entry(
    corpus: Corpus,
    given: Vocabulary | None,
    rules: Rules,
    launcher: LauncherSpec,
    work: Work,
    sink: Sink,
    folder: Path,
) -> None:
    shards = shards_of(corpus.files)
    with open_pool(rules.spec, launcher, work, shards, sink) as pool:
        tally = clean(shards, rules, pool)
        if resumed := tally.counts["shards"]["resumed"]:
            sink(
                Notice(
                    ngettext(
                        "{} of {} shards was cleaned by an earlier attempt.",
                        "{} of {} shards were cleaned by an earlier attempt.",
                        resumed,
                        resumed,
                        len(shards),
                    )
                )
            )
        tokenise(tally, given, rules, pool, folder, shards)
    shutil.rmtree(work.root, ignore_errors=True)


def clean(shards: list[list[CorpusFile]], rules: Rules, pool: Pool) -> Tally:
    """Leaves each shard's clean and dropped documents among the pool's work."""
    work, spec, tally, latest = pool.work, rules.spec, Tally(), pool.work
    resumed = pool.run("screened", tr("cleaning"), partial(clean_shard, rules), shards, shards)
    groups = _find_duplicates(pool, spec, tally)
    if spec.repeated_paragraph and spec.deduplicate:
        label, firsts = tr("finding repeats"), [group.ids.start for group in groups]
        count = partial(count_partition, work, spec.repeated_paragraph, firsts)
        pool.run("counted", label, count, partitions_for(groups))
        pool.run("gathered", label, partial(gather_repeats, work, firsts), groups)
        again = replace(pool, work=(latest := Work(work.root / "trimmed")))
        trim = partial(trim_shard, work)
        again.run("screened", tr("removing repeats"), trim, _places(groups), shards)
        groups = _find_duplicates(again, spec, tally)
    sift = partial(deduplicate_shard, latest, spec.seed)
    pool.run("sifted", tr("removing duplicates"), sift, _places(groups), shards)
    _add(tally, work, "sifted")
    tally.counts["shards"].update(all=len(shards), resumed=resumed)
    return tally


def tokenise(
    tally: Tally, given: Vocabulary | None, rules: Rules, pool: Pool, folder: Path, shards: Shards
) -> None:
    """Fills the entry from the cleaned shards."""
    work, spec, numbers = pool.work, rules.spec, range(tally.counts["shards"]["all"])
    _check_enough(tally, spec)
    cuts = {} if rules.withheld else cuts_for(work, tally.counts["kept"], spec.val_share)
    if not (saved := work.root / "tokenizer").exists():
        if given is None:
            share = spec.vocab * _SAMPLE_CHARS_A_TOKEN / tally.counts["chars"].total()
            pool.run(
                "sampled", tr("sampling"), partial(sample_shard, work, cuts, share), numbers, shards
            )
            pool.sink(Progress("training the tokenizer", 0, 0))
        with folder_in_one_piece(saved) as draft:
            draft.rmdir()
            (given or train_tokenizer(sampled_texts(work), spec.vocab)).save(draft)
    _give_back_memory()
    pool.run("tokenised", tr("tokenising"), partial(tokenise_shard, work, cuts), numbers, shards)
    _add(tally, work, "tokenised")
    index = join_tokens(work, load_tokenizer(str(saved)).size, folder / "tokens")
    shutil.copytree(saved, folder / "tokenizer")
    for name in ("clean", "dropped"):
        (folder / name).mkdir()
        for number, file in enumerate(work.files("sifted", f"{name}.parquet")):
            _link(file, folder / name / f"part-{number:05d}.parquet")
    (folder / HELD_OUT).mkdir()
    for number, file in enumerate(work.files("tokenised", "held_out.json")):
        _link(file, folder / HELD_OUT / f"part-{number:05d}.json")
    account = _account(tally, rules, index, folder)
    (folder / ACCOUNT_FILE).write_text(account.model_dump_json(indent=1), "utf-8")


def _give_back_memory() -> None:
    """glibc would keep the hundreds of megabytes that training a tokenizer has freed."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _find_duplicates(pool: Pool, spec: DataSpec, tally: Tally) -> list[Group]:
    """Among the screened shards, whose counts it adds to the tally."""
    work, label, totals = pool.work, tr("finding duplicates"), [tally.counts["signed"].total()]
    for folder in work.files("screened", ""):
        tally.add(folder)
        totals.append(tally.counts["signed"].total())
    groups = groups_of([after - before for before, after in pairwise(totals)])
    firsts = [group.ids.start for group in groups]
    pool.run("indexed", label, partial(index_group, work, spec), groups)
    compare = partial(compare_partition, work, spec, firsts)
    pool.run("compared", label, compare, partitions_for(groups))
    pool.run("related", label, partial(relate_group, work, firsts), groups)
    return groups


def _places(groups: list[Group]) -> list[Place]:
    return [Place(shard, group.number, ids) for group in groups for shard, ids in group]


def _add(tally: Tally, work: Work, phase: str) -> None:
    for folder in work.files(phase, ""):
        tally.add(folder)


def _link(file: Path, target: Path) -> None:
    """Hard-links a file and leaves the original, which a killed run must still find."""
    try:
        os.link(file, target)
    except OSError:
        shutil.copyfile(file, target)


def _first_unreadable(tally: Tally) -> str | None:
    return next(
        (f"{one.source}: {one.detail}" for one in tally.samples.get("unreadable", ())), None
    )


def _check_enough(tally: Tally, spec: DataSpec) -> None:
    if (kept := tally.counts["kept"].total()) < 2:
        dropped = sum(tally.dropped.values(), Counter[str]())
        reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.most_common())
        first = _first_unreadable(tally)
        raise BadInput(
            ngettext(
                "data.path={} gives {} usable document (dropped: {}), and training and validation "
                "need one each. Add documents.",
                "data.path={} gives {} usable documents (dropped: {}), and training and "
                "validation need one each. Add documents.",
                kept,
                spec.path,
                kept,
                reasons or "none",
            )
            + (tr(" The first unreadable one is {}.", first) if first else "")
        )


def _account(tally: Tally, rules: Rules, index: TokenIndex, folder: Path) -> Account:
    counts, tokens = tally.counts, Counter[str]()
    for shard in index.shards:
        tokens[shard.domain] += shard.tokens
    domains = [
        DomainAccount(
            domain=domain,
            kept=counts["kept"][domain],
            held_out=counts["held_out"][domain],
            dropped=dict(sorted(tally.dropped[domain].items())),
            chars=counts["chars"][domain],
            tokens=tokens[domain],
            fields=sorted(tally.fields[domain]),
        )
        for domain in sorted({*counts["kept"], *tally.dropped})
    ]
    return Account(
        domains=domains,
        tokens_hash=tokens_hash(folder, index),
        tokenizer_hash=sha256_of(folder / "tokenizer" / "tokenizer.json"),
        first_unreadable=_first_unreadable(tally),
        samples=dict(sorted(tally.samples.items())),
        edits=dict(sorted((+counts["edits"]).items())),
        notes=dict(sorted(counts["notes"].items())),
        exam_questions=len({name for name, _ in rules.probes}),
        questions_found=sorted(counts["questions"]),
        contaminated=counts["exam"]["contaminated"],
    )
