"""Replays a record of faults, event by event, under a synchronous job with spare nodes.

It shares no code with the projection, whose oracle it is.
"""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    interval_seconds: float
    """Of training, between checkpoints."""
    stall_seconds: float
    write_seconds: float
    restart_seconds: float
    spare_nodes: int


@dataclass(frozen=True)
class Replayed:
    goodput: float
    waiting_share: float
    """Of the time, with too few nodes to run."""


def replay(faults: Iterable[tuple[float, float]], seconds: float, job: Job) -> Replayed:
    """`faults` has the start and end, in seconds, of each fault of the job's nodes.

    Each one stops the job and takes a node away. The job restarts from its last written checkpoint
    as soon as it has all its nodes. A repaired node becomes a spare.
    """
    # An event is its time, its kind, the attempt that it belongs to, and the work that it saves.
    queue = [(seconds, "finish", 0, 0.0)]
    for start, end in faults:
        if end >= 0:
            queue += [(max(start, 0.0), "fault", 0, 0.0), (end, "repaired", 0, 0.0)]
    heapq.heapify(queue)
    heapq.heappush(queue, (0.0, "train", 0, 0.0))
    spares, attempt = job.spare_nodes, 0
    now = waited = saved = work = 0.0
    training_since = math.inf
    while True:
        time, kind, owner, snapshot = heapq.heappop(queue)
        waited += (time - now) * (spares < 0)
        now = time
        if kind == "finish":
            return Replayed((work + max(0.0, now - training_since)) / seconds, waited / seconds)
        if kind == "fault":
            spares, attempt, work, training_since = spares - 1, attempt + 1, saved, math.inf
            if spares >= 0:
                heapq.heappush(queue, (now + job.restart_seconds, "train", attempt, 0.0))
        elif kind == "repaired":
            spares += 1
            if spares == 0:
                heapq.heappush(queue, (now + job.restart_seconds, "train", attempt, 0.0))
        elif owner != attempt:
            continue
        elif kind == "train":
            training_since = now
            heapq.heappush(queue, (now + job.interval_seconds, "save", attempt, 0.0))
        elif kind == "save":
            work, training_since = work + job.interval_seconds, math.inf
            resumes = now + job.stall_seconds
            heapq.heappush(queue, (resumes, "train", attempt, 0.0))
            heapq.heappush(queue, (resumes + job.write_seconds, "written", attempt, work))
        else:
            saved = snapshot
