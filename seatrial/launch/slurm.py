"""A stage's agents under Slurm. A batch job holds the nodes, and a step in it runs the agents.

The launcher runs that step's `srun`, whose pipes are the channel. Restarts keep the job.
"""

import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.messages import tr
from seatrial.core.store import key_of
from seatrial.launch.agents import Agents, start_linked, status_of, stop_linked, tell
from seatrial.launch.channel import MARK, Link
from seatrial.launch.node import node_command
from seatrial.launch.spec import Cluster, LauncherSpec, expand_hosts, names_this_host

_LONGEST_PAUSE_SECONDS = 10  # every user of the cluster shares its controller
_CANCEL_SECONDS = 60
_STEP = "seatrial-agents"
ABANDONED_SECONDS = 120
"""A job in which no agents have run for this long gives up its nodes."""
_HOLD_THE_NODES = """\
#!/bin/sh
trap 'kill $! 2>/dev/null; exit 0' USR1
idle=0
while [ $idle -lt 4 ]; do
    sleep {pause} & wait $!
    steps=$(squeue --all --noheader --steps --jobs="$SLURM_JOB_ID" --format=%j) || continue
    case $steps in *{step}*) idle=0;; *) idle=$((idle + 1));; esac
done
"""
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
_ENDED |= {"OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
# With one of these, the user has said how much of a node to take.
_SIZES = {"exclusive", "oversubscribe", "cpus-per-task", "cpus-per-gpu", "mincpus"}
# In another job's shell, srun would take these for its own options.
_OF_ANOTHER_JOB = re.compile(r"SLURM_(?!CONF|CLUSTERS|JWT)|SQUEUE_|SCANCEL_")


class QueuedJob(NamedTuple):
    id: str
    state: str
    time_left: str
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def seconds_left(self) -> float:
        if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", self.time_left)):
            return float("inf")
        units = zip(match.groups("0"), (86400, 3600, 60, 1), strict=True)
        return sum(int(count) * seconds for count, seconds in units)


def check_slurm() -> None:
    if not shutil.which("sbatch"):
        raise BadInput("launcher=slurm finds no sbatch here. Run it on the cluster's login node.")


def jobs_named(name: str) -> list[QueuedJob] | None:
    """The user's jobs of that name, ended ones too. None if the controller does not answer."""
    options = ["--all", "--noheader", "--states=all", f"--user={os.getuid()}", f"--name={name}"]
    answer = _call("squeue", *options, "--format=%i|%T|%L|%r")
    rows = (line.split("|", 3) for line in answer.stdout.splitlines())
    return None if answer.returncode else [QueuedJob(*row) for row in rows if len(row) == 4]


def sbatch_options(spec: LauncherSpec) -> list[str]:
    """The user's options, and `exclusive`: without it Slurm gives one CPU a node."""
    given = [re.sub(r"^[^=]*", lambda name: name[0].replace("_", "-"), one) for one in spec.sbatch]
    is_sized = _SIZES & {option.partition("=")[0] for option in given}
    given += [f"exclude={','.join(spec.exclude)}"] * bool(spec.exclude)
    return [f"--{one}" for one in (*([] if is_sized else ["exclusive"]), *given)]


def log_pattern(file: Path) -> str:
    """sbatch would expand a `%` in a folder's name."""
    return str(file).replace("%", "%%")


class SlurmAgents(Agents):
    def __init__(self, cluster: Cluster, count: int, folder: Path) -> None:
        super().__init__(cluster, count, folder)
        self._spec = cluster.launcher
        self._name = f"seatrial-{key_of(str(folder.parent))[:12]}"
        self._id, self._ends_at = "", float("inf")
        self._step: list[subprocess.Popen[bytes]] = []

    def start(self) -> list[Link]:
        check_slurm()
        began = time.monotonic()
        self._cancel()  # what a command that was killed outright has left
        self._id = self._submit()
        self._await_nodes()
        self.queued_seconds = time.monotonic() - began
        step, link = start_linked(self._srun(), _environment(), range(self.count), self._log)
        self._step.append(step)
        return [link]

    def describe(self, node: int) -> tuple[str, Path]:
        return tr("Node {} of Slurm job {}", node, self._id), self._log

    def host(self, node: int) -> str | None:
        """The tasks are numbered in the order of the job's nodes."""
        listed = _call("squeue", "--all", "--noheader", f"--jobs={self._id}", "--format=%N").stdout
        hosts = expand_hosts(tuple(listed.split()))
        return hosts[node] if len(hosts) == self.count else None

    def last_words(self, node: int) -> list[str]:
        lines = self._log.read_text(errors="replace").strip().splitlines()
        own = [match[1] for line in lines if (match := re.match(rf" *{node}: (.+)", line))]
        return (own or [line for line in lines if line.startswith("srun:")] or lines)[-1:]

    def status(self, node: int) -> int | None:
        """srun's own, if it failed before any task could tell its status."""
        return status_of(self._step[0])

    def seconds_left(self) -> float:
        return self._ends_at - time.monotonic()

    def check_not_cancelled(self) -> None:
        deadline = time.monotonic() + _CANCEL_SECONDS
        while (job := self._job()) and job.state == "COMPLETING" and time.monotonic() < deadline:
            stop_linked(self._step)  # Slurm says why it ended only once it has
            time.sleep(0.5)
        if job and job.state in ("CANCELLED", "TIMEOUT", "DEADLINE", "COMPLETING"):
            raise self._ended(job)

    def stop(self) -> None:
        stop_linked(self._step)
        if self._step:  # so that the job counts as completed
            _call("scancel", "--batch", "--signal=USR1", self._id)
            self._await_end(3)
        self._cancel()

    @property
    def _log(self) -> Path:
        return self.folder / "srun.log"

    def _submit(self) -> str:
        spec = self._spec
        options = [
            *(f"--nodes={self.count}", "--ntasks-per-node=1", f"--time={spec.minutes}"),
            *([f"--partition={spec.partition}"] if spec.partition else []),
            *([f"--gres={spec.gres}"] if spec.gres else []),
            f"--output={log_pattern(self.folder / 'sbatch.log')}",
            # The job outlives a lost node, so that a spare one can take its place.
            *("--no-requeue", "--no-kill"),
            *(one for one in sbatch_options(spec) if not one.startswith("--container")),
            *(f"--job-name={self._name}", "--parsable"),
        ]
        script = _HOLD_THE_NODES.format(pause=ABANDONED_SECONDS / 4, step=_STEP)
        answer = _call("sbatch", *options, script=script)
        if answer.returncode or not (found := re.findall(r"^\d+", answer.stdout, re.MULTILINE)):
            reason = " ".join(answer.stderr.split())
            raise BadInput("Slurm refused the job: {}. Check launcher.*.", reason)
        return found[-1]

    def _await_nodes(self) -> None:
        began, told = time.monotonic(), None
        while not (job := self._job()) or job.state != "RUNNING":
            waited = time.monotonic() - began
            if job and job.has_ended:
                raise self._ended(job)
            if job and job.reason != told and (job.reason != "None" or waited > 5):
                tell(tr("Slurm job {} is {}: {}.", job.id, job.state, told := job.reason))
            time.sleep(min(0.2 + waited / 10, _LONGEST_PAUSE_SECONDS))
        self._ends_at = time.monotonic() + job.seconds_left
        tell(tr("Slurm job {} is running.", job.id))

    def _srun(self) -> list[str]:
        spec = self._spec
        agent = shlex.join(node_command(self.cluster.backend.name, spec.python))
        line = " && ".join([*spec.setup, f'{agent} "$SLURM_PROCID" "$SLURMD_NODENAME"'])
        # The shell outlives the agent and a SIGTERM, since srun tells no single task's status.
        script = f'trap : TERM\n{line}\necho "{MARK} $SLURM_PROCID !$?"'
        sizes = ("--cpus-per-task", "--cpus-per-gpu", "--container")
        return [
            *("srun", f"--jobid={self._id}", f"--job-name={_STEP}", f"--nodes={self.count}"),
            *(f"--ntasks={self.count}", "--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none"),
            *("--kill-on-bad-exit=0", "--wait=0", "--no-kill", "--label", "--input=all"),
            *([f"--gres={spec.gres}"] if spec.gres else []),
            *(one for one in sbatch_options(spec) if one.startswith(sizes)),
            *([f"--container-image={spec.image}"] if spec.image else []),
            *([f"--container-mounts={_both_ends(spec.mounts)}"] if spec.mounts else []),
            *(f"--{option}" for option in spec.srun),
            *("bash", "-c", script),
        ]

    def _job(self) -> QueuedJob | None:
        """None if the controller does not answer, which says nothing about the job."""
        if (jobs := jobs_named(self._name)) is None:
            return None
        forgotten = QueuedJob(self._id, "CANCELLED", "", "")
        return next((job for job in jobs if job.id == self._id), forgotten)

    def _ended(self, job: QueuedJob) -> RunFailed:
        return RunFailed(
            "Slurm job {} ended as {}, and no other was submitted. The same command with the same "
            "out carries on.",
            job.id,
            job.state,
        )

    def _unended(self) -> list[QueuedJob]:
        return [job for job in jobs_named(self._name) or () if not job.has_ended]

    def _await_end(self, seconds: float) -> None:
        began = time.monotonic()
        while self._unended() and (waited := time.monotonic() - began) < seconds:
            time.sleep(0.1 + waited / 10)

    def _cancel(self) -> None:
        """By name too: after a controller's reset, an id may be somebody else's."""
        if ids := [job.id for job in self._unended()]:
            _call("scancel", f"--name={self._name}", *ids)
            self._await_end(_CANCEL_SECONDS)


def _both_ends(mounts: Sequence[str]) -> str:
    return ",".join(one if ":" in one else f"{one}:{one}" for one in mounts)


def _environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if not (_OF_ANOTHER_JOB.match(name) or names_this_host(name))
    }


def _call(*command: str, script: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, input=script, env=_environment(), capture_output=True, text=True, errors="replace"
    )
