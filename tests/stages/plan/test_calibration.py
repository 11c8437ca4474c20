"""Correcting a plan by timings: made-up ones, a log's, and those of real ranks."""

import csv
import math
from dataclasses import replace
from statistics import median

import pytest

from rig.trainer_logs import header, lines
from seatrial.backends.kernels.spec import KernelSpec
from seatrial.backends.profiles import find_profile
from seatrial.backends.registry import find_hardware
from seatrial.compose import compose, requests_for
from seatrial.core.errors import BadInput
from seatrial.core.events import Step, read_events
from seatrial.core.results import Result
from seatrial.core.updates import ignore
from seatrial.distributed.layout import Layout, check_layout
from seatrial.flows.dry_run import run_plan
from seatrial.health.faults import FaultSpec
from seatrial.launch.spec import Cluster
from seatrial.stages.data.stage import prepare_data
from seatrial.stages.plan.calibration import Timed, calibrated, spread_after
from seatrial.stages.plan.estimate import estimate
from seatrial.stages.plan.intervals import shipped_uncertainty
from seatrial.stages.plan.machine import Efficiency, Machine
from seatrial.stages.plan.probing import Bench, probes_for
from seatrial.stages.plan.spec import PlanSpec
from seatrial.stages.plan.stage import Plan, describe
from seatrial.stages.plan.workload import Workload
from seatrial.stages.train.points import run_points
from seatrial.trial.inputs import possible_shapes, training_setup
from seatrial.trial.planning import plan_trial

ASSUMED = Machine(find_profile("h100"), "bf16", Efficiency())
A_NODE = Bench(Cluster(), 8, 90, KernelSpec(), FaultSpec())
LARGE = {
    "llama3_1_70b": Layout(dp=16, tp=8, pp=4, zero=1, recompute=(0, 1, 2)),
    "qwen3_30b_a3b": Layout(dp=256, ep=16, zero=1),
    "deepseek_v3": Layout(dp=256, ep=64, pp=8, zero=1, recompute="full"),
    "llama3_1_8b": Layout(dp=32, sp=4, cp=2, zero=3),
    "llava_8b": Layout(dp=64, zero=2),
}


def large(model):
    (shape,) = possible_shapes(compose([f"model={model}", "train.seq_len=4096"]))
    return Workload(shape, 4096, 2048, 1, "bf16", LARGE[model])


def planned(tmp_path, *overrides):
    (request,) = requests_for("plan", [*overrides, f"home={tmp_path}", "report.enabled=false"])
    assert run_plan(request) == 0
    return Result.read(request.out), request.out


@pytest.mark.parametrize("model", LARGE)
def test_a_few_layers_on_one_node_correct_a_plan_for_hundreds(model):
    slower = {"matmul": 0.5, "attention": 0.375, "memory": 0.45, "link": 0.5}
    real, load = replace(ASSUMED, efficiency=Efficiency(**slower)), large(model)
    probes = probes_for(load, ASSUMED, A_NODE)
    for one in probes:
        check_layout(
            one.layout, one.shape.model_validate(one.shape.model_dump()), one.seq_len, "bf16"
        )
        assert (one.layout.ranks, one.shape.hidden) == (8, load.shape.hidden)
    timings = [Timed(one, estimate(one, real).seconds) for one in probes]
    before, after, truth = (
        estimate(load, x) for x in (ASSUMED, calibrated(ASSUMED, timings), real)
    )
    assert before.seconds < 0.85 * truth.seconds
    assert after.machine.efficiency.network == pytest.approx(ASSUMED.efficiency.network, rel=0.02)
    congested = estimate(load, replace(real, efficiency=Efficiency(**slower, network=0.5)))
    assert math.log(congested.seconds / after.seconds) < spread_after(after, timings)
    error, error_before = (abs(math.log(x.seconds / truth.seconds)) for x in (after, before))
    assert error < min(error_before / 2, spread_after(after, timings))


def test_the_interval_is_narrowest_for_what_was_timed_and_widens_where_timings_disagree():
    found = estimate(load := large("llama3_1_70b"), ASSUMED)
    parts = [Timed(x, estimate(x, ASSUMED).seconds) for x in probes_for(load, ASSUMED, A_NODE)]
    at_odds = [*parts, replace(parts[0], seconds=2 * parts[0].seconds)]
    whole, scaled, doubted = (
        spread_after(found, x) for x in ([Timed(load, found.seconds)], parts, at_odds)
    )
    assert whole < scaled < doubted


@pytest.mark.parametrize("change", [{"precision": "fp8"}, {"seq_len": 512}])
def test_a_timing_of_other_work_is_priced_as_that_and_vouches_for_less(change):
    found = estimate(load := large("llama3_1_70b"), ASSUMED)
    alike, unlike = (replace(load, global_batch=1024, **x) for x in ({}, change))
    timings = [
        Timed(x, estimate(x, replace(ASSUMED, precision=x.precision)).seconds)
        for x in (alike, unlike)
    ]
    after = estimate(load, calibrated(ASSUMED, timings[1:]))
    assert after.seconds == pytest.approx(found.seconds)
    near, far = (spread_after(found, [one]) for one in timings)
    assert far == pytest.approx(math.hypot(near, shipped_uncertainty().widths.beyond))


