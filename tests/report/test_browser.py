"""The pages in headless Chromium: on a desk, on a phone and on paper."""

import io
import json
import shutil

import pytest

from rig.data import write_files
from seatrial.core.results import Choice, Result
from seatrial.report.page import write_page

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DESK, PHONE = (1280, 720), (390, 844)
HOSTILE = "<img src=x onerror=alert(1)></style></text>{{7*7}}" + "w" * 200

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="chromium is absent")]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def visit(browser):
    """Offline. A page may ask for no other file, and raise no error or dialog."""
    context, events = browser.new_context(offline=True), []

    def visit(file, size=DESK, language=None):
        tab = context.new_page()
        tab.on("request", lambda request: request.url == file.as_uri() or events.append(request))
        for kind in ("console", "dialog", "pageerror"):
            tab.on(kind, lambda event: events.append(event))
        tab.set_viewport_size({"width": size[0], "height": size[1]})
        tab.goto(file.as_uri())
        if language:
            tab.click(f"label[for={language}]")
        return tab

    yield visit
    context.close()
    assert events == []


def is_too_wide(tab):
    return tab.evaluate("document.documentElement.scrollWidth > innerWidth")


@pytest.mark.parametrize("size", [DESK, PHONE])
@pytest.mark.parametrize("language", ["en", "zh"])
def test_the_first_screen_holds_every_answer_and_nothing_sticks_out(pages, visit, size, language):
    for name, count in (("corpus", 5), ("demo", 5), ("verdict", 4)):
        tab = visit(pages[name], size, language)
        boxes = [answer.bounding_box() for answer in tab.locator(".answer").all()]
        assert len(boxes) == count
        assert max(box["y"] + box["height"] for box in boxes) <= size[1], name
        assert not is_too_wide(tab), name


def test_each_figure_shows_its_basis_and_its_uncertainty(pages, visit):
    figures = visit(pages["ascend_sim"]).locator(".figure")
    shown = figures.evaluate_all(
        "all => all.map(one => ['.basis', '.spread'].map(s => one.querySelector(s).innerText))"
    )
    assert {basis for basis, _ in shown} == {"measured", "emulated", "modelled"}
    assert all(uncertainty for _, uncertainty in shown)


def test_the_switch_changes_the_charts_too_and_their_chinese_has_glyphs(pages, visit):
    tab = visit(pages["demo"])
    chart = tab.locator("#training svg").first
    step, loss = (chart.locator("text", has_text=word).first for word in ("步数", "损失"))
    assert not step.is_visible()
    tab.click("label[for=zh]")
    assert "训练是否正确？" in tab.inner_text("main")
    assert "Did it train" not in tab.inner_text("main")
    assert (step.is_visible(), loss.is_visible()) == (True, True)
    assert not chart.locator("text", has_text="step").first.is_visible()
    # Without a font, any two characters are the same two boxes.
    drawn = step.screenshot()
    step.evaluate("label => label.textContent = '损失'")
    assert chart.locator("text:visible", has_text="损失").first.screenshot() != drawn


def test_in_print_the_answers_are_on_the_first_sheet_and_no_column_is_cut(pages, visit):
    from pypdf import PdfReader

    tab = visit(pages["corpus"], (703, 1000))  # A4, within its margins
    tab.emulate_media(media="print")
    assert not is_too_wide(tab)
    sheets = [sheet.extract_text() for sheet in PdfReader(io.BytesIO(tab.pdf(format="A4"))).pages]
    assert "How near were the predictions?" in " ".join(sheets[0].split())
    assert "English" not in sheets[0]
    assert "seatrial run" in "".join(sheets)


@pytest.mark.parametrize("language", ["en", "zh"])
def test_users_text_stays_text_and_inside_the_page(tmp_path, visit, language):
    sample = dict.fromkeys(("source", "detail", "text"), HOSTILE)
    domain = {"domain": HOSTILE, "kept": 1, "held_out": 0, "chars": 1, "tokens": 1}
    account = {"tokens_hash": "", "domains": [domain | {"dropped": {HOSTILE: 1}}]}
    write_files(tmp_path, {"a.json": json.dumps(account | {"samples": {HOSTILE: [sample]}})})
    result = Result(
        status="failed",
        stopped_in=HOSTILE,
        error=f"Rank 0 failed: {HOSTILE}",
        command=f"seatrial run '{HOSTILE}'",
        environment={"device": HOSTILE},
        choices={"train.mix": Choice(value=HOSTILE, origin="user")},
        notices=[f"1 files of other kinds were not read, such as {HOSTILE}."],
        files={"data/account": "a.json"},
    )
    tab = visit(write_page(result, tmp_path, language), PHONE)
    assert ("试航报告" in tab.inner_text("h1")) == (language == "zh")
    assert tab.inner_text("main").count(HOSTILE) == 10
    assert tab.locator("img").count() == 0
    assert not is_too_wide(tab)
