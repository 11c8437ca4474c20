"""The demo as a new user runs it: no overrides, and no server of their own."""

import csv
import json
import math
import shutil
import signal
import socket
import urllib.request

import psutil
import pytest

from rig.cli import alive, result_in, seatrial, start
from rig.copies import copy_in, differences, sync
from rig.pages import text_of, untranslated
from rig.records import mlflow_client, mlflow_runs, prefect_states, trial_id
from seatrial.flows.servers import free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    return tmp_path_factory.mktemp("workplace")


@pytest.fixture(scope="module")
def done(home, workplace):
    done = seatrial("run", "out=演示", cwd=workplace, SEATRIAL_HOME=str(home))
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def out(done, workplace):
    return workplace / "演示"


def test_it_learns_the_facts_and_is_labelled_a_demo(done, out):
    assert result_in(out)["metrics"]["eval/cloze_accuracy"] >= 0.6
    assert "Demo exam by cloze" in done.stdout
    assert "Demo exam by cloze" in text_of(out / "report.html")
    assert untranslated(out / "report.html") == []


def test_the_terminal_has_progress_and_no_noise_and_the_folder_no_litter(done, workplace):
    ours = ("Starting", "Writing", "doctor", "data", "scaling", "pilot", "plan", "train", "eval")
    assert [line for line in done.stderr.splitlines() if not line.startswith(ours)] == []
    assert " left" in done.stderr
    assert [path.name for path in workplace.iterdir()] == ["演示"]


def test_the_result_gives_each_figures_basis_and_each_choices_origin(out):
    result = result_in(out)
    assert (result["format"], result["status"]) == (1, "ok")
    assert result["basis"].keys() == result["metrics"].keys()
    assert result["basis"]["train/mfu"] == "measured"
    assert result["basis"]["scaling/predicted_loss"] == "modelled"
    assert result["choices"]["model.hidden"]["origin"] == "sweep"
    assert result["choices"]["train.lr"]["origin"] == "pilot"
    assert all((out / file).exists() for file in result["files"].values())
    assert result["files"]["train/model"] == "train/model"


def test_the_mix_starves_the_random_text_and_cleaning_saves_training(out):
    result, mix = result_in(out), json.loads((out / "pilot/pilots.json").read_bytes())["mix"]
    weights = json.loads(result["choices"]["train.mix"]["value"])
    assert weights["random"] < 0.6 * mix["natural"]["random"]
    assert min(weights[name] / mix["natural"][name] for name in weights if name != "random") > 0.9
    assert max(mix["epochs"].values()) <= 4.001
    assert result["metrics"]["pilot/raw/training_saved_low"] > 0.1
    assert result["basis"]["pilot/raw/training_saved"] == "modelled"
    assert result["metrics"]["stability/loss_spikes"] < 8


def test_the_loss_and_the_exam_were_forecast_with_intervals_and_checked(out):
    metrics = result_in(out)["metrics"]
    for name, measured, error in (
        ("scaling/predicted_loss", "train/val_loss", "scaling/prediction_error"),
        ("scaling/predicted_bits_per_byte", "eval/bits_per_byte", "scaling/bits_per_byte_error"),
    ):
        assert metrics[f"{name}_low"] < metrics[name] < metrics[f"{name}_high"]
        assert metrics[error] == pytest.approx(metrics[name] / metrics[measured] - 1)


def test_the_result_names_this_host(out):
    assert result_in(out)["environment"]["hosts"] == socket.gethostname()


def test_goodput_is_the_steps_own_time_over_the_wall_time(out):
    metrics = result_in(out)["metrics"]
    with (out / "train/steps.csv").open() as file:
        seconds = sum(float(r["seconds"]) - float(r["data_seconds"]) for r in csv.DictReader(file))
    lost = [value for name, value in metrics.items() if name.startswith("stability/lost_seconds/")]
    assert metrics["stability/goodput"] == pytest.approx(
        seconds / metrics["stability/wall_seconds"]
    )
    assert min(lost) >= 0
    assert metrics["stability/wall_seconds"] <= metrics["train/stage_seconds"]


def test_transformers_gives_the_exported_model_the_exams_log_probabilities(out):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(out / "train/model")
    tokenizer = AutoTokenizer.from_pretrained(out / "train/model")
    answer = json.loads((out / "eval/predictions.jsonl").read_bytes().splitlines()[0])
    logits = model(tokenizer(answer["prompt"], return_tensors="pt").input_ids).logits[0, -1]
    theirs = {x: logits.log_softmax(-1)[tokenizer.convert_tokens_to_ids(x)].item() for x in "ABCD"}
    assert answer["logprobs"] == pytest.approx(theirs, abs=1e-4)


