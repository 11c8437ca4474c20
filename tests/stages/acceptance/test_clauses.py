"""Judging clauses by earlier runs and logs, whose figures a test knows."""

import json
import shutil

import numpy as np
import pytest
from files.logs.printers import NCCL_HEADER, nccl_row

from rig.contracts import SPEED, STEADY, TWINS_TOKENS, accepted, joined, twins_run
from rig.packs import finish
from rig.pages import REFERENCE
from rig.simulated_fleet import SimulatedFleet
from rig.trainer_logs import LOSS, SECONDS, STEP, TOKENS, header, imported, lines
from seatrial.core.errors import BadInput
from seatrial.core.events import Interrupted, Saved, Warned
from seatrial.core.messages import chinese
from seatrial.core.results import Result
from seatrial.flows.verifying import verify
from seatrial.stages.acceptance.figures import Evidence, Figure, ratio_of
from seatrial.stages.acceptance.metrics import CORRUPTIONS
from seatrial.stages.screen.findings import findings_of
from seatrial.stages.screen.spec import ScreenSpec
from seatrial.trial.spec import TrialSpec

EACH = TWINS_TOKENS / 8
"""The twin's tokens a second on each of 8 devices, at a second a step."""
LOGGED = TOKENS / 2 / 8
SAVE = Saved(what="checkpoint", step=40, seconds=4)


@pytest.fixture
def judge(tmp_path):
    def judge(*clauses, **rest):
        acceptance = accepted(tmp_path, *clauses, **rest)
        texts = [x for one in acceptance.clauses for x in (one.label, one.detail, one.cause) if x]
        assert all(is_known for x in texts + acceptance.not_shown for _, is_known in chinese(x))
        return acceptance.clauses if clauses[1:] else acceptance.clauses[0]

    return judge


def test_an_interval_passes_only_if_all_of_it_does(judge, tmp_path):
    seconds = np.repeat([1.0, 1.1, 0.9, 1.05, 0.95], 16)
    twins_run(tmp_path / "run", seconds)
    rate = EACH / seconds[3:].mean()
    limits = [("at_least", 0.8), ("at_least", 0.99), ("at_least", 1.2), ("at_most", 1.2)]
    found = judge(*(f"metric: {SPEED}, {bound}: {x * rate}, from: run" for bound, x in limits))
    assert [one.outcome for one in found] == ["pass", "inconclusive", "fail", "pass"]
    assert [one.margin for one in found] == pytest.approx([1 / 4, 1 / 99, -1 / 6, 1 / 6])
    assert found[0].value == pytest.approx(rate)
    assert found[0].low < rate < found[0].high


@pytest.mark.slow
def test_the_interval_covers_the_true_speed_of_most_noisy_runs(tmp_path):
    lots = np.random.default_rng(0)
    runs = (twins_run(tmp_path / str(n), lots.uniform(0.8, 1.2, 80)) for n in range(60))
    figures = [Evidence.at(run).figures[SPEED] for run in runs]
    assert sum(one.low <= EACH <= one.high for one in figures) >= 54
    assert np.median([one.high / one.low for one in figures]) < 1.1


def test_goodput_is_of_the_events_and_a_failure_names_the_largest_loss(judge, tmp_path):
    twins_run(tmp_path / "run", after={40: [SAVE], 50: [19]})
    clauses = (f"metric: {STEADY}, at_least: {x}, minutes: 1.5, from: run" for x in (0.75, 0.9))
    good, bad = judge(*clauses)
    assert (good.outcome, good.value, bad.outcome) == ("pass", pytest.approx(77 / 100), "fail")
    assert "to other: 19.0%" in bad.cause


BUSY = Warned(message="It is busy.", alarm="busy_device", rank=0)
NAN = Warned(message="NaN", alarm="nan", step=9)
FAST = f"metric: {SPEED}, at_least: 1"


