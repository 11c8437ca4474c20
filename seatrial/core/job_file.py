"""What the launcher hands to the nodes: one attempt's jobs, and where each rank runs."""

from pathlib import Path
from typing import Literal

from seatrial.core.event_files import attempt_folder
from seatrial.core.jobs import Job, TrainJob
from seatrial.core.spec import Spec


class Place(Spec):
    node: int
    slot: int
    """The device's number on its node."""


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

    @property
    def lane_size(self) -> int:
        return len(self.places) // max(1, len(self.lanes))

    def lane_of(self, rank: int) -> "JobFile":
        """As the ranks of that lane see it."""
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
        """Other jobs have nothing to save, and may be ended at once."""
        return any(isinstance(job, TrainJob) and job.checkpointing for job in self.jobs)

    def ranks_beside(self, rank: int) -> list[int]:
        """Those on its node, itself included."""
        node = self.places[rank].node
        return [other for other, place in enumerate(self.places) if place.node == node]

    def beat_file(self, rank: int) -> Path:
        return self.attempt_folder / f"rank{rank}.beat"

    @property
    def attempt_folder(self) -> Path:
        return attempt_folder(self.folder, self.attempt)

    @property
    def path(self) -> Path:
        return self.attempt_folder / "jobs.json"

    @property
    def stop_file(self) -> Path:
        return self.attempt_folder / "stop"
