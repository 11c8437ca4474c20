"""Copies what judging needs of a run into a pack, without the buyer's text.

Files, settings and the words of messages all pass an allow-list, so what a later version adds to a
run stays out until it is named here.
"""

import json
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from seatrial.core.errors import BadInput
from seatrial.core.events import (
    Event,
    EventReader,
    Failed,
    Interrupted,
    Isolated,
    Joined,
    Warned,
    attempts_in,
    event_file,
    heard_file,
)
from seatrial.core.messages import Message, as_json, chinese, from_json, tr
from seatrial.core.results import CONFIG_FILE, RECIPE_FILE, RESULT_FILE, Result
from seatrial.core.secrets import redact, redacted
from seatrial.core.spec import flattened
from seatrial.core.text import read_text
from seatrial.core.writing import folder_in_one_piece, read_record, write_atomically
from seatrial.stages.screen.record import Screen
from seatrial.stages.train.stability import Timeline
from seatrial.stages.verdict.runs import NEEDED_FILES

LEFT_OUT = "…"

_PREDICTIONS, _TIMELINE = "eval/predictions", "train/timeline"
_NAMED_FILES = (*NEEDED_FILES, _TIMELINE, "plan/layouts", "drill/faults")
_WHOLE_STAGES = ("screen", "doctor", "speedup")
_SUFFIXES = (".json", ".csv", ".yaml", ".txt")
_READ_BY_PATH = {"train/recipe": RECIPE_FILE, _TIMELINE: "train/timeline.json"}
# With the marks, the share of each letter would give away much of the key.
_TELLING_METRICS = "eval/chosen/"

_TEXT_SETTINGS = (
    *("data.path", "data.extra", "data.tokenizer", "data.sensitive_words", "data.classifier"),
    *("eval.path", "eval.graph", "eval.template", "eval.model", "train.init"),
    *("posttrain.enabled", "posttrain.model", "posttrain.sft", "posttrain.preferences"),
)
_KEPT_SETTINGS = re.compile(
    r"(workload|backend|device|doctor|screen|model|train|parallel|faults|drill|speedup)(\..+)?"
    r"|preset(_name)?|launcher(\.(name|hosts|exclude|partition|gres))?|data\.(source|mask|filters)"
    r"|eval\.(name|split|subjects|subject_names|protocol|precision)|scaling\.(design|form)"
    r"|plan\.trainer|pilot\.rank_by|compare\.(judge|rank_by)|report\.language|schedule\.(timezone|notify)"
    r"|schedule\.\w+\.cron|log\.(format|operation)|bundle\.forms"
)
# The verdict's rules search for most of these.
_OF_THE_MACHINE = re.compile(
    r"is in use by .*may be too low|is left out from now on|is a straggler|^Silent corruption at"
    r"|^Rank \d+'s device reported |^Device .* \(rank \d+\) reports |^(Device|The link) .* is slow:"
    r"|^The checkpoint of step \d+ could not be written|uncorrected memory error"
    r"|^The (checkpoint|durable copy of) \S+ is damaged|^The drill's |^The doctor measured nothing"
    r"|^This is not the standard workload |^fp8 was not measured"
)
_FIGURE = r"[-+]?(\d{1,3}(,\d{3})+|\d{1,9})(\.\d+)?(e[-+]?\d+)?[%kKMBT]?|nan|inf|true|false"
_HARMLESS = re.compile(rf"({_FIGURE})|[a-z_.]+=({_FIGURE})?|\W*")
_SLOT = re.compile(r"\{[^{}]{0,24}\}")


def copy_evidence(run: Path, to: Path) -> None:
    """Replaces `to`. `run` may also hold repeats, in the folders just below it."""
    repeats = [] if (run / RESULT_FILE).exists() else sorted(run.glob(f"*/{RESULT_FILE}"))
    with folder_in_one_piece(to) as draft:
        for folder in [file.parent for file in repeats] or [run]:
            if (folder / RESULT_FILE).is_symlink() or (folder != run and folder.is_symlink()):
                raise BadInput(
                    "{} is reached through a link, which a pack does not follow. Copy it there.",
                    folder / RESULT_FILE,
                )
            _copy_run(folder, draft / folder.relative_to(run))


def is_inside(name: str) -> bool:
    """Whether a path, as another party wrote it, stays in the folder that it starts from."""
    return not re.search(r"[\\\0]|^[A-Za-z]:", name) and {"", ".", ".."}.isdisjoint(name.split("/"))


