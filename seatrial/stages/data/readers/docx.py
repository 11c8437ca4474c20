"""A Word file as Markdown. python-docx is not used, since it leaves out formulas and notes."""

import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from lxml import etree

from seatrial.stages.data.documents import CorpusFile, Document, Note, check_document_size
from seatrial.stages.data.readers.markdown import markdown_table
from seatrial.stages.data.streams import Opener

_BODY = "word/document.xml"
# Word's formula elements, with their children by name.
_TEX = {
    "f": r"\frac{{{num}}}{{{den}}}",
    "sSup": "{{{e}}}^{{{sup}}}",
    "sSub": "{{{e}}}_{{{sub}}}",
    "sSubSup": "{{{e}}}_{{{sub}}}^{{{sup}}}",
    "sPre": "{{}}_{{{sub}}}^{{{sup}}}{e}",
    "rad": r"\sqrt[{deg}]{{{e}}}",
    "nary": "{sign}_{{{sub}}}^{{{sup}}} {e}",
    "limLow": "{e}_{{{lim}}}",
    "limUpp": "{e}^{{{lim}}}",
    "bar": r"\overline{{{e}}}",
    "acc": "{sign}{{{e}}}",
    "func": "{fName} {e}",
}
_SIGNS = {
    "∑": r"\sum",
    "∏": r"\prod",
    "∫": r"\int",
    "nary": r"\int",
    "acc": r"\hat",
    "\u0302": r"\hat",
    "\u0303": r"\tilde",
    "\u0305": r"\bar",
    "\u0307": r"\dot",
    "\u20d7": r"\vec",
}
_CHARACTERS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_UNSEEN = ("moveFrom", "Fallback", "instrText", "rt")
# The Symbol font's a to z.
_GREEK = "αβχδεφγηιϕκλμνοπθρστυϖωξψζ"
_SYMBOLS = {0xA3: "≤", 0xB3: "≥", 0xB1: "±", 0xB4: "×", 0xB8: "÷", 0xB9: "≠", 0xB0: "°", 0xAE: "→"}
_NUMERALS = "零一二三四五六七八九"
_MOST_MERGED = 64


def documents(file: CorpusFile, opener: Opener) -> Iterator[Document]:
    with zipfile.ZipFile(io.BytesIO(opener.whole(file))) as archive:
        parts, size = {}, 0
        for name in (_BODY, *(one for one in archive.namelist() if _is_wanted(one))):
            check_document_size(file.source, size := size + archive.getinfo(name).file_size)
            parser = etree.XMLParser(resolve_entities=False, huge_tree=True)
            parts[name[len("word/") : -len(".xml")]] = etree.fromstring(archive.read(name), parser)
    reader = _Reader(parts.get("numbering"))
    text = reader.text(parts["document"])
    for kind in ("footnote", "endnote"):
        for note in parts[f"{kind}s"].iterfind("{*}*") if f"{kind}s" in parts else ():
            if own := reader.text(note).strip():
                text += f"[^{kind[0]}{_attribute(note, 'id')}]: {own}\n\n"
    for name, part in parts.items():
        if name.startswith(("header", "footer")):
            reader.note("running_heads", part)
        for comment in part if name == "comments" else ():
            reader.note("comments", comment)
    yield Document(file.source, file.domain, text, notes=tuple(reader.notes))


def _is_wanted(name: str) -> bool:
    parts = r"word/(footnotes|endnotes|numbering|comments|(header|footer)\d*)\.xml"
    return bool(re.fullmatch(parts, name))


def _name(node: Any) -> str:
    return node.tag.rpartition("}")[2] if isinstance(node.tag, str) else "instrText"


def _attribute(node: Any, name: str) -> str | None:
    return next((v for key, v in node.attrib.items() if key.rpartition("}")[2] == name), None)


def _setting(node: Any, path: str) -> str | None:
    found = node.find(f"{{*}}{path}")
    return None if found is None else next(iter(found.attrib.values()), "")


def _within(node: Any, name: str) -> Iterator[Any]:
    """Its rows or cells, also those in a content control."""
    for child in node:
        if _name(child) == name:
            yield child
        elif _name(child) in ("sdt", "sdtContent", "customXml"):
            yield from _within(child, name)


