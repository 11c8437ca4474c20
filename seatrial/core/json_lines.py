"""Writes plain rows as JSON lines that a person can read: Chinese is not escaped."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from seatrial.core.files import write_atomically


def write_json_lines(file: Path, rows: Iterable[Mapping[str, object]]) -> Path:
    write_atomically(file, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return file