@dataclass
class _Censor:
    """Messages can quote a file's name, a table's cell or a log's line in their arguments."""

    has_text: bool
    """Whether the run read any of the buyer's. If not, it has none to quote."""
    trusted: set[str] = field(default_factory=set)
    """What the screen, the launcher and the trainer said of the machine."""

    def __call__(self, text: str) -> str:
        if not self.has_text:
            return redact(text)
        masked = self._masked(text)
        # A quoted line must not pass for a notice of ours. The first release stored no ids.
        wording = masked if isinstance(text, Message) and _is_ours(text.id) else text
        return redact(text if _OF_THE_MACHINE.search(wording) else masked)

    def _masked(self, text: str) -> str:
        if text in self.trusted or _HARMLESS.fullmatch(text):
            return text
        if not isinstance(text, Message):
            return text if _is_ours(text) else LEFT_OUT
        if not (_is_ours(text.id) or _HARMLESS.fullmatch(_SLOT.sub("", text.id))):
            return LEFT_OUT
        # Not `tr`: the arguments are formatted already.
        return from_json([text.id, *(as_json(self._masked(x)) for x in text.args)]) or LEFT_OUT


@cache
def _is_ours(msgid: str) -> bool:
    """The catalogue lists all our own words. It translates some punctuation too."""
    has_words = re.search("[A-Za-z]{2}", _SLOT.sub("", msgid))
    return bool(has_words) and "".join(piece for piece, _ in chinese(tr(msgid))) != msgid


def _copy_run(run: Path, to: Path) -> None:
    result, config = Result.read(run), _config_of(run)
    settings = dict(flattened(config or {}))
    censor = _Censor(not config or result.is_imported or any(map(settings.get, _TEXT_SETTINGS)))
    if config:
        kept = redacted(_kept_settings(config))
        write_atomically(
            to / CONFIG_FILE, yaml.safe_dump(kept, allow_unicode=True, sort_keys=False)
        )
    _copy_events(run, to, censor)
    for receipt in run.glob("train/injected/[0-9]*.json"):
        _copy_file(run, to, receipt.relative_to(run).as_posix())
    files = _copy_files(run, to, result, censor)
    if "screen/screen" in files and (screen := read_record(to / files["screen/screen"], Screen)):
        censor.trusted.update(screen.unjudged)
    if result.error and result.stopped_in in ("screen", "doctor"):
        censor.trusted.add(result.error)
    figures = [name for name in result.metrics if not name.startswith(_TELLING_METRICS)]
    changes = {
        "error": result.error and censor(result.error),
        "command": _kept_command(result.command),
        "metrics": {name: result.metrics[name] for name in figures},
        "basis": {name: result.basis[name] for name in figures if name in result.basis},
        "files": files,
        "notices": [one for one in map(censor, result.notices) if one != LEFT_OUT],
    }
    result.model_copy(update=changes).write(to)


def _own_file(run: Path, name: str) -> Path | None:
    """None, unless it is a plain file in the run's folder, with no link on the way."""
    with suppress(OSError, ValueError, RuntimeError):
        if is_inside(name) and (file := run.resolve() / name).resolve() == file and file.is_file():
            return file
    return None


def _copy_file(run: Path, to: Path, name: str) -> bool:
    if file := _own_file(run, name):
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, to / name)
    return bool(file)


def _copy_files(run: Path, to: Path, result: Result, censor: _Censor) -> dict[str, str]:
    files = {}
    for name, path in (_READ_BY_PATH | result.files).items():
        is_copied = False
        if _is_wanted(name, PurePosixPath(path)) and (file := _own_file(run, path)):
            if name == _PREDICTIONS:
                is_copied = _copy_marks(file, to / path)
            elif name == _TIMELINE:
                is_copied = _copy_timeline(file, to / path, censor)
            else:
                is_copied = _copy_file(run, to, path)
        # A needed file that is lost stays listed, lest it be judged as one that was never made.
        if name in result.files and (is_copied or name in NEEDED_FILES):
            files[name] = path if is_copied else name
    return {name: files[name] for name in result.files if name in files}


