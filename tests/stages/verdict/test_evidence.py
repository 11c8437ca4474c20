"""Runs that are incomplete, contradict themselves or were disturbed, on either side."""

import json
import math

import pytest

from rig.verdicts import SECONDS, judged, not_passed

BUSY = (
    "Device 0 of vm (rank 0) is in use by other processes, which keep 1.9 of its cores busy. "
    "Its figures may be too low."
)
FROM_STEPS = {"loss curve", "loss windows", "validation loss", "throughput"}
SCORES = {"by letter", "by cloze"}


def lines(count):
    return lambda text: "".join(text.splitlines(keepends=True)[:count])


def in_json(change):
    def edit(text):
        change(tree := json.loads(text))
        return json.dumps(tree)

    return edit


@pytest.mark.parametrize(
    ("file", "edit", "doubted"),
    [
        ("train/fingerprint.json", None, {"layers"}),
        ("train/fingerprint.json", lambda text: text[:500], {"layers"}),
        ("train/fingerprint.json", in_json(lambda tree: tree["layers"].pop()), {"layers"}),
        ("train/fingerprint.json", in_json(lambda t: t.update(precision="bf16")), {"layers"}),
        (
            "train/fingerprint.json",
            in_json(lambda tree: tree["layers"][1]["gradient"].update(projection=[])),
            {"layers"},
        ),
        ("train/recipe.json", None, {"layers"}),
        ("train/steps.csv", None, FROM_STEPS),
        ("train/steps.csv", lines(31), FROM_STEPS),
        ("train/steps.csv", lines(1), FROM_STEPS),
        ("train/steps.csv", lambda text: text[:-60], FROM_STEPS),
        ("train/steps.csv", lambda text: text.replace("\n900,", "\n901,"), FROM_STEPS),
        ("train/validation.csv", lines(3), {"validation loss"}),
        ("eval/predictions.jsonl", None, SCORES),
        ("eval/predictions.jsonl", lines(40), SCORES),
        ("eval/predictions.jsonl", lambda text: text[:-9], SCORES),
    ],
)
def test_a_missing_or_truncated_file_is_inconclusive(demo, file, edit, doubted):
    damaged = demo()
    path = damaged[0].folder / file
    path.write_text(edit(path.read_text())) if edit else path.unlink()
    for side, verdict in (("candidate", judged(damaged)), ("baseline", judged(demo(), damaged))):
        assert verdict.exit_status == 3
        assert doubted <= not_passed(verdict).keys() <= doubted | {"goodput"}
        assert f"The {side}'s {file}" in verdict.headline
        assert all(name in verdict.headline for name in doubted)


@pytest.mark.parametrize(
    ("metrics", "doubted"),
    [
        ({"train/tokens_per_s": 42_000}, "throughput"),
        ({"train/sustained_tokens_per_s_per_device": 42_000}, "throughput"),
        ({"train/steps_done": 30}, "throughput"),
        ({"stability/kept_seconds": 140}, "throughput"),
        ({"stability/goodput": 0.3}, "goodput"),
        ({"stability/lost_seconds/restart": 50}, "goodput"),
        ({"stability/wall_seconds": None}, "goodput"),
        ({"train/val_loss": 1.33}, "validation loss"),
        ({"train/val_loss": None}, "validation loss"),
        ({"stability/loss_spikes": None}, "loss spikes"),
        ({"eval/cloze_accuracy_micro": 0.5}, "by cloze"),
        ({"eval/left_out/bad_rows": 3}, "by cloze"),
    ],
)
def test_a_result_that_lacks_a_figure_or_contradicts_its_files_is_inconclusive(
    demo, metrics, doubted
):
    for verdict in (judged(demo(metrics=metrics)), judged(demo(), demo(metrics=metrics))):
        assert (verdict.exit_status, not_passed(verdict).get(doubted)) == (3, "inconclusive")


