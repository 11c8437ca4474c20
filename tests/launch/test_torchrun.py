import re
import shutil
import signal

import psutil
import pytest

from rig.cli import alive, wait_for
from rig.drills import history_of, same_bits, supervised, train
from rig.hosts import cutter, history_in, ip, processes_in, start_driver, two_hosts, write_shell
from rig.jobs import run, write_tokens
from rig.layouts import job_named, worst_errors
from rig.oracle import train_plainly
from rig.slow_files import slow_files
from seatrial.checkpoint.manifest import Checkpointing, steps_in, verified
from seatrial.core.errors import RunFailed
from seatrial.core.spec import changed
from seatrial.core.updates import Notice
from seatrial.launch import nodes
from seatrial.launch.spec import Cluster, LauncherSpec

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture
def launcher(hosts, tmp_path):
    shell = write_shell(tmp_path / "ssh", hosts)
    setup = "export OMP_NUM_THREADS=1"  # each host would take all the cores, which they share
    return LauncherSpec(name="torchrun", hosts=list(hosts), shell=shell, setup=setup)


def anything_runs_on(hosts):
    return any(map(processes_in, hosts.values()))


def test_two_aliases_on_slow_files_outlive_a_rank_and_train_what_plain_torch_does(
    hosts, launcher, tmp_path, monkeypatch
):
    monkeypatch.setenv("HCCL_BUFFSIZE", "64")
    told = []
    with slow_files(tmp_path, lag_seconds=2) as (shared, mount):
        shell = write_shell(tmp_path / "ssh", hosts, mount)
        odd = "export NCCL_IB_HCA=$(ip -o -4 address show wire | cut -d' ' -f7)"
        changes = {"hosts": "hall-[1-2]", "shell": shell, "setup": (*launcher.setup, odd)}
        tokens, folder = write_tokens(shared / "tokens"), shared / "运行 it's"
        saving, kill = {"durable": str(shared / "durable")}, ("kill_during_save", 8, 3)
        job = supervised("dense pp=2 tp=2", tokens, folder, kill, steps=8, saving=saving)
        metrics = train(job, Cluster(launcher=changed(launcher, changes)), told.append)
        history = history_of(job)
        assert max(worst_errors(history, train_plainly(job, tmp_path / "plain"))) < 1e-4
        assert (job.export.folder / "model.safetensors").exists()
        assert history.copies
        assert verified(shared / "durable/run/step-00000008", 8)
    assert (history.joined.hosts, history.joined.ranks) == (["hall-1", "hall-2"], 4)
    assert (metrics["stability/interruptions"], history.resumed_from_step) == (1, 4)
    assert history.alarms == []
    assert {"HCCL_BUFFSIZE=64", "GLOO_SOCKET_IFNAME=wire"} <= {*history.joined.variables}
    assert "hall-1 and hall-2 differ in NCCL_IB_HCA." in str(told)
    assert not anything_runs_on(hosts)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_driver_ends_every_host_after_a_checkpoint_if_it_can(
    hosts, launcher, tokens, tmp_path, sent
):
    named = {"interface": "wire", "env": ("NCCL_SOCKET_IFNAME=other",)}  # the former wins
    launcher = launcher.model_copy(update=named)
    saving = Checkpointing(folder=tmp_path / "saved", every=0)
    job = job_named("dense dp=2", tokens, tmp_path, steps=10**6, checkpointing=saving)
    driver = start_driver(job, launcher, tmp_path)
    try:
        wait_for(lambda: history_in(tmp_path).steps or driver.poll() is not None)
        assert all(map(processes_in, hosts.values()))
    finally:
        driver.send_signal(sent)
        driver.communicate(timeout=60)
    wait_for(lambda: not anything_runs_on(hosts), seconds=10)
    assert len(list(saving.folder.glob("step-*"))) == (sent == signal.SIGINT)


def test_an_unreachable_host_is_named_and_the_other_does_not_wait(
    hosts, launcher, tokens, tmp_path
):
    lost = launcher.model_copy(update={"hosts": ("192.0.2.1", "nowhere")})
    with pytest.raises(RunFailed, match=r"agent on nowhere exited with 255\. no route to host"):
        run([job_named("dense dp=2", tokens, tmp_path)], tmp_path, Cluster(launcher=lost))
    wait_for(lambda: not anything_runs_on(hosts), seconds=10)


def test_a_login_that_hangs_is_named_and_is_waited_for_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(nodes, "_USUAL_START_SECONDS", 0.1)
    hanging = LauncherSpec(name="torchrun", hosts="wedged", shell=("sh", "-c", "cat >/dev/null"))
    with nodes.nodes_of(Cluster(launcher=hanging), 1, tmp_path, 0.5) as started:
        assert started.gone.keys() == {0}
        with pytest.raises(RunFailed, match="wedged does not answer"):
            nodes.require_all(started, started.hosts(3600))
    assert "Not ready yet: The agent on wedged" in caplog.text


