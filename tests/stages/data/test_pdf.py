"""PDFs are drawn here a line at a time, so the text that went in is the expected value."""

import io
import random
import re
from collections import Counter

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from pypdf import PdfWriter
from pypdf.generic import ArrayObject, DictionaryObject, NameObject, NumberObject, StreamObject

from seatrial.stages.data.documents import CorpusFile
from seatrial.stages.data.readers import read_documents

WIDTH, HEIGHT = 600, 800
ROWS = [["Drug", "Dose", "Route"], ["aspirin", "300 mg", "oral"], ["insulin", "", "injected"]]
ROWS += [["saline", "1 litre", "drip"], ["oxygen", "4 litres", "mask"]]
TABLE = "\n".join(f"| {' | '.join(row)} |" for row in [ROWS[0], ["---"] * 3, *ROWS[1:]])


def text(x, y, shown, size=10):
    return f"BT /F {size} Tf {x} {HEIGHT - y} Td ({shown}) Tj ET"


def rule(x0, y0, x1, y1):
    return f"{x0} {HEIGHT - y0} m {x1} {HEIGHT - y1} l S"


def named(**entries):
    return DictionaryObject(
        {NameObject(f"/{k}"): NameObject(v) if type(v) is str else v for k, v in entries.items()}
    )


def written(pages):
    writer = PdfWriter()
    font = named(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica")
    for drawn in pages:
        page = writer.add_blank_page(WIDTH, HEIGHT)
        (stream := StreamObject()).set_data("\n".join(drawn).encode())
        page.update(named(Resources=named(Font=named(F=font)), Contents=writer._add_object(stream)))
    return writer


def read(folder, pdf):
    (writer := written(pdf) if isinstance(pdf, list) else pdf).write(file := folder / "x.pdf")
    writer.close()
    (doc,) = read_documents([CorpusFile(str(file), "x.pdf", "d", 1)], {})
    return doc


def sentence(seed, lines, words):
    """Lines of digits, which are all as wide."""
    draw = random.Random(seed)
    return [" ".join(f"n{draw.randrange(1000, 9999)}" for _ in range(words)) for _ in range(lines)]


def table(rows, top, style):
    drawn = [
        text(60 + 90 * j, top + 20 * i + 14, cell)
        for i, row in enumerate(rows)
        for j, cell in enumerate(row)
        if cell
    ]
    bottom = top + 20 * len(rows)
    levels = {"grid": range(top, bottom + 1, 20), "three rules": (top, top + 20, bottom)}
    drawn += [rule(55, y, 325, y) for y in levels.get(style, ())]
    return drawn + [rule(x, top, x, bottom) for x in range(55, 326, 90) if style == "grid"]


@pytest.mark.parametrize("style", ["grid", "three rules", "unruled"])
def test_a_table_is_markdown_even_over_two_pages(tmp_path, style):
    assert read(tmp_path, [table(ROWS, 200, style)]).text.strip() == TABLE
    parts = [table(ROWS[:3], 660, style), table([ROWS[0], *ROWS[3:]], 80, style)]
    assert read(tmp_path, parts).text.strip() == TABLE


def test_tags_give_a_table_that_its_looks_do_not_and_an_empty_cell_may_have_none(tmp_path):
    rows = [["a", "b", "c"], ["1", "", "3"]]
    cells = [(i, j, cell) for i, row in enumerate(rows) for j, cell in enumerate(row) if cell]
    drawn = [
        f"/TD <</MCID {n}>> BDC {text(60 + 8 * j, 200 + 12 * i, cell)} EMC"
        for n, (i, j, cell) in enumerate(cells)
    ]
    writer = written([drawn])
    page, root = writer.pages[0], writer._add_object(named(Type="/StructTreeRoot", K=ArrayObject()))

    def element(kind, parent):
        own = named(Type="/StructElem", S=kind, P=parent, Pg=page.indirect_reference)
        own.update(named(K=ArrayObject()))
        parent.get_object()["/K"].append(reference := writer._add_object(own))
        return reference

    whole = element("/Table", root)
    tagged = [element("/TR", whole) for _ in rows]
    owners = ArrayObject(element("/TD", tagged[i]) for i, _, _ in cells)
    for number, owner in enumerate(owners):
        owner.get_object()["/K"].append(NumberObject(number))
    root.get_object().update(named(ParentTree=named(Nums=ArrayObject([NumberObject(0), owners]))))
    page.update(named(StructParents=NumberObject(0)))
    writer.root_object.update(named(StructTreeRoot=root, MarkInfo=named(Marked=NumberObject(1))))
    assert read(tmp_path, writer).text == "| a | b | c |\n| --- | --- | --- |\n| 1 |  | 3 |\n"


@pytest.mark.parametrize(("columns", "words"), [(1, 15), (2, 8), (3, 5)])
def test_columns_are_read_in_turn_without_heads_and_page_numbers(tmp_path, columns, words):
    lines, pages = sentence(columns, 2 * 6 * columns, words), []
    for page in range(2):
        pages.append([text(50, 50, "Annual report"), text(290, 760, f"Page {page + 7} of 9")])
        for row in range(6):  # drawn across the page, as no one reads it
            for column in range(columns):
                line = lines[(page * columns + column) * 6 + row]
                pages[-1].append(text(50 + column * 510 // columns, 100 + 13 * row, line))
    doc = read(tmp_path, pages)
    assert doc.text == " ".join(lines) + "\n"
    assert Counter((note.kind, note.example[:4]) for note in doc.notes) == {
        ("running_heads", "Annu"): 2,
        ("running_heads", "Page"): 2,
    }


def test_a_hyphen_at_a_lines_end_stays_only_in_a_compound(tmp_path):
    lines = [
        "It is a well-known fact that in any one of these large systems the speed of the net-",
        "work sets the pace of all the rest of the training, and this has been a very well-",
        "known thing.",
    ]
    doc = read(tmp_path, [[text(50, 200 + 13 * n, line) for n, line in enumerate(lines)]])
    assert "the network sets" in doc.text
    assert "very well-known thing" in doc.text
    assert [note.example for note in doc.notes] == ["net- work"]


def test_powers_indices_and_fractions_keep_their_places(tmp_path):
    (figure := Figure()).text(0.1, 0.5, r"so $y=x_{i}^{2}+\dfrac{a}{b+1}$ and $10^{-3}$ g")
    with mpl.rc_context({"pdf.fonttype": 42}):
        figure.savefig(file := io.BytesIO(), format="pdf")
    assert read(tmp_path, PdfWriter(file)).text.replace(" ", "") == (
        "soy=x<sub>i</sub><sup>2</sup>+$\\frac{a}{b+1}$and10<sup>−3</sup>g\n"
    )


def test_a_scanned_page_and_a_watermark_are_counted(tmp_path):
    with PdfPages(file := io.BytesIO()) as pages:
        (first := Figure()).text(0.1, 0.5, "The first page has text.")
        first.text(0.3, 0.3, "DRAFT", rotation=45, size=40)
        first.add_artist(Line2D([0, 1], [0.4, 0.4]))
        (second := Figure()).figimage(np.zeros((9, 9)))
        pages.savefig(first), pages.savefig(second)
    doc = read(tmp_path, PdfWriter(file))
    assert doc.text == "The first page has text.\n"
    assert [(note.kind, note.example.replace(" ", "")) for note in doc.notes] == [
        ("slanted_text", "DRAFT"),
        ("scanned_pages", "page2"),
    ]


@pytest.mark.parametrize("seed", range(12))
def test_no_word_vanishes_uncounted_however_a_page_is_laid_out(tmp_path, seed):
    draw, words, pages = random.Random(seed), [], [[], []]
    for page in pages:
        for x, y in draw.sample(
            [(x, y) for x in range(40, 560, 65) for y in range(30, 780, 14)], 150
        ):
            words.append(f"w{len(words):04d}")
            page.append(text(x, y + draw.choice([0, 0, -4]), words[-1], draw.choice([7, 10, 10])))
            page += [rule(x - 2, y + 3, x + 128, y + 3), rule(x - 2, y - 25, x - 2, y + 3)][
                : draw.randrange(3) * (seed % 2)
            ]
    doc = read(tmp_path, pages)
    assert sorted(re.findall(r"w\d{4}", doc.text + " ".join(n.example for n in doc.notes))) == words
