"""`launcher=external`: torchrun or an operator has started this command on every node.

The first node's process leads: it runs the trial and is the launcher. Each other node's dials it,
proves that it holds the key, and runs an agent on that connection for each stage.
"""

import hmac
import ipaddress
import os
import secrets
import select
import signal
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from seatrial.core.errors import BadInput, RunFailed, SeatrialError
from seatrial.core.lifeline import stop_tethered, tethered
from seatrial.core.messages import tr
from seatrial.files.visibility import unseen
from seatrial.launch.agents import ShellAgents, tell
from seatrial.launch.channel import Link, allow_links
from seatrial.launch.node import agent_environment
from seatrial.launch.placement import leader_address
from seatrial.launch.spec import Cluster

KEY_VARIABLE = "SEATRIAL_LAUNCH_KEY"
LEADER_LOST = 75
"""A node's exit status when the leader has vanished. Starting the node again may help."""

_BYTES = 32
_IDS = struct.Struct("!II")
_START_AGENT = 255  # any other byte is the command's exit status
_HANDSHAKE_SECONDS = 10
_MOST_HANDSHAKES = 256
_FAREWELL_SECONDS = 10
_SHORTEST_KEY = 16

Say = Callable[[str], None]


class LeaderLost(RunFailed):
    exit_status = LEADER_LOST


class Gathering:
    """The leader's listening port, and the nodes that wait on it for an agent's order."""

    def __init__(self, cluster: Cluster, key: bytes, patience_seconds: float) -> None:
        self._nodes, self._key = cluster.launcher.nodes, key
        self._patience_seconds = patience_seconds
        self._waiting: dict[int, socket.socket] = {}
        self._changed = threading.Condition()
        self._handshakes = threading.Semaphore(_MOST_HANDSHAKES)
        allow_links(self._nodes)
        self._server = _listen(*_control_address(cluster))
        threading.Thread(target=self._accept, name="gathering", daemon=True).start()

    def take(self, nodes: range, needs_all: bool = True) -> dict[int, socket.socket]:
        """Their connections, once all have dialled. Each then starts an agent."""
        if missing := self._await(nodes, 3):
            tell(tr("Waiting for {} of the {} nodes to join.", len(missing), self._nodes))
            if (missing := self._await(nodes, self._patience_seconds)) and needs_all:
                raise RunFailed(
                    "These nodes did not join in {:.0f} s: {}. Check that each runs this command, "
                    "shares home, and reaches port {} of this one.",
                    self._patience_seconds,
                    ", ".join(map(str, missing[:20])),
                    self._server.getsockname()[1],
                )
        with self._changed:
            taken = {node: self._waiting.pop(node) for node in nodes if node in self._waiting}
        for connection in taken.values():
            with suppress(OSError):  # its link is then seen to close
                connection.sendall(bytes([_START_AGENT]))
        return taken

    def close(self, status: int) -> None:
        """Tells each node the command's exit status."""
        self._await(range(1, self._nodes), _FAREWELL_SECONDS if status < 128 else 1)
        with self._changed:
            for connection in self._waiting.values():
                with suppress(OSError), connection:
                    connection.sendall(bytes([status]))
        with suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _await(self, nodes: range, seconds: float) -> list[int]:
        def missing() -> list[int]:
            for node in [node for node, one in self._waiting.items() if _has_hung_up(one)]:
                self._waiting.pop(node).close()
            return [node for node in nodes if node not in self._waiting]

        with self._changed:
            self._changed.wait_for(lambda: not missing(), seconds)
            return missing()

    def _accept(self) -> None:
        while self._server.fileno() >= 0:
            try:
                connection, _ = self._server.accept()
            except OSError:
                time.sleep(0.1)
                continue
            self._handshakes.acquire()
            threading.Thread(target=self._greet, args=(connection,), daemon=True).start()

    def _greet(self, connection: socket.socket) -> None:
        """Nothing that a caller sends is parsed until it has proved that it holds the key."""
        try:
            connection.settimeout(_HANDSHAKE_SECONDS)
            connection.sendall(ours := secrets.token_bytes(_BYTES))
            theirs, proof = _receive(connection, _BYTES + _IDS.size), _receive(connection, _BYTES)
            is_known = hmac.compare_digest(proof, _proof(self._key, b"node", ours, theirs))
            node, nodes = _IDS.unpack(theirs[_BYTES:])
            if not (is_known and 0 < node < nodes == self._nodes):
                connection.sendall(bytes(_BYTES))
                raise ConnectionError
            connection.sendall(_proof(self._key, b"leader", ours, theirs))
            _settle(connection)
            with self._changed:
                if earlier := self._waiting.get(node):
                    earlier.close()
                self._waiting[node] = connection
                self._changed.notify_all()
        except OSError:
            connection.close()
        finally:
            self._handshakes.release()


