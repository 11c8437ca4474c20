import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from rig.cli import TINY_TRAINING, environment, result_in, without_services
from seatrial.compose import requests_for
from seatrial.core.errors import BadInput, RunFailed
from seatrial.flows.servers import free_port
from seatrial.launch import external
from seatrial.launch.placement import placement
from seatrial.launch.spec import Cluster, LauncherSpec
from seatrial.trial.preflight import check_placement
from seatrial.trial.sizing import sized

TORCHRUN = "RANK=11 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8 LOCAL_RANK=3 MASTER_PORT=1234"
SRUN = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2"
KUBEFLOW = "RANK=1 WORLD_SIZE=2 PET_NODE_RANK=1 PET_NNODES=2"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2"


@pytest.fixture
def started(monkeypatch):
    def started(variables, *overrides, command="train"):
        for pair in variables.split():
            monkeypatch.setenv(*pair.split("="))
        return requests_for(command, overrides)[0]

    return started


@pytest.mark.parametrize(
    ("variables", "typed", "node", "nodes", "dp"),
    [
        (TORCHRUN, [], 1, 2, 16),
        (TORCHRUN, ["parallel.tp=4"], 1, 2, 4),
        (TORCHRUN, ["launcher.spares=1"], 1, 2, 8),
        ("RANK=1 WORLD_SIZE=2", [], 1, 2, 2),
        ("RANK=1 WORLD_SIZE=2", ["launcher.ranks_per_node=4"], 1, 2, 8),
        ("RANK=2 WORLD_SIZE=24 PET_NODE_RANK=2 PET_NNODES=3", [], 2, 3, 3),
        ("JOB_COMPLETION_INDEX=3", ["launcher.nodes=4"], 3, 4, 4),
        ("VC_TASK_INDEX=1 WORLD_SIZE=2", [], 1, 2, 2),
        (SRUN, [], 1, 2, 2),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_RANK=0", [], 1, 2, 4),
        ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALNRANKS=4 MPI_LOCALRANKID=1", [], 1, 2, 8),
    ],
)
def test_a_run_fills_what_its_starter_has_started(started, variables, typed, node, nodes, dp):
    request = started(variables, "launcher=external", *typed)
    check_placement(request)
    spec = request.spec
    assert (placement().node, spec.launcher.nodes, spec.parallel.dp) == (node, nodes, dp)


@pytest.mark.parametrize(
    ("variables", "typed", "message"),
    [
        ("RANK=1 WORLD_SIZE=2", "", "RANK=1 WORLD_SIZE=2 makes .* Set launcher=external"),
        ("RANK=0 WORLD_SIZE=2", "launcher=local", "or unset WORLD_SIZE"),
        ("RANK=1 WORLD_SIZE=2", "launcher=slurm", "each would work alone"),
        ("JOB_COMPLETION_INDEX=0", "", "each would work alone"),
        (SRUN, "", "or unset SLURM_STEP_NUM_TASKS"),
        (SRUN, "launcher=torchrun", "each would work alone"),
        (KUBEFLOW, "launcher=local", "each would work alone"),
        (KUBEFLOW, "launcher=torchrun", "each would work alone"),
        ("NODE_RANK=1 NNODES=2", "launcher=local", "each would work alone"),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=16", "launcher=external", "ranks_per_node=8"),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_RANK=1", "launcher=external", "node by node"),
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1", "launcher=external", "node by node"),
        ("", "launcher=external", "finds no RANK and WORLD_SIZE"),
        ("JOB_COMPLETION_INDEX=0", "launcher=external", "Set launcher.nodes"),
        ("RANK=1 WORLD_SIZE=2", "launcher=external parallel.dp=1", "would leave idle"),
        (TORCHRUN, "launcher=external parallel.dp=8", "would leave idle"),
        ("RANK=1 WORLD_SIZE=2", "launcher=external launcher.nodes=3", "disagrees with RANK=1"),
        ("RANK=2 WORLD_SIZE=2", "launcher=external", "describes no job"),
        ("RANK=one WORLD_SIZE=2", "", "RANK=one is not a whole number"),
    ],
)
def test_no_process_of_several_trains_alone(started, variables, typed, message):
    with pytest.raises(BadInput, match=message):
        check_placement(started(variables, *typed.split()))


