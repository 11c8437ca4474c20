"""Replaces a page's formulas by their TeX: KaTeX, MathJax, MathML, Wikipedia's and pictures'.

Most are on the page two or three times: drawn, as MathML for screen readers, and as their source.
"""

import re
from urllib.parse import unquote

from lxml.html import HtmlElement

from seatrial.stages.data.readers.html_tree import classes_of, tree_of
from seatrial.stages.data.readers.mathml import tex_of

_WRAPPERS = {"katex", "katex-display", "mwe-math-element", "ztext-math"}
_DRAWN_BY_MATHJAX_2 = re.compile(r"\bMathJax(?:_\w+)?\b|\bMJXc-display\b")
_DISPLAYED = re.compile(
    r"katex-display|MathJax\w*_Display|MJXc-display|mwe-math\S*-(?:display|block)"
)
_SOURCES = ("data-tex", "data-latex", "data-formula", "alttext")
_PICTURE_CLASSES = re.compile(r"\b(?:(?:la)?tex|math|equation|formula|ee_img)\b")
_PICTURE_ADDRESS = re.compile(r"(?:\.latex\?|\.image\?|/equation\?tex=|latex\.php\?latex=)([^&]+)")
_STYLED = re.compile(r"\{\\(?:display|text)style (.*)\}", re.DOTALL)
_COMMENT = re.compile(r"(?<!\\)%(?: ?<!\[CDATA\[|\]\]>|[^\n]*\n)")


def replace_formulas(parent: HtmlElement) -> list[str]:
    """A displayed one becomes a paragraph. Returns the text of those that had no TeX or MathML."""
    flattened = []
    for element in [*parent]:
        if not _is_formula(element):
            flattened += replace_formulas(element)
            continue
        if _is_copy(element):
            element.drop_tree()
            continue
        if not (tex := _tex(element)):
            flattened += filter(None, [element.text_content().strip() or element.get("alt")])
            continue
        mark = "$$" if _is_displayed(element) else "$"
        element.clear(keep_tail=True)
        element.tag, element.text = "p" if mark == "$$" else "span", f"{mark}{tex}{mark}"
        element.set("data-tex", mark)
    return flattened


def _is_formula(element: HtmlElement) -> bool:
    if element.tag == "script":
        return _is_script(element)
    names = element.get("class", "")
    if element.tag == "img":
        return bool(
            _PICTURE_CLASSES.search(names) or _PICTURE_ADDRESS.search(element.get("src", ""))
        )
    return (
        element.tag in ("math", "mjx-container")
        or bool(names and (_WRAPPERS & classes_of(element) or _DRAWN_BY_MATHJAX_2.search(names)))
        or (element.tag == "span" and any(map(element.get, _SOURCES)))
    )


def _is_script(element: HtmlElement) -> bool:
    return element.tag == "script" and element.get("type", "").lower().startswith("math/")


def _is_copy(element: HtmlElement) -> bool:
    """MathJax 2 puts a preview and a drawing before the script that has the source."""
    if not _DRAWN_BY_MATHJAX_2.search(element.get("class", "")) or element.tag == "mjx-container":
        return False
    after = element.getnext()
    if after is None or (element.tail or "").strip():
        return False
    is_preview = "MathJax_Preview" in classes_of(element)
    return _is_script(after) or (is_preview and _is_formula(after))


def _is_displayed(element: HtmlElement) -> bool:
    return "display" in element.get("type", "") or any(
        one.get("display") in ("block", "true") or _DISPLAYED.search(one.get("class", ""))
        for one in element.iter()
    )


def _tex(element: HtmlElement) -> str:
    tex = " ".join(_COMMENT.sub(" ", _source(element)).split())
    tex = styled[1].strip() if (styled := _STYLED.fullmatch(tex)) else tex
    for opener, closer in (("$$", "$$"), ("$", "$"), (r"\(", r"\)"), (r"\[", r"\]")):
        if tex.startswith(opener) and tex.endswith(closer):
            return tex[len(opener) : -len(closer)].strip()
    return tex


def _source(element: HtmlElement) -> str:
    """What the author typed, if the page has it."""
    if element.tag == "script":
        is_mathml = "mml" in element.get("type")
        return tex_of(tree_of(element.text or "")) if is_mathml else element.text or ""
    for one in element.iter():
        if one.tag == "annotation" and "tex" in one.get("encoding", "").lower():
            return str(one.text_content())
        if typed := next(filter(None, map(one.get, _SOURCES)), None):
            return str(typed)
        if _is_script(one):
            return _source(one)
    if (math := next(element.iter("math"), None)) is not None:
        return tex_of(math)
    for one in element.iter():
        if markup := one.get("data-mathml"):
            return tex_of(tree_of(markup))
        if one.tag == "img":
            address = _PICTURE_ADDRESS.search(one.get("src", ""))
            return one.get("alt") or (unquote(address[1]) if address else "")
        if "katex-mathml" in classes_of(one):
            # Some blogs strip MathML's tags, which leaves the source as the last line.
            return re.split(r"\n|  ", one.text_content().strip())[-1]
    return tex_of(element) if element.tag == "mjx-container" else ""