_gatherings: list[Gathering] = []


def lead(cluster: Cluster, home: Path, patience_seconds: float, command: Callable[[], int]) -> int:
    """Runs the command on the first node, with the others at hand for its stages."""
    if cluster.is_this_machine:
        return command()
    _gatherings.append(Gathering(cluster, _key(home, create=True), patience_seconds))
    status = RunFailed.exit_status
    try:
        status = command()
    except SeatrialError as error:
        status = error.exit_status
        raise
    except KeyboardInterrupt:
        status = 128 + signal.SIGTERM
        raise
    finally:
        _gatherings.pop().close(status)
    return status


class ExternalAgents(ShellAgents):
    """The leader's own agent is its child. The others are started by their nodes' processes."""

    def __init__(self, cluster: Cluster, count: int, folder: Path) -> None:
        super().__init__(Cluster(cluster.backend), 1, folder)
        self._others = range(1, count)
        self._connections: dict[int, socket.socket] = {}
        self._addresses: dict[int, str] = {}
        self._writers: list[int] = []

    def start(self) -> list[Link]:
        if not _gatherings:
            raise BadInput("launcher=external works only through the seatrial command.")
        began = time.monotonic()
        self._connections = _gatherings[-1].take(self._others, self.needs_all)
        self.queued_seconds = time.monotonic() - began
        links = super().start()
        for node, connection in self._connections.items():
            with suppress(OSError):
                self._addresses[0] = _plain(connection.getsockname()[0])
                self._addresses[node] = _plain(connection.getpeername()[0])
            self._writers.append(os.dup(connection.fileno()))
            log = self.describe(node)[1]
            links.append(Link(connection.fileno(), self._writers[-1], range(node, node + 1), log))
        return links

    def address(self, node: int) -> str | None:
        return self._addresses.get(node)

    def status(self, node: int) -> int | None:
        return None if node else super().status(node)

    def describe(self, node: int) -> tuple[str, Path]:
        name, log = tr("Node {} at {}", node, self.address(node)), self.folder / f"node{node}.log"
        return (name, log) if node else super().describe(node)

    def stop(self) -> None:
        while self._writers:
            os.close(self._writers.pop())
        for connection in self._connections.values():
            connection.close()
        super().stop()

    def _name(self, node: int) -> str:
        return "" if self._others else super()._name(node)


def follow(cluster: Cluster, node: int, home: Path, patience_seconds: float, say: Say) -> int:
    """Lends this node to the leader's stages. Returns the leader's exit status."""
    address, has_joined = _control_address(cluster), False
    say(
        tr("Node {} of {} joins the trial that {} leads.", node, cluster.launcher.nodes, address[0])
    )
    key = _key(home, create=False, patience_seconds=patience_seconds)
    while True:
        seconds = _FAREWELL_SECONDS if has_joined else patience_seconds
        with _dialled(address, key, _IDS.pack(node, cluster.launcher.nodes), seconds) as connection:
            has_joined = True
            try:
                (word,) = _receive(connection, 1)
            except OSError:
                continue
            if word != _START_AGENT:
                say(tr("The trial has ended with status {}. Its result is on node 0.", word))
                return word
            _run_agent(cluster, node, connection)