@pytest.mark.parametrize(
    ("clause", "run", "top", "reason"),
    [
        (FAST, {}, "devices: 256", "for 256 devices, and the run had 8"),
        (FAST, {}, "device: a100", "the run had the NVIDIA H100"),
        (f"{FAST}, hours: 72", {}, "", "asks for 72 h, and the run had 0.02139 h"),
        (f"{FAST}, workload: dense_8b", {}, "", "not of the workload dense_8b"),
        (FAST, {"after": {9: [BUSY]}}, "", "busy with other work"),
        (FAST, {"after": {9: [NAN]}}, "", "stability/bad_steps=1, which no clause allows"),
        (FAST, {"after": {9: [joined(4)], 70: [joined(8)]}}, "devices: 8", "on only 4 devices"),
        (FAST, {"metrics": {CORRUPTIONS: 2}}, "", "silent_corruption=2, which no clause"),
        (FAST, {"status": "interrupted"}, "", "ended as interrupted"),
        (FAST, {"status": "failed"}, "", "ended as failed"),
        (FAST, {"environment": {"emulates": "ascend_910"}}, "", "emulated"),
        (FAST, {"metrics": {SPEED: 2 * EACH}}, "", "contradicts"),
        (f"metric: {STEADY}, at_least: 0.5", {"metrics": {STEADY: 0.6}}, "", "raw records give 1"),
        ("metric: energy/watts, at_most: 9", {"metrics": {"energy/watts": 1}}, "", "not measured"),
        (
            "metric: screen/nodes_failed, at_most: 0",
            {"metrics": {"screen/nodes_failed": 0}},
            "",
            "not measured",
        ),
        ("metric: stability/recovery_seconds, at_most: 9", {}, "", "no fault was injected"),
        (f"metric: {SPEED}, at_least: {1.5 * EACH}", {"waits": 0.5}, "", "Waiting for data"),
        (
            "metric: stability/interruptions_by_cause/silent_corruption, at_most: 0",
            {},
            "",
            "not checked for corruption",
        ),
        (
            f"{FAST}, workload: dense_8b_tiny",
            {"environment": {"workload": ""}},
            "",
            "not of the standard workload",
        ),
    ],
)
def test_what_was_not_measured_as_the_clause_says_never_passes(
    judge, tmp_path, clause, run, top, reason
):
    twins_run(tmp_path / "run", **run)
    found = judge(f"{clause}, from: run", top=top)
    assert found.outcome == "inconclusive"
    assert reason in found.detail


def test_a_bad_step_that_a_clause_allows_bars_no_pass(judge, tmp_path):
    twins_run(tmp_path / "run", after={9: [NAN]})
    found = judge(f"{FAST}, from: run", "metric: stability/bad_steps, at_most: 1, from: run")
    assert [one.outcome for one in found] == ["pass", "pass"]


def test_steps_that_were_edited_with_their_result_are_caught_by_the_events(judge, tmp_path):
    twins_run(tmp_path / "run")
    faster = twins_run(tmp_path / "faster", seconds=0.5) / "train/steps.csv"
    faster.replace(tmp_path / "run/train/steps.csv")
    found = judge(f"metric: {SPEED}, at_least: {1.5 * EACH}, from: run")
    assert (found.outcome, "events contradict" in found.detail) == ("inconclusive", True)


@pytest.mark.parametrize(("cause", "outcome"), [("lost_node", "fail"), ("error", "inconclusive")])
def test_a_run_that_the_hardware_brought_down_fails(judge, tmp_path, cause, outcome):
    down = {80: [Interrupted(cause=cause, message="gone")]}
    twins_run(tmp_path / "run", after=down, status="failed")
    assert judge(f"{FAST}, from: run").outcome == outcome


