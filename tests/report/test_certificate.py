"""The certificate, and an acceptance in the terminal."""

import io
import math
import shutil
from pathlib import Path

import lxml.html
import pytest
from rich.cells import cell_len

from rig.acceptances import CAUSE, DIGEST, NOT_SHOWN, REASON, acceptance, agenda, judged
from rig.pages import text_of, untranslated
from seatrial.core.messages import LANGUAGE_VARIABLE, tr
from seatrial.report import rendering
from seatrial.report.acceptance import print_acceptance, print_agenda
from seatrial.report.certificate import certificate_html
from seatrial.report.clauses import row_of
from seatrial.stages.acceptance.record import Acceptance, Host, RunSummary

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img src=x onerror=alert(1)></style></title>{{7*7}}"
GAP_ABOVE_SIGNATURES = """signatures.getBoundingClientRect().top
    - signatures.previousElementSibling.getBoundingClientRect().bottom"""
CUT_TEXTS = """[...document.querySelectorAll('.cut')]
    .filter(one => one.scrollHeight > one.clientHeight + 4).map(one => one.innerText)"""


@pytest.fixture(autouse=True)
def english(monkeypatch):
    monkeypatch.setenv(LANGUAGE_VARIABLE, "en")


@pytest.fixture
def written(tmp_path):
    def written(record, language="en"):
        page = tmp_path / "report.html"
        page.write_text(certificate_html(record, DIGEST, language), "utf-8")
        return page

    return written


def first_sheet_numbers(page):
    tree = lxml.html.fromstring(page.read_bytes())
    return [int(one) for one in tree.xpath("//*[@id='certificate']//td[@class='number']/text()")]


def test_the_first_sheet_has_all_that_a_signer_needs(written):
    record = acceptance(failed=[3], unsure=[2], remarks=["A fan is loud."], excluded=["node-9"])
    sheet = text_of(written(record), part="certificate")
    for words in (
        "FAIL Clause 3 is not met. Clause 2 could not be decided.",
        "1 host was left out.",
        "512 × NVIDIA H100",
        "2026-03-05 14:12 UTC",
        "≥ 150 GB/s 137.5 GB/s 136.7 to 138.4 -8.3% ✗ FAIL",
        "93% of a100/megatron.log",
        "Harbour Models Ltd",
        "A fan is loud.",
        CAUSE,
        REASON,
        DIGEST,
        *NOT_SHOWN,
    ):
        assert words in sheet


@pytest.mark.parametrize(
    ("fields", "limit", "value"),
    [
        ({"limit": 3000, "value": 3123.6}, "≥ 3,000", "3,124"),
        ({"limit": 3000, "value": 2999.96}, "≥ 3,000", "2,999.96"),
        ({"limit": 0.12344, "value": 0.12341}, "≥ 0.12344", "0.1234"),
        ({"limit": 412.7433, "value": 412.7431, "share": 0.9}, "≥ 412.7433", "412.7431"),
        ({"limit": 0.98, "value": 0.9799996, "unit": "%"}, "≥ 98%", "97.99996%"),
        ({"limit": 0.98, "value": 0.99999, "unit": "%"}, "≥ 98%", "99.999%"),
        ({"limit": 2, "value": 2.00001, "bound": "at_most"}, "≤ 2", "2.00001"),
        ({"limit": 0, "value": 1e-30, "bound": "at_most"}, "≤ 0", "1e-30"),
        ({"limit": 0, "value": 0, "bound": "at_most"}, "≤ 0", "0"),
        ({"limit": 1, "value": math.nan}, "≥ 1", "NaN"),
        ({"limit": None, "value": None}, "≥ ?", "-"),
    ],
)
def test_rounding_never_moves_a_figure_onto_its_limit(fields, limit, value):
    row = row_of(judged(**fields, low=None, high=None))
    assert (row.limit, row.value) == (limit, value)


def test_a_near_miss_shows_in_the_interval_and_the_margin():
    row = row_of(judged(limit=3000, value=3001, low=2999.9, high=3002.2, margin=-0.00002))
    assert (row.interval, row.margin) == ("2,999.9 to 3,002.2", "-0.002%")


@pytest.mark.parametrize("basis", ["imported", "emulated", "published", "modelled", None])
def test_a_figure_that_was_not_measured_says_so(written, capsys, tmp_path, basis):
    record = acceptance(clauses=[judged(basis=basis)])
    print_acceptance(record, tmp_path)
    for text in (text_of(written(record), part="certificate"), capsys.readouterr().out):
        assert (basis or "unknown origin") in text
        assert "did not measure" in " ".join(text.split())


def test_fourteen_failures_all_stand_on_the_first_sheet(written):
    everyone = list(range(1, 15))
    assert first_sheet_numbers(written(acceptance(14, failed=everyone))) == everyone


def test_a_long_contract_shows_its_gravest_clauses_and_counts_the_rest(written):
    page = written(acceptance(200, failed=[150, 199], unsure=[7]))
    shown = first_sheet_numbers(page)
    assert shown[:4] == [150, 199, 7, 1]
    assert f"0 failed, 0 inconclusive, {200 - len(shown)} passed" in text_of(page, part="behind")
    assert text_of(page, part="detail").count("train/sustained_tokens_per_s_per_device") == 200

    page = written(acceptance(60, failed=range(21, 61)))
    shown = first_sheet_numbers(page)
    assert min(shown) == 21
    assert f"{40 - len(shown)} failed, 0 inconclusive, 20 passed" in text_of(page, part="behind")


