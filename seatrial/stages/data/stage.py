"""The data stage: prepared data from the store, built first if it is not there.

What cleans a corpus is imported where it is used, since the node form lacks its libraries.
"""

import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from seatrial.core.errors import BadInput, suggest
from seatrial.core.installed import DEMO_DATA, is_installed, is_node_form, require, version_of
from seatrial.core.messages import ngettext, tr
from seatrial.core.results import Findings
from seatrial.core.store import Store, code_version, key_of, with_libraries
from seatrial.core.updates import Notice, Sink, ignore
from seatrial.core.writing import sha256_of, write_atomically
from seatrial.files.names import columns_of
from seatrial.launch.spec import LauncherSpec
from seatrial.stages.data import portable
from seatrial.stages.data.account import ACCOUNT_FILE, Account
from seatrial.stages.data.contamination import Probe
from seatrial.stages.data.corpus import Corpus, corpus_hash, find_corpora
from seatrial.stages.data.documents import refuse_unreadable
from seatrial.stages.data.filters import load_filters
from seatrial.stages.data.notes import notices_of
from seatrial.stages.data.parts import Work
from seatrial.stages.data.pictures.build import build_pictures
from seatrial.stages.data.pictures.reading import pictures_hash, read_pairs
from seatrial.stages.data.readers import read_documents
from seatrial.stages.data.spec import HOW_IT_RUNS, DataSpec
from seatrial.stages.data.synthetic import build_synthetic
from seatrial.stages.data.tokenizer import ShardWriter, load_tokenizer, tokens_hash
from seatrial.stages.demo import demo_folder
from seatrial.training.dataset import INDEX_FILE, TokenIndex

_LIBRARIES = (
    "tokenizers",
    "trafilatura",
    "rensa",
    "numpy",
    "opencc",
    "pypdf",
    "lingua-language-detector",
)
# What `code_version` hashed in each release. With data.enabled=false, their entries are taken too.
_RELEASED_SOURCES = ("e44f9cc6568e5adde01748ea14592611ec0dce901bc016dac647f224801db6e8",)
_BYTES_AND_END = 257
_FOR_PICTURES_TOO = (
    *("source", "path", "text_key", "exclude", "val_share", "tokenizer", "vocab", "seed"),
    *("image_size", "random_pictures", "random_tokens", "decontaminate"),
)
_TOKENIZER_FILE = "tokenizer/tokenizer.json"


@dataclass(frozen=True)
class PreparedData:
    folder: Path
    index: TokenIndex
    account: Account
    findings: Findings

    @property
    def tokens(self) -> Path:
        return self.folder / "tokens"

    @property
    def tokenizer(self) -> Path | None:
        return self.folder / "tokenizer" if self.account.tokenizer_hash else None


def check_data(spec: DataSpec) -> None:
    """Refuses what can be told to be wrong without reading the whole corpus."""
    if folder := _portable_folder(spec):
        return _check_portable(spec, folder)
    trains_tokenizer = not spec.tokenizer and (not spec.is_bare_tokens or spec.image_size)
    if trains_tokenizer and spec.vocab < (least := _BYTES_AND_END + bool(spec.image_size)):
        raise BadInput(
            "data.vocab={} cannot hold the bytes that a tokenizer starts from. Set it to {} or "
            "more, or for speed alone, set data=random.",
            spec.vocab,
            least,
        )
    if spec.image_size:
        return _check_pictures(spec)
    if not is_installed("pyarrow"):
        if spec.is_bare_tokens:
            return None
        raise BadInput(
            "Preparing a corpus needs a full install of seatrial. There, run `seatrial bundle "
            "bundle.forms=data data.path=CORPUS out=DIR`, and give DIR/data as data.path here. "
            "For speed alone, set data=random."
        )
    from seatrial.stages.data.cleaning import known_languages

    load_filters(spec.filters)
    files_hashes(spec)
    for code in spec.languages or ():
        if code not in (known := known_languages()):
            raise BadInput(
                "data.languages has {}, which is not known. {}", code, suggest(code, known)
            )
    if spec.tokenizer:
        load_tokenizer(spec.tokenizer)
    if spec.source == "folder":
        if spec.path is None:
            raise BadInput("data.path is not set. Give a folder whose subfolders are domains.")
        _check_corpus(spec, _corpus(spec, spec.path))
    return None