def test_a_layout_that_was_not_timed_has_a_wider_interval_than_the_one_that_was(tmp_path):
    load = large("llama3_1_70b")
    found = [estimate(x, ASSUMED) for x in (load, replace(load, micro_batch=2))]
    describe(found, PlanSpec(), tmp_path, [Timed(load, found[0].seconds)])
    layouts = Plan.model_validate_json((tmp_path / "plan.json").read_bytes()).layouts
    timed, other = (math.log(x.intervals["step_seconds"][1] / x.step_seconds) for x in layouts)
    assert timed == pytest.approx(0.03)
    assert other > 0.1


MEGATRON = ["model=llama3_1_8b", "device=h100", "plan.trainer=megatron", "train.seq_len=8192"]
MEGATRON += ["plan.devices=8", "train.global_batch=16", "parallel.tp=2", "parallel.pp=1"]
MEGATRON += ["parallel.cp=1", "train.micro_batch=1"]
LOGGED = header(tensor_model_parallel_size=2, micro_batch_size=1) + lines(seconds=3.5)


@pytest.mark.parametrize("stages", [1, 4])
def test_a_log_sets_the_plan_of_its_own_job(tmp_path, stages):
    sizes = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": stages}
    (log := tmp_path / "job.log").write_text(
        header(**sizes, micro_batch_size=1) + lines(seconds=3.5)
    )
    typed = [x.replace("pp=1", f"pp={stages}") for x in MEGATRON]
    plain, timed = (planned(tmp_path, *typed, *x)[0] for x in ([], [f"calibration.runs={log}"]))
    assert plain.metrics["plan/step_seconds"] < 2.8
    assert timed.metrics["plan/step_seconds"] == pytest.approx(3.5, rel=0.005)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (LOGGED, ["plan.trainer=seatrial"], "Set plan.trainer"),
        (header() + lines(), [], "does not state its layout"),
        (LOGGED, ["calibration.measure=true"], "times seatrial's own trainer"),
        (None, ["plan.trainer=seatrial", "calibration.measure=true"], "needs the H100 SXM at hand"),
    ],
    ids=range(4),
)
def test_what_cannot_calibrate_this_plan_is_refused(tmp_path, text, overrides, message):
    (log := tmp_path / "job.log").write_text(text or "")
    with pytest.raises(BadInput, match=message):
        planned(tmp_path, *MEGATRON, *overrides, *[f"calibration.runs={log}"] * bool(text))


@pytest.mark.slow
def test_one_real_rank_is_timed_for_a_plan_of_two(tmp_path):
    links = {"is_host": True, "cores": 2, "behaves_like": "cpu", "peak_tflops": {"fp32": 99}}
    here = (find_hardware("cpu").name,)
    profile = ASSUMED.profile.model_copy(update={"name": "mine", "reported_as": here, **links})
    small = ["model.hidden=32", "model.layers=4", "train.seq_len=16", "parallel.dp=2"]
    result, out = planned(
        tmp_path,
        *(*small, f"device={profile.write(tmp_path / 'mine.yaml')}", "calibration.measure=true"),
        *("calibration.ranks=1", "calibration.seconds=1"),
    )
    with (out / result.files["plan/calibration"]).open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["layers"], row["global_batch"]) for row in rows] == [
        ("1", "2"),
        ("3", "2"),
        ("1", "6"),
    ]
    ratios = [float(row["planned_after"]) / float(row["step_seconds"]) for row in rows]
    assert min(ratios) < 1.05
    assert max(ratios) > 0.95


@pytest.mark.slow
def test_a_trials_own_pilots_correct_its_plan_but_not_those_from_the_store(tmp_path):
    host = {"is_host": True, "cores": 2, "behaves_like": "cpu", "peak_tflops": {"fp32": 99}}
    here = {"reported_as": (find_hardware("cpu").name,), "launch_us": 0.1}
    profile = ASSUMED.profile.model_copy(update=host | here)
    given = ["data=random", "data.vocab=64", "data.random_tokens=9000", "train.seq_len=16"]
    (request,) = requests_for("run", [*given, "scaling.devices=1", f"home={tmp_path}"])
    spec = request.spec
    setup = training_setup(spec, prepare_data(spec.data, spec.store, tmp_path / "data"), profile)
    pilot = setup.point("pilot", shape := setup.shape(32), 16 * 4 * 12, 1e-3, 4)

    def plan_after_pilot(out, full):
        run_points([pilot], setup, spec.store, out / "pilot", "", ignore)
        return plan_trial(request, setup, full, 10, out / "plan", ignore).findings.metrics

    corrected = plan_after_pilot(tmp_path / "first", shape)
    steps = [one.seconds for one in read_events(tmp_path / "first/pilot") if isinstance(one, Step)]
    assert 0.5 < corrected["plan/step_seconds"] / median(steps[3:]) < 2
    uncorrected = plan_after_pilot(tmp_path / "second", shape)
    assert uncorrected["plan/step_seconds"] < 0.1 * corrected["plan/step_seconds"]
    assert "plan/timings" not in plan_after_pilot(tmp_path / "first", setup.shape(256))
