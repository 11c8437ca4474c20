"""Files whose form could lose a document unseen, leak a word, or grow without bound."""

import io
import tarfile
import unicodedata

import pytest

from rig.data import prose
from seatrial.core.errors import BadInput
from seatrial.stages.data import documents
from seatrial.stages.data.account import Tally
from seatrial.stages.data.cleaning import Cleaner, Rules
from seatrial.stages.data.corpus import find_corpus
from seatrial.stages.data.documents import Document
from seatrial.stages.data.lookalikes import normal_form
from seatrial.stages.data.readers import read_documents
from seatrial.stages.data.readers.html import main_text
from seatrial.stages.data.readers.markdown import markdown_table
from seatrial.stages.data.shard_tasks import clean_shard
from seatrial.stages.data.spec import DataSpec


def read(path):
    return [*read_documents(find_corpus(path).files, {})]


def test_a_member_above_a_tars_top_is_read_and_not_written(tmp_path):
    (folder := tmp_path / "in").mkdir()
    with tarfile.open(folder / "a.tar", "w") as tar:
        (entry := tarfile.TarInfo("../up.txt")).size = len(content := prose(0).encode())
        tar.addfile(entry, io.BytesIO(content))
    assert [doc.text for doc in read(folder)] == [prose(0)]
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_sparse_members_count_together_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_DOCUMENT_MIB", 1)
    monkeypatch.setattr(documents, "MAX_UNPACKING_RATIO", 10)
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for number in range(3):
            entry = tarfile.TarInfo(f"{number}.txt")
            entry.pax_headers = {"GNU.sparse.map": "0,0", "GNU.sparse.size": "400000"}
            tar.addfile(entry)
    with pytest.raises(BadInput, match="unpacks"):
        read(tmp_path)


@pytest.mark.parametrize("row", ["1,a good film that I liked", "今年的春运客流比往年增加了许多\t3"])
def test_a_labelled_text_is_not_taken_for_a_header(tmp_path, row):
    (tmp_path / "a.csv").write_text(f"{row}\n{row}0\n{row}1\n", "utf-8")
    (doc,) = read(tmp_path)
    assert "no header" in doc.detail


def test_what_a_reader_left_out_is_shown_on_one_line_and_without_listed_words(tmp_path):
    for name, footer in (("a", "禁词在此"), ("b", "第一行<br>第二行")):
        page = f"<article><p>{prose(0)}</p></article><footer>{footer}</footer>"
        (tmp_path / f"{name}.html").write_text(page, "utf-8")
    clean_shard(Rules(DataSpec(), ("禁词",)), find_corpus(tmp_path).files, tmp_path)
    (tally := Tally()).add(tmp_path)
    assert [one.text for one in tally.samples["html_outside"]] == ["", "第一行 第二行"]


def test_huge_spans_cost_no_text():
    assert main_text("<table>" + "<tr><td colspan=999 rowspan=999>abc" * 200).count("abc") == 200


def test_a_long_run_of_accents_is_sorted_in_parts():
    text = normal_form("NFC", "e\u0301 " + "\u0301\u0316" * 128)
    assert text == "é " + unicodedata.normalize("NFC", "\u0301\u0316" * 64) * 2


def test_one_wide_row_does_not_widen_a_thousand():
    table = markdown_table([["a"], ["b"] * 1000, *[["c"]] * 1000])
    assert (table.count("---"), table.count("b"), table.count("c")) == (1000, 1000, 1000)
    assert len(table) < 30_000


def test_an_example_that_is_cut_from_its_heading_shows_no_phone_number():
    rows = "".join(f"| 某某人 | 北京市朝阳区 | 1381234567{n} |\n" for n in range(9))
    for pad in range(0, 30, 3):
        text = f"| 姓名 | 住址 | 电话 |\n{rows}| {'某' * pad}Ａ | 上海 | 13812345670 |"
        (cleaner := Cleaner(Rules(DataSpec()))).clean(Document("a", "d", text))
        shown = dict(cleaner.examples)["full_width"].text
        assert "<PHONE>" in shown
        assert "138" not in shown