def _check_pictures(spec: DataSpec) -> None:
    if spec.tokenizer:
        load_tokenizer(spec.tokenizer)
    for key in spec.model_dump(exclude_defaults=True, exclude={*HOW_IT_RUNS, *_FOR_PICTURES_TOO}):
        raise BadInput("data.{} is for a corpus of text, and not for captions. Drop it.", key)
    if spec.source == "folder":
        if spec.path is None:
            raise BadInput("data.path is not set. Give a folder of pictures, or set data=random.")
        require(f"data.path={spec.path}", "PIL")
        next(read_pairs(spec), None)  # an unclear column is asked for now


def source_hash(spec: DataSpec, store: Store | None = None) -> str:
    """Of the user's files that the data is made from."""
    if spec.image_size and not _portable_folder(spec):
        return pictures_hash(spec, store)
    return corpus_hash(find_corpora([spec.path, *spec.extra], spec.exclude), store)


def _portable_folder(spec: DataSpec) -> Path | None:
    """The node form cannot prepare the demo's corpus, and brings it prepared."""
    if spec.source == "demo" and is_node_form() and not spec.image_size:
        return Path(sys.prefix, DEMO_DATA)
    return spec.path if isinstance(spec.path, Path) and portable.is_portable(spec.path) else None


def _check_portable(spec: DataSpec, folder: Path) -> None:
    portable.check_settings(folder, spec)
    if spec.tokenizer:
        own, given = (load_tokenizer(one) for one in (_tokenizer_in(folder), spec.tokenizer))
        if own.tokenizer.get_vocab() != given.tokenizer.get_vocab():
            raise BadInput(
                "The data in {} was prepared with another tokenizer than data.tokenizer={}. "
                "Drop that, or prepare the data with it.",
                folder,
                spec.tokenizer,
            )


def _tokenizer_in(folder: Path) -> str:
    portable.verify(folder, [_TOKENIZER_FILE])
    return str(folder / "tokenizer")


def vocab_of_data(spec: DataSpec) -> int:
    """The vocabulary that the data has, or the most that it will have."""
    folder = _portable_folder(spec)
    tokenizer = _tokenizer_in(folder) if folder and spec.path else spec.tokenizer
    return load_tokenizer(tokenizer).size if tokenizer else spec.vocab


def files_hashes(spec: DataSpec) -> list[str]:
    """The hashes of the word list and the classifier."""
    if not (spec.sensitive_words or spec.classifier) or _portable_folder(spec):
        return []
    from seatrial.stages.data.classifier import load_classifier
    from seatrial.stages.data.cleaning import read_words

    hashes = [key_of(read_words(spec.sensitive_words))] if spec.sensitive_words else []
    if spec.classifier:
        load_classifier(spec.classifier)
        hashes.append(sha256_of(spec.classifier))
    return hashes


def prepare_data(
    spec: DataSpec,
    store: Store,
    out: Path,
    sink: Sink = ignore,
    exam: tuple[Probe, ...] = (),
    launcher: LauncherSpec | None = None,
    withheld: frozenset[str] = frozenset(),
) -> PreparedData:
    check_data(spec)
    if folder := _portable_folder(spec):
        return _from_portable(spec, folder, store, exam, out, sink)
    files = {"path", "extra", "tokenizer", "sensitive_words", "classifier"}
    unset = [] if spec.encoding else ["encoding"]  # so that the first release's keys still hold
    unset += [] if spec.image_size else ["image_size", "random_pictures"]
    unset += [] if spec.source == "synthetic" else ["document_tokens"]
    settings = spec.model_dump(mode="json", exclude={*HOW_IT_RUNS, *files, *unset})
    made_by = [
        key_of(code_version(("seatrial.stages.data",), (*_LIBRARIES, "pypdfium2")), _names())
    ]
    made_by += [with_libraries(source, _LIBRARIES) for source in _RELEASED_SOURCES]
    keys = [key_of(settings, version) for version in made_by]
    if spec.image_size:
        given = load_tokenizer(spec.tokenizer) if spec.tokenizer else None
        tokenizer = given and [given.tokenizer.to_str(), given.end_of_text]
        pictures = spec.path and [pictures_hash(spec, store), version_of("pillow")]
        keys, build = [key_of(keys[0], tokenizer, pictures)], partial(build_pictures, spec, given)
    elif spec.source == "random":
        build = partial(build_random, spec)
    elif spec.source == "synthetic":
        build = partial(build_synthetic, spec)
    else:
        from seatrial.stages.data.build import build_entry
        from seatrial.stages.data.cleaning import Rules, read_words

        corpus = _corpus(spec, spec.path or demo_folder(store, spec.seed) / "corpus")
        given = load_tokenizer(spec.tokenizer) if spec.tokenizer else None
        tokenizer = given and [given.tokenizer.to_str(), given.end_of_text]
        inputs = (tokenizer, files_hashes(spec), exam, sorted(withheld))
        corpora = [corpus] if spec.enabled else [corpus, corpus.as_first_released]
        hashes = [corpus_hash(one, store) for one in corpora]
        keys = [key_of(key, one, *inputs) for key, one in zip(keys, hashes, strict=False)]
        words = read_words(spec.sensitive_words) if spec.sensitive_words else ()
        rules = Rules(spec, words, exam, withheld)
        work = Work(store.root.absolute() / "unfinished" / keys[0])
        build = partial(build_entry, corpus, given, rules, launcher or LauncherSpec(), work, sink)
        if given and given.doubt:
            sink(Notice(given.doubt))
        if others := corpus.passed_over:
            sink(
                Notice(
                    ngettext(
                        "{} file of another kind was not read: {}.",
                        "{} files of other kinds were not read, such as {}.",
                        len(others),
                        len(others),
                        others[0],
                    )
                )
            )
    if spec.enabled:
        return _prepared(spec, *store.obtain("data", keys[0], build, sink), out, sink)
    if not (folder := next(filter(None, (_whole_entry(store, key) for key in keys)), None)):
        raise BadInput(
            "data.enabled=false needs this data in the store, and it is not there or is damaged. "
            "Run `seatrial data` with the same data and eval settings first."
        )
    return _prepared(spec, folder, True, out, sink)


