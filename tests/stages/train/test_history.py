import math

import numpy as np
import pytest

from rig.jobs import MOE, tiny_job
from seatrial.core.errors import RunFailed
from seatrial.core.events import (
    Exited,
    Finished,
    Interrupted,
    Joined,
    Launched,
    Peak,
    Ready,
    Routing,
    Saved,
    Step,
    Validated,
)
from seatrial.health.guard import SpikeCounter
from seatrial.stages.train.history import RunHistory
from seatrial.stages.train.metrics import check_peak, final_findings
from seatrial.stages.train.stability import stability_metrics


def step(number, at, seconds=1.0, loss=2.0):
    return Step(time=at, step=number, loss=loss, grad_norm=1, lr=1, seconds=seconds)


def test_a_killed_and_resumed_runs_time_is_itemised_without_the_pause():
    history = RunHistory(
        [
            Launched(time=0),
            Peak(time=5, flops_per_s=1, source="measured", seconds=2),
            Ready(time=6, step=0),
            step(1, at=7),
            Saved(time=10, what="checkpoint", step=1, seconds=3),
            step(2, at=11),
            Exited(time=11),
            Launched(time=1000),
            Ready(time=1004, step=1),
            step(2, at=1005),
            Validated(time=1007, step=2, loss=1.5, seconds=2),
            Finished(time=1007, status="ok"),
            Exited(time=1009),
        ]
    )
    assert (history.wall_seconds, history.kept_seconds, history.goodput) == (20, 2, 0.1)
    assert history.lost_seconds == {
        "start_up": 8, "peak_probe": 2, "checkpoint": 3, "repeated_steps": 1,
        "validation": 2, "other": 2,
    }  # fmt: skip
    assert [kept.step for kept in history.steps] == [1, 2]
    assert (history.attempts, history.resumed_from_step, history.val_loss) == (2, 1, 1.5)


def steps(first, last, at):
    return [step(number, at + 1 + number - first) for number in range(first, last + 1)]


def stability_of(*events):
    found = stability_metrics(RunHistory(events))
    return {name.removeprefix("stability/"): value for name, value in found.items()}


START = [Launched(time=0), Ready(time=50, step=0), *steps(1, 10, at=50)]


def test_steady_goodput_counts_saves_and_recoveries_but_no_start_validation_or_queue():
    found = stability_of(
        *START,
        Saved(time=62, what="checkpoint", step=10, seconds=2),
        Validated(time=92, step=10, loss=1, seconds=30),
        *steps(11, 12, at=92),
        Interrupted(time=97, cause="lost_node", message=""),
        Exited(time=97),
        Launched(time=1098, is_restart=True, queued_seconds=1000),
        Ready(time=1100, step=10),
        *steps(11, 13, at=1100),
        Saved(time=1200, what="export", step=13, seconds=90),
    )
    # Steps 4 to 13 are kept. Lost: 2 s saving, 2 repeated, 3 noticing and 3 restarting.
    assert (found["steady_seconds"], found["steady_goodput"]) == (20, 0.5)
    assert (found["interruptions"], found["planned_stops"], found["wall_seconds"]) == (1, 0, 200)


@pytest.mark.parametrize("saved", [10, 7])
def test_a_planned_stop_costs_no_steady_goodput(saved):
    found = stability_of(
        *START,
        Saved(time=70, what="last_checkpoint", step=10, seconds=10),
        Exited(time=75),
        Launched(time=5000),
        Ready(time=5050, step=saved),
        *steps(saved + 1, 20, at=5060),
    )
    assert (found["steady_goodput"], found["interruptions"], found["planned_stops"]) == (1, 0, 1)


def test_waiting_for_data_is_an_item_of_its_own():
    starved = step(11, at=64, seconds=4).model_copy(update={"data_seconds": 3})
    found = stability_of(*START, starved)
    assert (found["lost_seconds/data_wait"], found["kept_seconds"]) == (3, 11)
    assert found["steady_goodput"] == 8 / 11


def run_of(seconds, peak):
    start = [Launched(time=0), Peak(time=0, flops_per_s=peak, source="measured", seconds=0)]
    steps = [step(number, number, taken) for number, taken in enumerate(seconds, 1)]
    return RunHistory([*start, Ready(time=0, step=0), *steps])


def test_throughput_is_the_median_after_warm_up(tokens, tmp_path):
    history = run_of([90, 90, 90, 1, 2, 4, 8, 16], peak=1e12)
    metrics = final_findings(tiny_job(tokens), history, tmp_path).metrics
    assert [metrics[f"train/tokens_per_s{end}"] for end in ("_p25", "", "_p75")] == [16, 32, 64]


def test_sustained_throughput_is_tokens_over_time_for_each_device(tokens, tmp_path):
    history = run_of([90, 90, 90, 1, 2, 4, 8, 17], peak=1e12)
    history.add(Joined(device="gpu", nodes=1, ranks=4, devices=4, hosts=["a", "b"]))
    found = final_findings(tiny_job(tokens), history, tmp_path)
    names = ("sustained_tokens_per_s", "sustained_tokens_per_s_per_device", "tokens_per_s_slowest")
    assert [found.metrics[f"train/{name}"] for name in names] == [20, 5, 128 / 17]
    assert (found.environment["devices"], found.environment["hosts"]) == ("4", "a, b")


