"""On the ranks: takes one of the screen's jobs, and sends its reading to the launcher."""

from collections.abc import Callable

from seatrial.backends.counters.node import read_counters
from seatrial.backends.registry import load_backend
from seatrial.core.events import Event, Screened
from seatrial.core.spec import Record
from seatrial.distributed.rank import Rank
from seatrial.launch.job_file import ScreenJob
from seatrial.stages.screen.burn import burn
from seatrial.stages.screen.traffic import collectives, echoes
from seatrial.training.engine_setup import load_deepspeed


def send_counters(backend: str, emit: Callable[[Event], None]) -> None:
    """It needs no rank, so a node whose devices cannot be opened still says why."""
    emit(Screened(reading=read_counters(load_backend(backend)).model_dump_json()))


def probe(job: ScreenJob, rank: Rank) -> None:
    reading: Record
    if job.probe == "burn":
        reading = burn(job, rank)
    else:
        reading = (echoes if job.probe == "pair" else collectives)(rank, job.seconds)
    if rank.index == 0:
        rank.emit(Screened(job=job.name, reading=reading.model_dump_json()))
    if job.probe == "burn":  # training follows, and a thousand nodes import this from one disk
        with rank.heartbeat.unhurried():
            load_deepspeed()
