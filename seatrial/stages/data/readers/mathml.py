"""MathML as TeX. MathJax 3's HTML and SVG keep its structure, so they are read here too."""

import re
import unicodedata
from collections.abc import Iterator

from lxml.html import HtmlElement

_TOKENS = ("mi", "mn", "mo", "mtext", "ms")
_HIDDEN = ("annotation", "annotation-xml", "mphantom", "none", "mprescripts", "defs")
_FORMS = {
    "mfrac": r"\frac{{{0}}}{{{1}}}",
    "mroot": r"\sqrt[{1}]{{{0}}}",
    "mover": r"\overset{{{1}}}{{{0}}}",
    "munder": r"\underset{{{1}}}{{{0}}}",
    "munderover": r"\overset{{{2}}}{{\underset{{{1}}}{{{0}}}}}",
}
_SCRIPTS = {
    "msub": "_",
    "msup": "^",
    "msubsup": "_^",
    "munder": "_",
    "mover": "^",
    "munderover": "_^",
}
_ELEMENTS = {
    *(*_TOKENS, *_HIDDEN, *_FORMS, *_SCRIPTS),
    *("math", "mrow", "mstyle", "mpadded", "semantics", "texatom", "mspace", "msqrt", "menclose"),
    *("mfenced", "mmultiscripts", "mtable", "mtr", "mlabeledtr", "mtd"),
}
# MathJax draws the parts in another order: here is where it has each of MathML's.
_DRAWN_ORDER: dict[str, dict[str, tuple[int, ...]]] = {
    "html": {"msubsup": (0, 2, 1), "munderover": (1, 2, 0), "mover": (1, 0), "mroot": (2, 0)},
    "svg": {"msubsup": (0, 2, 1)},
}
_COMMANDS = (
    "αalpha βbeta γgamma δdelta ϵepsilon εvarepsilon ζzeta ηeta θtheta ϑvartheta ιiota κkappa "
    "λlambda μmu νnu ξxi πpi ρrho σsigma τtau υupsilon ϕphi φvarphi χchi ψpsi ωomega ΓGamma "
    "ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΦPhi ΨPsi ΩOmega ±pm ∓mp ×times ÷div ⋅cdot ·cdot "
    "∘circ ≤leq ≥geq ⩽leqslant ⩾geqslant ≠neq ≈approx ≡equiv ∼sim ≅cong ∝propto ≪ll ≫gg "
    "∞infty ∂partial ∇nabla ∑sum ∏prod ∫int ∬iint ∮oint ⋃bigcup ⋂bigcap ∈in ∉notin ⊂subset "
    "⊆subseteq ⊃supset ⊇supseteq ∪cup ∩cap ∅emptyset ∖setminus ∀forall ∃exists ¬neg ∧wedge "
    "∨vee ⊕oplus ⊗otimes →to ←leftarrow ↔leftrightarrow ⇒Rightarrow ⇐Leftarrow ⇔Leftrightarrow "
    "↦mapsto ⇌rightleftharpoons …ldots ⋯cdots ⋮vdots ⋱ddots ∠angle △triangle ⊥perp ∥parallel "
    "∣mid ⟨langle ⟩rangle ⌊lfloor ⌋rfloor ⌈lceil ⌉rceil ℏhbar ℓell ′prime ∵because ∴therefore "
    "\\backslash {{ }} %% ## && $$ __ ‖|"
)
_SYMBOLS = {pair[0]: pair[1:] for pair in _COMMANDS.split()}
_PLAIN = {"−": "-", "∗": "*", "\xa0": " ", **dict.fromkeys("\u2061\u2062\u2063\u2064\u200b", "")}
_FONTS = {
    "double-struck": "mathbb",
    "script": "mathcal",
    "fraktur": "mathfrak",
    "bold-italic": "boldsymbol",
    "bold": "mathbf",
}
_ACCENTS = {
    **dict.fromkeys("^ˆ\u0302", "hat"),
    **dict.fromkeys("¯‾ˉ―\u0304", "overline"),
    **dict.fromkeys("~˜\u0303", "tilde"),
    r"\to": "vec",
    "\u20d7": "vec",
    "˙": "dot",
    "¨": "ddot",
    "⏞": "overbrace",
    r"\_": "underline",
    "⏟": "underbrace",
}
_FUNCTIONS = (
    "sin cos tan cot sec csc arcsin arccos arctan sinh cosh tanh log ln lg exp lim max min sup inf "
    "det dim ker gcd arg deg"
)
_WITH_LIMITS = re.compile(r"\\(?:sum|prod|o?i+nt|bigc[au]p|lim|max|min|sup|inf)")
_ATOM = re.compile(r"\\[A-Za-z]+(?:\{\w\})?|\\?.|\d+")
_ENDS_IN_A_COMMAND = re.compile(r"\\[A-Za-z]+$")
_GLYPH_CLASS = re.compile(r"\bmjx-c([0-9A-F]{2,5})\b")