def _from_portable(
    spec: DataSpec, folder: Path, store: Store, exam: tuple[Probe, ...], out: Path, sink: Sink
) -> PreparedData:
    record = portable.read_portable(folder)
    names = {ACCOUNT_FILE, _TOKENIZER_FILE, f"tokens/{INDEX_FILE}", *record.sha256}
    portable.verify(folder, names, store)
    shards = TokenIndex.read(folder / "tokens").shards
    if {f"tokens/{shard.file}" for shard in shards} - record.sha256.keys():
        raise portable.damaged(folder, portable.PORTABLE_FILE)
    if exam and record.exam_hash != key_of(exam):
        text = tr(
            "The data was not searched for this exam's questions, so a score may be too high. "
            "Give the exam when the data is prepared."
        )
        sink(Notice(text, is_urgent=True))
    return _prepared(spec, folder, True, out, sink)


def prepared_before(spec: DataSpec, store: Store, out: Path, sink: Sink) -> PreparedData | None:
    """The entry whose account is in `out`, even if this version would prepare another."""
    if not (out / ACCOUNT_FILE).exists():
        return None
    own = Account.read(out)
    for file in sorted(store.root.glob(f"data/[!.]*/{ACCOUNT_FILE}")):
        with suppress(OSError, ValueError):  # another run's entry may be damaged
            if Account.read(file.parent) == own and _whole_entry(store, file.parent.name):
                return _prepared(spec, file.parent, True, out, sink)
    return None


def _names() -> list[list[tuple[str, str]]]:
    """The user may edit which fields hold the text."""
    return [[*columns_of(kind).items()] for kind in ("corpus", "pictures")]


def _whole_entry(store: Store, key: str) -> Path | None:
    """An entry without checksums is held to its account's hash of the tokens."""
    return store.find("data", key, _has_its_tokens)


def _has_its_tokens(folder: Path) -> bool:
    index = TokenIndex.read(folder / "tokens")
    return tokens_hash(folder, index) == Account.read(folder).tokens_hash


def _corpus(spec: DataSpec, place: Path | str) -> Corpus:
    found = find_corpora([place, *spec.extra], spec.exclude)
    return Corpus([replace(one, encoding=spec.encoding) for one in found.files], found.passed_over)


def _check_corpus(spec: DataSpec, corpus: Corpus) -> None:
    firsts = {(file.domain, file.kind): file for file in reversed(corpus.files)}
    domains = {domain for domain, _ in firsts}
    for domain in spec.text_keys.keys() - domains - {"*"}:
        raise BadInput(
            "data.text_key names {}, which is no domain. {}", domain, suggest(domain, domains)
        )
    for (_, kind), file in firsts.items():
        if kind in ("json", "json_lines", "csv", "parquet"):  # an unclear field is asked for now
            next(read_documents([file], spec.text_keys), None)
    problem = ""
    for doc in read_documents(corpus.files, spec.text_keys):
        if doc.text and not doc.text.isspace():
            return
        problem = problem or (doc.detail and f" {doc.source}: {doc.detail}.")
    raise BadInput("data.path={} holds no text.{} Add documents.", spec.path, problem)


