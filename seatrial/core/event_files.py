"""Events on the disk: versioned JSON lines, one file a writer and attempt."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from seatrial.core.events import Event, Exited, Interrupted

_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


def event_file(folder: Path, attempt: int, rank: int | None) -> Path:
    """Where a rank writes, or with `rank=None`, the launcher."""
    writer = "launcher" if rank is None else f"rank{rank}"
    return attempt_folder(folder, attempt) / f"{writer}.jsonl"


def attempt_folder(folder: Path, attempt: int) -> Path:
    return folder / "attempts" / str(attempt)


def attempts_in(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("attempts/*") if path.name.isdecimal())


class EventWriter:
    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=2**20)

    def __call__(self, event: Event) -> None:
        with suppress(OSError):  # on a full disk, it waits in the buffer
            self._file.write(event.model_dump_json().encode() + b"\n")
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
                try:
                    yield _EVENT.validate_json(line)
                except ValidationError:
                    continue  # a power cut can leave a torn line


def history(folder: Path, rank: int = 0) -> Iterator[Event]:
    """Every attempt's events, from the launcher and from one rank, in order."""
    for attempt in attempts_in(folder):
        launcher = list(EventReader(event_file(folder, attempt, None)).new_events())
        ends = (n for n, event in enumerate(launcher) if isinstance(event, Interrupted | Exited))
        end = next(ends, len(launcher))
        yield from launcher[:end]
        yield from EventReader(event_file(folder, attempt, rank)).new_events()
        yield from launcher[end:]
