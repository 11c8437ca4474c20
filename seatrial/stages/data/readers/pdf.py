"""The text layer of a PDF as Markdown, with its tables, formulas and paragraphs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing

import pypdfium2

from seatrial.stages.data.documents import (
    MAX_DOCUMENT_MIB,
    CorpusFile,
    Document,
    Note,
    Unreadable,
    check_document_size,
    document_bytes,
)
from seatrial.stages.data.readers.pdf_layout.columns import Column, Item, columns_of
from seatrial.stages.data.readers.pdf_layout.lines import Line, across, lines_of, with_fractions
from seatrial.stages.data.readers.pdf_layout.margins import running_rows
from seatrial.stages.data.readers.pdf_layout.pages import Page, Tags, read_page
from seatrial.stages.data.readers.pdf_layout.prose import Flow, markdown_of
from seatrial.stages.data.readers.pdf_layout.tables import (
    Table,
    ruled_tables,
    tagged_tables,
    with_unruled_tables,
)
from seatrial.stages.data.streams import Opener

_MOST_RUNS_A_PAGE = 20_000


def documents(file: CorpusFile, opener: Opener) -> Iterator[Document]:
    if file.size >= document_bytes():
        raise Unreadable(f"it is larger than {MAX_DOCUMENT_MIB} MiB")
    notes: list[Note] = []
    with closing(pypdfium2.PdfDocument(opener.whole(file))) as pdf:
        pages = list(_pages(pdf, file.source))
    text = markdown_of_pages(pages, notes)
    if not text.strip():
        raise Unreadable("it has no text layer, and scans are not read")
    yield Document(file.source, file.domain, text, notes=tuple(notes))


def _pages(pdf: pypdfium2.PdfDocument, source: str) -> Iterator[Page]:
    tags, size = Tags(), 0
    for number in range(len(pdf)):
        with closing(pdf[number]) as opened:
            page = read_page(opened, tags)
        if len(page.runs) > _MOST_RUNS_A_PAGE:
            raise Unreadable(f"page {number + 1} has over {_MOST_RUNS_A_PAGE:,} pieces of text")
        check_document_size(source, size := size + sum(len(run.text) for run in page.runs))
        yield page


def markdown_of_pages(pages: list[Page], notes: list[Note]) -> str:
    sizes = Counter[float]()
    for run in (run for page in pages for run in page.runs):
        sizes[round(run.size, 1)] += len(run.text)
    body_size = max((size for size, n in sizes.items() if 2 * n >= max(sizes.values())), default=10)
    found = [_tables_and_lines(page) for page in pages]
    running = running_rows(pages, [lines for _, lines in found], body_size)
    bodies: list[list[Item]] = []
    for number, (page, (tables, lines)) in enumerate(zip(pages, found, strict=True)):
        gone = {id(line) for row in running[number] for line in row}
        bodies.append([*tables, *(line for line in lines if id(line) not in gone)])
        notes += [Note("running_heads", across(row).text) for row in running[number]]
        if page.slanted:
            notes.append(Note("slanted_text", Line(page.slanted, 0, 0, 0, 1).text))
        if not bodies[-1] and page.has_picture:
            notes.append(Note("scanned_pages", f"page {number + 1}"))
    return markdown_of(list(_flows(pages, bodies)), body_size, notes)


def _tables_and_lines(page: Page) -> tuple[list[Table], list[Line]]:
    runs, page.across = with_fractions(page.runs, page.across, page.down)
    tagged, runs = tagged_tables(runs)
    ruled, runs = ruled_tables(runs, page.across, page.down)
    return tagged + ruled, lines_of(runs)


def _flows(pages: list[Page], bodies: list[list[Item]]) -> Iterator[Flow]:
    rules = [sorted(page.across + page.shades) for page in pages]
    seen = Counter(
        start
        for body, own in zip(bodies, rules, strict=True)
        for start in {column.start for column in columns_of(body, own, ())}
        if start is not None
    )
    known = [start for start, count in seen.most_common(3) if 4 * count >= len(pages)]
    for page, body, own in zip(pages, bodies, rules, strict=True):
        for column in columns_of(body, own, known):
            lines = [item for item in column.items if isinstance(item, Line)]
            tables = [item for item in column.items if isinstance(item, Table)]
            items = sorted([*tables, *with_unruled_tables(lines, own)], key=lambda item: item.top)
            yield _flow(items, column, page)


def _flow(items: list[Item], column: Column, page: Page) -> Flow:
    prose = [item for item in items if isinstance(item, Line) and not item.is_code] or items
    rights = sorted(item.right for item in prose)
    # One line that runs into the margin does not move it.
    left, right = min(item.left for item in items), rights[-1 - len(rights) // 12]
    return Flow(items, left, right, column.is_beside or right - left > 0.55 * page.width)
