import random
import re

import pytest

from rig.data import prose
from seatrial.stages.data.corpus import find_corpus
from seatrial.stages.data.readers import read_documents
from seatrial.stages.data.readers.html import page_document


def page(middle):
    body = f"<p>{prose(0, 60)}</p>{middle}<p>{prose(1, 60)}</p>"
    return page_document("p", "d", f"<html><body><article>{body}</article></body></html>")


def between(middle):
    first, *blocks, last = page(middle).text.split("\n\n")
    assert (first, last) == (prose(0, 60), prose(1, 60))
    return "\n\n".join(blocks)


MATHML = "<msubsup><mi>x</mi><mn>1</mn><mn>2</mn></msubsup>"
ANNOTATED = (
    f'<math><semantics>{MATHML}<annotation encoding="application/x-tex">%s</annotation>'
    "</semantics></math>"
)
KATEX = (
    f'<span class="katex"><span class="katex-mathml">{ANNOTATED % "x_1^2"}</span>'
    '<span class="katex-html" aria-hidden="true">x12</span></span>'
)
GLYPH = '<mjx-{0}><mjx-c class="mjx-c{1}"></mjx-c></mjx-{0}>'.format
PATH = '<g data-mml-node="{}"><use data-c="{}"></use></g>'.format
FORMULAS = {
    "KaTeX": KATEX,
    "KaTeX without tags": '<span class="katex"><span class="katex-mathml">\n x\n 1\n 2\n x_1^2\n'
    '</span><span class="katex-html">x12</span></span>',
    "MathJax 2": '<script type="math/tex">x_1^2</script>',
    "MathJax 2, drawn": '<span class="MathJax_Preview">x12</span><span class="MathJax">x12</span>'
    '<script type="math/tex">x_1^2</script>',
    "MathJax 2, no script": f'<span class="MathJax" data-mathml="<math>{MATHML}</math>">x12</span>',
    "MathJax 3": '<mjx-container class="MathJax"><mjx-math>x12</mjx-math><mjx-assistive-mml>'
    f"<math>{MATHML}</math></mjx-assistive-mml></mjx-container>",
    "MathJax 3, HTML": f"<mjx-container><mjx-math><mjx-msubsup>{GLYPH('mi', '1D465')}<mjx-script>"
    f"{GLYPH('mn', 32)}<mjx-spacer></mjx-spacer>{GLYPH('mn', 31)}</mjx-script></mjx-msubsup>"
    "</mjx-math></mjx-container>",
    "MathJax 3, SVG": '<mjx-container><svg><g><g data-mml-node="msubsup">'
    f"{PATH('mi', '1D465')}{PATH('mn', 32)}{PATH('mn', 31)}</g></g></svg></mjx-container>",
    "MathML": f"<math>{MATHML}</math>",
    "MathML with a prefix": re.sub("(</?)", r"\1mml:", f"<math>{MATHML}</math>"),
    "Wikipedia": '<span class="mwe-math-element"><span style="display: none;">'
    + ANNOTATED % r"{\displaystyle x_1^2}"
    + r'</span><img class="mwe-math-fallback-image-inline" alt="{\displaystyle x_1^2}"></span>',
    "a picture": '<img src="https://example.com/equation?tex=x_1%5E2">',
    "Zhihu": '<span class="ztext-math" data-tex="x_1^2">x_1^2</span>',
    "typed": "$x_1^2$",
}


@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_a_formula_becomes_its_tex_once(formula):
    assert between(f"<p>面积是 {formula} 平方米。</p>") == "面积是 $x_1^2$ 平方米。"


@pytest.mark.parametrize(
    ("mathml", "tex"),
    [
        ("<mfrac><mi>π</mi><msqrt><mn>2</mn></msqrt></mfrac>", r"\frac{\pi}{\sqrt{2}}"),
        ("<mroot><mi>x</mi><mn>3</mn></mroot><mo>&le;</mo><mi>y</mi>", r"\sqrt[3]{x}\leq y"),
        ("<munderover><mo>∑</mo><mi>i</mi><mn>10</mn></munderover>", r"\sum_i^{10}"),
        ("<mi>sin</mi><mo>&#x2061;</mo><mover><mi>v</mi><mo>→</mo></mover>", r"\sin\vec{v}"),
        ("<msup><mfenced><mi>a</mi><mi>ℝ</mi></mfenced><mn>2</mn></msup>", r"(a,\mathbb{R})^2"),
        (
            "<mtable>" + "<mtr><mtd><mn>1</mn></mtd><mtd><mi>b</mi></mtd></mtr>" * 2 + "</mtable>",
            r"\begin{matrix}1 & b \\ 1 & b\end{matrix}",
        ),
        (
            "<mmultiscripts><mi>C</mi><mprescripts/><mn>6</mn><mn>14</mn></mmultiscripts>",
            "{}_6^{14}C",
        ),
    ],
)
def test_mathml_is_written_as_tex(mathml, tex):
    assert between(f'<math display="block">{mathml}</math>') == f"$${tex}$$"


