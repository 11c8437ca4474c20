"""What Slurm runs on each node: the agent, and a watch on the time limit and on the launcher."""

import os
import signal
import subprocess
import time
from pathlib import Path

from seatrial.core.errors import RunFailed
from seatrial.core.files import write_atomically
from seatrial.core.job_file import JobFile
from seatrial.core.mailbox import Mailbox
from seatrial.launch.node import node_command

ABANDONED_SECONDS = 300
"""An idle node whose launcher has been silent for this long gives up its allocation."""
PULSE_FILE = "pulse"


def run_task(backend: str, mailbox: str, save_after_seconds: float) -> None:
    """On a node. It reports through files, as submitit's results are pickles and need sacct."""
    import submitit

    folder, place = Path(mailbox), submitit.JobEnvironment()
    # Near the time limit, submitit would kill the ranks on this signal. They save instead.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    write_atomically(host_file(folder, place.node), place.hostnames[place.node])
    write_atomically(status_file(folder, place.node), "")
    command = node_command(backend, folder, place.node)
    with subprocess.Popen(command, env=os.environ, stdin=subprocess.PIPE) as agent:
        _watch(agent, Mailbox(folder), place.node, time.monotonic() + save_after_seconds)
    write_atomically(status_file(folder, place.node), str(agent.returncode))
    if agent.returncode:
        raise RunFailed(f"The agent exited with {agent.returncode}")


def _watch(agent: subprocess.Popen[bytes], mailbox: Mailbox, node: int, save_at: float) -> None:
    """Returns when the agent has ended, or has nothing to do and nobody to give it more."""
    pulse, heard_at = "", time.monotonic()
    while agent.poll() is None:
        time.sleep(0.25)
        order, state = mailbox.order(), mailbox.state(node)
        if time.monotonic() > save_at and order and order.job_file:
            JobFile.model_validate_json(order.job_file.read_bytes()).stop_file.touch()
        file = mailbox.folder / PULSE_FILE
        latest = file.read_text() if file.exists() else ""
        is_busy = state and set(state.statuses.values()) == {None}
        if latest != pulse or is_busy:
            pulse, heard_at = latest, time.monotonic()
        elif time.monotonic() - heard_at > ABANDONED_SECONDS:
            return


def status_file(folder: Path, node: int) -> Path:
    """Empty while the node runs, and then its exit status."""
    return folder / f"node{node}.status"


def host_file(folder: Path, node: int) -> Path:
    return folder / f"node{node}.host"
