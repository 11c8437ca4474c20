"""A pack's own records: `agenda.json`, what was to be run, and `verdict.json`, what it showed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import ValidationError

from seatrial.backends.counters.record import Counters
from seatrial.core.errors import BadInput, refuse_newer_format
from seatrial.core.results import Basis, Status
from seatrial.core.spec import Record, Translatable, WithMessages
from seatrial.stages.importing.record import Workload
from seatrial.stages.verdict.record import EXIT_STATUS, VERDICT_FILE, Answer

CONTRACT_FILE = "contract.yaml"
"""The contract's own bytes."""
AGENDA_FILE = "agenda.json"
INVENTORY_FILE = "inventory.json"
RUNS_FOLDER = "runs"
"""A folder for each run, those that the contract names too."""

Kind = Literal["screen", "doctor", "train", "soak", "drill", "speedup", "exam", "profile"]
Bound = Literal["at_least", "at_most"]
_Stored = TypeVar("_Stored", bound=Record)


class Job(Record):
    """A run that `accept` makes."""

    name: str
    """Its folder."""
    kind: Kind
    workload: str | None = None
    devices: int | None = None
    hours: float | None = None
    layout: str = ""
    seconds: float | None = None
    """Modelled, without start-up and queues."""


class Sources(Record):
    """The runs that one clause is judged by, as folders of the pack's runs."""

    run: str
    reference: str | None = None


class Terms(Record):
    """What a contract's workload came to, once its model's files were read."""

    work: Workload
    batch_per_device: int | None = None
    """Where the batch follows the devices of an earlier run or a log."""
    standard: str | None = None
    """The standard workload that it is, unchanged."""
    allows_fp8: bool = False


def terms_key(workload: str | None, devices: int | None) -> str:
    """A workload's batch follows the number of devices."""
    return f"{workload}@{devices or 'any'}"


class Agenda(Record):
    format: Literal[1] = 1
    id: str
    """It names the folder in which the runs are made."""
    seatrial: str
    """The version and commit."""
    began: str
    ended: str | None = None
    devices: int
    """The contract's, or else all that the cluster offered."""
    jobs: list[Job]
    clauses: list[Sources]
    workloads: dict[str, Terms] = {}
    """By `terms_key`."""
    overrides: list[str] = []
    """Those of the command, without secrets."""

    @classmethod
    def read(cls, pack: Path) -> "Agenda":
        return _read(cls, pack / AGENDA_FILE)


class Inventory(Record):
    """What each node said of itself before the runs."""

    format: Literal[1] = 1
    date: str
    nodes: dict[str, Counters]
    """By the name that the launcher knows."""
    gone: list[str] = []
    """Those that a resumed acceptance no longer had."""
    changed: list[str] = []
    """Those that joined, or had a part replaced, after the first run had begun."""

    def new_among(self, nodes: Mapping[str, Counters]) -> list[str]:
        def serials(node: Counters) -> set[str]:
            return {part.serial for part in node.parts}

        known = self.nodes
        return [
            x for x, now in nodes.items() if x not in known or serials(known[x]) != serials(now)
        ]

    def followed_by(self, nodes: dict[str, Counters], date: str) -> "Inventory":
        changed = [*dict.fromkeys([*self.changed, *self.new_among(nodes)])]
        gone = [name for name in self.nodes if name not in nodes]
        return Inventory(date=date, nodes=self.nodes | nodes, gone=gone, changed=changed)


class Judged(Record):
    """A clause with its outcome. Its figures are in `unit`, where `%` is stored as a share."""

    number: int
    metric: str
    label: Translatable
    unit: str
    workload: str | None = None
    devices: int | None = None
    """Those that it must be measured on."""
    hours: float | None = None
    bound: Bound
    limit: float | None
    """None, if it is a share of a reference that has no figure."""
    share: float | None = None
    reference: Translatable = ""
    """What the limit is that share of."""
    outcome: Answer
    value: float | None = None
    low: float | None = None
    high: float | None = None
    """The 95% interval. A count has none, nor has what was read once."""
    margin: float | None = None
    """How far the value lies on the right side of the limit, as a share of that, unless it is 0."""
    basis: Basis | None = None
    detail: Translatable = ""
    """Why it is inconclusive, or what else bears on the figure."""
    cause: Translatable = ""
    """The likely one, if it failed."""
    run: str = ""


class RunSummary(Record):
    name: str
    kind: Kind | Literal["given", "reference"]
    """`given` is a run or a log that met a clause, and `reference` one that set a limit."""
    status: Status | Literal["not run"]
    date: str = ""
    seconds: float | None = None
    device: str = ""
    devices: int | None = None
    layout: str = ""
    precision: str = ""
    basis: Basis = "measured"
    losses: list[float] = []
    step_seconds: list[float] = []
    """Both are thinned to at most 200 points. NaN is a stretch with no timed step."""


class Host(Record):
    name: str
    device: str = ""
    devices: int | None = None
    serials: dict[str, str] = {}
    """By part."""
    versions: dict[str, str] = {}
    """Of its drivers and firmware."""
    screened: Literal["pass", "suspect", "fail"] | None = None
    findings: list[Translatable] = []


class Acceptance(WithMessages):
    """It follows from the pack's other files alone."""

    format: Literal[1] = 1
    kind: Literal["acceptance"] = "acceptance"
    verdict: Answer
    cluster: Translatable
    buyer: str = ""
    vendor: str = ""
    device: str = ""
    devices: int
    began: str
    ended: str
    seatrial: str
    contract_sha256: str
    clauses: list[Judged]
    remarks: list[Translatable] = []
    """Faults that were seen, and that no clause judges."""
    not_shown: list[Translatable] = []
    """The gravest first."""
    overrides: list[str] = []
    """Settings from outside the contract that bear on its figures."""
    runs: list[RunSummary] = []
    hosts: list[Host] = []
    excluded: list[str] = []
    versions: dict[str, str] = {}
    """Of the software."""

    @classmethod
    def read(cls, pack: Path) -> "Acceptance":
        return _read(cls, pack / VERDICT_FILE)

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    def having(self, outcome: Answer) -> list[Judged]:
        return [clause for clause in self.clauses if clause.outcome == outcome]


def _read(kind: type[_Stored], file: Path) -> _Stored:
    try:
        return kind.model_validate_json(file.read_bytes())
    except (OSError, ValidationError) as error:
        refuse_newer_format(error, file)
        raise BadInput("{} is missing or damaged. Copy the whole of the pack.", file) from None