def test_a_log_meets_a_clause_and_sets_a_limit(judge, tmp_path):
    for name, times in {"old": 1, "level": 1.03, "slow": 1.07}.items():
        (tmp_path / f"{name}.log").write_text(header() + lines(seconds=SECONDS * times))
    found = judge(*(f"metric: {SPEED}, of: old.log, from: {x}.log" for x in ("level", "slow")))
    assert [(one.outcome, one.basis) for one in found] == [
        ("pass", "imported"),
        ("fail", "imported"),
    ]
    assert found[0].limit == pytest.approx(0.95 * LOGGED, rel=1e-3)
    assert found[1].value == pytest.approx(LOGGED / 1.07, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "clause", "reason"),
    [
        (lines(STEP[:90], LOSS[:90], 2), FAST, "log ends early"),
        (lines(STEP[:40], 4, 2) + lines(STEP[150:], 4, 2, began=300), FAST, "log lacks 110 steps"),
        (lines(loss=LOSS + 3 * (STEP > 170)), FAST, "may have diverged"),
        (lines(), f"{FAST}, workload: dense_8b", "train.global_batch=128, then 16"),
        (lines(began=None), f"metric: {STEADY}, at_least: 0.5", "not measured"),
    ],
    ids=range(5),
)
def test_a_log_that_shows_too_little_never_passes(judge, tmp_path, text, clause, reason):
    (tmp_path / "job.log").write_text(header() + text)
    found = judge(f"{clause}, from: job.log")
    assert (found.outcome, reason in found.detail) == ("inconclusive", True), found.detail


@pytest.mark.parametrize(
    ("edit", "clause", "outcome"),
    [
        ({}, "at_least: 0.79, minutes: 8", "pass"),
        ({}, "at_least: 0.81", "fail"),
        ({STEADY: 0.99}, "at_least: 0.81", "inconclusive"),
        ({"stability/steady_seconds": 3e5}, "at_least: 0.79, hours: 72", "inconclusive"),
    ],
)
def test_a_logs_goodput_and_hours_are_of_its_dated_steps(judge, tmp_path, edit, clause, outcome):
    run = imported(tmp_path, header() + lines(seconds=2, pauses=0.5))
    kept = {name: x for name, x in run.result.metrics.items() if not (edit and "kept" in name)}
    run.result.model_copy(update={"metrics": kept | edit}).write(run.folder)
    found = judge(f"metric: {STEADY}, {clause}, from: run")
    assert (found.outcome, found.value) == (outcome, pytest.approx(2 / 2.5))


def test_a_planned_stop_costs_a_log_no_goodput(judge, tmp_path):
    first, rest = (
        lines(STEP[x], LOSS[x], 2, began=t) for x, t in ((slice(100), 0), (slice(100, None), 9000))
    )
    imported(tmp_path, header() + first + header() + rest, keys=["log.stops_planned=true"])
    found = judge(f"metric: {STEADY}, at_least: 0.99, minutes: 6, from: run")
    assert (found.outcome, found.value) == ("pass", pytest.approx(1))


def test_a_reference_that_waited_for_data_flatters_nobody(judge, tmp_path):
    twins_run(tmp_path / "starved", seconds=2, waits=1)
    twins_run(tmp_path / "run", seconds=1.5)
    found = judge(f"metric: {SPEED}, of: starved, from: run")
    assert (found.outcome, "Of the reference: Waiting" in found.detail) == ("inconclusive", True)


def test_an_agenda_cannot_redefine_a_standard_workload(judge, tmp_path):
    (tmp_path / "job.log").write_text(header() + lines())
    assert judge(f"{FAST}, workload: dense_70b, from: job.log").outcome == "inconclusive"
    pack = tmp_path / "pack0"
    assert verify(str(pack)) == 0
    agenda = json.loads((pack / "agenda.json").read_bytes())
    logged = json.loads(next(pack.glob("runs/*/import/record.json")).read_bytes())["workload"]
    agenda["workloads"]["dense_70b@any"] = {"work": logged}
    (pack / "agenda.json").write_text(json.dumps(agenda))
    assert json.loads((finish(pack) / "verdict.json").read_bytes())["verdict"] == "pass"
    assert verify(str(pack)) == 1


def test_an_ended_pack_that_was_edited_is_not_handed_over(judge, tmp_path):
    twins_run(tmp_path / "run")
    judge(clause := f"{FAST}, hours: 72, from: run")
    verdict = tmp_path / "pack0/verdict.json"
    verdict.write_text(verdict.read_text().replace('"inconclusive"', '"pass"'))
    with pytest.raises(BadInput, match="was altered"):
        judge(clause, overrides=[f"out={tmp_path}/pack0"])


