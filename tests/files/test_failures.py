import json
import math
from datetime import datetime, timedelta

import openpyxl
import pytest

from rig.data import real
from seatrial.core.errors import BadInput
from seatrial.files import failures
from seatrial.files.failures import read_faults


@pytest.fixture
def read(tmp_path):
    def of(text, name="faults.csv", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return read_faults(tmp_path / name)

    return of


def days_of(log):
    return [*(log.start_days - log.start_days[0]), *log.repair_days]


# Two faults, 13.5 days apart, of half a day and of two days.
EXPECTED = pytest.approx([0, 13.5, 0.5, 2], abs=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "node,start,end\nb,14.75,16.75\na,1.25,1.75",
        "Faults\n\nHost Name;Start (days);End (days)\na;1,25;1,75\nb;14,75;16,75",
        "server,failed_at,downtime_hours\na,2025-03-01 06:00,12\nb,2025-03-14T18:00:00,48",
        "node,start,duration\na,1.25,720 min\nb,14.75,48:00:00",
        "node,start,end\na,1/3/2025 6:00,1/3/2025 18:00\nb,14/3/2025 18:00,16/3/2025 18:00",
        "node,start,end\na,3/1/25 6:00 AM,3/1/25 6:00 PM\nb,3/14/25 6:00 PM,3/16/25 6:00 PM",
        "node,start,duration (d)\na,1 Mar 2025 06:00,0.5\nb,14.03.2025 18:00,2",
        "node,start,repair_days\na,2025-03-01T06:00Z,0.5\nb,2025-03-15T02:00+08:00,2",
        "node,start,repair_days\na,2025-03-01T06:00Z,0.5\nb,2025-03-14T12:30-0530,2",
        "node,start,end\na,1740808800,1740852000\nb,1741975200,1742148000",
        "节点,故障时间,时长（小时）\n甲,2025年3月1日 6时00分,12\n乙,2025/3/14 下午6:00,48",
        "节点,时间,状态\n甲,1.25,故障\n甲,1.75,恢复\n乙,14.75,故障\n乙,16.75,恢复",
    ],
)
def test_a_record_reads_the_same_however_it_is_typed(read, text):
    assert days_of(read(text)) == EXPECTED


def test_a_workbooks_dates_and_durations_are_read_whatever_they_show(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["node", "start", "duration"])
    book.active.append(["a", datetime(2025, 3, 1, 6), timedelta(hours=12)])
    book.active.append(["b", datetime(2025, 3, 14, 18), timedelta(days=2)])
    book.active["B2"].number_format = "yyyy-mm-dd"
    book.save(tmp_path / "faults.xlsx")
    assert days_of(read_faults(tmp_path / "faults.xlsx")) == EXPECTED


def test_events_are_paired_and_what_does_not_pair_is_counted(read):
    events = [("a", 0.5, "end"), ("a", 1.5, "start"), ("a", 2, "start"), ("a", 3, "end")]
    events += [("a", 4, "end"), ("b", 5, "start"), ("b", 6, "start"), ("b", 7, "end")]
    events += [("b", 7, "start"), ("c", 9, "start"), ("c", 9, "end")]
    rows = [{"node_id": n, "event_time": t, "event_type": f"fault_{e}"} for n, t, e in events]
    log = read(json.dumps(rows[::-1]), "faults.json")
    assert log.start_days.tolist() == [1.5, 5, 6, 7, 9]
    assert log.repair_days == pytest.approx([2.5, math.nan, 1, math.nan, 0], nan_ok=True)
    # The fault of day 5 only lacks its end, since its node failed again. That of day 7 is open.
    assert log.open_days.tolist() == [0, 0, 0, 2, 0]
    assert log.left_out == (
        "ends with no start, left out: 1",
        "faults of a node already down, merged: 1",
        "faults with no end, whose repair is estimated: 2",
    )


def test_repeats_totals_and_unknown_columns_are_told(read):
    log = read("node,start,end,why\nA,1,3,fan\na,1,3,fan\nb,2,未恢复,\nTotal,4,6,\nc,,,")
    assert (log.named_nodes, log.has_whole_days) == (2, True)
    told = "; ".join(log.left_out)
    assert all(one in told for one in ("no start, left out: 2", "merged: 1", "not used: why"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("node,start,end\n", "lists no faults"),
        ("node,when\na,1", "no header with the columns start"),
        ("node,start,end\na,2,1", "line 2: the fault ends before it starts"),
        ("node,start\na,01/02/2025", "may have its day or its month first"),
        ("node,start\na,2025-02-30", "'2025-02-30' is not a time"),
        ("node,start\na,1e99", "is not a time"),
        ("node,start\na,2025-02-03\nb,4", "line 3: '4' cannot be set beside '2025-02-03'"),
        ("node,start\na,2025-02-03 01:00Z\nb,2025-02-03 01:00", "Write every time in one way"),
        ("node,start,duration\na,1,20", "has no known unit"),
        ("node,time,event\na,1,down\na,2,up\na,3,odd", "line 4: the event is 'odd'"),
        ("time,event\n1,down\n2,up", "names no node"),
        ("node,start" + "\na,1" * 6, "has over 5 rows"),
    ],
)
def test_what_cannot_be_read_for_sure_is_refused(read, monkeypatch, text, message):
    monkeypatch.setattr(failures, "MAX_RECORD_ROWS", 5)
    with pytest.raises(BadInput, match=message):
        read(text)


def test_the_public_trace_has_its_published_count_and_a_median_repair_of_20_hours():
    folder = real("field/failure_traces")
    published = json.loads((folder / "infinitehbd_fault_statistics.json").read_bytes())
    log = read_faults(folder / "infinitehbd_fault_trace.json")
    assert log.left_out == ("faults of a node already down, merged: 2",)
    assert len(log.start_days) + 2 == sum(level["LevelTotal"] for level in published.values())
    assert 24 * sorted(log.repair_days)[291] == pytest.approx(20, abs=1)
