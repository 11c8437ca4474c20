"""Records a few steps with torch's profiler."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import profile, record_function, supported_activities

from seatrial.core.trace import SPAN_PREFIX, trace_file
from seatrial.worker.rank import Rank


def span(name: str) -> record_function:
    return record_function(SPAN_PREFIX + name)


@contextmanager
def traced(folder: Path | None, rank: Rank, step: int) -> Iterator[None]:
    """Saves the step's trace in `folder`, if there is one."""
    if folder is None:
        yield
        return
    with profile(activities=list(supported_activities())) as profiler:
        rank.barrier()  # the ranks' profilers take different times to start
        with span("step"):
            yield
    folder.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(trace_file(folder, rank.index, step)))
    rank.barrier()