@pytest.mark.parametrize(
    ("html", "markdown"),
    [
        (f'<p>于是<span class="katex-display">{KATEX}</span>得证</p>', "于是\n\n$$x_1^2$$\n\n得证"),
        ("<p>若 $a<b$ 且 $c>d$，H<sub>2</sub>O</p>", "若 $a<b$ 且 $c>d$，H<sub>2</sub>O"),
        ("<p>用 <code>a_b*c</code>，一<br>二<wbr>三</p>", "用 `a_b*c`，一\n二三"),
        (
            '<pre><code class="language-py"><b>if</b> a &lt; b:\n    f(a_1)</code></pre>',
            "```py\nif a < b:\n    f(a_1)\n```",
        ),
        (
            '<table><tr><td class="gutter"><pre>1<br>2</pre></td><td><pre>f(<br>  x)</pre></table>',
            "```\nf(\n  x)\n```",
        ),
        (
            "<h2>步骤</h2><ol start=3><li>洗<ul><li>冷水</ul><li><p>切</p></ol>",
            "## 步骤\n\n3. 洗\n  - 冷水\n4. 切",
        ),
        (
            "<table><tr><th>省<th colspan=2>产量"
            "<tr><td rowspan=2>甲<td><td>a|b<tr><td>1<td>2</table>",
            "| 省 | 产量 | 产量 |\n| --- | --- | --- |\n| 甲 |  | a\\|b |\n| 甲 | 1 | 2 |",
        ),
    ],
)
def test_a_page_keeps_its_structure(html, markdown):
    assert between(html) == markdown


@pytest.mark.parametrize(
    "opener", ["<font size=2><p>", "<p><!--", "<div>", "<span><b><p>", "<table><tr><td>"]
)
def test_tags_that_are_never_closed_lose_no_paragraph(opener):
    paragraphs = [f"{n}、{prose(n, 30)}" for n in range(300)]
    doc = page_document("p", "d", "".join(opener + text for text in paragraphs))
    assert (doc.text.split("\n\n"), doc.notes) == (paragraphs, ())


def test_menus_go_and_are_counted_as_are_formulas_that_are_only_drawn():
    menu = '<nav><a href="/">首页</a> <a href="/n">新闻中心</a></nav>'
    doc = page(menu + '<p>即<span class="katex"><span class="katex-html">x2</span></span></p>')
    assert "首页" not in doc.text
    assert [(note.kind, note.example, note.count) for note in doc.notes] == [
        ("html_flat_formulas", "x2", 1),
        ("html_outside", "首页 新闻中心", 6),
    ]


def test_no_text_of_a_broken_page_vanishes_uncounted():
    names = "p div li ul table tr td pre h2 nav footer b form blockquote caption body html"
    draw, tags = random.Random(0), names.split()
    for _ in range(60):
        runs = ["".join(draw.choices("天地玄黄", k=draw.randrange(1, 50))) for _ in range(25)]
        html = "".join(f"<{draw.choice(['', '', '/'])}{draw.choice(tags)}>{run}" for run in runs)
        doc = page_document("p", "d", html)
        kept = len(re.findall("[天地玄黄]", doc.text))
        assert kept + sum(note.count for note in doc.notes) == sum(map(len, runs)), html


def test_an_archives_replies_that_are_no_page_are_counted(tmp_path):
    def record(status, more=""):
        reply = f"HTTP/1.1 {status}\r\nContent-Type: text/html\r\n\r\n<p>{prose(0)}".encode()
        head = f"WARC/1.0\r\nWARC-Type: response\r\nWARC-Target-URI: http://a.example/\r\n{more}"
        return f"{head}Content-Length: {len(reply)}\r\n\r\n".encode() + reply + b"\r\n\r\n"

    records = record("404 No"), record("200 OK", "WARC-Truncated: length\r\n"), record("301 Moved")
    (tmp_path / "x.warc").write_bytes(b"".join(records))
    (doc,) = read_documents(find_corpus(tmp_path).files, {})
    assert doc.text == prose(0)
    assert [(x.kind, x.count) for x in doc.notes] == [("warc_truncated", 1), ("warc_replies", 2)]
