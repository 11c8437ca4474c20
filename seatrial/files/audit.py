"""What a reader left out of a user's file, changed or guessed: counted, with an example."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from seatrial.core.errors import BadInput
from seatrial.core.messages import message_of, tr
from seatrial.core.results import Findings
from seatrial.core.secrets import redact
from seatrial.core.updates import Notice, Sink
from seatrial.core.writing import write_json_lines

Action = Literal["left_out", "changed", "guessed"]

_MOST_EXAMPLES, _EXAMPLE_CHARS = 20, 400


@dataclass
class Entry:
    action: Action
    what: str
    """A message that names them in the plural, such as "columns that are not known"."""
    count: int = 0
    examples: list[str] = field(default_factory=list)


class Audit:
    """A reader fills it, and the stage that called the reader reports it."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self.entries: dict[str, Entry] = {}

    def note(self, action: Action, name: str, what: str, example: object, count: int = 1) -> None:
        """`name` ends a metric's name, such as `columns`. `example` says where, and shows it."""
        entry = self.entries.setdefault(f"{action}/{name}", Entry(action, what))
        entry.count += count
        shown = message_of(example)
        shown = redact(shown if len(shown) <= _EXAMPLE_CHARS else shown[:_EXAMPLE_CHARS] + "…")
        if len(entry.examples) < _MOST_EXAMPLES and shown not in entry.examples:
            entry.examples.append(shown)

    def bad_row(self, error: BadInput) -> None:
        if self.strict:
            raise error from None
        self.note("left_out", "bad_rows", tr("rows that cannot be read"), error)

    @contextmanager
    def row(self) -> Iterator[None]:
        """A `BadInput` inside it costs only that row, unless the audit is strict."""
        try:
            yield
        except BadInput as error:
            self.bad_row(error)

    def refuse_if_nothing_is_left(self, kept: int) -> None:
        """If every row is bad, the first one's reason is the file's."""
        if not kept and (bad := self.entries.get("left_out/bad_rows")):
            raise BadInput("{}", bad.examples[0])

    @property
    def counts(self) -> dict[str, int]:
        return {name: entry.count for name, entry in self.entries.items()}

    @property
    def notices(self) -> list[str]:
        forms = {
            "left_out": lambda *values: tr("Left out, {}: {:,}. For example: {}", *values),
            "changed": lambda *values: tr("Changed, {}: {:,}. For example: {}", *values),
            "guessed": lambda *values: tr("Guessed, {}: {:,}. For example: {}", *values),
        }
        return [forms[x.action](x.what, x.count, x.examples[0]) for x in self.entries.values()]

    def report(self, prefix: str, folder: Path, sink: Sink) -> Findings:
        """A notice and a metric `PREFIX/ACTION/NAME` for each entry, and a file of the examples."""
        if not self.entries:
            return Findings()
        for text in self.notices:
            sink(Notice(text))
        rows = ({"name": name, **vars(entry)} for name, entry in self.entries.items())
        file = write_json_lines(folder / f"{prefix.rpartition('/')[2]}_audit.jsonl", rows)
        counts = {f"{prefix}/{name}": count for name, count in self.counts.items()}
        return Findings(counts, files={f"{prefix}/audit": file})
