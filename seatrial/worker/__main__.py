"""`python -m seatrial.worker JOB_FILE`: one rank, which takes the file's jobs in order."""

import os
import signal
import sys
import threading
import traceback
from pathlib import Path

from seatrial.core.errors import BadInput, SeatrialError
from seatrial.core.events import EventWriter, Failed, event_file
from seatrial.core.jobs import JobFile, TrainJob


def main(job_file: Path) -> int:
    work = JobFile.model_validate_json(job_file.read_bytes())
    events = event_file(work.folder, work.attempt, int(os.environ["RANK"]))
    # Whichever launcher started it, a rank's output goes to a log of its own.
    with events.with_suffix(".log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    emit = EventWriter(events)
    try:
        _take_jobs(work, emit)
    except Exception as error:
        traceback.print_exc()
        known = isinstance(error, SeatrialError)
        message = str(error) if known else f"{type(error).__name__}: {error}"
        emit(Failed(message=message, bad_input=isinstance(error, BadInput)))
        return 1
    return 0


def _take_jobs(work: JobFile, emit: EventWriter) -> None:
    # Imported late, so that a broken installation is reported as an event too.
    from seatrial.worker.rank import join_ranks

    rank = join_ranks(work, emit)
    signalled = threading.Event()

    def must_stop() -> bool:
        # The launcher asks through a file, because a signal does not cross hosts.
        return signalled.is_set() or (rank.index == 0 and work.stop_file.exists())

    for job in work.jobs:
        if isinstance(job, TrainJob):
            from seatrial.worker.loop import train

            if job.checkpointing:  # other jobs have nothing to save, and may die at once
                signal.signal(signal.SIGTERM, lambda *_: signalled.set())
            train(job, rank, must_stop if job.checkpointing else lambda: False)
        else:
            from seatrial.worker.scoring import score

            score(job, rank)
    rank.barrier()


if __name__ == "__main__":
    status = main(Path(sys.argv[1]))
    sys.stdout.flush()
    sys.stderr.flush()
    # torch's orderly exit takes seconds, and after a peer's failure it can hang.
    os._exit(status)
