"""What workers and their launcher report, as versioned JSON lines: a file a writer and attempt."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from seatrial.core.spec import Record, Translatable, WithMessages

Cause = Literal[
    "dead_rank",
    "hung_rank",
    "lost_node",
    "lost_device",
    "link",
    "preemption",
    "silent_corruption",
    "error",
    "out_of_memory",
    "trial_killed",
]
"""Why an attempt ended early."""

Alarm = Literal[
    "nan",
    "zero_loss",
    "spike",
    "straggler",
    "damaged_checkpoint",
    "failed_checkpoint",
    "device_alarm",
    "busy_device",
]
"""What is noticed while an attempt goes on."""

Trouble = Literal["nan", "zero_loss", "spike", "passed_over"]


class _Event(Record):
    v: Literal[1] = 1
    time: float = Field(default_factory=time.time)
    job: str = ""


class Launched(_Event):
    """An attempt begins: the launcher is about to start its ranks."""

    event: Literal["launched"] = "launched"
    is_restart: bool = False
    """The supervisor began it, straight after the attempt before."""
    queued_seconds: float = 0.0
    """Of the time since that attempt, the wait for a new allocation."""


class Exited(_Event):
    """The attempt's last rank has ended."""

    event: Literal["exited"] = "exited"


class Interrupted(_Event, WithMessages):
    """The launcher has found why the attempt cannot go on."""

    event: Literal["interrupted"] = "interrupted"
    cause: Cause
    rank: int | None = None
    message: Translatable


class Isolated(_Event, WithMessages):
    """A rank's device is left out, or without `rank`, the layout has changed for want of one."""

    event: Literal["isolated"] = "isolated"
    rank: int | None = None
    message: Translatable


class Joined(_Event):
    """All the ranks have found each other."""

    event: Literal["joined"] = "joined"
    device: str
    nodes: int
    ranks: int
    versions: dict[str, str] = {}
    devices: int | None = None
    """Ranks that share a CPU are one."""
    hosts: list[str] = []
    variables: list[str] = []
    """The collective libraries' settings and the user's, as `NAME=VALUE`."""


class Peak(_Event):
    """The FLOP/s of all the job's devices together."""

    event: Literal["peak"] = "peak"
    flops_per_s: float
    source: Literal["datasheet", "profile", "measured"]
    seconds: float


class Ready(_Event):
    """Start-up is over. `step` is the last step that the weights hold."""

    event: Literal["ready"] = "ready"
    step: int
    layout: str = ""
    compiled: bool = False
    kernels: str = ""
    tensor_gib: float | None = None
    """The peak of a CPU's tensors, if it was measured. Elsewhere `Finished` has it."""
    checks_state_every: int | None = None
    """Steps between checks of the optimizer's state, if corruption is looked for."""


class Routing(Record):
    aux_loss: float
    """The balancing loss before its weight: 1 at an even load."""
    dropped_share: float
    """Of the tokens' choices of an expert, those that were past its capacity."""
    load: list[float]
    """Each expert's share of the choices, averaged over the layers."""
    imbalance: float
    """The busiest expert of any layer, over an even share."""


class Step(_Event):
    event: Literal["step"] = "step"
    step: int
    loss: float
    grad_norm: float
    lr: float
    seconds: float
    data_seconds: float = 0.0
    """Of `seconds`, the longest that a rank waited for its batch."""
    skipped: bool = False
    """The weights were left as they were: for `trouble`, or as fp16's loss scale was too large."""
    trouble: Trouble | None = None
    loss_scale: float | None = None
    profiled: bool = False
    routing: Routing | None = None
    watts: float | None = None
    """Of all the devices together, if each one's can be read."""
    tokens: int | None = None
    flops: int | None = None
    """These two, where they differ from step to step."""
    notes: dict[str, float] = {}
    """What the objective logs beside its loss."""


class RolledBack(_Event):
    """The ranks have gone back to the weights of `step`."""

    event: Literal["rolled_back"] = "rolled_back"
    step: int


class Validated(_Event):
    event: Literal["validated"] = "validated"
    step: int
    loss: float
    seconds: float
    mismatched_loss: float | None = None
    """With each caption under another's picture."""


