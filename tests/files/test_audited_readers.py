"""Tables of numbers and YAML: what is left out is counted, or else the file is refused."""

import random

import openpyxl
import pytest
import yaml

from seatrial.backends.profiles import read_profile
from seatrial.core.errors import BadInput
from seatrial.core.yaml_text import load_yaml
from seatrial.files.audit import Audit
from seatrial.files.failures import read_faults
from seatrial.files.logs.reading import read_log
from seatrial.stages.plan.predictions import predict_table
from seatrial.stages.plan.runs import read_runs as planned_runs
from seatrial.stages.scaling.tables import read_runs
from seatrial.stages.screen.topology import read_racks


@pytest.fixture
def saved(tmp_path):
    def of(text, name="t.csv"):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return of


@pytest.fixture
def workbook(tmp_path):
    def of(formats=(), **sheets):
        book = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
            for cell, form in formats:
                sheet[cell].number_format = form
        book.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return of


def scaled(file):
    runs = read_runs(file, with_loss=True, audit=(audit := Audit()))
    return [(run.params, run.tokens, run.loss) for run in runs], audit.counts


RUNS = [(1e8, 2e9, 3.5), (2e8, 8e9, 3.1), (4e8, 8e9, 2.9), (9e8, 3e10, 2.5)]
ROWS = [f"run {n},{params},{tokens},{loss}" for n, (params, tokens, loss) in enumerate(RUNS)]


@pytest.mark.parametrize(
    "last",
    [
        "Average,1,2,3",
        "Total:,1,2,3",
        "合计,1,2,3",
        "平均值,1,2,3",
        "7B avg,1,2,3",
        ",Mean (n=4),2,3",
        ",4e8,1.2e10,3.0",
        "all,1.6e9,4.8e10,12",
    ],
)
def test_a_row_of_totals_is_no_run(saved, last):
    file = saved("\n".join(["name,params,tokens,loss", *ROWS, last]))
    assert scaled(file) == (RUNS, {"left_out/totals": 1})


def test_a_word_that_every_run_has_marks_no_total(saved):
    rows = [f"mean,{row}" for row in ROWS]
    file = saved("\n".join(["reduction,name,params,tokens,loss", *rows]))
    assert scaled(file) == (RUNS, {"left_out/columns": 1})


def test_every_run_is_either_read_or_counted(saved):
    for seed in range(20):
        chance = random.Random(seed)
        bad = chance.sample(
            ["x,many,1e9,3", "x,1e8", "x,1e8,-5,3", "x,1e8,1e9,3,4", "x,7 13,1e9,3"], 2
        )
        lines = ROWS + bad
        chance.shuffle(lines)
        runs, counts = scaled(file := saved("\n".join(["name,params,tokens,loss", *lines])))
        assert (sorted(runs), counts) == (RUNS, {"left_out/bad_rows": 2})
        with pytest.raises(BadInput, match=r"line \d"):
            read_runs(file, with_loss=True, audit=Audit(strict=True))


def test_units_in_headers_and_cells_are_applied(saved, workbook):
    for text in (
        "Params (M),Tokens (×10⁹),Loss\n400,1400,2.345",
        "参数量（亿）,数据量/万亿,损失\n4,1.4,2.345",
        "params_b,tokens,loss\n400M,1.4万亿,2.345",
        "params,tokens,loss\n4×10⁸,1.4*10^12,2.345",
    ):
        assert scaled(saved(text)) == ([(4e8, 1.4e12, 2.345)], {})
    rows = [["params", "tokens", "loss"], [0.4, 1.4e12, 2.345]]
    file = workbook([("A2", '0.0"B"'), ("C2", "0.0")], runs=rows)
    assert scaled(file) == ([(4e8, 1.4e12, 2.345)], {})
    assert scaled(saved("params,tokens,loss\n7,1e12,2"))[1] == {"guessed/units": 1}
    with pytest.raises(BadInput, match="Use one unit"):
        scaled(saved("params (M),tokens,loss\n400,1e9,2\nparams (B),tokens,loss\n7,1e9,2"))


PLAN = "model,global_batch,device,devices,Sequence Length,TP size,Step time (ms)\n"


