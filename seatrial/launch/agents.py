"""How agents are started: what every launcher provides, and the local and ssh launchers."""

import logging
import math
import os
import shlex
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from seatrial.core.errors import BadInput
from seatrial.core.lifeline import stop_tethered, tethered
from seatrial.core.messages import tr
from seatrial.launch.channel import Link
from seatrial.launch.node import agent_environment, node_command
from seatrial.launch.spec import Cluster, host_name

tell = logging.getLogger("seatrial.launch").warning
"""Says to the user what a stage is waiting for."""


class Agents(ABC):
    """A stage's agents, one a node."""

    def __init__(self, cluster: Cluster, count: int, folder: Path) -> None:
        self.cluster, self.count, self.folder = cluster, count, folder
        self.queued_seconds = 0.0
        """How long `start` waited for a scheduler."""
        self.needs_all = True
        """Whether `start` gives up if a node does not come."""

    @abstractmethod
    def start(self) -> list[Link]:
        """Returns once they have been started, after any wait in a queue."""

    @abstractmethod
    def describe(self, node: int) -> tuple[str, Path]:
        """Its name in a message, and its log."""

    @abstractmethod
    def stop(self) -> None: ...

    def status(self, node: int) -> int | None:
        """The exit status of one whose link has closed, if that is known."""
        return None

    def address(self, node: int) -> str | None:
        """Where the others reach it, if the launcher knows better than the agent."""
        return None

    def host(self, node: int) -> str | None:
        """Its name, if the launcher knows that of a node which has never answered."""
        return None

    def last_words(self, node: int) -> list[str]:
        log = self.describe(node)[1]
        return log.read_text(errors="replace").strip().splitlines()[-1:] if log.exists() else []

    def seconds_left(self) -> float:
        """Until a time limit ends them."""
        return math.inf

    def check_not_cancelled(self) -> None:  # noqa: B027
        """Raises if someone has ended them on purpose, which no restart may undo."""


def start_linked(
    command: Sequence[str], environment: Mapping[str, str], nodes: range, log: Path
) -> tuple[subprocess.Popen[bytes], Link]:
    """A child whose standard input and output are the channel. Ctrl-C does not reach it."""
    with log.open("ab") as errors:
        child = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        )
    assert child.stdin
    assert child.stdout
    return child, Link(child.stdout.fileno(), child.stdin.fileno(), nodes, log)


def status_of(child: subprocess.Popen[bytes]) -> int | None:
    """A child's link closes a moment before it exits."""
    with suppress(subprocess.TimeoutExpired):
        return child.wait(1)
    return None


def stop_linked(children: Sequence[subprocess.Popen[bytes]]) -> None:
    # Closing the lifeline reaches the ranks, which a signal to ssh or srun would not.
    for child in children:
        if child.stdin:
            child.stdin.close()
    stop_tethered(children, grace_seconds=5, ask=False)
    for child in children:
        if child.stdout:
            child.stdout.close()


class ShellAgents(Agents):
    """Agents as child processes, here or over ssh."""

    def __init__(self, cluster: Cluster, count: int, folder: Path) -> None:
        super().__init__(cluster, count, folder)
        self._hosts = cluster.hosts
        self._children: list[subprocess.Popen[bytes]] = []

    def start(self) -> list[Link]:
        links = []
        for node in range(self.count):
            command, environment = self._command(node)
            log = self.describe(node)[1]
            try:
                child, link = start_linked(command, environment, range(node, node + 1), log)
            except (FileNotFoundError, PermissionError) as error:
                raise BadInput(
                    "launcher.shell: {} cannot be run: {}.", command[0], error.strerror
                ) from None
            self._children.append(child)
            links.append(link)
        return links

    def status(self, node: int) -> int | None:
        return status_of(self._children[node])

    def describe(self, node: int) -> tuple[str, Path]:
        host = self._hosts[node] if self._hosts else tr("this machine")
        return tr("The agent on {}", host), self.folder / f"node{node}.log"

    def stop(self) -> None:
        stop_linked(self._children)

    def host(self, node: int) -> str | None:
        return host_name(self._hosts[node]) if self._hosts else None

    def _name(self, node: int) -> str:
        return self.host(node) or "127.0.0.1"

    def _command(self, node: int) -> tuple[list[str], dict[str, str]]:
        spec, backend = self.cluster.launcher, self.cluster.backend.name
        name = self._name(node)
        if spec.name != "torchrun":
            arguments = (backend, str(node), name)
            return tethered("seatrial.worker", *arguments), agent_environment(backend)
        command = [*node_command(backend, spec.python), str(node), name]
        line = " && ".join([*spec.setup, f"exec {shlex.join(command)}"])
        shell = [*spec.shell, self._hosts[node]] if self._hosts else ["sh", "-c"]
        return [*shell, line], dict(os.environ)