@pytest.mark.parametrize(
    ("variables", "typed"),
    [("RANK=0 WORLD_SIZE=1", []), (f"{SRUN} SLURM_PTY_PORT=1", []), (SRUN, ["launcher=local"])],
)
def test_one_process_and_runs_that_are_meant_to_be_separate_are_let_be(started, variables, typed):
    check_placement(request := started(variables, *typed))
    assert request.spec.parallel.ranks == 1


def test_the_process_that_forks_a_nodes_ranks_is_not_left_on_mpiruns_one_core():
    if len(cpus := os.sched_getaffinity(0)) < 2:
        pytest.skip("it needs two cores")
    script = (
        "import os; from seatrial.compose import requests_for; from seatrial.flows import pods\n"
        "pods.follow(requests_for('train', ['launcher=external'])[0])\n"
        "print(len(os.sched_getaffinity(0)))"
    )
    variables = dict(pair.split("=") for pair in f"{OPEN_MPI} OMPI_COMM_WORLD_RANK=0".split())
    bound = ["taskset", "-c", str(min(cpus)), sys.executable, "-c", script]
    assert int(subprocess.check_output(bound, env=environment(**variables))) >= len(cpus)


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setattr(external, "_FAREWELL_SECONDS", 0.3)
    return Cluster(launcher=LauncherSpec(name="external", nodes=2, port=free_port() - 1))


def test_a_node_with_the_key_ends_as_the_leader_does(cluster, tmp_path):
    with ThreadPoolExecutor() as threads:
        follower = threads.submit(external.follow, cluster, 1, tmp_path, 30, print)

        def command():
            assert external._gatherings[-1]._await(range(1, 2), 30) == []
            return 3

        assert external.lead(cluster, tmp_path, 30, command) == follower.result() == 3
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600]


def test_a_caller_without_the_key_is_no_node_and_a_leader_without_it_gives_no_orders(
    cluster, tmp_path
):
    (other := tmp_path / "other").mkdir()
    external._key(other, create=True)

    def command():
        address = ("127.0.0.1", cluster.launcher.port + 1)
        with socket.create_connection(address) as stranger, suppress(ConnectionError):
            stranger.sendall(b"@seatrial 1 !0\n" * 10)
            assert len(stranger.makefile("rb").read()) <= 64  # a challenge, and a refusal
        with pytest.raises(BadInput, match="is not this job's first node"):
            external.follow(cluster, 1, other, 5, print)
        assert external._gatherings[-1]._await(range(1, 2), 0) == [1]
        return 0

    assert external.lead(cluster, tmp_path, 30, command) == 0


def test_a_node_whose_leader_never_comes_does_not_end_well(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv(external.KEY_VARIABLE, "0123456789abcdef")
    with pytest.raises(RunFailed, match="The first node does not answer at 127") as raised:
        external.follow(cluster, 1, tmp_path, 0, print)
    assert raised.value.exit_status == 75


@pytest.mark.slow
def test_torchruns_two_processes_train_one_model(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    tiny = [*TINY_TRAINING, "data=random", "train.steps=4", "report.enabled=false"]
    done = subprocess.run(
        [*torchrun, "-m", "seatrial", "train", "launcher=external", f"home={tmp_path}", *tiny],
        env=environment(PYTHONPATH=without_services(tmp_path)),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stdout.count("OK on")) == (0, 1), done.stderr
    (run,) = tmp_path.glob("runs/*")
    assert result_in(run)["environment"]["ranks"] == "2"


def test_a_twin_takes_only_the_ranks_that_share_its_batch(started):
    request = sized(started("RANK=0 WORLD_SIZE=24", "launcher=external", "workload=dense_8b_tiny"))
    check_placement(request)
    assert (request.spec.launcher.nodes, request.spec.parallel.dp) == (24, 16)
