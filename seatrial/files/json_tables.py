"""The records of a JSON file: an array, one a line, or an object that wraps them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.files.audit import Audit
from seatrial.files.rows import Numeral

_WRAPPERS = ("data", "records", "rows", "items", "examples", "instances", "samples", "数据")
_FILLED_LINE = re.compile(r"\S[^\n]*")
_SPACE = re.compile(r"[\s\ufeff]*")


class _Twice(dict[str, Any]):
    """An object that gave two values for one key."""

    key = ""


class _Parser:
    def __init__(self) -> None:
        self.has_key_twice = False
        self.decoder = json.JSONDecoder(
            parse_float=Numeral,
            parse_int=Numeral,
            parse_constant=Numeral,
            object_pairs_hook=self._object,
        )

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            for key, value in pairs:
                if value is not found[key] and value != found[key]:
                    found = _Twice(found)
                    found.key, self.has_key_twice = key, True
                    break
        return found

    def checked(self, where: str, record: Any) -> tuple[str, Any]:
        waiting = [record] if self.has_key_twice else []
        while waiting:
            if isinstance(one := waiting.pop(), _Twice):
                return where, key_twice(where, one.key)
            if isinstance(one, dict | list):
                waiting += one.values() if isinstance(one, dict) else one
        return where, record

    def line(self, path: Path, number: int, text: str) -> Any:
        try:
            return self.decoder.decode(text.lstrip("\ufeff"))  # of files that were joined
        except json.JSONDecodeError as error:
            return BadInput("{}, line {} is not JSON: {}.", path, number, error.msg)
        except RecursionError:
            return BadInput("{}, line {} is nested too deeply.", path, number)

    def documents(self, path: Path, text: str) -> Iterator[Any]:
        """One, or several that follow each other as `jq` prints them."""
        place = 0
        while (place := _SPACE.match(text, place).end()) < len(text):  # type: ignore[union-attr]
            try:
                document, place = self.decoder.raw_decode(text, place)
            except json.JSONDecodeError as error:
                raise BadInput(
                    "{}, line {} is not JSON: {}.", path, error.lineno, error.msg
                ) from None
            except RecursionError:
                line = text.count("\n", 0, place) + 1
                raise BadInput("{}, line {} is nested too deeply.", path, line) from None
            yield document


def key_twice(where: object, key: str) -> BadInput:
    return BadInput("{} has the key {} twice. Remove one.", where, key)


def json_entries(
    path: Path, text: str, is_header: Callable[[Iterable[str]], bool], audit: Audit
) -> Iterator[tuple[str, Any]]:
    """Each record with its place. One that cannot be read comes as a `BadInput`."""
    parser = _Parser()
    opening = [found[0] for found in islice(_FILLED_LINE.finditer(text), 5)]
    is_array = text.lstrip().startswith("[")
    whole = [isinstance(parser.line(path, 0, line), dict) for line in opening[: 5 * (not is_array)]]
    is_wrapped = bool(opening) and opening[0].rstrip().endswith(("[", "{"))
    if len(opening) > 1 and any(whole) and not is_wrapped:
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                where = tr("{}, line {}", path, number)
                yield parser.checked(where, parser.line(path, number, line))
        return
    documents = [*parser.documents(path, text)]
    if len(documents) == 1 and isinstance(only := documents[0], dict):
        if isinstance(only, _Twice):
            raise key_twice(path, only.key)
        if (records := _unwrapped(path, only, is_header, audit)) is None:
            yield parser.checked(tr("{}, line {}", path, 1), only)
            return
    else:
        records = [x for one in documents for x in (one if isinstance(one, list) else [one])]
    for number, record in enumerate(records, 1):
        yield parser.checked(tr("{}, record {}", path, number), record)


def _unwrapped(
    path: Path, outer: dict[str, Any], is_header: Callable[[Iterable[str]], bool], audit: Audit
) -> list[Any] | None:
    """None, if the object is itself the one record."""
    values = [*outer.values()]
    if values and all(isinstance(one, dict) and one for one in values):
        if is_header(outer) and all(key.isdigit() for one in values for key in one):
            rows = dict.fromkeys(key for one in values for key in one)  # pandas' default
            return [{name: one.get(row) for name, one in outer.items()} for row in rows]
        if not is_header(outer) and is_header(values[0]):
            return [{"id": key, **one} if type(one) is dict else one for key, one in outer.items()]
    names, body = outer.get("columns"), outer.get("data")
    if isinstance(names, list) and isinstance(body, list):  # pandas' `split`
        widths = {len(one) if isinstance(one, list) else -1 for one in body}
        if widths == {len(names)}:
            return [dict(zip(map(str, names), one, strict=True)) for one in body]
    lists = {key: one for key, one in outer.items() if isinstance(one, list) and one}
    columns = [one for one in lists.values() if isinstance(one[0], str)]
    if len(columns) == len(outer) > 1 and len({*map(len, columns)}) == 1 and is_header(outer):
        return [dict(zip(outer, row, strict=True)) for row in zip(*columns, strict=True)]
    held = [key for key, one in lists.items() if isinstance(one[0], dict)]
    held = [key for key in held if key.lower() in _WRAPPERS or is_header(lists[key][0])]
    if not held or (is_header(outer) and not is_header(lists[held[0]][0])):
        return None
    if len(held) > 1:
        raise BadInput(
            "{} has records under several keys: {}. Save each in a file of its own.",
            path,
            ", ".join(held),
        )
    for key in outer:
        if key not in (*held, "version"):
            example = tr("{}: {} is {!r}", path, key, str(outer[key])[:80])
            audit.note("left_out", "keys", tr("keys beside the records"), example)
    return lists[held[0]]
