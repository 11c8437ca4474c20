"""One of each fault, on real ranks. benchmarks/faults.py runs a hundred."""

import csv

import lxml.html
import pytest

from rig.drills import history_of, same_bits, supervised, train
from rig.jobs import tiny_job
from rig.pages import untranslated
from seatrial.checkpoint.manifest import Checkpointing
from seatrial.core.errors import BadInput
from seatrial.core.results import Result
from seatrial.distributed.layout import Layout
from seatrial.health.faults import FaultSpec
from seatrial.report.page import write_page
from seatrial.stages.drill import DrillSpec, drill_findings, kinds_for, schedule

DRILLS = {
    "dense dp=2 zero=2": [
        ("kill", 6, 1),
        ("bitflip", 9, 0, 30),
        ("corrupt_checkpoint", 14, 1, 999),
    ],
    "deepseek_v3 cp=2": [("miscompute", 6, 1), ("bitflip", 12, 0, 4)],
    "dense pp=2 precision=fp16": [("hang", 3, 0, 1), ("preempt", 7, 1), ("disk_full", 12, 1)],
    "moe dp=2 ep=2": [("hang", 6, 1, 0), ("kill_during_save", 12, 0, 5)],
}


@pytest.mark.slow
@pytest.mark.parametrize("case", DRILLS)
def test_each_fault_is_named_and_the_weights_end_as_an_unbroken_runs(tokens, tmp_path, case):
    unbroken, folder = supervised(case, tokens, tmp_path / "unbroken"), tmp_path / "drill"
    drilled = supervised(case, tokens, folder, *DRILLS[case])
    clean, metrics = train(unbroken), train(drilled)
    assert same_bits(unbroken, drilled)
    rows = csv.DictReader(drill_findings(drilled, DrillSpec(), folder).files["drill/faults"].open())
    noticed = [(r["fault"], int(r["step"]), int(r["rank"])) for r in rows if r["seconds_to_notice"]]
    assert noticed == [fault[:3] for fault in DRILLS[case]]

    stops = len([fault for fault in DRILLS[case] if fault[0] != "disk_full"])
    assert (metrics["stability/interruptions"], metrics["stability/restarts"]) == (stops, stops)
    assert (clean["stability/interruptions"], clean["stability/availability"]) == (0, 1)
    assert metrics["stability/resume_success_rate"] == 1
    lost = {k.rpartition("/")[2]: v for k, v in metrics.items() if "/lost_seconds/" in k}
    assert min(lost[item] for item in ("detection", "restart", "repeated_steps", "checkpoint")) > 0
    total = sum(lost.values()) + metrics["stability/kept_seconds"]
    assert total == pytest.approx(metrics["stability/wall_seconds"])

    result = Result(status="ok", metrics=metrics, files={"train/timeline": "timeline.json"})
    page = lxml.html.fromstring(write_page(result, folder).read_bytes()).text_content()
    assert all(outage.failure.message in page for outage in history_of(drilled).time.outages)
    assert "rank 1" in page
    assert untranslated(folder / "report.html") == []


@pytest.mark.slow
def test_a_slow_rank_is_named_by_its_compute_time_though_both_take_as_long(tokens, tmp_path):
    job = supervised("dense dp=2", tokens, tmp_path, ("slow", 3, 1), steps=32, saving={"every": 0})
    # Far from the noise of a busy test machine; benchmarks/faults.py has the real margins.
    job = job.model_copy(update={"drill": (job.drill[0].model_copy(update={"slowdown": 4.0}),)})
    train(job)
    (alarm,) = history_of(job).alarms
    assert (alarm.alarm, alarm.rank) == ("straggler", 1)


def test_a_schedule_follows_its_seed_and_gives_a_slow_rank_time(tokens, tmp_path):
    saving = Checkpointing(folder=tmp_path, every=10)
    job = tiny_job(tokens, steps=140, layout=Layout(dp=2), checkpointing=saving)
    plans = [schedule(DrillSpec(seed=seed), job, tmp_path) for seed in (0, 0, *range(1, 30))]
    assert plans[0] == plans[1] != plans[2]
    for plan in plans:
        steps = [fault.step for fault in plan] + [job.steps]
        assert len({fault.kind for fault in plan}) == 10
        assert steps[0] > 10
        assert steps == sorted(set(steps))
        slow = [fault.kind for fault in plan].index("slow")
        assert steps[slow + 1] - steps[slow] >= 30
    times = [fault.time for fault in schedule(DrillSpec(mtbf_seconds=60), job, tmp_path)]
    assert (times[-1] - times[0]) / len(times) == pytest.approx(60, rel=0.1)
    with pytest.raises(BadInput, match="too few for 10 faults"):
        schedule(DrillSpec(), job.model_copy(update={"steps": 5}), tmp_path)


def test_a_fault_that_could_not_be_noticed_is_left_out_or_refused():
    unchecked = kinds_for(DrillSpec(), Layout(), FaultSpec(check_every=0))
    assert not {"slow", "bitflip", "miscompute"} & set(unchecked)
    with pytest.raises(BadInput, match="not checked at every step"):
        kinds_for(DrillSpec(faults="bitflip"), Layout(), FaultSpec(check_every=2))
