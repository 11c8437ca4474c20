"""The intervals, the pooled fit behind them, and how both are shown."""

import math
from dataclasses import replace

import pytest

from rig.cli import result_in
from rig.data import real
from seatrial.backends.profiles import find_profile
from seatrial.cli.commands import main
from seatrial.core.shape import Shape
from seatrial.distributed.layout import Layout
from seatrial.report.formatting import known
from seatrial.stages.plan.baselines import read_published
from seatrial.stages.plan.intervals import Doubts, interval_of
from seatrial.stages.plan.machine import Efficiency, efficiency_for
from seatrial.stages.plan.pooling import Pool
from seatrial.stages.plan.runs import TabledRun
from seatrial.stages.plan.validation import LeftOut, Validation, fit_widths
from seatrial.stages.plan.workload import Workload

LLAMA = Shape(layers=32, hidden=4096, heads=32, kv_heads=8, head_size=128, ffn=14336, vocab=32000)


def run_on(device, stack, seq_len=4096, shape=LLAMA, precision="bf16", **layout):
    layout = Layout(**{"dp": 8, "zero": 1} | layout)
    load = Workload(shape, seq_len, 8 * layout.dp, 1, precision, layout, stack=stack)
    return TabledRun("llama", load, find_profile(device), None)


@pytest.mark.parametrize(
    ("change", "respect"),
    [
        ({"dp": 256}, "more than 96 devices"),
        ({"zero": 3}, "ZeRO-3"),
        ({"cp": 2}, "context parallelism"),
        ({"seq_len": 65536}, "sequences of 65,536 tokens"),
        ({"shape": LLAMA.model_copy(update={"experts": 4})}, "experts"),
        ({"shape": LLAMA.model_copy(update={"layers": 2000})}, "a model of this size"),
        ({"device": "ascend_910b3"}, "a device whose constants are borrowed"),
        ({"device": "ascend_910", "precision": "fp16"}, "a chip of another design"),
        ({"stack": "fsdp"}, "a trainer whose constants are borrowed"),
        ({"stack": "seatrial"}, "seatrial's own trainer, which is unmeasured on it"),
    ],
)
def test_a_plan_outside_the_fitted_runs_says_how_and_is_less_certain(change, respect):
    usual = {"device": "ascend_910b2", "stack": "mindspeed"}
    inside, outside = (interval_of(run_on(**one).estimate()) for one in (usual, usual | change))
    assert (inside.outside, outside.outside) == ([], [respect])
    assert outside.step[0] < inside.step[0] < 1 < inside.step[1] < outside.step[1]


def test_a_callers_spread_replaces_the_published_one_but_cannot_beat_the_peak():
    found = run_on("a100", "megatron").estimate()
    assert interval_of(found, math.log(1.05)).step == pytest.approx((1 / 1.05, 1.05))
    assert interval_of(found, 3.0).ranges(found)["mfu"][1] < 1.1  # MFU counts masked attention


def test_stragglers_and_the_network_cost_both_vendors_alike():
    for stack in ("seatrial", "megatron"):
        ours, theirs = (efficiency_for(find_profile(d), stack)[0] for d in ("a100", "ascend_910b2"))
        assert (ours.jitter, ours.network) == pytest.approx((theirs.jitter, theirs.network), 0.1)


def test_the_fit_finds_what_runs_show_and_shares_what_they_cannot():
    def made(device, truth, sizes):
        runs = [run_on(device, "megatron", n, dp=dp) for n in (1024, 8192, 65536) for dp in sizes]
        return [replace(run, measured=run.predicted(truth), source=device) for run in runs]

    wide = made("a100", Efficiency(matmul=0.8, jitter=0.06), (1, 8, 64, 512, 4096))
    alone = made("h100", Efficiency(matmul=0.5, jitter=0.001), (1, 1, 1))
    fit = Pool([*wide, *alone]).fit()
    a100, h100 = (fit.efficiency(find_profile(name), "megatron") for name in ("a100", "h100"))
    assert (a100.matmul, h100.matmul) == pytest.approx((0.8, 0.5), rel=0.1)
    assert (a100.jitter, h100.jitter) == pytest.approx((0.06, 0.06), rel=0.2)


def test_a_width_is_the_ninetieth_percentile_of_the_errors():
    run, doubts = run_on("a100", "megatron"), Doubts(0.0, [], False, [])
    evenly = [LeftOut(replace(run, source=str(n)), n / 1000, doubts) for n in range(-300, 300, 10)]
    assert fit_widths(evenly).base == pytest.approx(0.27, rel=0.1)


@pytest.fixture(scope="module")
def published():
    tables = ("published/runs.csv", "field/baselines/published_throughput.csv")
    return read_published([*map(real, tables)])


def test_the_vendors_rows_have_their_models_sizes(published):
    billions = {run.model: run.load.shape.params / 1e9 for run in published}
    named = {"llama3_1_405b": 405, "qwen3_235b_a22b": 235, "deepseek_v3": 671, "GPT-175B": 175}
    assert {name: billions[name] for name in named} == pytest.approx(named, rel=0.01)


@pytest.mark.slow
def test_a_sources_own_measurements_change_neither_its_predictions_nor_its_widths(published):
    few = [run for run in published if run.source.startswith(("kor", "nar", "Flag"))]
    halved = [replace(r, measured=r.measured / 2) if "kor" in r.source else r for r in few]
    before, after = (
        [pair for pair in Validation(runs).spreads_by_source() if "kor" in pair[0].run.source]
        for runs in (few, halved)
    )
    assert [half for _, half in before] == [half for _, half in after]
    assert [one.error + math.log(2) for one, _ in before] == pytest.approx(
        [one.error for one, _ in after]
    )


@pytest.mark.slow
def test_the_shipped_constants_are_those_of_the_present_formulas(published):
    fit = Pool(published).fit()
    for run in published[:186]:
        assert math.log(run.predicted() / run.measured) == pytest.approx(fit.error(run), abs=0.01)


@pytest.mark.parametrize(
    ("value", "ends", "shown"),
    [
        (1234567.0, (1e6, 1.5e6), ["1,200,000", "1,000,000", "1,500,000"]),
        (0.45678, (0.4012, 0.5234), ["0.46", "0.40", "0.52"]),
        (36.2345, (35.91, 36.58), ["36.2", "35.9", "36.6"]),
        (0.012345, None, ["0.012"]),
        (0.0, None, ["0"]),
    ],
)
def test_a_figure_is_rounded_to_what_is_known(value, ends, shown):
    assert known(value, ends) == shown


def test_devices_are_ranked_only_where_their_intervals_are_apart(tmp_path, capsys):
    words = "plan -m model=qwen2_5_72b device=a100,ascend_910b2,b200 plan.devices=256 parallel.tp=8"
    words += f" parallel.pp=4 plan.trainer=megatron report.enabled=false out={tmp_path}"
    assert main([*words.split(), f"home={tmp_path}"]) == 0
    ending = capsys.readouterr().out.partition("side by side")[2]
    assert "intervals overlap: plans 1 and 2." in ending
    assert "Plan 3 is faster than plan 1" in ending
    metrics = result_in(tmp_path / "0")["metrics"]
    for name in ("step_seconds", "tokens_per_s", "tokens_per_s_per_device", "mfu", "memory_gib"):
        assert metrics[f"plan/{name}_low"] < metrics[f"plan/{name}"] < metrics[f"plan/{name}_high"]
    assert metrics["plan/tokens_per_s_per_device"] * 256 == pytest.approx(
        metrics["plan/tokens_per_s"]
    )
