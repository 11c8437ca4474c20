"""How much of a PDF's structure the reader keeps, beside pypdf's plain text.

    python benchmarks/pdf_structure.py CORPUS WORK [--held-out]

Chromium prints CORPUS's Markdown files that have tables, in several styles, with and without tags.
A file's name puts it in one of two halves. `--held-out` prints the second in a font and on a paper
that the reader's rules were not tuned on.
"""

import argparse
import html
import re
import subprocess
import time
import unicodedata
import zlib
from collections import Counter, defaultdict
from contextlib import closing
from itertools import product
from pathlib import Path

from markdown_it import MarkdownIt
from pypdf import PdfReader

from seatrial.stages.data.documents import CorpusFile
from seatrial.stages.data.readers import pdf
from seatrial.stages.data.streams import Opener

STYLES = {
    "grid": "td,th{border:1px solid;padding:3px 6px}",
    "rows": "td,th{border-bottom:1px solid #999;padding:4px 8px;text-align:left}table{width:100%}",
    "three rules": "table{border-top:2px solid;border-bottom:2px solid}"
    "th{border-bottom:1px solid}td,th{padding:2px 8px;text-align:center}",
    "shaded": "tbody tr:nth-child(odd){background:#eee}td,th{padding:4px 8px}",
    "unruled": "td,th{padding:3px 9px;vertical-align:top;text-align:left}",
}
HEAD = "Seatrial Press 内部资料"
PAGE = f"""<!doctype html><meta charset=utf-8><style>@page{{size:A4;margin:22mm 16mm;
@top-center{{content:"{HEAD}";font-size:9pt}}@bottom-center{{content:"- " counter(page) " -"}}}}
body{{font:10pt/1.5 serif}}table{{border-collapse:collapse;margin:1em 0}}
td,th{{overflow-wrap:anywhere}}pre{{white-space:pre-wrap}}p{{overflow-wrap:anywhere}}"""
OTHER_LOOK = "@page{size:Letter;margin:20mm}body{font:9pt/1.4 sans-serif}p{text-align:justify}"
PARAGRAPHS_A_TABLE, PARAGRAPH_CHARS = 4, 60
MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table")

Rows = list[list[str]]


def bare(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).split())


def blocks_of(markdown: str) -> list[str | Rows]:
    """Its paragraphs and tables, as they are written."""
    blocks: list = []
    opened = ""
    for token in MARKDOWN.parse(markdown):
        if token.type == "table_open":
            blocks.append([])
        elif token.type == "tr_open":
            blocks[-1].append([])
        elif token.type == "inline" and opened in ("th_open", "td_open"):
            blocks[-1][-1].append(token.content)
        elif token.type == "inline" and opened == "paragraph_open":
            blocks.append(token.content)
        opened = token.type
    return blocks


def book_of(corpus: Path, is_held_out: bool) -> list[str | Rows]:
    """Each table, after the paragraphs that come before it."""
    book: list[str | Rows] = []
    for file in sorted(corpus.rglob("*.md")):
        if zlib.crc32(file.name.encode()) % 2 == is_held_out:
            text, before = file.read_text("utf-8"), []
            for block in blocks_of(text) if re.search(r"-\s*:?\|", text) else ():
                if isinstance(block, list):
                    book += [*before[-PARAGRAPHS_A_TABLE:], f"表 {len(book)} 如下。", block]
                    before = []
                elif len(block) > PARAGRAPH_CHARS:
                    before.append(block)
    return book


def printed(book: list[str | Rows], css: str, is_tagged: bool, file: Path) -> Path:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)

    body = "".join(
        f"<p>{html.escape(one)}</p>"
        if isinstance(one, str)
        else f"<table><thead>{row(one[0], 'th')}<tbody>{''.join(row(r, 'td') for r in one[1:])}"
        "</table>"
        for one in book
    )
    if not file.exists():
        (page := file.with_suffix(".html")).write_text(f"{PAGE}{css}</style><main>{body}", "utf-8")
        flags = ["--headless", "--no-sandbox", "--no-pdf-header-footer", f"--print-to-pdf={file}"]
        flags += ["--disable-pdf-tagging"] * (not is_tagged)
        subprocess.run(["chromium", *flags, page.as_uri()], check=True, capture_output=True)
    return file


def score(book: list[str | Rows], text: str) -> Counter[str]:
    """A cell counts if it is whole, in its row and column of the table under its caption."""
    found, counts = [], Counter[str]()
    for block in blocks_of(text):
        found.append(bare(block) if isinstance(block, str) else block)
    for before, block in zip(["", *book], book, strict=False):
        if isinstance(block, str):
            if len(block) > PARAGRAPH_CHARS:
                whole = any(bare(block) == bare(one) for one in text.split("\n\n"))
                counts.update(paragraphs=1, whole=whole)
            continue
        place = next((n for n, one in enumerate(found) if str(one).endswith(bare(before))), None)
        table = found[place + 1] if place is not None and place + 1 < len(found) else []
        cells = {(i, j): bare(cell) for i, row in enumerate(table) for j, cell in enumerate(row)}
        for i, row in enumerate(row for row in block if any(row)):
            for j, cell in enumerate(row):
                counts.update(
                    cells=bool(cell), placed=bool(cell) and cells.get((i, j)) == bare(cell)
                )
    counts["heads"] = bare(text).count(bare(HEAD)) + len(re.findall(r"- \d+ -", text))
    return counts


def ours(file: Path) -> str:
    with closing(Opener()) as opener:
        return next(pdf.documents(CorpusFile(str(file), file.name, "", 1), opener)).text


def plain(file: Path) -> str:
    return "\n".join(page.extract_text() for page in PdfReader(file).pages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--no-peer", action="store_true")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    book, totals = book_of(given.corpus, given.held_out), defaultdict(Counter)
    for (style, css), columns, is_tagged in product(STYLES.items(), (1, 2), (True, False)):
        tags = "tagged" if is_tagged else "untagged"
        name = f"{int(given.held_out)}-{style.replace(' ', '_')}-{columns}-{tags}.pdf"
        layout = f"{css}main{{columns:{columns if columns > 1 else 'auto'};column-gap:2em}}"
        layout += OTHER_LOOK * given.held_out
        file = printed(book, layout, is_tagged, given.work.absolute() / name)
        for reader, read in {"seatrial": ours, "pypdf": plain}.items():
            if reader == "pypdf" and given.no_peer:
                continue
            began, text = time.process_time(), read(file)
            spent = time.process_time() - began
            (counts := score(book, text)).update(seconds=spent)
            totals[f"{reader}, {tags}"].update(counts)
            totals[reader].update(counts)
            if reader == "seatrial":
                file.with_suffix(".md").write_text(text, "utf-8")
                report(name, counts)
    for name, counts in sorted(totals.items()):
        report(name, counts)


def report(name: str, counts: Counter[str]) -> None:
    print(
        f"{name:32} cells {counts['placed'] / counts['cells']:6.1%} of {counts['cells']:6,}  "
        f"paragraphs {counts['whole'] / counts['paragraphs']:6.1%}  "
        f"heads left {counts['heads']:4}  CPU {counts['seconds']:.1f} s",
        flush=True,
    )


if __name__ == "__main__":
    main()