def tex_of(element: HtmlElement) -> str:
    name = _name_of(element)
    if name in _HIDDEN:
        return ""
    if name in _TOKENS:
        return _token(name, element)
    parts = [tex_of(child) for child in _children(element)]
    drawn = "svg" if element.get("data-mml-node") else "html" if "mjx-" in element.tag else ""
    if (order := _DRAWN_ORDER.get(drawn, {}).get(name)) and len(parts) > max(order):
        parts = [parts[place] for place in order]
    if name in _SCRIPTS and len(parts) > len(_SCRIPTS[name]):
        return _scripted(name, parts)
    if name in ("mfrac", "mroot") and len(parts) > 1:
        is_stacked = re.fullmatch(r"0[a-z]*", element.get("linethickness", ""))
        return rf"{{{parts[0]} \atop {parts[1]}}}" if is_stacked else _FORMS[name].format(*parts)
    if name == "msqrt":
        return rf"\sqrt{{{_joined([part for part in parts if part != '√'])}}}"
    if name == "mtable":
        return r"\begin{matrix}" + r" \\ ".join(parts) + r"\end{matrix}"
    if name in ("mtr", "mlabeledtr"):
        return " & ".join(parts)
    if name == "mfenced":
        first, last = (_symbols(element.get(*pair)) for pair in (("open", "("), ("close", ")")))
        return _joined([first, element.get("separators", ",")[:1].join(parts), last])
    if name == "mmultiscripts" and parts:
        return _with_prescripts(parts, [_name_of(child) for child in _children(element)])
    return r"\," if name == "mspace" else _joined(parts) or _symbols((element.text or "").strip())


def _name_of(element: HtmlElement) -> str:
    return str(element.get("data-mml-node") or element.tag).removeprefix("mjx-").lower()


def _children(element: HtmlElement) -> Iterator[HtmlElement]:
    """Through the boxes that are there only for the drawing."""
    for child in element:
        is_leaf = not len(child) and (child.text or "").strip()
        yield from [child] if is_leaf or _name_of(child) in _ELEMENTS else _children(child)


def _token(name: str, element: HtmlElement) -> str:
    glyphs = (
        [one.get("data-c")] if one.get("data-c") else _GLYPH_CLASS.findall(one.get("class", ""))
        for one in element.iter()
    )
    codes = [code for found in glyphs for code in found if re.fullmatch("[0-9A-F]{2,5}", code)]
    text = element.text_content() or "".join(chr(int(code, 16)) for code in codes)
    if name in ("mtext", "ms"):
        escaped = re.sub(r"[{}%#&$_]", r"\\\g<0>", text)
        return rf"\text{{{escaped}}}" if text.strip() else " "
    if (text := text.strip()) in _FUNCTIONS.split():
        return f"\\{text}"
    is_word = len(text) > 1 and text.isascii() and text.isalpha()
    font = _FONTS.get(element.get("mathvariant", ""), "mathrm" if is_word else None)
    return rf"\{font}{{{_symbols(text)}}}" if font else _symbols(text)


def _symbols(text: str) -> str:
    return _joined([_symbol(char) for char in text])


def _symbol(char: str) -> str:
    if char not in _SYMBOLS and unicodedata.decomposition(char).startswith("<font>"):
        style, plain = unicodedata.name(char).lower(), _symbol(unicodedata.normalize("NFKC", char))
        font = next((font for key, font in _FONTS.items() if key in style), None)
        return rf"\{font}{{{plain}}}" if font else plain
    return f"\\{_SYMBOLS[char]}" if char in _SYMBOLS else _PLAIN.get(char, char)


def _joined(parts: list[str]) -> str:
    spaced, last = [], ""
    for part in filter(None, parts):
        spaced.append(f" {part}" if part[0].isalnum() and _ENDS_IN_A_COMMAND.search(last) else part)
        last = part[-20:]
    return "".join(spaced)


def _scripted(name: str, parts: list[str]) -> str:
    base, *scripts = parts
    if name in _FORMS and not _WITH_LIMITS.fullmatch(base):
        if name != "munderover" and (accent := _ACCENTS.get(scripts[0])):
            return (
                rf"\{'underline' if (name, accent) == ('munder', 'overline') else accent}{{{base}}}"
            )
        return _FORMS[name].format(*parts)
    base = base if _ATOM.fullmatch(base) or base.endswith((")", "]")) else f"{{{base}}}"
    return base + "".join(map(_script, _SCRIPTS[name], scripts))


def _script(mark: str, tex: str) -> str:
    return "" if not tex else mark + (tex if len(tex) == 1 else f"{{{tex}}}")


def _with_prescripts(parts: list[str], names: list[str]) -> str:
    at = names.index("mprescripts") if "mprescripts" in names else len(parts)
    after, before = (
        "".join(map(_script, "_^" * len(own), own)) for own in (parts[1:at], parts[at + 1 :])
    )
    return f"{'{}' if before else ''}{before}{parts[0]}{after}"
