import select
import signal
import subprocess

import pytest

from rig.cli import SEATRIAL, environment, wait_for, without_services
from rig.data import write_corpus
from rig.drills import supervised
from rig.hosts import history_in, start_driver
from rig.jobs import write_tokens
from rig.layouts import job_named, worst_errors
from rig.oracle import train_plainly
from rig.preparing import preparing
from rig.slurm import two_node_slurm
from seatrial.checkpoint.manifest import Checkpointing, steps_in
from seatrial.launch.spec import LauncherSpec
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.data.stage import prepare_data
from seatrial.stages.screen.record import Screen

pytestmark = pytest.mark.slow

SLURM = LauncherSpec(name="slurm")


@pytest.fixture(scope="module")
def slurm():
    with two_node_slurm() as slurm:
        yield slurm


@pytest.fixture(scope="module")
def tokens(slurm):
    return write_tokens(slurm.folder("data") / "tokens")


def endless(tokens, folder):
    saving = Checkpointing(folder=folder / "saved", every=0)
    return job_named("dense", tokens, folder, steps=10**6, checkpointing=saving)


def await_steps(driver, folder, attempt):
    events = folder / f"attempts/{attempt}/rank0.jsonl"
    wait_for(
        lambda: driver.poll() is not None or (events.exists() and '"step"' in events.read_text())
    )
    assert driver.poll() is None, driver.stderr.read()


def test_two_whole_nodes_of_a_hidden_partition_outlive_a_rank_and_train_what_plain_torch_does(
    slurm, tokens, tmp_path
):
    folder = slurm.folder("运行 100%j")
    job = supervised("dense dp=2 zero=2", tokens, folder, ("kill", 6, 1), steps=8)
    launcher = LauncherSpec(name="slurm", nodes=2, partition="hidden", sbatch="account=lab")
    driver = start_driver(job, launcher, folder, slurm.user, NCCL_DEBUG="WARN", NCCL_HOSTID="login")
    told = driver.communicate(timeout=300)[1]
    assert driver.returncode == 0, told
    history = history_in(folder)
    assert max(worst_errors(history, train_plainly(job, tmp_path))) < 1e-4
    assert (history.attempts, history.joined.hosts) == (2, ["n1", "n2"])
    assert {"NCCL_DEBUG=WARN", "NCCL_HOSTID=login"} & {*history.joined.variables} == {
        "NCCL_DEBUG=WARN"
    }
    assert slurm.queue("--states=all", "--format=%T,%u,%a,%C") == ["COMPLETED,nobody,lab,8"]


def test_a_killed_drivers_job_gives_way_and_scancel_saves_and_submits_no_other(slurm, tokens):
    job = endless(tokens, folder := slurm.folder("cancelled"))
    killed = start_driver(job, SLURM, folder, slurm.user)
    wait_for(lambda: slurm.queue("--steps", "--format=%j").count("seatrial-agents"))
    killed.kill()
    killed.communicate()
    driver = start_driver(job, SLURM, folder, slurm.user)
    try:
        await_steps(driver, folder, 1)
        (job_id,) = slurm.queue("--format=%i")
        slurm.ask("scancel", job_id)
        told = driver.communicate(timeout=120)[1]
    finally:
        driver.kill()
    assert f"Slurm job {job_id} ended as CANCELLED, and no other was submitted" in told
    assert max(slurm.queue("--states=all", "--format=%i"), key=int) == job_id
    history = history_in(folder)
    assert (history.attempts, history.time.outages) == (1, [])
    assert steps_in(job.checkpointing.folder) == [history.steps[-1].step]