class _Reader:
    def __init__(self, numbering: Any) -> None:
        self.notes: list[Note] = []
        self._levels: dict[str | None, list[Any]] = {}
        self._counts: defaultdict[str | None, list[int]] = defaultdict(lambda: [0] * 9)
        if numbering is not None:
            forms = {
                _attribute(one, "abstractNumId"): one.findall("{*}lvl")[:9]
                for one in numbering.iterfind("{*}abstractNum")
            }
            for one in numbering.iterfind("{*}num"):
                self._levels[_attribute(one, "numId")] = forms.get(
                    _setting(one, "abstractNumId"), []
                )

    def note(self, kind: str, node: Any) -> None:
        if text := "".join(one.text or "" for one in node.iter("{*}t", "{*}delText")).strip():
            self.notes.append(Note(kind, text))

    def text(self, node: Any) -> str:
        name = _name(node)
        if name in _UNSEEN or name.endswith("Pr"):
            return ""
        if name == "del" or (name == "r" and _setting(node, "rPr/{*}vanish") in ("", "1", "true")):
            self.note("comments", node)
            return ""
        if name in ("OLEObject", "altChunk"):
            self.notes.append(Note("embedded_objects", node.get("ProgID") or name))
        if (leaf := _leaf(node, name)) is not None:
            return leaf
        if name == "tbl":
            return self._table(node)
        if name in (*_TEX, "d", "m", "eqArr"):
            return self._formula(node, name)
        return self._marked(node, name, "".join(map(self.text, node)))

    def _marked(self, node: Any, name: str, inner: str) -> str:
        if name == "p":
            level = re.fullmatch(r"(?i:heading ?)?([1-6])", _setting(node, "pPr/{*}pStyle") or "")
            return f"{'#' * int(level[1]) + ' ' if level else ''}{self._number(node)}{inner}\n\n"
        if name == "r" and inner and not inner.startswith("[^"):
            place = _setting(node, "rPr/{*}vertAlign")
            tag = {"superscript": "sup", "subscript": "sub"}.get(place or "")
            return f"<{tag}>{inner}</{tag}>" if tag else inner
        return {"oMath": f"${inner}$", "txbxContent": f"\n\n{inner}"}.get(name, inner)

    def _number(self, paragraph: Any) -> str:
        """Word does not store a list's numbers, and works them out."""
        own = _setting(paragraph, "pPr/{*}numPr/{*}numId")
        depth = int(_setting(paragraph, "pPr/{*}numPr/{*}ilvl") or 0)
        if not 0 <= depth < len(levels := self._levels.get(own, [])):
            return ""
        if _setting(levels[depth], "numFmt") == "bullet":
            return "- "
        counts = self._counts[own]
        counts[depth:] = [counts[depth] + 1] + [0] * (8 - depth)
        label = _setting(levels[depth], "lvlText") or ""
        for at, level in enumerate(levels[: depth + 1]):
            number = int(_setting(level, "start") or 1) + max(0, counts[at] - 1)
            label = label.replace(f"%{at + 1}", _numeral(number, _setting(level, "numFmt") or ""))
        return label and f"{label} "

    def _formula(self, node: Any, name: str) -> str:
        if name in ("m", "eqArr"):
            rows = [row.findall("{*}e") for row in node.iterfind("{*}mr")]
            rows = rows or [[one] for one in node.iterfind("{*}e")]
            inner = r" \\ ".join(" & ".join(map(self.text, row)) for row in rows)
            return rf"\begin{{matrix}}{inner}\end{{matrix}}"
        if name == "d":
            given = (_setting(node, f"dPr/{{*}}{end}Chr") for end in ("beg", "sep", "end"))
            left, between, right = (
                {None: usual, "{": r"\{", "}": r"\}"}.get(end, end or "")
                for end, usual in zip(given, "(|)", strict=True)
            )
            return left + between.join(map(self.text, node.findall("{*}e"))) + right
        parts = dict.fromkeys(("num", "den", "e", "sub", "sup", "deg", "lim", "fName"), "")
        parts |= {_name(child): self.text(child) for child in node}
        sign = _setting(node, f"{name}Pr/{{*}}chr") or name
        is_stack = _setting(node, "fPr/{*}type") == "noBar"
        form = r"{{{num} \atop {den}}}" if is_stack else _TEX[name]
        tex = form.format_map(parts | {"sign": _SIGNS.get(sign, sign)})
        return re.sub(r"[_^]\{\}|(?<=\\sqrt)\[\]", "", tex)

    def _table(self, node: Any) -> str:
        rows = []
        for row in _within(node, "tr"):
            cells = [""] * min(_MOST_MERGED, int(_setting(row, "trPr/{*}gridBefore") or 0))
            for cell in _within(row, "tc"):
                merged = min(_MOST_MERGED, int(_setting(cell, "tcPr/{*}gridSpan") or 1)) - 1
                cells += [self.text(cell), *[""] * merged]
            rows.append(cells)
        return f"{markdown_table(rows)}\n\n" if rows else ""


def _leaf(node: Any, name: str) -> str | None:
    if name == "t":
        return node.text or ""
    if name in ("footnoteReference", "endnoteReference"):
        return f"[^{name[0]}{_attribute(node, 'id')}]"
    if name == "sym":
        code = int(_attribute(node, "char") or "0", 16) & 0xFF
        if _attribute(node, "font") != "Symbol":
            return "\ufffd"
        return _GREEK[code - 97] if 97 <= code <= 122 else _SYMBOLS.get(code, "\ufffd")
    return _CHARACTERS.get(name)


def _numeral(number: int, form: str) -> str:
    if form.endswith("Letter") and 0 < number <= 26:
        return chr(number + (96 if form.startswith("lower") else 64))
    if form.endswith("Roman") and 0 < number < 40:
        roman = (
            "x" * (number // 10)
            + ["", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix"][number % 10]
        )
        return roman if form.startswith("lower") else roman.upper()
    if "Counting" in form and 0 < number < 1000:
        places = zip(f"{number:03d}", ("百", "十", ""), strict=True)
        spelt = "".join(_NUMERALS[int(n)] + unit * (n != "0") for n, unit in places).strip("零")
        return spelt.removeprefix("一") if 10 <= number < 20 else spelt
    return str(number)
