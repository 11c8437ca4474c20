"""Each kind of file becomes documents. What cannot be read is a dropped document, so it counts."""

import errno
import importlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace

from seatrial.core.errors import BadInput, RunFailed
from seatrial.stages.data.documents import CorpusFile, Document, Note, Unreadable
from seatrial.stages.data.readers.fields import documents_of
from seatrial.stages.data.readers.json_lines import is_indented
from seatrial.stages.data.readers.tar import documents_in_tar
from seatrial.stages.data.streams import Opener

_DAMAGE = "unknown_characters"


def read_documents(files: Iterable[CorpusFile], text_keys: Mapping[str, str]) -> Iterator[Document]:
    """A kind is a module here, with `documents(file, opener)` or `records(file, opener)`."""
    with closing(Opener()) as opener:
        for file in files:
            try:
                key = text_keys.get(file.domain) or text_keys.get("*")
                yield from map(_with_damage_noted, _read(file, opener, key))
            except (BadInput, MemoryError):
                raise
            except Exception as error:  # each parser has its own
                reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
                if _is_passing(error):
                    raise RunFailed(
                        "{} could not be read this time: {}. Every worker must be able to. Run "
                        "the same command to carry on.",
                        file.location,
                        reason,
                    ) from None
                yield Document(file.source, file.domain, "", "unreadable", reason[:300])


def _read(file: CorpusFile, opener: Opener, text_key: str | None) -> Iterator[Document]:
    if file.kind is None:
        raise Unreadable("it is a zip within a zip" if file.member else "it is not a whole zip")
    if file.kind == "tar":
        return documents_in_tar(
            file, opener, lambda one: read_documents([one], {"*": text_key or ""})
        )
    is_misnamed = file.kind == "json_lines" and not file.span and is_indented(file, opener)
    reader = importlib.import_module(f"{__name__}.{'json' if is_misnamed else file.kind}")
    if hasattr(reader, "records"):
        return documents_of(file, lambda part: reader.records(part, opener), text_key)
    return reader.documents(file, opener)


def _with_damage_noted(doc: Document) -> Document:
    if (at := doc.text.find("\ufffd")) < 0 or any(n.kind == _DAMAGE for n in doc.notes):
        return doc
    note = Note(_DAMAGE, f"character {at + 1}", doc.text.count("\ufffd"))
    return replace(doc, notes=(*doc.notes, note))


def _is_passing(error: Exception) -> bool:
    """Whether an error is transient. A corpus without such a file must not be stored."""
    is_http = type(error).__module__.startswith(("aiohttp", "httpx", "requests", "botocore"))
    is_system = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
    return is_http or is_system or isinstance(error, ImportError | FileNotFoundError | TimeoutError)