def build_random(spec: DataSpec, folder: Path) -> None:
    generator = np.random.default_rng(spec.seed)
    writer = ShardWriter(folder / "tokens", spec.vocab)
    val = max(2, round(spec.random_tokens * spec.val_share))
    writer.add("train", "random", generator.integers(spec.vocab, size=spec.random_tokens - val))
    writer.add("val", "random", generator.integers(spec.vocab, size=val))
    account = Account(domains=[], tokens_hash=tokens_hash(folder, writer.finish()))
    (folder / ACCOUNT_FILE).write_text(account.model_dump_json(indent=1), "utf-8")


def _prepared(spec: DataSpec, folder: Path, reused: bool, out: Path, sink: Sink) -> PreparedData:
    account, index = Account.read(folder), TokenIndex.read(folder / "tokens")
    announce(account, spec, sink)
    findings = findings_of(spec, folder, index, account, reused, out)
    return PreparedData(folder, index, account, findings)


def announce(account: Account, spec: DataSpec, sink: Sink) -> None:
    """Reports what could not be read, or with `data.strict` refuses it."""
    if account.first_unreadable:
        if spec.strict:
            raise refuse_unreadable(*account.first_unreadable.split(": ", 1))
        count = account.dropped["unreadable"]
        sink(
            Notice(
                ngettext(
                    "{} document could not be read: {}.",
                    "{} documents could not be read, such as {}.",
                    count,
                    count,
                    account.first_unreadable,
                )
            )
        )
    for notice in notices_of(account):
        sink(Notice(notice))
    if uncaptioned := account.samples.get("no_caption"):
        count, first = account.dropped["no_caption"], uncaptioned[0].source
        sink(Notice(tr("Pictures with no caption were left out: {:,}, from {} on.", count, first)))
    if found := len(account.questions_found):
        why = (
            tr("the demo's exam tests recall")
            if spec.source == "demo"
            else "data.decontaminate=false"
        )
        fate = tr("dropped") if account.dropped["contaminated"] else tr("kept, since {}", why)
        documents = ngettext(
            "{:,} document, which was", "{:,} documents, which were", account.contaminated
        )
        sink(
            Notice(
                ngettext(
                    "{:,} of the exam's {:,} questions is in {} {}.",
                    "{:,} of the exam's {:,} questions are in {} {}.",
                    found,
                    found,
                    account.exam_questions,
                    documents,
                    fate,
                )
            )
        )


def findings_of(
    spec: DataSpec, folder: Path, index: TokenIndex, account: Account, reused: bool, out: Path
) -> Findings:
    write_atomically(out / ACCOUNT_FILE, account.model_dump_json(indent=1))
    measured: dict[str, float] = {
        "data/tokens": index.count("train") + index.count("val"),
        "data/train_tokens": index.count("train"),
        "data/val_tokens": index.count("val"),
        "data/vocab": index.vocab,
        "data/reused": int(reused),
    }
    files = {"data/account": out / ACCOUNT_FILE, "data/tokens": folder / "tokens"}
    environment = {"corpus": spec.source, "data_hash": account.tokens_hash}
    if account.tokenizer_hash:
        measured["data/docs_in"] = sum(domain.docs_in for domain in account.domains)
        measured["data/docs_kept"] = sum(domain.kept for domain in account.domains)
        measured |= {f"data/dropped/{why}": count for why, count in account.dropped.items()}
        measured |= {f"data/edits/{what}": count for what, count in account.edits.items()}
        measured |= {f"data/read/{what}": count for what, count in account.notes.items()}
        documents = (folder / name for name in ("clean", "dropped"))
        files |= {f"data/{one.name}": one for one in documents if one.exists()}
        # A copy, so that a run's folder can give another cluster its recipe.
        files["data/tokenizer"] = out / "tokenizer"
        shutil.copytree(folder / "tokenizer", out / "tokenizer", dirs_exist_ok=True)
        environment["tokenizer_hash"] = account.tokenizer_hash
    if account.exam_questions:
        measured["data/exam_overlap"] = len(account.questions_found) / account.exam_questions
        measured["data/contaminated_docs"] = account.contaminated
    return Findings(measured=measured, files=files, environment=environment)
