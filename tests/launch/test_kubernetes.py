import json
import os
import shlex
import signal
import subprocess

import pytest

from rig.cli import SEATRIAL, TINY_TRAINING, result_in, wait_for, without_services
from rig.hosts import history_in, two_hosts
from rig.kubernetes import kubernetes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def inside(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    image = {"OMP_NUM_THREADS": "1", "PYTHONPATH": without_services(folder)}
    image["SEATRIAL_TIMING_LOCK"] = str(folder / "lock")
    with two_hosts() as hosts, kubernetes(folder, hosts, image) as inside:
        yield [*inside, f"PYTHONPATH={os.getenv('PYTHONPATH', '')}"]


def submit(inside, folder, *overrides):
    words = [
        "launcher=kubernetes",
        "launcher.nodes=2",
        f"home={folder}",
        f"launcher.mounts={folder}",
        f"out={folder}/out $(HOME)",
    ]
    return subprocess.Popen(
        [*inside, "NCCL_DEBUG=WARN", *SEATRIAL, "train", *words, *overrides],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def objects(inside, kinds="jobs,pods,services,secrets"):
    command = [*inside, "kubectl", "get", kinds, "--selector=seatrial/job", "--output=json"]
    return json.loads(subprocess.check_output(command))["items"]


def test_the_pods_train_one_model_and_all_is_removed(inside, tmp_path):
    tiny = [*TINY_TRAINING, "data=random", "train.steps=6", "report.enabled=false"]
    tiny += ["launcher.exclude=bad[1-2]"]  # the real API server must take its affinity
    command = submit(inside, tmp_path, "launcher.image=any", "launcher.setup='umask 022'", *tiny)
    told = command.communicate(timeout=400)[0]
    assert command.returncode == 0, told
    assert "OK on" in told
    result = result_in(out := tmp_path / "out $(HOME)")
    found = result["environment"]
    assert (result["status"], found["nodes"], found["ranks"]) == ("ok", "2", "2")
    assert [host[-2:] for host in found["hosts"].split(", ")] == ["-0", "-1"]
    assert "NCCL_DEBUG=WARN" in found["collective_settings"]
    assert [step.step for step in history_in(out / "train").steps] == [*range(1, 7)]
    assert objects(inside) == []


def test_a_waiting_job_says_why_holds_no_password_and_goes_on_ctrl_c(inside, tmp_path):
    (patch := tmp_path / "pod.yaml").write_text(
        "spec:\n  tolerations: [{key: gpu, operator: Exists}]\n"
        "  containers: [{name: seatrial, resources: {limits: {rdma/hca: 1}}}]\n"
    )
    command = submit(
        inside,
        tmp_path,
        *("launcher.image=missing", f"launcher.pod={patch}", "launcher.gres=nvidia.com/gpu:8"),
        *(
            f"launcher.mounts=[work:{tmp_path},/opt/cann]",
            "checkpoint.durable=s3://me:hunter22@bucket",
        ),
    )
    try:
        assert "ErrImagePull" in next((line for line in command.stdout if "waits" in line), "")
        (job,) = objects(inside, "jobs")
    finally:
        command.send_signal(signal.SIGINT)
        told = command.communicate(timeout=120)[0]
    pod = job["spec"]["template"]["spec"]
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "8", "rdma/hca": "1"}
    assert pod["tolerations"] == [{"key": "gpu", "operator": "Exists"}]
    assert pod["volumes"][1]["persistentVolumeClaim"] == {"claimName": "work"}
    assert "hunter22" not in json.dumps(job)
    assert (command.returncode, "To carry on" in told) == (130, True), told
    wait_for(lambda: objects(inside) == [], seconds=20)


def test_the_pods_refusal_is_the_commands(inside, tmp_path):
    command = submit(inside, tmp_path, "launcher.image=any", "parallel.dp=1")
    told = command.communicate(timeout=200)[0]
    assert (command.returncode, "would leave idle" in told) == (2, True), told
    assert objects(inside) == []


def test_a_job_whose_results_would_go_with_its_pods_is_not_submitted(inside, tmp_path):
    command = submit(inside, tmp_path, "launcher.image=any", "launcher.mounts=/opt/cann")
    told = command.communicate(timeout=60)[0]
    assert (command.returncode, "is on no volume" in told) == (2, True), told
    assert objects(inside) == []


def test_a_killed_commands_job_is_followed_again_by_the_line_that_it_printed(inside, tmp_path):
    words = ["train", "launcher=kubernetes", "launcher.image=missing"]
    words += [f"home={tmp_path}", f"launcher.mounts={tmp_path}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*inside, *SEATRIAL, *words], **pipes) as first:
        told = next(line for line in first.stdout if "Submitted" in line)
        first.kill()
    again = shlex.split(told.partition("again: seatrial ")[2])
    with subprocess.Popen([*inside, *SEATRIAL, *again], **pipes) as second:
        try:
            assert "is followed again" in second.stdout.readline()
            next(line for line in second.stdout if "waits" in line)
            assert len(objects(inside, "jobs")) == 1
        finally:
            second.send_signal(signal.SIGINT)
            second.communicate(timeout=120)
    wait_for(lambda: objects(inside) == [], seconds=20)
