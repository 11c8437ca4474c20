import csv
import subprocess
import sys
from itertools import product

import pytest

from rig.cli import result_in
from seatrial.cli.commands import main
from seatrial.core.errors import BadInput
from seatrial.stages.scaling.law import Law
from seatrial.stages.scaling.tables import TableRun, read_runs

SIZES = {"70M": 7e7, "160m": 1.6e8, "0.4B": 4e8, "1.3B": 1.3e9}
LENGTHS = {"2B": 2e9, "6e9": 6e9, "200亿": 2e10, "0.1T": 1e11}


def hoffmann(params, tokens):
    return 1.69 + 406.4 / params**0.34 + 410.7 / tokens**0.28


@pytest.fixture
def table(tmp_path):
    lines = [f"{n},{d},{hoffmann(SIZES[n], LENGTHS[d])},0" for n, d in product(SIZES, LENGTHS)]
    lines += ["2B,9B,NaN,0", "2B,8B,0,0", "2B,7B,1.0,yes"]
    (tmp_path / "runs.csv").write_text("\n".join(["Params,Tokens,Loss,bad", *lines]), "utf-8")
    return tmp_path / "runs.csv"


@pytest.mark.slow
def test_a_table_gives_the_law_its_optimum_and_predictions_in_order(table, tmp_path):
    (asked := tmp_path / "asked.csv").write_text("tokens;params\n1,4T;70B\n10B;1B\n")
    given = [f"scaling.table={table}", f"scaling.predict={asked}", "scaling.exclude=bad"]
    places = [f"out={tmp_path / 'out'}", f"home={tmp_path / 'home'}", "train.budget_flops=1e23"]
    command = [sys.executable, "-X", "importtime", "-m", "seatrial", "scaling", *given, *places]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {"torch", "mlflow", "prefect"} & set(done.stderr.split())
    result = result_in(out := tmp_path / "out")
    metrics = result["metrics"]
    assert (metrics["scaling/points"], metrics["scaling/diverged_points"]) == (16, 2)
    # Equation 4 of Hoffmann et al.
    best = (0.34 * 406.4 / (0.28 * 410.7)) ** (1 / 0.62) * (1e23 / 6) ** (0.28 / 0.62)
    assert metrics["scaling/optimal_params"] == pytest.approx(best, rel=0.01)
    assert metrics["scaling/optimal_tokens"] == pytest.approx(1e23 / 6 / best, rel=0.01)
    assert result["basis"]["scaling/predicted_loss"] == "modelled"
    with (out / result["files"]["scaling/predictions"]).open() as file:
        rows = [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(file)]
    expected = [hoffmann(7e10, 1.4e12), hoffmann(1e9, 1e10)]
    assert [row["loss"] for row in rows] == pytest.approx(expected, rel=1e-3)
    assert all(row["loss_low"] <= row["loss"] <= row["loss_high"] for row in rows)
    page = (out / "report.html").read_text("utf-8")
    assert all(title in page for title in ("IsoFLOP curves", "Residuals"))


@pytest.mark.slow
def test_a_coupled_law_is_stored_whole_and_the_page_gives_its_formula(tmp_path):
    def loss(params, tokens):
        return 1.2 + ((9 / params**0.1) ** 4 + (14 / tokens**0.1) ** 4) ** (1 / 4)

    rows = [f"{n},{d},{loss(SIZES[n], LENGTHS[d])}" for n, d in product(SIZES, LENGTHS)]
    (file := tmp_path / "a.csv").write_text("\n".join(["params,tokens,loss", *rows]), "utf-8")
    assert main(["scaling", f"scaling.table={file}", f"out={tmp_path / 'out'}"]) == 0
    stored = Law.from_metrics(result_in(tmp_path / "out")["metrics"])
    assert stored.loss(7e10, 1.4e12) == pytest.approx(loss(7e10, 1.4e12), rel=1e-3)
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert page.count("<sup>0.100</sup>)<sup>4.00</sup>") == 2
    assert "]<sup>1/4.00</sup>" in page


def test_a_table_as_a_spreadsheet_saves_it_reads_the_same(tmp_path):
    (file := tmp_path / "a.csv").write_bytes(
        "实验\r\n参数量;D;Loss\r\n\r\n1,3B;2 000;2,5\r\n".encode("gbk")
    )
    assert read_runs(file, with_loss=True) == [TableRun(1.3e9, 2000, None, 2.5)]


@pytest.mark.parametrize("mark", ["#N/A", "—", "-nan", "OOM"])
def test_a_loss_that_is_marked_as_missing_is_none(tmp_path, mark):
    (file := tmp_path / "a.csv").write_text(f"params,tokens,loss\n1B,2B,{mark}", "utf-8")
    assert read_runs(file, with_loss=True) == [TableRun(1e9, 2e9)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1B,big,2", "line 2: tokens is 'big'"),
        ("-1B,1B,2", "line 2: params is '-1B'"),
        ("1B,1B,-2", "line 2: loss is '-2'"),
        ("", "has 0 rows"),
        ("1,1,1\n" * 5001, "5,001 rows"),
    ],
    ids=range(5),
)
def test_a_bad_row_is_named(tmp_path, rows, message):
    (file := tmp_path / "a.csv").write_text(f"params,tokens,loss\n{rows}")
    with pytest.raises(BadInput, match=message):
        read_runs(file, with_loss=True)


def test_a_table_of_one_size_is_refused_and_leaves_nothing(tmp_path, capsys):
    rows = [f"1B,{n}B,{3 - n / 10}" for n in range(1, 9)]
    (file := tmp_path / "a.csv").write_text("\n".join(["params,tokens,loss", *rows]))
    assert main(["scaling", f"scaling.table={file}", f"out={tmp_path / 'out'}"]) == 2
    assert "one model size" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_runs_at_one_ratio_give_no_optimum_and_wide_intervals_off_it(tmp_path, capsys):
    rows = [f"{n},{20 * n},{hoffmann(n, 20 * n)}" for n in (2e7 * 2**k for k in range(8))]
    (file := tmp_path / "a.csv").write_text("\n".join(["params,tokens,loss", *rows]))
    (asked := tmp_path / "b.csv").write_text("params,tokens\n100M,100B")
    given = [f"scaling.table={file}", f"scaling.predict={asked}", "report.enabled=false"]
    assert main(["scaling", *given, f"out={tmp_path / 'out'}"]) == 0
    metrics = result_in(tmp_path / "out")["metrics"]
    assert "rise together" in capsys.readouterr().out
    assert "scaling/optimal_params" not in metrics
    assert (
        metrics["scaling/predicted_loss_low"]
        < hoffmann(1e8, 1e11)
        < metrics["scaling/predicted_loss_high"]
    )