def test_the_detail_groups_equal_hosts_and_keeps_each_serial_number(written):
    detail = text_of(written(acceptance(host_count=64)), part="detail")
    assert "63 hosts · 8 × NVIDIA H100 80GB HBM3 driver 570.86.10" in detail
    assert detail.count("570.86.10") == 1
    assert "1650064920007" in detail


def test_the_stored_record_gives_the_same_bytes_without_matplotlib(monkeypatch):
    record = acceptance(failed=[1], remarks=[tr("It reports {}.", tr("a loss spike"))])
    first = certificate_html(record, DIGEST, "zh")
    monkeypatch.setattr(rendering, "is_installed", lambda name: False)
    stored = Acceptance.model_validate_json(record.model_dump_json())
    assert certificate_html(stored, DIGEST, "zh") == first


def test_users_text_stays_text(written):
    texts = dict.fromkeys(("workload", "reference", "cause", "detail", "run", "metric"), MARKUP)
    record = acceptance(
        **dict.fromkeys(("cluster", "buyer", "vendor", "device", "began", "seatrial"), MARKUP),
        **{key: [MARKUP] for key in ("remarks", "not_shown", "overrides", "excluded")},
        clauses=[judged(4, "fail", **texts)],
        runs=[RunSummary(name=MARKUP, kind="given", status="ok", layout=MARKUP, losses=[1])],
        hosts=[Host(name=MARKUP, serials={MARKUP: MARKUP}, versions={MARKUP: MARKUP})],
    )
    page = written(record)
    assert "<img" not in page.read_text("utf-8")
    assert MARKUP in text_of(page, part="certificate")


def test_all_of_our_own_words_have_their_chinese(written):
    clauses = [judged(one, label="loss", basis="imported") for one in range(1, 30)]
    clauses += [judged(30, outcome, label="loss") for outcome in ("fail", "inconclusive")]
    record = acceptance(clauses=clauses, host_count=17, excluded=["a"], overrides=["a=1"])
    assert set(untranslated(written(record, "zh"))) <= {CAUSE, REASON, *NOT_SHOWN}


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="chromium is absent")
def test_in_print_both_parties_sign_on_the_first_a4_sheet_in_the_language_on_show():
    from playwright.sync_api import sync_playwright
    from pypdf import PdfReader

    long = "W" * 260
    texts = {"label": long, "workload": long, "cause": long, "basis": "emulated"}
    crowded = acceptance(
        clauses=[judged(one, "fail", **texts) for one in range(1, 8)],
        **dict.fromkeys(("cluster", "buyer", "vendor", "device"), long),
        **{key: ["东" * 220] * 3 for key in ("remarks", "not_shown")},
    )
    wide = acceptance(14, failed=[3, 5], unsure=[2], remarks=[CAUSE], runs=[], hosts=[])
    wide.clauses[0] = judged(limit=1_536_000, value=1_599_283, low=1_590_114, high=1_608_452)
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=CHROMIUM).new_page(offline=True)
        for language, line, detail in (("en", "Signature", "behind"), ("zh", "盖章", "附页")):
            for record in (crowded, wide):
                tab.set_content(certificate_html(record, DIGEST, language))
                assert tab.evaluate(GAP_ABOVE_SIGNATURES) > 0
            assert tab.evaluate(CUT_TEXTS) == []
            pdf = tab.pdf(prefer_css_page_size=True, page_ranges="1-2")
            first, second = PdfReader(io.BytesIO(pdf)).pages
            assert (round(first.mediabox.width), round(first.mediabox.height)) == (595, 842)
            sheet = first.extract_text()
            assert (sheet.count(line), DIGEST in sheet) == (2, True)
            assert ("Signature" in sheet) == (language == "en")
            assert detail in second.extract_text()[:60]


@pytest.mark.parametrize(("language", "answer"), [("en", "FAIL: Clause 3"), ("zh", "不通过：第 3")])
def test_the_summary_leads_with_the_answer_and_fits(monkeypatch, capsys, language, answer):
    monkeypatch.setenv(LANGUAGE_VARIABLE, language)
    record = acceptance(14, failed=[3], unsure=[2], cluster="hall\x1b[2J [red]2")
    print_acceptance(record, Path("pack"))
    out = capsys.readouterr().out
    assert out.lstrip().startswith(answer)
    assert max(map(cell_len, out.splitlines())) <= 100
    assert "\x1b" not in out
    for words in (CAUSE, REASON, NOT_SHOWN[0], "137.5 GB/s", ">= 150 -8.3%", "pack/report.html"):
        assert words in " ".join(out.split())


@pytest.mark.parametrize(
    ("seconds", "total"),
    [
        ((100, 3600), "In all: 1 h 1 min (modelled, without start-up and queues)"),
        ((100, None), "In all: at least 1 min 40 s (modelled, without start-up and queues)"),
        ((None,), "The duration is not known."),
        ((), "No run is needed."),
    ],
)
def test_the_agenda_adds_up_what_is_known(capsys, seconds, total):
    print_agenda(agenda(*seconds), "Lingang")
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1] == total
    assert sum("not known" in line for line in lines[:-1]) == seconds.count(None)
    assert max(map(len, lines)) <= 100