def _is_wanted(name: str, path: PurePosixPath) -> bool:
    """An allowed name must not lead to another stage's file, or to a log."""
    stage = name.partition("/")[0]
    if str(path.parent) != ("train" if stage == "drill" else stage) or path.name.startswith("."):
        return False
    if name == _PREDICTIONS:
        return path.suffix == ".jsonl"
    return path.suffix in _SUFFIXES and (name in _NAMED_FILES or stage in _WHOLE_STAGES)


def _copy_marks(file: Path, to: Path) -> bool:
    try:
        rows = [_marks(json.loads(line)) for line in read_text(file).split("\n") if line.strip()]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False
    write_atomically(to, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return True


def _marks(row: dict[str, Any]) -> dict[str, Any]:
    """Every question's answer becomes the word `right`, so that a mark is all that is left."""
    are_right = {
        way: row[way] == row["answer"]
        for way in ("prediction", "cloze_prediction")
        if row.get(way) and row.get("answer")
    }
    if "prediction" not in are_right and row.get("is_right") is not None:
        are_right["prediction"] = bool(row["is_right"])
    marks = {way: "right" if is_right else "wrong" for way, is_right in are_right.items()}
    return {"subject": row["subject"], "id": row["id"], **marks, "answer": "right"}


def _copy_timeline(file: Path, to: Path, censor: _Censor) -> bool:
    if timeline := read_record(file, Timeline):
        marks = [one.model_copy(update={"message": censor(one.message)}) for one in timeline.marks]
        write_atomically(to, timeline.model_copy(update={"marks": marks}).model_dump_json())
    return bool(timeline)


def _copy_events(run: Path, to: Path, censor: _Censor) -> None:
    for name in _event_files(run):
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        with (to / name).open("w", encoding="utf-8", newline="\n") as copy:
            for event in EventReader(run / name).new_events():
                copy.write(_kept_event(event, censor).model_dump_json() + "\n")


def _event_files(run: Path) -> Iterator[str]:
    """Those that `read_events` reads."""
    train = Path("train")
    for attempt in attempts_in(run / train):
        of_rank = (event_file(train, attempt, 0), heard_file(train, attempt, 0))
        for copies in ([event_file(train, attempt, None)], of_rank):
            if names := [one.as_posix() for one in copies if _own_file(run, one.as_posix())]:
                yield max(names, key=lambda name: (run / name).stat().st_size)


def _kept_event(event: Event, censor: _Censor) -> Event:
    if isinstance(event, Joined):
        return event.model_copy(update={"variables": redacted(event.variables)})
    if not isinstance(event, Warned | Isolated | Interrupted | Failed):
        return event
    # An error of unknown cause is a library's, which may quote whatever it was given.
    if isinstance(event, Warned | Isolated) or event.cause != "error":
        censor.trusted.add(event.message)
    return event.model_copy(update={"message": censor(event.message)})


def _config_of(run: Path) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError, yaml.YAMLError):
        if file := _own_file(run, CONFIG_FILE):
            text = read_text(file)
            # Nested aliases can stand for more settings than memory holds.
            if not any(isinstance(one, yaml.AliasToken) for one in yaml.scan(text)):
                config = yaml.safe_load(text)
                return config if isinstance(config, dict) else None
    return None


def _kept_settings(value: Any, key: str = "") -> Any:
    """Paths, addresses, shell lines and templates go. Whether each was set still shows."""
    if isinstance(value, dict):
        return {k: _kept_settings(one, f"{key}.{k}".lstrip(".")) for k, one in value.items()}
    if isinstance(value, list):
        return [_kept_settings(one, key) for one in value]
    is_kept = not value or isinstance(value, int | float) or _is_kept_setting(key)
    return value if is_kept else LEFT_OUT


def _is_kept_setting(key: str) -> bool:
    return key != "train.init" and bool(_KEPT_SETTINGS.fullmatch(key))


def _kept_command(command: str) -> str:
    try:
        words = shlex.split(command)
    except ValueError:
        words = command.split()[:2]
    words[2:] = map(kept_override, words[2:])
    return " ".join(one if one.endswith(LEFT_OUT) else shlex.quote(one) for one in words)


def kept_override(word: str) -> str:
    key, equals, value = redact(word).partition("=")
    if not ((equals or key.startswith("~")) and re.fullmatch(r"[-+~\w.]+", key, re.ASCII)):
        return LEFT_OUT
    is_kept = "{" not in value and (_is_kept_setting(key) or _HARMLESS.fullmatch(value))
    return f"{key}{equals}{value if is_kept else LEFT_OUT}"