def test_a_plan_keeps_its_rows_numbers_and_counts_what_it_leaves_out(saved, tmp_path):
    row = "llama3_1_8b,64,h100,8,{},2,4000\n"
    text = (
        PLAN + "short\n" + row.format("4K") + row.format("long") + row.format("2¹²") + "平均,,,,,,1"
    )
    runs = planned_runs(saved(text), Audit())
    assert [(x.row, x.load.seq_len, x.load.layout.tp, x.measured) for x in runs] == [
        (row, 4096, 2, 64 * 4096 / 4 / 8) for row in (2, 4)
    ]
    found = predict_table(saved(text), 0.9, tmp_path / "out", [].append)
    assert found.measured == {
        "plan/table/left_out/bad_rows": 2,
        "plan/table/left_out/totals": 1,
        "plan/table/guessed/units": 1,
    }
    with pytest.raises(BadInput, match="line 2"):
        predict_table(saved(text), 0.9, tmp_path / "out", [].append, strict=True)


def test_evidence_loses_its_totals_and_is_refused_for_a_bad_row(saved):
    log = "step,loss\n1,9.5\n2,8.5\n{}\n"
    found = read_log(saved(log.format("Average,9.0")))
    assert (len(found.steps), [one.count for one in found.left_out]) == (2, [1])
    faults = "节点,开始时间,维修时长（小时）\na,2025-01-01 08:00,12\n{}\n"
    assert [*read_faults(saved(faults.format("b,合计,12"))).repair_days] == [0.5]
    racks = "主机名称,机柜号\nn1,r1\n{}\n"
    assert read_racks(str(saved(racks.format("Total,1")))) == {"n1": "r1"}
    for read, text in ((read_log, log), (read_faults, faults), (read_racks, racks)):
        file = saved(text.format("3,1,2,3"))
        with pytest.raises(BadInput, match=r"line \d has 4 cells"):
            read(str(file) if read is read_racks else file)


def test_two_sheets_are_one_record_of_faults_but_no_one_log(workbook):
    file = workbook(a=[["node", "start"], ["x", 1.5]], b=[["node", "start"], ["y", 40]], c=[["Hi"]])
    log = read_faults(file)
    assert [*log.start_days] == [1.5, 40]
    assert "sheets that are hidden or have no header: 1" in log.left_out
    steps = [["step", "loss"], [1, 9.5], [2, 8.5]]
    with pytest.raises(BadInput, match="several sheets: a, b"):
        read_log(workbook(a=steps, b=steps))


def test_a_formula_with_no_value_matters_only_in_a_column_that_is_used(workbook):
    steps = [["step", "loss", "change"], [1, 9.5, "#DIV/0!"], [2, 8.5, "=B3-B2"], [3, 8, 0.5]]
    assert len(read_log(workbook(a=steps)).steps) == 3
    with pytest.raises(BadInput, match="line 5"):
        read_log(workbook(a=[*steps, [4, "=B4", 0]]))


PROFILE = """name: X
peak_tflops: {bf16: 350}
memory_gib: 48
memory_gb_per_s: 1800
watts: 450
inside: {kind: mesh, gb_per_s: 150, latency_us: 4}
between: {kind: roce, gb_per_s: 50, latency_us: 12}
"""


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("350", "3.5e14", r"peak_tflops\.bf16 .* TFLOPS"),
        ("350", "350000", r"peak_tflops\.bf16"),
        ("350", "0.35", "FLOPs a byte"),
        ("48", "49152", "memory_gib"),
        ("1800", "1.8", "memory_gb_per_s"),
        ("450", "0.45", "watts"),
        ("150", "1.5e11", r"inside\.gb_per_s"),
        (": 50", ": 400", r"between\.gb_per_s"),
        ("12", "1.2e-5", r"between\.latency_us"),
        ("watts: 450", "memory_gib: 24", "memory_gib comes twice, on lines 3 and 5"),
        ("kind: roce", "gb_per_s: 25", "gb_per_s comes twice"),
    ],
)
def test_a_profile_with_another_unit_or_a_key_twice_is_refused(saved, right, wrong, message):
    assert read_profile(saved(PROFILE, "d.yaml")).watts == 450
    with pytest.raises(BadInput, match=message):
        read_profile(saved(PROFILE.replace(right, wrong), "d.yaml"))


def test_yaml_is_otherwise_read_as_pyyaml_reads_it():
    text = "a: &x {n: 010, m: no}\nb: {<<: *x, n: 2}\nc: [{k: 1}, {k: 2}]\n"
    assert load_yaml(text) == yaml.safe_load(text)
    assert load_yaml(text, as_text=True)["a"] == {"n": "010", "m": "no"}
    assert load_yaml("") is None
    with pytest.raises(yaml.YAMLError, match="k comes twice"):
        load_yaml("c: [{k: 1, 'k': 2}]")
