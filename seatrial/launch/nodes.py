"""The launcher's view of a stage's agents, which outlive attempts: orders out, reports in."""

import math
import os
import secrets
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.messages import tr
from seatrial.core.secrets import scrub
from seatrial.files.visibility import LAG_SECONDS, refresh, unseen
from seatrial.launch.agents import Agents, ShellAgents, tell
from seatrial.launch.channel import Heard, Hello, Order, Report, Switchboard, allow_links
from seatrial.launch.external import ExternalAgents
from seatrial.launch.job_file import JobFile
from seatrial.launch.slurm import SlurmAgents
from seatrial.launch.spec import Cluster

_AGENTS: dict[str, type[Agents]] = {"slurm": SlurmAgents, "external": ExternalAgents}
_LOOK_SECONDS = 0.25
_UNREMARKED_SECONDS = 3
_USUAL_START_SECONDS = 60


class Nodes:
    def __init__(self, cluster: Cluster, count: int, folder: Path, needs_all: bool = True) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.cluster, self.count = cluster, count
        self._folder = Path(tempfile.mkdtemp(prefix="agents-", dir=folder))
        kind = ShellAgents if cluster.is_this_machine else _AGENTS.get(cluster.launcher.name)
        self.agents = (kind or ShellAgents)(cluster, count, self._folder)
        self.agents.needs_all = needs_all
        self.reports: deque[tuple[Report, float]] = deque()
        """On the latest job file, each with its time. Whoever ordered it takes them."""
        self.gone: dict[int, int | None] = {}
        """The agents that have ended, with their exit statuses, or that fell silent."""
        self._board, self._is_closed = Switchboard(), False
        self._hellos: dict[int, Hello] = {}
        self._answers: dict[int, Report] = {}
        self._orders = self._run_order = 0
        try:
            allow_links(count)
            self._board.open(self.agents.start())
        except BaseException:
            self.close()
            raise

    def listen(self, seconds: float = _LOOK_SECONDS) -> float:
        """Waits for news, and takes it in. Returns the time up to which all has been heard."""
        board = self._board
        board.news.wait(seconds)
        board.news.clear()
        now = board.clock
        while board.heard:
            self._take(board.heard[0])
            board.heard.popleft()  # only now, so that Ctrl-C loses none
        return now

    def hosts(self, patience_seconds: float) -> dict[int, str]:
        """Names the ready agents' hosts. One that is not ready in that time counts as gone."""
        is_told = patience_seconds > _USUAL_START_SECONDS and not self.cluster.is_this_machine
        if is_told and not self._wait(lambda: not self._unheard(), _USUAL_START_SECONDS):
            late = self._unheard()
            tell(
                tr(
                    "Not ready yet: {}.",
                    tr("; ").join(self.agents.describe(n)[0] for n in late[:8]),
                )
            )
            patience_seconds -= _USUAL_START_SECONDS
        self._wait(lambda: not self._unheard(), patience_seconds)
        self.gone |= dict.fromkeys(self._unheard())
        return {n: self._hellos[n].host for n in sorted(self._hellos) if n not in self.gone}

    def names(self) -> dict[int, str]:
        """Of every node that has ever answered."""
        return {node: hello.host for node, hello in self._hellos.items()}

    def addresses(self) -> dict[int, str]:
        return {n: self.agents.address(n) or hello.address for n, hello in self._hellos.items()}

    def run(self, work: JobFile) -> None:
        self.reports.clear()
        self._run_order = self._orders + 1
        self._order("run", work=work, secret=secrets.token_hex(16))

    def ask_to_stop(self) -> None:
        self._board.send(Order(number=self._orders, kind="stop"))

    def recall(self, patience_seconds: float) -> list[int]:
        """Ends every rank. Returns the nodes that do not answer, which count as gone from now."""
        self._order("recall")
        self._wait(lambda: not self._unanswered(), patience_seconds)
        self.gone |= dict.fromkeys(silent := self._unanswered())
        return silent

    def show_files(self) -> None:
        """Waits until the nodes see what this host has written."""
        if self.cluster.is_this_machine:
            return
        (mark := self._folder / f"written{self._orders}").touch()
        self._order("see", path=mark)
        if not self._wait(lambda: not self._unanswered(), _UNREMARKED_SECONDS):
            tell(tr("Waiting for the nodes to see the files in {}.", self._folder.parent.parent))
            self._wait(lambda: not self._unanswered(), 2 * LAG_SECONDS)
        if blind := [n for n, report in self._answers.items() if report.failed]:
            raise BadInput(
                "{} cannot see {}. Put home and out on a shared file system.",
                self._hellos[blind[0]].host,
                self._folder,
            )

    def see_files(self, folder: Path) -> None:
        """Waits until this host sees what the nodes have written in `folder`."""
        if self.cluster.is_this_machine:
            return
        (marks := self._folder.absolute()).mkdir(exist_ok=True)
        self._order("sign", path=marks)
        self._wait(lambda: not self._unanswered(), LAG_SECONDS)
        signed = [n for n, report in self._answers.items() if not report.failed]
        if unseen(files := [marks / f"signed{n}" for n in signed], _UNREMARKED_SECONDS):
            tell(tr("Waiting for the nodes' files to show in {}.", folder))
            unseen(files)
        refresh(Path(parent) for parent, _, _ in os.walk(folder))

    def describe_exit(self, node: int) -> str:
        name, log = self.agents.describe(node)
        status = self.gone.get(node)
        status = self.agents.status(node) if status is None and node in self.gone else status
        fate = tr("does not answer") if status is None else tr("exited with {}", status)
        words = self.agents.last_words(node)
        where = [tr("See {}.", log)] if log.exists() else []
        return tr(" ").join([tr("{} {}.", name, fate), *words, *where])

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        try:
            self._order("dismiss")
            self._wait(lambda: self._hellos.keys() <= self.gone.keys(), 1)
        finally:
            self._board.close()
            self.agents.stop()
            for file in self._folder.glob("*.log"):
                scrub(file)

    def _order(self, kind: Any, **details: Any) -> None:
        self._orders, self._answers = self._orders + 1, {}
        self._board.send(Order(number=self._orders, kind=kind, **details))

    def _unheard(self) -> list[int]:
        return sorted({*range(self.count)} - self._hellos.keys() - self.gone.keys())

    def _unanswered(self) -> list[int]:
        return sorted(self._hellos.keys() - self._answers.keys() - self.gone.keys())

    def _wait(self, is_done: Callable[[], bool], seconds: float = math.inf) -> bool:
        now = self.listen(0)
        deadline = now + seconds
        while not is_done() and now < deadline:
            now = self.listen()
        return is_done()

    def _take(self, heard: Heard) -> None:
        node, report, at = heard
        if not isinstance(report, Report):
            self.gone.setdefault(node, report)
        elif report.hello:
            self._hellos[node] = report.hello
        elif report.order == self._run_order:
            self.reports.append((report, at))
        elif report.order == self._orders:
            self._answers[node] = report