def test_throughput_is_the_last_layouts_and_leaves_out_profiled_steps():
    history = run_of([1] * 9, peak=1e12)
    history.add(Ready(step=9, layout="dp=2"))
    for number in range(10, 16):
        history.add(step(number, 0, seconds=number).model_copy(update={"profiled": number == 15}))
    assert history.warm_step_seconds == [13, 14]


def test_another_device_starts_the_timing_and_the_peak_afresh():
    history = run_of([1] * 9, peak=1e12)
    history.add(Joined(device="first", nodes=1, ranks=1))
    history.add(Joined(device="second", nodes=1, ranks=1))
    history.add(Peak(flops_per_s=1e9, source="measured", seconds=0))
    history.add(step(10, 0, seconds=7))
    assert (history.warm_step_seconds, history.peak.flops_per_s) == ([7], 1e9)


def test_156_model_tflops_on_an_a100_is_an_mfu_of_a_half(tokens, tmp_path):
    job = tiny_job(tokens)
    seconds = job.tokens_per_step * job.shape.flops_per_token(16) / 156e12
    steps = [step(n, at=n, seconds=seconds) for n in range(1, 6)]
    history = RunHistory([Peak(flops_per_s=312e12, source="datasheet", seconds=0), *steps])
    assert final_findings(job, history, tmp_path).metrics["train/mfu"] == pytest.approx(0.5)


def test_the_experts_table_has_a_row_a_step_and_a_column_an_expert(tokens, tmp_path):
    routing = Routing(aux_loss=1.5, dropped_share=0.25, load=[0.4, 0.3, 0.2, 0.1], imbalance=1.6)
    history = RunHistory([step(1, at=1).model_copy(update={"routing": routing})])
    table = final_findings(tiny_job(tokens, shape=MOE), history, tmp_path).files["train/experts"]
    assert table.read_text().split() == [
        "step,moe/aux_loss,moe/dropped_share,moe/imbalance,load_0,load_1,load_2,load_3",
        "1,1.5,0.25,1.6,0.4,0.3,0.2,0.1",
    ]


def test_a_causal_mfu_above_one_is_an_error(tokens, tmp_path):
    findings = final_findings(tiny_job(tokens), run_of([1] * 5, peak=1e3), tmp_path)
    assert "train/steps" in findings.files
    with pytest.raises(RunFailed, match="peak is wrong"):
        check_peak(findings)


def test_a_run_that_ends_in_zero_loss_and_a_nan_norm_has_no_loss_to_offer():
    last = Step(step=3, loss=0.0, grad_norm=math.nan, lr=1, seconds=1)
    events = [step(1, 1, loss=2.1), Validated(step=1, loss=2.1, seconds=0), step(2, 2), last]
    assert RunHistory([*events, Finished(status="diverged")]).val_loss is None


@pytest.mark.parametrize(("spikes", "count"), [([], 0), ([200, 201, 202], 1), ([200, 210], 2)])
def test_spikes_are_counted_once_each_and_noise_is_not(spikes, count):
    losses = np.linspace(6, 3, 2000) + np.random.default_rng(0).normal(0, 0.1, 2000)
    losses[spikes] += 3
    counter = SpikeCounter()
    for loss in losses.tolist():
        counter.add(loss)
    assert counter.count == count


def test_batches_from_a_hard_domain_are_no_spikes_and_hide_none():
    losses = 1 + np.random.default_rng(0).normal(0, 0.02, 2000)
    losses[100:1100:50] += 1
    losses[1500:1505] += 1
    losses[0], losses[1600:1900:30] = 7, 8
    counter = SpikeCounter()
    for loss in losses.tolist():
        counter.add(loss)
    assert (counter.count, counter.hard_batches) == (11, 20)


def test_the_steady_time_that_a_soak_counts_on_survives_a_stop_that_did_not_save():
    history = RunHistory([Launched(time=0), Ready(time=0, step=0)])
    for event in [*(step(n, at=n) for n in range(1, 21)), Exited(time=20)]:
        history.add(event)
    counted = sum(history.time.steady_seconds.values()) - history.time.steady_seconds_after(12)
    for event in (Launched(time=90), Ready(time=95, step=12)):
        history.add(event)
    assert counted == sum(history.time.steady_seconds.values()) == 12 - 3


@pytest.mark.parametrize(("last_loss", "status"), [(0.1, "ok"), (9.0, "diverged")])
def test_a_soak_that_learnt_its_data_by_heart_has_not_diverged(last_loss, status):
    steps = [step(1, at=1, loss=5), *(step(n, at=n, loss=last_loss) for n in (2, 3, 4))]
    end = [
        Validated(time=4, step=4, loss=12, seconds=0),
        Finished(status="ok", is_by_the_clock=True),
    ]
    assert RunHistory([Launched(time=0), Ready(time=0, step=0), *steps, *end]).status == status
