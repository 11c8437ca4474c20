"""A corpus's files, the documents in them, and the limits on both."""

from dataclasses import dataclass, replace

from seatrial.core.errors import BadInput

KINDS = {
    **dict.fromkeys(("txt", "text", "md", "markdown"), "plain"),
    **dict.fromkeys(("html", "htm", "xhtml"), "html"),
    **dict.fromkeys(("jsonl", "ndjson"), "json_lines"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    **dict.fromkeys(("warc", "wet"), "warc"),
    **dict.fromkeys(("tar", "tgz"), "tar"),
    **{name: name for name in ("json", "parquet", "pdf", "docx")},
}
# Read as plain text. They are not fetched from the hub, where a script is a data set's loader.
SOURCE_CODE = frozenset(
    (
        *("py", "pyi", "c", "h", "cc", "cpp", "hpp", "cu", "cs", "java", "kt", "scala", "go", "rs"),
        *("js", "jsx", "ts", "tsx", "php", "rb", "swift", "lua", "pl", "r", "jl", "sh", "sql"),
        *("tex", "rst", "adoc", "mdx"),
    )
)
COMPRESSIONS = ("gz", "gzip", "zst", "zstd", "bz2", "xz")

MAX_DOCUMENT_MIB = 64
MAX_NESTING = 64
# Text shrinks by 3 to 10 times. Small files may shrink by any amount.
MAX_UNPACKING_RATIO = 200


@dataclass(frozen=True, slots=True)
class Span:
    """A part of a large file: bytes of JSON lines, or row groups of Parquet."""

    start: int
    stop: int
    first_record: int
    encoding: str = ""


@dataclass(frozen=True, slots=True)
class CorpusFile:
    location: str
    """A path or a URL."""
    source: str
    """Its path inside the corpus."""
    domain: str
    size: int
    member: str | None = None
    """Its name in the zip that `location` is."""
    span: Span | None = None
    is_stray: bool = False
    """A small table among documents, which may be only a list of them."""
    encoding: str | None = None
    """As the user named it. None: it is detected."""

    @property
    def kind(self) -> str | None:
        return kind_of(self.source)

    @property
    def compression(self) -> str | None:
        ending = self.source.lower().rpartition(".")[2]
        return "gz" if ending == "tgz" else ending if ending in COMPRESSIONS else None


@dataclass(frozen=True, slots=True)
class Note:
    """Something that a reader left out of a document, changed or guessed."""

    kind: str
    """A key of `notes.described()`."""
    example: str
    count: int = 1


@dataclass(frozen=True, slots=True)
class Document:
    source: str
    domain: str
    text: str
    dropped: str | None = None
    """The reason, once there is one."""
    detail: str = ""
    field: str | None = None
    """Of the record that it came from."""
    notes: tuple[Note, ...] = ()

    def drop(self, reason: str, detail: str = "") -> "Document":
        return replace(self, dropped=reason, detail=detail)


def _endings(name: str) -> list[str]:
    _, *endings = name.lower().rpartition("/")[2].split(".")
    return endings[:-1] if endings and endings[-1] in COMPRESSIONS else endings


def is_tar_or_source(name: str) -> bool:
    return kind_of(name) == "tar" or not SOURCE_CODE.isdisjoint(_endings(name)[-1:])


def kind_of(name: str) -> str | None:
    endings = _endings(name)
    if endings and endings[-1] in SOURCE_CODE:
        # A browser saves a page's scripts in a folder beside it.
        is_of_a_page = endings[-1] == "js" and ("min" in endings or "_files/" in name)
        return None if is_of_a_page else "plain"
    return KINDS.get(endings[-1]) if endings else None


class Unreadable(Exception):
    """A file, or the rest of it, cannot be read. It is counted, and the run goes on."""


def check_document_size(source: str, size: int) -> None:
    if size > MAX_DOCUMENT_MIB * 2**20:
        raise BadInput(
            "{} is one document of more than {} MiB. Split it into files, or into JSON lines.",
            source,
            MAX_DOCUMENT_MIB,
        )


def check_unpacking(source: str, packed: int, unpacked: int) -> None:
    if unpacked > max(MAX_DOCUMENT_MIB * 2**20, MAX_UNPACKING_RATIO * packed):
        raise BadInput(
            "{} unpacks to more than {} times its size, which text does not. Remove it, or unpack "
            "it yourself.",
            source,
            MAX_UNPACKING_RATIO,
        )


def document_bytes() -> int:
    """How many bytes to read, to know that a document is too large."""
    return MAX_DOCUMENT_MIB * 2**20 + 1


def refuse_unreadable(source: str, detail: str) -> BadInput:
    return BadInput(
        "{} cannot be read: {}. Mend or remove it, or set data.strict=false.", source, detail
    )