class Remixed(_Event):
    """The domains' shares from the next step on, and the losses that led to them."""

    event: Literal["remixed"] = "remixed"
    step: int
    shares: dict[str, float]
    losses: dict[str, float]


class Examined(_Event):
    event: Literal["examined"] = "examined"
    step: int
    seconds: float


class Saved(_Event):
    """`seconds` is how long training stood still."""

    event: Literal["saved"] = "saved"
    what: Literal["checkpoint", "last_checkpoint", "export"]
    """`last_checkpoint` is the wait for its writing, before the ranks end."""
    step: int
    seconds: float


class Committed(_Event):
    """A checkpoint can be loaded, after `seconds` of writing in the background."""

    event: Literal["committed"] = "committed"
    step: int
    seconds: float
    nodes_copy: bool = False
    """Whether they make its durable copy, and not the launcher."""


class Copied(_Event):
    """The nodes have made a checkpoint's durable copy."""

    event: Literal["copied"] = "copied"
    step: int
    seconds: float


class Scored(_Event):
    event: Literal["scored"] = "scored"
    done: int
    total: int


class Screened(_Event):
    event: Literal["screened"] = "screened"
    reading: str
    """What one of the screen's probes found, as JSON."""


class Warned(_Event, WithMessages):
    event: Literal["warned"] = "warned"
    message: Translatable
    alarm: Alarm | None = None
    step: int | None = None
    rank: int | None = None


class Finished(_Event):
    event: Literal["finished"] = "finished"
    status: Literal["ok", "diverged", "interrupted"]
    memory_gib: float = 0.0
    is_by_the_clock: bool = False
    """It was a run of stated hours."""


class Failed(_Event, WithMessages):
    event: Literal["failed"] = "failed"
    message: Translatable
    bad_input: bool
    cause: Cause = "error"
    culprit: int | None = None
    """Where the ranks found the fault together."""
    is_final: bool = False
    """It is no fault of the devices, and a restart would not mend it."""


Event = (
    Launched
    | Exited
    | Interrupted
    | Isolated
    | Joined
    | RolledBack
    | Committed
    | Copied
    | Peak
    | Ready
    | Step
    | Validated
    | Remixed
    | Examined
    | Saved
    | Scored
    | Screened
    | Warned
    | Finished
    | Failed
)

_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


def event_file(folder: Path, attempt: int, rank: int | None) -> Path:
    """Where a rank writes, or with `rank=None`, the launcher."""
    writer = "launcher" if rank is None else f"rank{rank}"
    return attempt_folder(folder, attempt) / f"{writer}.jsonl"


def heard_file(folder: Path, attempt: int, rank: int) -> Path:
    """The launcher's copy of a rank's events. It is written only if the rank's own falls short."""
    return attempt_folder(folder, attempt) / f"rank{rank}.heard.jsonl"


def parse_event(line: str | bytes) -> Event | None:
    try:
        return _EVENT.validate_json(line)
    except ValidationError:
        return None  # a power cut can leave a torn line


def attempt_folder(folder: Path, attempt: int) -> Path:
    return folder / "attempts" / str(attempt)


def attempts_in(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("attempts/*") if path.name.isdecimal())


class EventWriter:
    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=2**20)

    def __call__(self, event: Event) -> None:
        self.write(event.model_dump_json().encode() + b"\n")

    def write(self, line: bytes) -> None:
        with suppress(OSError):  # on a full disk, it waits in the buffer
            self._file.write(line)
            self._file.flush()

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()


class EventReader:
    """Follows a file that another process is writing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def new_events(self) -> Iterator[Event]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                if event := parse_event(line):
                    yield event


def read_events(folder: Path, rank: int = 0) -> Iterator[Event]:
    """Every attempt's events, from the launcher and from one rank, in order."""
    for attempt in attempts_in(folder):
        launcher = list(EventReader(event_file(folder, attempt, None)).new_events())
        ends = (n for n, event in enumerate(launcher) if isinstance(event, Interrupted | Exited))
        end = next(ends, len(launcher))
        yield from launcher[:end]
        copies = (event_file(folder, attempt, rank), heard_file(folder, attempt, rank))
        longer = max(copies, key=lambda file: file.stat().st_size if file.exists() else 0)
        yield from EventReader(longer).new_events()
        yield from launcher[end:]
