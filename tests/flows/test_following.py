import csv
import json
import math
import os
import signal
import sys
from itertools import pairwise

import pytest

from rig.cli import result_in, seatrial, start, wait_for, without_services
from rig.data import REPOSITORY
from rig.recording import recording_server
from rig.trainer_logs import LOSS, STEP, header, line, lines
from seatrial.tracking.store import connect

pytestmark = pytest.mark.slow


def steps_in(out):
    with (out / "train/steps.csv").open() as file:
        return {int(row["step"]): float(row["loss"]) for row in csv.DictReader(file)}


@pytest.mark.soak
def test_a_real_trainer_is_followed_live_through_a_kill_and_a_resume(home, tmp_path):
    out, client = tmp_path / "run", connect(home)
    keys = [f"out={out}", f"home={home}", "experiment=followed", "report.enabled=false"]
    keys += ["train.global_batch=4", "train.seq_len=16", "log.devices=1"]
    command = ["import", *keys, "--", sys.executable, REPOSITORY / "tests/flows/real_trainer.py"]

    def tracked():
        experiment = client.get_experiment_by_name("followed")
        runs = client.search_runs([experiment.experiment_id]) if experiment else []
        return [
            [x.step for x in client.get_metric_history(r.info.run_id, "train/loss")] for r in runs
        ]

    def witnessed():
        return [*map(json.loads, (tmp_path / "witness.jsonl").read_text().splitlines())]

    with start(*command, tmp_path) as wrapper:
        try:
            wait_for(lambda: wrapper.poll() or tracked() == [[*range(2, 31, 2)]])
        finally:
            os.kill(witnessed()[0]["pid"], signal.SIGKILL)
        printed, errors = wrapper.communicate()
    assert (wrapper.returncode, printed.count("'loss'")) == (0, 35), errors

    metrics, kept = result_in(out)["metrics"], {one["step"]: one for one in witnessed()}
    assert steps_in(out) == pytest.approx({n: one["loss"] for n, one in kept.items()}, rel=1e-3)
    assert tracked() == [[*range(2, 61, 2)]]
    names = ("restarts", "interruptions", "resumed_from_step", "repeated_steps")
    assert [metrics[f"stability/{name}"] for name in names] == [1, 1, 20, 10]
    # Each attempt's first three steps are warm-up.
    warm = [x for x in pairwise(kept.values()) if x[1]["step"] not in (4, 22, 24)]
    tokens, seconds = (sum(b[name] - a[name] for a, b in warm) for name in ("tokens", "time"))
    assert metrics["train/sustained_tokens_per_s"] == pytest.approx(tokens / seconds, rel=0.1)


def test_the_webhook_hears_each_upset_of_a_growing_file_and_ctrl_c_loses_nothing(tmp_path):
    file, out = tmp_path / "job.log", tmp_path / "run"
    keys = [f"out={out}", f"home={tmp_path}", "log.stall_seconds=1", "report.enabled=false"]
    upsets = {
        "spike": lines(STEP[:40], LOSS[:40], 2, None) + line(41, 9, 2),
        "nan": line(42, math.nan, 2),
        "slowdown": lines(STEP[42:70], LOSS[42:70], 3, None),
        "stall": "",
    }
    file.write_text(header())
    with recording_server() as (port, bodies):
        variables = {"SEATRIAL_WEBHOOK_URL": f"http://127.0.0.1:{port}"}
        variables["PYTHONPATH"] = without_services(tmp_path)
        with start("import", file, "--follow", *keys, **variables) as watcher:
            try:
                for kind, text in upsets.items():
                    with file.open("a") as growing:
                        growing.write(text)
                    wait_for(lambda kind=kind: kind in [body["alarm"] for body in bodies], 60)
            finally:
                watcher.send_signal(signal.SIGINT)
                watcher.communicate()
    told = {body["alarm"]: body["step"] for body in bodies}
    assert told == {"spike": 41, "nan": 42, "slowdown": 57, "stall": told["stall"]}
    assert (watcher.returncode, [*steps_in(out)]) == (130, STEP[:70].tolist())


def test_following_waits_for_the_file_and_ends_with_the_job(tmp_path):
    file, keys = tmp_path / "job.log", [f"out={tmp_path / 'run'}", f"home={tmp_path}"]
    hidden = {"PYTHONPATH": without_services(tmp_path)}
    with start("import", "--follow", file, *keys, "report.enabled=false", **hidden) as watcher:
        try:
            assert any("not there yet" in one for one in watcher.stderr)
            file.write_text(header() + lines())
            assert watcher.wait(60) == 0
        finally:
            watcher.terminate()
    assert len(steps_in(tmp_path / "run")) == 200


SAVES_ON_A_SIGNAL = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print(sys.argv[1], end="")
print(sys.argv[2:], file=sys.stderr)
signal.sigwait([signal.SIGTERM])
print("saved")
sys.exit(7)
"""


def test_a_command_gets_its_words_and_our_signals_and_we_its_output_and_status(tmp_path):
    out, text, words = tmp_path / "run", lines(STEP[:12], LOSS[:12], 2), ["$HOME;*", "--json", "--"]
    keys = [f"out={out}", f"home={tmp_path}", "report.enabled=false"]
    command = [sys.executable, "-c", SAVES_ON_A_SIGNAL, text, *words]
    with start("import", *keys, "--", *command, PYTHONPATH=without_services(tmp_path)) as wrapper:
        try:
            assert any(one == f"{words}\n" for one in wrapper.stderr)
        finally:
            wrapper.terminate()
        assert (wrapper.stdout.read(), wrapper.wait()) == (text + "saved\n", 7)
    assert (result_in(out)["status"], len(steps_in(out))) == ("interrupted", 12)

    rest = lines(STEP[12:30], LOSS[12:30], 2, began=99)
    (script := tmp_path / "dies.py").write_text(
        f"import os; print({rest!r}); os.kill(os.getpid(), 9)"
    )
    dies = [sys.executable, script, "hub_token=a-secret-word"]
    assert (
        seatrial("import", *keys, "--", *dies, PYTHONPATH=without_services(tmp_path)).returncode
        == 137
    )
    result = result_in(out)
    assert (result["status"], len(steps_in(out))) == ("failed", 30)
    assert result["command"].endswith("dies.py ...")
    assert [result["metrics"][f"stability/{x}"] for x in ("restarts", "planned_stops")] == [1, 1]