def test_on_one_machine_torchrun_keeps_to_loopback(tokens, tmp_path):
    job = job_named("dense dp=2", tokens, tmp_path, steps=10**6)
    driver = start_driver(job, LauncherSpec(name="torchrun"), tmp_path)
    try:
        wait_for(lambda: history_in(tmp_path).steps or driver.poll() is not None)
        children = psutil.Process(driver.pid).children(recursive=True)
        assert {c.laddr.ip for child in children for c in child.net_connections()} == {"127.0.0.1"}
    finally:
        driver.send_signal(signal.SIGINT)
        driver.communicate(timeout=60)
    wait_for(lambda: not alive(children), seconds=10)


def test_a_cut_link_is_named_in_a_step_and_in_a_save_and_is_waited_for(
    hosts, launcher, tokens, tmp_path
):
    places = ["trainer.Trainer._step", "engine_state.snapshot"]
    cutting = launcher.model_copy(
        update={"setup": (*launcher.setup, cutter(tmp_path / "cutter", places))}
    )
    job = supervised("dense dp=2", tokens, tmp_path / "cut", hang_seconds=3, start_seconds=120)
    told = []

    def mend(update):
        if isinstance(update, Notice):
            told.append(update.text)
            if "waits for its link" in update.text:
                ip("-n", hosts["192.0.2.1"], "link", "set", "wire", "up")

    metrics = train(job, Cluster(launcher=cutting), mend)
    waits = [int(seconds) for seconds in re.findall(r"every rank has waited (\d+) s", str(told))]
    assert metrics["stability/interruptions"] == len(waits) == len(places), told
    assert max(waits) < job.faults.start_seconds  # which is the limit for a save that goes on
    assert metrics["stability/interruptions_by_cause/link"] == len(places)
    train(unbroken := supervised("dense dp=2", tokens, tmp_path / "unbroken"))
    assert same_bits(job, unbroken)


@pytest.mark.soak
def test_nodes_keep_their_own_checkpoints_copy_them_and_outlive_the_loss_of_a_disk(
    hosts, launcher, tokens, tmp_path
):
    local, disks = tmp_path / "nvme", [tmp_path / "disk1", tmp_path / "disk2"]
    for folder in (local, *disks):
        folder.mkdir()
    shell = write_shell(tmp_path / "ssh", hosts, lambda n: f"mount --bind {disks[n - 1]} {local}")
    cluster = Cluster(launcher=changed(launcher, {"shell": shell}))
    saving = {"folder": local, "per_node": True, "durable": f"file://{tmp_path}/durable"}

    def stopped_at(step, case):
        """The same run, as if it had been planned to end there."""
        job = supervised(case, tokens, tmp_path / f"to {step}", steps=step, saving=saving)
        steady = job.optimizer.model_copy(update={"warmup": 0, "decay": 0})
        return job.model_copy(update={"optimizer": steady})

    train(stopped_at(8, "dense dp=2 zero=3"), cluster)
    assert not any(local.iterdir())  # the launcher saw none of it
    assert [len(list(disk.glob("node-*/step-00000008/part-*"))) for disk in disks] == [1, 1]
    assert verified(tmp_path / "durable/run/step-00000008", 8)
    assert "file://" not in (tmp_path / "to 8/attempts/1/jobs.json").read_text()
    shutil.rmtree(disks[1] / "node-1")
    (disks[0] / "node-0").rename(disks[0] / "node-7")  # the host had another number then
    train(resumed := stopped_at(12, "dense pp=2"), cluster, (told := []).append)
    assert (history_of(resumed).resumed_from_step, history_of(resumed).alarms) == (8, [])
    assert "fetched from the durable tier" in str(told)
    plain = train_plainly(resumed, tmp_path / "plain").losses[8:]
    assert [step.loss for step in history_of(resumed).steps] == pytest.approx(plain, rel=1e-4)
    assert steps_in(tmp_path / "durable/run") == [12, 8]
    assert not list(disks[0].glob("*/step-00000004"))

    shutil.rmtree(disks[1] / "node-1")
    for part in tmp_path.glob("durable/run/*/part-00001.safetensors"):
        part.write_bytes(b"rot")
    with pytest.raises(RunFailed, match="not started from step 0"):
        train(stopped_at(16, "dense pp=2"), cluster)
    assert steps_in(tmp_path / "durable/run") == [
        12,
        8,
    ]  # a node's own disk might have been at fault


@pytest.mark.parametrize("is_reached", [True, False])
def test_nodes_make_the_durable_copies_if_they_see_the_launchers_tier(
    hosts, launcher, tokens, tmp_path, is_reached
):
    (durable := tmp_path / "durable").mkdir()
    hidden = "true" if is_reached else f"mount -t tmpfs none {durable}"
    shell = write_shell(tmp_path / "ssh", hosts, lambda n: hidden if n == 2 else "true")
    job = supervised(
        "dense dp=2", tokens, tmp_path / "run", steps=4, saving={"durable": str(durable)}
    )
    train(job, Cluster(launcher=changed(launcher, {"shell": shell})), (told := []).append)
    assert bool(history_of(job).copies) == is_reached != ("through the launcher" in str(told))
    assert [one.name for one in (durable / "run").iterdir()] == ["step-00000004"]
    assert verified(durable / "run/step-00000004", 4)
