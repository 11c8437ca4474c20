"""The launchers whose members are this process's own children."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from seatrial.core.errors import BadInput
from seatrial.core.events import event_file
from seatrial.core.jobs import JobFile
from seatrial.core.lifeline import start_tethered, stop_tethered, tethered
from seatrial.launch.node import node_log, worker_environment
from seatrial.launch.spec import LauncherSpec


class _Children:
    def __init__(self, work: JobFile, spec: LauncherSpec) -> None:
        self._work, self._spec = work, spec
        self._children: list[subprocess.Popen[bytes]] = []

    def statuses(self) -> list[int | None]:
        return [child.poll() for child in self._children]


class LocalRanks(_Children):
    def start(self) -> None:
        ranks = self._work.ranks_per_node
        command = tethered("seatrial.worker", str(self._work.path))
        for rank in range(ranks):
            environment = {
                **worker_environment(self._work, "127.0.0.1"),
                # DeepSpeed looks for MPI unless these are set, even for one rank.
                **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
                **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
            }
            self._children.append(start_tethered(command, environment, self.describe(rank)[1]))

    def kill(self) -> None:
        stop_tethered(self._children, grace_seconds=0)

    def describe(self, member: int) -> tuple[str, Path]:
        events = event_file(self._work.folder, self._work.attempt, member)
        return f"Rank {member}", events.with_suffix(".log")


class TorchrunNodes(_Children):
    """One remote shell a host. Its standard input carries the lifeline to that host's ranks."""

    def start(self) -> None:
        spec, work = self._spec, self._work
        first_two = [host.rpartition("@")[2] for host in spec.hosts[:2]]
        for node in range(work.nodes):
            arguments = (str(work.path), str(node), str(spec.port), *first_two)
            command = tethered(
                "seatrial.launch.node", *arguments, python=spec.python or sys.executable
            )
            line = " && ".join([*spec.setup, f"exec {shlex.join(command)}"])
            shell = [*spec.shell, spec.hosts[node]] if spec.hosts else ["sh", "-c"]
            try:
                self._children.append(
                    start_tethered([*shell, line], os.environ, node_log(work, node))
                )
            except OSError as error:
                raise BadInput(
                    f"launcher.shell: {shell[0]} cannot be run: {error.strerror}."
                ) from None

    def kill(self) -> None:
        # Closing the lifeline reaches the ranks, which a signal to the shell would not.
        for child in self._children:
            if child.stdin:
                child.stdin.close()
        stop_tethered(self._children, grace_seconds=5, ask=False)

    def describe(self, member: int) -> tuple[str, Path]:
        host = self._spec.hosts[member] if self._spec.hosts else "this machine"
        return f"torchrun on {host}", node_log(self._work, member)