@pytest.mark.parametrize(
    "name", ["stability/interruptions", "stability/failed_checkpoints", "doctor/slow_devices"]
)
def test_a_count_that_was_deleted_is_not_a_count_of_none(demo, name):
    assert judged(demo(metrics={name: None})).verdict == "inconclusive"


def test_a_flattering_summary_does_not_save_slow_steps(demo):
    stated = {
        name: demo()[0].result.metrics[name]
        for name in ("train/tokens_per_s", "train/step_seconds")
    }
    assert not_passed(judged(demo(seconds=2 * SECONDS, metrics=stated)))["throughput"] == "fail"


@pytest.mark.parametrize(
    "sign",
    [
        {"notices": [BUSY]},
        {"metrics": {"doctor/busy_devices": 1}},
        {"metrics": {"stability/busy_devices": 1}},
    ],
)
def test_a_busy_machine_neither_flatters_nor_blames(demo, sign):
    disturbed = demo(seconds=10.768 * SECONDS, **sign)
    for verdict in (judged(demo(), disturbed), judged(disturbed)):
        assert not_passed(verdict) == {"throughput": "inconclusive", "goodput": "inconclusive"}
        assert "machine was busy" in verdict.headline
    assert judged(disturbed, judge=[]).verdict == "pass"


def test_a_busy_machine_excuses_a_straggler_but_no_corruption(demo):
    def found(metric):
        return not_passed(judged(demo(notices=[BUSY], metrics={metric: 1})))

    assert found("stability/stragglers")["stragglers"] == "inconclusive"
    assert (
        found("stability/interruptions_by_cause/silent_corruption")["silent corruptions"] == "fail"
    )


@pytest.mark.parametrize(
    ("changes", "check"),
    [
        ({"environment": {"devices": "256"}}, "throughput"),
        ({"lost": {"restart": 0.5}}, "restarts"),
        (
            {
                "metrics": {
                    "stability/restarts": 5,
                    "stability/resumed_from_step": 9,
                    "stability/recovery_seconds": 2,
                }
            },
            "restarts",
        ),
        ({"metrics": {"stability/rollbacks": 20}}, "bad steps"),
        ({"metrics": {"stability/skipped_steps": 600}}, "bad steps"),
        ({"error": "It ran out of memory."}, "loss curve"),
        ({"config": {"train.val_sequences": 3}}, "validation loss"),
        (
            {"metrics": {"stability/stragglers": math.nan, "stability/loss_spikes": math.nan}},
            "loss spikes",
        ),
        ({"metrics": {"stability/restarts": math.inf}}, "restarts"),
        (
            {"metrics": {"stability/wall_seconds": math.inf, "train/steps_done": math.nan}},
            "goodput",
        ),
    ],
)
def test_a_result_at_odds_with_itself_is_inconclusive(demo, changes, check):
    assert not_passed(judged(demo(**changes)))[check] == "inconclusive"


def test_a_table_of_validations_that_was_deleted_is_missed(demo):
    (run,) = demo(environment={"date": "2026-01-01T00:00:00+08:00"})
    (run.folder / "train/validation.csv").unlink()
    assert not_passed(judged([run])) == {"validation loss": "inconclusive"}


def test_a_fingerprint_whose_norm_alone_differs_fails(demo):
    (run,) = demo()
    found = json.loads((file := run.folder / "train/fingerprint.json").read_bytes())
    found["layers"][1]["output"]["norm"] *= 2
    file.write_text(json.dumps(found))
    assert not_passed(judged([run])) == {"layers": "fail"}


@pytest.mark.parametrize(("norm", "left"), [(0, {}), (1, {"layers": "fail"})])
def test_a_head_with_no_weights_as_pangus_agrees_only_with_another_such(demo, norm, left):
    sides = [*demo(), *demo()]
    for run, own in zip(sides, (0, norm), strict=True):
        found = json.loads((file := run.folder / "train/fingerprint.json").read_bytes())
        found["layers"][-1]["gradient"] = {"norm": own, "projection": [0] * 64}
        file.write_text(json.dumps(found))
    assert not_passed(judged(sides[1:], sides[:1])) == left