class _Pool:
    """This machine's agents, by backend."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack = folder, stack
        self._nodes: dict[str, Nodes] = {}

    def get(self, cluster: Cluster) -> Nodes:
        name = cluster.backend.name
        if nodes := self._nodes.get(name):
            nodes.listen(0)
            if not nodes.gone:
                return nodes
            nodes.close()
        self._nodes[name] = self._stack.enter_context(closing(Nodes(cluster, 1, self._folder)))
        return self._nodes[name]


_pools: list[_Pool] = []


@contextmanager
def kept_warm(*clusters: Cluster) -> Iterator[None]:
    """Keeps the local launcher's agent alive between stages. Those of `clusters` start now."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="seatrial-")))
        _pools.append(pool := _Pool(folder, stack))
        stack.callback(_pools.pop)
        for cluster in clusters:
            if cluster.launcher.name == "local":
                pool.get(cluster)
        yield


@contextmanager
def nodes_of(
    cluster: Cluster, count: int, folder: Path, start_seconds: float, needs_all: bool = True
) -> Iterator[Nodes]:
    """Other hosts are waited for here, so that a slow file system is no part of an attempt."""
    if _pools and cluster.launcher.name == "local":
        yield _pools[-1].get(cluster)
        return
    with closing(Nodes(cluster, count, folder / "nodes", needs_all)) as nodes:
        if not cluster.is_this_machine:
            nodes.hosts(start_seconds)
        yield nodes


def require_all(nodes: Nodes, hosts: dict[int, str]) -> None:
    if missing := [node for node in range(nodes.count) if node not in hosts]:
        nodes.agents.check_not_cancelled()
        raise RunFailed(nodes.describe_exit(missing[0]))
