"""The ranks share out an exam's parts. Each part's answers are a file, so an exam can resume."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate

from seatrial.core.events import Finished, Scored
from seatrial.core.files import write_records
from seatrial.core.jobs import Part, ScoreJob
from seatrial.core.spec import Record
from seatrial.worker.exam.likelihood import GivesNaN
from seatrial.worker.exam.loading import load_examinee
from seatrial.worker.exam.questions import Sitting
from seatrial.worker.exam.tasks import answer_items
from seatrial.worker.rank import Rank


def score(job: ScoreJob, rank: Rank) -> None:
    sit(job, rank)
    rank.emit(Finished(job=job.name, status="ok"))


def sit(job: ScoreJob, rank: Rank, may_give_nan: bool = False) -> None:
    """Returns once every rank's parts are done. One that may give NaN, and does, is left empty."""
    parts = sorted((p for p in job.parts if not p.file.exists()), key=lambda p: -len(p.places))
    rank.barrier()  # all agree on what is left
    total, mine = job.size, parts[rank.index :: rank.world]
    left, own = (sum(len(part.places) for part in some) for some in (parts, mine))
    if mine:
        answer = _answerer(job, rank)
        rank.emit(Scored(job=job.name, done=total - left, total=total))
    for done, part in zip(accumulate(len(part.places) for part in mine), mine, strict=True):
        answers: Sequence[Record] = []
        with suppress(*[GivesNaN] * may_give_nan):
            answers = answer(part)
        write_records(part.file, answers)
        # The other ranks are taken to keep pace.
        rank.emit(Scored(job=job.name, done=total - left + left * done // own, total=total))
    # Not in a collective, which would time out behind a rank with more to do.
    for part in parts:
        while not part.file.exists():
            time.sleep(0.1)
        rank.vitals.progress()


def _answerer(job: ScoreJob, rank: Rank) -> Callable[[Part], Sequence[Record]]:
    examinee, on_pass = load_examinee(job, rank.device), rank.vitals.progress
    sitting = Sitting(job, examinee, on_pass)

    def answer(part: Part) -> Sequence[Record]:
        chosen = slice(part.places.start, part.places.stop)
        if task := job.task:
            return answer_items(task, task.items[chosen], examinee, job.batch_tokens, on_pass)
        subject = job.subjects[part.subject]
        return sitting.answers(subject, subject.questions[chosen])

    return answer
