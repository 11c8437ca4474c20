"""`screen.json`: each node's outcome, and all that it was judged by."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from seatrial.backends.counters.record import Counters
from seatrial.core.errors import BadInput, refuse_newer_format
from seatrial.core.messages import tr
from seatrial.core.results import Result
from seatrial.core.spec import Precision, Record, Translatable, WithMessages
from seatrial.stages.screen.readings import Timing, Window

Outcome = Literal["pass", "suspect", "fail"]
_ORDER: tuple[Outcome, ...] = ("pass", "suspect", "fail")


class Finding(Record):
    outcome: Outcome
    check: str
    message: Translatable
    device: str = ""
    serial: str = ""
    port: str = ""
    figure: float | None = None
    limit: float | None = None
    usual: float | None = None
    unit: str = ""

    @property
    def part(self) -> str:
        """Which of the node's it is about."""
        device = tr("device {}", self.device) if self.device.isdecimal() else self.device
        return tr(", ").join(filter(None, (device, self.serial, self.port)))


class Standard(Record):
    """What the fleet gives in one figure, and what a node is held to."""

    usual: float
    spread: float
    """The robust standard deviation, over `usual`."""
    count: int
    limit: float
    doubt: float
    """Below it, a node is measured again."""


class Node(Record):
    host: str
    is_named: bool = True
    """If not, it never answered, and no scheduler knows it by `host`."""
    rack: str = ""
    findings: list[Finding] = []
    """The gravest first."""
    figures: dict[str, float] = {}
    """Of its worst device."""
    serials: dict[str, str] = {}
    windows: list[Window] = []
    """Of its slowest device's burn."""
    is_earlier: bool = False
    """This screen left it out, and all of this is the previous one's."""
    was: Outcome | None = None
    """In the previous screen."""
    figures_before: dict[str, float] = {}

    @property
    def outcome(self) -> Outcome:
        return gravest(self.findings)


class Pair(Record):
    round: int
    hosts: tuple[str, str]
    is_across: bool = False
    """It was a test of two racks' uplinks."""
    gb_per_s: list[float] = []
    """By rail. Empty, if the two could not talk."""
    latency_us: list[float] = []
    stall_seconds: float = 0
    resent: float = 0
    is_garbled: bool = False
    is_cut: bool = False
    """It stalled, or lost many packets."""


class Groups(Record):
    """Collectives over groups of one size."""

    nodes: int
    groups: int
    timings: list[Timing]
    """Of the slowest group."""


class Norms(Record):
    """What the fleet was like. A later screen of a few nodes is held to it."""

    nodes: int = 0
    counters: Counters | None = None
    """Of a node that passed."""
    digests: dict[str, str] = {}
    """The majority's product, by kernel."""
    loss: float | None = None


class Screen(WithMessages):
    format: Literal[1] = 1
    date: str
    minutes: float
    precision: Precision
    device: str
    nodes: list[Node]
    fabric: list[Finding] = []
    """What is no one node's fault."""
    standards: dict[str, Standard] = {}
    norms: Norms = Norms()
    pairs: list[Pair] = []
    groups: list[Groups] = []
    unjudged: list[Translatable] = []

    @classmethod
    def of_run(cls, folder: Path) -> "Screen":
        file = folder
        try:
            file /= Result.read(folder).files["screen/screen"]
            return cls.model_validate_json(file.read_bytes())
        except (KeyError, OSError, ValidationError) as error:
            refuse_newer_format(error, file)
            raise BadInput("{} holds no finished screen. Give the folder of one.", folder) from None

    def having(self, outcome: Outcome) -> list[Node]:
        return [node for node in self.nodes if node.outcome == outcome]

    @property
    def outcome(self) -> Outcome:
        return gravest([*self.fabric, *(one for node in self.nodes for one in node.findings)])

    @property
    def rounds(self) -> int:
        return max((pair.round for pair in self.pairs), default=0)


def gravest(findings: Iterable[Finding]) -> Outcome:
    return max((one.outcome for one in findings), key=_ORDER.index, default="pass")


def outcome_in(result: Result) -> Outcome | None:
    """Of the run's screen, if it has one."""
    if "screen/nodes_failed" not in (metrics := result.metrics):
        return None
    if metrics["screen/nodes_failed"] or metrics.get("screen/fabric_faults"):
        return "fail"
    is_doubted = metrics.get("screen/nodes_suspect") or metrics.get("screen/fabric_doubts")
    return "suspect" if is_doubted else "pass"
