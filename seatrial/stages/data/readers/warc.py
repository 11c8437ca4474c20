"""Web archives: WARC's pages, and WET's extracted texts."""

from collections.abc import Iterator
from dataclasses import replace

from warcio.archiveiterator import ArchiveIterator
from warcio.recordloader import ArcWarcRecord

from seatrial.stages.data.documents import (
    CorpusFile,
    Document,
    Note,
    Unreadable,
    check_document_size,
    document_bytes,
)
from seatrial.stages.data.readers.html import page_document, page_text
from seatrial.stages.data.streams import Opener


def documents(file: CorpusFile, opener: Opener) -> Iterator[Document]:
    """Errors, redirects and pictures are no documents. The last page carries their count."""
    last, others, first_other = None, 0, ""
    try:
        with opener.binary(file) as opened:
            for number, record in enumerate(ArchiveIterator(opened), 1):
                if record.rec_type not in ("response", "conversion", "resource"):
                    continue
                http, headers = record.http_headers, record.rec_headers
                source = f"{file.source}:{number} {headers.get_header('WARC-Target-URI')}"
                kind = ((http or headers).get_header("Content-Type") or "text/html").lower()
                status = http.get_statuscode() if http else ""
                is_whole = status == "200" or record.rec_type != "response"
                if is_whole and ("html" in kind or "text/plain" in kind):
                    doc = _page(file, source, record, kind)
                    yield from [last] if last else []
                    last = doc
                else:
                    others, first_other = others + 1, first_other or f"{source} {status} {kind}"
    except Exception:  # the pages before the damage are good
        yield from [last] if last else []
        raise
    if last:
        notes = [Note("warc_replies", first_other, others)] if others else []
        yield replace(last, notes=(*last.notes, *notes))
    elif others:
        raise Unreadable(f"it has no page, but only replies such as {first_other}")


def _page(file: CorpusFile, source: str, record: ArcWarcRecord, kind: str) -> Document:
    check_document_size(source, len(content := record.content_stream().read(document_bytes())))
    try:
        record.raw_stream.read(document_bytes())
        if record.raw_stream.limit:
            raise ValueError("it is cut short")
        text = page_text(content, file.encoding, kind)
        doc = (page_document if "html" in kind else Document)(source, file.domain, text)
    except (ValueError, RecursionError) as error:
        return Document(source, file.domain, "", "unreadable", str(error))
    if reason := record.rec_headers.get_header("WARC-Truncated"):
        return replace(doc, notes=(*doc.notes, Note("warc_truncated", reason)))
    return doc