def _run_agent(cluster: Cluster, node: int, connection: socket.socket) -> None:
    """Its orders pass through this process, so that it ends when this one does."""
    backend = cluster.backend.name
    agent = subprocess.Popen(
        tethered("seatrial.worker", backend, str(node), ""),
        env=agent_environment(backend),
        stdin=subprocess.PIPE,
        stdout=connection.fileno(),
        start_new_session=True,
    )

    def relay(deadline: float) -> None:
        assert agent.stdin
        ready = select.poll()
        ready.register(connection, select.POLLIN)
        with suppress(OSError):
            while agent.poll() is None and time.monotonic() < deadline:
                if ready.poll(200):
                    if not (orders := connection.recv(2**16)):
                        return
                    agent.stdin.write(orders)
                    agent.stdin.flush()

    try:
        relay(float("inf"))
    except KeyboardInterrupt:  # the pod is being ended, and its ranks save first
        agent.send_signal(signal.SIGUSR1)
        relay(time.monotonic() + cluster.launcher.stop_seconds)
        raise
    finally:
        with suppress(BrokenPipeError):
            stop_tethered([agent], grace_seconds=0, ask=False)


@contextmanager
def _dialled(
    address: tuple[str, int], key: bytes, ids: bytes, seconds: float
) -> Iterator[socket.socket]:
    """The leader may start later than this node, and its name may not be known until then."""
    deadline = time.monotonic() + seconds
    while True:
        connection = None
        try:
            connection = socket.create_connection(address, _HANDSHAKE_SECONDS)
            theirs, ours = _receive(connection, _BYTES), secrets.token_bytes(_BYTES) + ids
            connection.sendall(ours + _proof(key, b"node", theirs, ours))
            proof = _receive(connection, _BYTES)
            break
        except OSError as error:
            if connection:
                connection.close()
            if time.monotonic() > deadline:
                raise LeaderLost(
                    "The first node does not answer at {}, port {}: {}. See its log.",
                    *address,
                    error.strerror or type(error).__name__,
                ) from None
            time.sleep(0.25)
    with connection:
        if not hmac.compare_digest(proof, _proof(key, b"leader", theirs, ours)):
            raise BadInput(
                "The process at {}, port {}, is not this job's first node. Give every node the "
                "same home or {}, and the same number of nodes.",
                *address,
                KEY_VARIABLE,
            )
        _settle(connection)
        yield connection


def _key(home: Path, create: bool, patience_seconds: float = 0) -> bytes:
    """From the environment, or else from a file in `home` that only this user can read."""
    if given := os.environ.get(KEY_VARIABLE):
        if len(given) < _SHORTEST_KEY:
            raise BadInput("{} needs at least {} characters.", KEY_VARIABLE, _SHORTEST_KEY)
        return os.fsencode(given)
    file = home / f".launch-key-{os.geteuid()}"
    if create and not file.exists():
        home.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f"{file.name}-{secrets.token_hex(4)}")
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as new:
            new.write(secrets.token_hex(_BYTES))
        draft.rename(file)
    if unseen([file], patience_seconds):
        raise LeaderLost(
            "The first node's {} does not show here. Set home to a shared folder.", file
        )
    if file.stat().st_mode & 0o077:
        raise BadInput(
            "Others can read {}. Delete it, or set {} on every node.", file, KEY_VARIABLE
        )
    return file.read_bytes()


def _control_address(cluster: Cluster) -> tuple[str, int]:
    if not (address := leader_address()[0]):
        raise BadInput("launcher=external needs MASTER_ADDR. Set it to the first node's address.")
    return address, cluster.launcher.port + 1


def _listen(host: str, port: int) -> socket.socket:
    """On that address alone if it is one. A name often stands for loopback on its own host."""
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
        is_dual = False
    except ValueError:
        is_dual = socket.has_dualstack_ipv6()
        host, family = "", socket.AF_INET6 if is_dual else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=4096, dualstack_ipv6=is_dual
        )
    except (OSError, OverflowError) as error:
        raise BadInput(
            "Cannot listen on {}:{}: {}. {}",
            host,
            port,
            getattr(error, "strerror", error),
            tr("Check MASTER_ADDR, or set launcher.port."),
        ) from None


def _settle(connection: socket.socket) -> None:
    """For a long wait, in which a peer that has vanished must still be noticed."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, option, 30)


def _has_hung_up(connection: socket.socket) -> bool:
    """A node that waits sends nothing, so anything to read is its end."""
    ready = select.poll()
    ready.register(connection, select.POLLIN)
    return bool(ready.poll(0))


def _proof(key: bytes, role: bytes, *challenges: bytes) -> bytes:
    return hmac.digest(key, role + b"".join(challenges), "sha256")


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError
        data += more
    return data


def _plain(address: str) -> str:
    return address.removeprefix("::ffff:")
