"""The job file: what an attempt's ranks are to do, and where each of them runs."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from seatrial.core.events import attempt_folder
from seatrial.core.spec import Count, CountOrZero, Precision, Spec
from seatrial.distributed.layout import Place
from seatrial.evaluation.job import ScoreJob
from seatrial.training.job import TrainJob

_ASKED_A_PART = 16


class DoctorJob(Spec):
    kind: Literal["doctor"] = "doctor"
    name: str = "doctor"
    ranks: Count
    seconds: float
    """How long each measurement is repeated."""
    precisions: tuple[Precision, ...] = ()
    """Empty: all that the device has."""
    readings: Path


Probe = Literal["counters", "burn", "pair", "group"]


class ScreenJob(Spec):
    kind: Literal["screen"] = "screen"
    name: str = "screen"
    probe: Probe
    ranks: Count
    seconds: float
    precision: Precision
    memory_share: float | None = None
    tokens: Path
    """The launcher has written them, so they also show whether a node has the shared folder."""


class AskJob(Spec):
    kind: Literal["ask"] = "ask"
    name: str = "ask"
    model: Path
    texts: Path
    size: CountOrZero
    answers: Path
    precision: Precision
    ranks: Count
    embeds: bool = False
    choices: list[list[int]] = []
    """If given, each of these is scored as each text's continuation."""
    samples: CountOrZero = 0
    """How often each text is continued. With 0 it is scored."""
    max_new_tokens: CountOrZero = 0
    context: CountOrZero = 0
    temperature: float = 1.0
    ends: frozenset[int] = frozenset()
    seed: int = 0

    @property
    def parts(self) -> dict[Path, range]:
        each = 1 if self.samples else _ASKED_A_PART
        starts = range(0, self.size, each)
        return {self.answers / f"{n}.jsonl": range(n, min(self.size, n + each)) for n in starts}


Job = Annotated[TrainJob | ScoreJob | AskJob | DoctorJob | ScreenJob, Field(discriminator="kind")]


class JobFile(Spec):
    """The jobs of one worker, which it takes in order."""

    format: Literal[2] = 2
    backend: str
    folder: Path
    """Where the events go."""
    attempt: int
    is_restart: bool = False
    """Its hosts have reached each other before."""
    places: list[Place]
    """By rank."""
    hosts: dict[int, str]
    """By node."""
    port: int
    slots: int
    """How many ranks a host's cores are divided among. More than it runs leaves some idle."""
    jobs: list[Job]
    lanes: list[list[int]] = []
    """If given, the ranks form equal groups that work apart, each on these of the jobs."""
    addresses: dict[int, str] = {}
    """By node, where the others reach it."""
    variables: dict[str, str] = {}
    """Every rank's, such as NCCL's settings."""
    interface: str | None = None
    timeout_seconds: float = 1860
    """Of a collective."""

    @property
    def lane_size(self) -> int:
        return len(self.places) // max(1, len(self.lanes))

    def lane_of(self, rank: int) -> "JobFile":
        """The job file as the ranks of that rank's lane see it."""
        if not self.lanes:
            return self
        lane = rank // self.lane_size
        places = self.places[lane * self.lane_size :][: self.lane_size]
        jobs = [self.jobs[number] for number in self.lanes[lane]]
        return self.model_copy(update={"places": places, "jobs": jobs, "lanes": []})

    @property
    def nodes(self) -> int:
        return len({place.node for place in self.places})

    @property
    def saves_when_stopped(self) -> bool:
        """Whether a job saves a checkpoint when stopped. Others may be ended at once."""
        return any(isinstance(job, TrainJob) and job.checkpointing for job in self.jobs)

    def ranks_beside(self, rank: int) -> list[int]:
        """The ranks on its node, itself included."""
        node = self.places[rank].node
        return [other for other, place in enumerate(self.places) if place.node == node]

    def address_of(self, node: int) -> str:
        return self.addresses.get(node) or self.hosts[node]

    @property
    def attempt_folder(self) -> Path:
        return attempt_folder(self.folder, self.attempt)

    @property
    def path(self) -> Path:
        return self.attempt_folder / "jobs.json"