def test_mlflow_has_the_tree_the_curves_the_figures_and_the_report(home, out):
    runs, client, result = mlflow_runs(home, out), mlflow_client(home), result_in(out)
    trial, train = runs["trial"], runs["trial/train"]
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    assert sum(path.startswith("trial/scaling/") for path in runs) == 9
    assert "trial/pilot/raw, width 32" in runs
    assert trial.data.params["train.global_batch"] == str(
        result["choices"]["train.global_batch"]["value"]
    )
    for path, run in runs.items():
        if path != "trial":
            assert run.data.tags["mlflow.parentRunId"] == runs[path.rpartition("/")[0]].info.run_id
    assert {name: trial.data.metrics[name] for name in result["metrics"]} == result["metrics"]
    assert float(trial.data.params["train.lr"]) == result["choices"]["train.lr"]["value"]
    for key in ("torch", "device", "git_commit", "data_hash", "tokenizer_hash"):
        assert trial.data.tags[f"environment.{key}"] == result["environment"][key]
    for name in ("train/loss", "train/grad_norm", "train/mfu", "stability/goodput"):
        history = client.get_metric_history(train.info.run_id, name)
        assert len(history) >= result["metrics"]["train/steps_done"]
        assert all(math.isfinite(metric.value) for metric in history)
    assert "report.html" in [file.path for file in client.list_artifacts(trial.info.run_id)]


@pytest.mark.soak
def test_a_copied_folder_gives_a_fresh_store_what_the_run_gave_live(home, out, tmp_path):
    copy = shutil.copytree(out, tmp_path / "renamed")
    assert sync(copy, home=tmp_path / "fresh") == 0
    live = copy_in(home / "mlflow.db", trial_id(out))
    assert len(live) > 20
    assert differences(live, copy_in(tmp_path / "fresh/mlflow.db", trial_id(out))) == []


def test_the_forecast_was_recorded_before_the_full_run_began(home, out):
    runs = mlflow_runs(home, out)
    (forecast,) = mlflow_client(home).get_metric_history(
        runs["trial"].info.run_id, "scaling/predicted_loss"
    )
    launched = json.loads((out / "train/attempts/1/launcher.jsonl").read_bytes().splitlines()[0])
    assert forecast.timestamp / 1000 <= launched["time"] + 0.001


def test_prefect_has_a_completed_flow_with_its_tasks(home, out):
    assert prefect_states(home, out) == (["COMPLETED"], ["COMPLETED"] * 8)


def test_a_copied_folder_redraws_the_same_page(out, tmp_path):
    copy = shutil.copytree(out, tmp_path / "copy", ignore=shutil.ignore_patterns("report.html"))
    assert seatrial("report", copy).returncode == 0
    assert (copy / "report.html").read_bytes() == (out / "report.html").read_bytes()


def test_the_same_command_again_shows_the_result_and_changes_nothing(home, out):
    before = (out / "result.json").read_bytes()
    again = seatrial("run", f"out={out}", f"home={home}")
    assert (again.returncode, (out / "result.json").read_bytes()) == (0, before)
    assert "already ended" in again.stderr


def test_ui_serves_the_runs_on_loopback_and_leaves_nothing_behind(home, out):
    run_id, port = mlflow_runs(home, out)["trial"].info.run_id, free_port()
    ui = start("ui", f"home={home}", f"ui.port={port}")
    try:
        assert f"http://127.0.0.1:{port}" in ui.stdout.readline()
        url = f"http://127.0.0.1:{port}/get-artifact?path=report.html&run_uuid={run_id}"
        with urllib.request.urlopen(url) as page:
            assert page.read() == (out / "report.html").read_bytes()
        children = psutil.Process(ui.pid).children(recursive=True)
        assert {c.laddr.ip for child in children for c in child.net_connections()} == {"127.0.0.1"}
    finally:
        ui.send_signal(signal.SIGTERM)
        ui.communicate(timeout=60)
    assert not alive(children)


def test_post_training_the_demos_model_lowers_its_loss_and_teaches_it_the_preferences(
    home, out, prefect_url, tmp_path
):
    given = [f"posttrain.model={out}", "posttrain.sampling.prompts=8", "posttrain.tune.epochs=3"]
    done = seatrial(
        "posttrain", *given, f"home={home}", f"out={tmp_path}", PREFECT_API_URL=prefect_url
    )
    assert done.returncode == 0, done.stderr
    metrics = result_in(tmp_path)["metrics"]
    assert metrics["posttrain/sft_loss_after"] < 0.5 * metrics["posttrain/sft_loss_before"]
    assert metrics["posttrain/preference_accuracy"] >= 0.65
    assert 0 < metrics["posttrain/dpo/mfu"] < 1
    assert "DPO's replies" in text_of(tmp_path / "report.html")
    assert untranslated(tmp_path / "report.html") == []
    dpo = mlflow_runs(home, tmp_path)["trial/posttrain/dpo"].data.metrics
    assert dpo["train/chosen_logprob"] > dpo["train/rejected_logprob"]