def test_a_reference_of_other_work_is_refused_or_sets_no_limit(judge, tmp_path):
    (tmp_path / "job.log").write_text(header() + lines())
    (tmp_path / "larger.log").write_text(header(num_layers=64) + lines(seconds=2 * SECONDS))
    found = judge(f"metric: {SPEED}, of: larger.log, from: job.log")
    assert (found.outcome, found.limit) == ("inconclusive", None)
    with pytest.raises(BadInput, match=r"cannot set its limit.*layers"):
        judge(f"workload: dense_8b, metric: {SPEED}, of: larger.log, from: job.log")


def test_bandwidth_from_nccl_tests_needs_every_rank_and_right_results(judge, tmp_path):
    for name, wrong in {"sound": "0", "wrong": "3"}.items():
        row = nccl_row(2**30, 2 * 31 / 32, wrong=(wrong, "0"))
        (tmp_path / name).write_text(NCCL_HEADER + row)
    clause = "metric: doctor/all_reduce_gb_per_s, at_least: 150 GB/s"
    ways = ("from: sound", "from: sound, devices: 256", "from: wrong")
    found = judge(*(f"{clause}, {way}" for way in ways), top="devices: 32")
    assert [one.outcome for one in found] == ["pass", "inconclusive", "inconclusive"]
    assert found[0].value == pytest.approx(100 * 2 * 31 / 32)


def screened(folder, fleet):
    found = findings_of(fleet.screen(), ScreenSpec(), folder / "screen")
    files = {name: str(file.relative_to(folder)) for name, file in found.files.items()}
    Result(status="ok", metrics=found.measured, files=files).write(folder)
    (folder / "config.yaml").write_text(TrialSpec().to_yaml())


def test_a_screen_passes_only_if_it_covers_the_cluster_and_names_what_fails(judge, tmp_path):
    screened(tmp_path / "sound", SimulatedFleet(8))
    (fleet := SimulatedFleet(8)).slow[5, "link", 2] = 0.4
    screened(tmp_path / "slow", fleet)
    ways = ("sound", "sound, devices: 128", "sound, hours: 8", "slow")
    found = judge(
        *(f"metric: screen/nodes_failed, at_most: 0, from: {x}" for x in ways), top="devices: 64"
    )
    assert [one.outcome for one in found] == ["pass", "inconclusive", "inconclusive", "fail"]
    assert "n0005 (GPU 2, SN5-2, rail 2)" in found[3].cause


def test_an_exam_is_scored_again_from_its_answers(judge):
    answers = (REFERENCE / "demo/eval/predictions.jsonl").read_text("utf-8").splitlines()
    right = np.mean([row["prediction"] == row["answer"] for row in map(json.loads, answers)])
    clauses = (f"metric: eval/accuracy_micro, at_least: {x}" for x in (0.01, right, 0.99))
    found = judge(*(f"{one}, from: {REFERENCE / 'demo'}" for one in clauses))
    assert [one.outcome for one in found] == ["pass", "inconclusive", "fail"]
    assert found[0].value == pytest.approx(right)


def test_an_exam_that_lost_questions_settles_no_clause(judge, tmp_path):
    run = shutil.copytree(REFERENCE / "demo", tmp_path / "shrunk")
    result = json.loads((run / "result.json").read_bytes())
    result["metrics"]["eval/left_out/unread_files"] = 1
    (run / "result.json").write_text(json.dumps(result))
    found = judge(f"metric: eval/accuracy_micro, at_least: 0.01, from: {run}")
    assert found.outcome == "inconclusive"
    assert "exam was not read whole" in found.detail


def test_two_runs_errors_add_as_squares():
    ours, theirs = (Figure(v, v * np.exp(-w), v * np.exp(w)) for v, w in ((6, 0.03), (3, 0.04)))
    assert ratio_of(ours, theirs).ends == pytest.approx((2 * np.exp(-0.05), 2 * np.exp(0.05)))