def test_a_job_saves_before_its_time_limit_and_its_wait_in_the_queue_costs_no_goodput(
    slurm, tokens
):
    job = endless(tokens, folder := slurm.folder("limited"))
    sooner = "from seatrial.launch import supervisor; supervisor.SaveTime.seconds = lambda _: 3599"
    held = SLURM.model_copy(update={"sbatch": ("hold",)})
    driver = start_driver(job, held, folder, slurm.user, sooner)
    try:
        assert select.select([driver.stderr], [], [], 120)[0]
        (job_id,) = slurm.queue("--format=%i")
        assert driver.stderr.readline() == f"Slurm job {job_id} is PENDING: JobHeldUser.\n"
        assert not (folder / "attempts").exists()  # goodput's clock starts with an attempt
        slurm.ask("scontrol", "release", job_id)
        assert driver.wait(300) == 0, driver.stderr.read()
    finally:
        driver.kill()
    assert history_in(folder).status == "interrupted"
    assert steps_in(job.checkpointing.folder)
    assert slurm.queue() == []


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"partition": "nowhere"}, "BadInput: Slurm refused the job: sbatch: error: invalid part"),
        ({"setup": "echo no CANN here >&2; false"}, "exited with 1. no CANN here See "),
        # This Slurm has no pyxis, so its srun shows that it was the one to be asked.
        ({"image": "a.sqsh"}, "srun: unrecognized option '--container-image=a.sqsh'"),
    ],
)
def test_what_slurm_or_a_node_refuses_is_passed_on(slurm, tokens, settings, error):
    folder, launcher = slurm.folder(*settings), LauncherSpec(name="slurm", **settings)
    driver = start_driver(job_named("dense", tokens, folder), launcher, folder, slurm.user)
    assert error in driver.communicate(timeout=60)[1].splitlines()[-1]
    assert slurm.queue() == []


@pytest.mark.soak
def test_data_is_prepared_by_dask_workers_in_a_slurm_job(slurm, store, tmp_path):
    corpus, home = write_corpus(slurm.home / "corpus"), slurm.folder("my home")
    on_slurm = DataSpec(path=corpus, vocab=300, scheduler="slurm")
    on_the_other_node = LauncherSpec(sbatch=["nodelist=n2"])
    command = [*slurm.user, *preparing(on_slurm, home, on_the_other_node)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "suitable IP address" not in done.stderr  # Dask's, when it looks for a public route
    here = prepare_data(DataSpec(path=corpus, vocab=300), store, tmp_path / "out")
    account = here.findings.files["data/account"]
    assert (home / "out/account.json").read_bytes() == account.read_bytes()
    assert "seatrial-data" in slurm.queue("--states=all", "--format=%j")
    wait_for(lambda: not slurm.queue(), seconds=60)


@pytest.mark.parametrize("ending", ["failure", "ctrl-c"])
def test_the_data_stage_does_not_wait_for_ever_or_end_well_without_its_workers(slurm, ending):
    home = slurm.folder(f"data {ending}")
    spec = DataSpec(path=write_corpus(home / "corpus"), vocab=300, scheduler="slurm")
    settings = {"partition": "closed"} if ending == "ctrl-c" else {"setup": "echo broken; exit 3"}
    command = [*slurm.user, *preparing(spec, home, LauncherSpec(**settings))]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as stage:
        if ending == "ctrl-c":
            assert "PENDING" in next(line for line in stage.stderr if "Slurm job" in line)
            stage.send_signal(signal.SIGINT)
        told = stage.communicate(timeout=120)[1]
    assert stage.returncode == (-signal.SIGINT if ending == "ctrl-c" else 1)
    assert ending == "ctrl-c" or ("jobs have ended early" in told and "broken" in told)
    wait_for(lambda: not slurm.queue(), seconds=60)


@pytest.mark.soak
def test_a_screen_names_slurms_nodes_and_its_list_keeps_one_out_of_a_job(slurm):
    folder = slurm.folder("screen")
    words = ["screen", "launcher=slurm", "launcher.partition=hidden", "screen.minutes=0.01"]
    words += [f"home={folder}", f"out={folder}/out", "screen.tolerance=0.5"]
    (bad := folder / "exclude.txt").write_text("n1\n")
    done = subprocess.run(
        [*slurm.user, *SEATRIAL, *words, f"launcher.exclude={bad}"],
        env=environment(PYTHONPATH=without_services(folder)),
        capture_output=True,
        text=True,
    )
    assert "done in" in done.stderr, done.stderr
    assert [node.host for node in Screen.of_run(folder / "out").nodes] == ["n2"]
    theirs = ["sbatch", "--test-only", "--partition=hidden", f"--exclude={bad}", "--wrap=true"]
    assert "n2" in subprocess.run([*slurm.user, *theirs], capture_output=True, text=True).stderr
