"""Submits an attempt to Slurm through submitit: one task a node, each of which runs torchrun."""

import math
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.events import attempt_folder, attempts_in
from seatrial.core.files import write_atomically
from seatrial.core.jobs import JobFile
from seatrial.core.store import key_of
from seatrial.launch.node import run_node
from seatrial.launch.spec import LauncherSpec

_SECONDS_BETWEEN_QUERIES = 3  # every user of the cluster shares its controller
_CANCEL_SECONDS = 60
_JOB_ID_FILE = "slurm-job"


def check_slurm() -> None:
    if not shutil.which("sbatch"):
        raise BadInput("launcher=slurm finds no sbatch here. Run it on the cluster's login node.")


class SlurmNodes:
    def __init__(self, work: JobFile, spec: LauncherSpec) -> None:
        self._work, self._spec = work, spec
        self._id: str | None = None
        self._queried_at, self._queued = -math.inf, True

    def start(self) -> None:
        check_slurm()
        # A trial that was killed outright left its job running, on the same checkpoints.
        for attempt in attempts_in(self._work.folder):
            _cancel(attempt_folder(self._work.folder, attempt))
        self._id = self._submit()
        write_atomically(self._work.attempt_folder / _JOB_ID_FILE, self._id)
        while not _status_file(self._work, 0).exists() and self._is_queued():
            time.sleep(0.25)

    def statuses(self) -> list[int | None]:
        missing = None if self._is_queued() else 1  # Slurm ended it, and it could not say so
        files = (_status_file(self._work, node) for node in range(self._work.nodes))
        texts = (file.read_text() if file.exists() else "" for file in files)
        return [int(text) if text else missing for text in texts]

    def kill(self) -> None:
        _cancel(self._work.attempt_folder, wait_first=set(self.statuses()) == {0})

    def describe(self, member: int) -> tuple[str, Path]:
        log = self._work.attempt_folder / "slurm" / f"{self._id}_{member}_log.out"
        return f"Node {member} of Slurm job {self._id}", log

    def _submit(self) -> str:
        import submitit

        spec, work = self._spec, self._work
        executor = submitit.SlurmExecutor(
            work.attempt_folder / "slurm",
            max_num_timeout=0,
            python=shlex.quote(spec.python or sys.executable) + " -P",
        )
        options = dict(option.partition("=")[::2] for option in spec.sbatch)
        executor.update_parameters(
            job_name=_job_name(work.attempt_folder),
            nodes=work.nodes,
            ntasks_per_node=1,
            time=spec.minutes,
            partition=spec.partition,
            gres=spec.gres,
            setup=list(spec.setup),
            stderr_to_stdout=True,
            srun_args=["--kill-on-bad-exit", "--cpu-bind=none"],
            additional_parameters={"no-requeue": True} | {k: v or True for k, v in options.items()},
        )
        save_after = max(spec.minutes * 30, spec.minutes * 60 - 2 * spec.stop_seconds)
        try:
            return str(executor.submit(_run_task, str(work.path), spec.port, save_after).job_id)
        except submitit.core.utils.FailedJobError as error:
            reason = " ".join(str(error).split())
            raise BadInput(f"Slurm refused the job: {reason}. Check launcher.*.") from None

    def _is_queued(self) -> bool:
        if self._id and time.monotonic() - self._queried_at > _SECONDS_BETWEEN_QUERIES:
            self._queued = _is_listed(self._work.attempt_folder, self._id)
            self._queried_at = time.monotonic()
        return self._queued


def _run_task(job_file: str, port: int, save_after_seconds: float) -> None:
    """On a node. It reports through a file, as submitit's results are pickles and need sacct."""
    import submitit

    work, place = (
        JobFile.model_validate_json(Path(job_file).read_bytes()),
        submitit.JobEnvironment(),
    )
    # Near the time limit, submitit would kill the ranks on this signal. They save instead.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    alarm = threading.Timer(save_after_seconds, work.stop_file.touch)
    alarm.daemon = True
    alarm.start()
    write_atomically(_status_file(work, place.node), "")
    status = run_node(work, place.node, place.hostnames, port)
    write_atomically(_status_file(work, place.node), str(status))
    if status:
        raise RunFailed(f"torchrun exited with {status}")


def _status_file(work: JobFile, node: int) -> Path:
    """Empty while the node runs, and then its exit status."""
    return work.attempt_folder / f"node{node}.status"


def _job_name(attempt: Path) -> str:
    return f"seatrial-{key_of(str(attempt))[:12]}"


def _is_listed(attempt: Path, job_id: str) -> bool:
    """By name as well as id: on another cluster, or much later, the id is somebody else's job."""
    command = ["squeue", "--noheader", "--format=%i", f"--name={_job_name(attempt)}"]
    answer = subprocess.run(command, capture_output=True, text=True)
    # A controller that does not answer says nothing about the job.
    return answer.returncode != 0 or job_id in answer.stdout.split()


def _cancel(attempt: Path, *, wait_first: bool = False) -> None:
    """Returns once the attempt's job has left the queue. One that is ending well may finish."""
    if not (attempt / _JOB_ID_FILE).exists():
        return
    job_id = (attempt / _JOB_ID_FILE).read_text()
    deadline = time.monotonic() + _CANCEL_SECONDS
    if not wait_first and _is_listed(attempt, job_id):
        # Ranks outlive a polite signal, in order to save.
        for manner in (["--signal=KILL", "--full"], []):
            subprocess.run(
                ["scancel", *manner, f"--name={_job_name(attempt)}", job_id], capture_output=True
            )
    while time.monotonic() < deadline and _is_listed(attempt, job_id):
        time.sleep(1)
