"""A run's folder and identity: whether a command starts the run, resumes it or finds it done."""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, get_args

from filelock import FileLock, Timeout
from pydantic import ValidationError

from seatrial.checkpoint.tiers import TIERS_FILE
from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.core.results import CONFIG_FILE, RECIPE_FILE, REPORT_FILE, RESULT_FILE, Result
from seatrial.core.secrets import redacted
from seatrial.core.spec import Record
from seatrial.core.store import key_of
from seatrial.core.writing import sha256_of, write_atomically
from seatrial.model.weight_files import sampled_hash
from seatrial.stages.data.stage import files_hashes, source_hash
from seatrial.stages.data.tokenizer import load_tokenizer
from seatrial.stages.evaluate import exam_hash, find_model, load_exam
from seatrial.stages.posttrain.stage import inputs_hashes
from seatrial.stages.scaling.tables import results_in
from seatrial.stages.verdict.record import VERDICT_FILE, VERDICT_FOLDER
from seatrial.training.job import KERNELS_FILE
from seatrial.trial.spec import Request, Stage, TrialSpec

IDENTITY_FILE = "run.json"
CHILD_RUNS_FILE = "child_runs.jsonl"
LOG_FILE = "seatrial.log"
_LOCK_FILE = ".lock"
# Neither kind changes what is trained, so a resumed run may alter them.
_FREE_KEYS = (
    "home",
    "out",
    "ui.",
    "checkpoint.",
    "report.",
    "eval.batch_tokens",
    "eval.ranks",
    "eval.requests",
    "eval.timeout_seconds",
    "eval.shard",
    "eval.strict",
    "data.workers",
    "data.scheduler",
    "data.strict",
    "posttrain.strict",
    "compare.",
    "accept.",
    "calibration.",
    "log.",
    "schedule.",
    "multirun.",
    "screen.",
    "doctor.",
    "energy.",
    "faults.",
    "projection.",
    "device.",
    "scaling.devices",
    "scaling.strict",
    "plan.strict",
    "pilot.gate",
    "pilot.max_miss",
)
_SPEED_KEYS = (
    *("plan.", "parallel.", "launcher."),
    *("train.micro_batch", "train.compile", "posttrain.micro_batch"),
    *("train.kernels.", "train.export"),
)

_OUR_FOLDERS = get_args(Stage)
_OUR_FILES = (RESULT_FILE, CONFIG_FILE, REPORT_FILE)


class RunIdentity(Record):
    """`run.json`: a run's settings and the hash of its inputs. A resume must match them."""

    format: Literal[1] = 1
    id: str
    command: str
    settings: dict[str, Any]
    inputs_hash: str
    saves_elsewhere: bool = False

    @classmethod
    def of(cls, request: Request) -> "RunIdentity":
        settings = {k: v for k, v in request.spec.settings.items() if not k.startswith(_FREE_KEYS)}
        return cls(
            id=uuid.uuid4().hex,
            command=request.command,
            settings=redacted(settings),
            inputs_hash=_inputs_hash(request),
            saves_elsewhere=bool(request.spec.checkpoint.local),
        )

    @classmethod
    def read(cls, folder: Path) -> "RunIdentity | None":
        try:
            return cls.model_validate_json((folder / IDENTITY_FILE).read_bytes())
        except (OSError, ValidationError):
            return None

    def difference_from(self, later: "RunIdentity") -> str | None:
        """Why the later one cannot resume this run."""
        if self.command != later.command:
            return tr("it was `seatrial {}`", self.command)
        recipe = {k: v for k, v in later.settings.items() if not k.startswith(_SPEED_KEYS)}
        if difference := self.changed_setting(recipe):
            return difference
        return (
            None
            if later.inputs_hash == self.inputs_hash
            else tr("its input files have changed since")
        )

    def changed_setting(self, now: dict[str, Any]) -> str | None:
        # A newer key's default is what the versions before it did.
        before = TrialSpec().settings | self.settings
        # The first release wrote an unset overlap as false.
        if before.get("parallel.overlap") is False and now.get("parallel.overlap") is None:
            before = before | {"parallel.overlap": None}
        changes = (key for key, value in now.items() if before.get(key, value) != value)
        return next(
            (tr("it had {}={}, not {}", key, before[key], now[key]) for key in changes), None
        )


def _inputs_hash(request: Request) -> str:
    """Changes when any file that the user gave changes."""
    spec = request.spec
    parts = []
    if "data" in request.stages and (spec.data.path or spec.data.extra):
        parts.append(source_hash(spec.data, spec.store))
    if "data" in request.stages and spec.data.tokenizer:
        parts.append(load_tokenizer(spec.data.tokenizer).tokenizer.to_str())
    if "data" in request.stages:
        parts += files_hashes(spec.data)
    if request.trains and spec.train.init:
        parts.append(sampled_hash(find_model(spec.train.init, key="train.init")))
    if "posttrain" in request.stages:
        parts += inputs_hashes(spec.posttrain)
    if "eval" in request.stages and spec.eval.graph:
        parts.append(sha256_of(spec.eval.graph))
    if "scaling" in request.stages:
        tables = [one for one in (spec.scaling.table, spec.scaling.predict) if one]
        parts += [sha256_of(file) for one in tables for file in results_in(one) or [one]]
    parts += [key_of(arm.name, arm.changes) for arm in request.arms if not arm.is_shipped]
    if "eval" in request.stages and spec.eval.path:
        parts.append(exam_hash(load_exam(spec.eval, spec.store)))
    if "eval" in request.stages and spec.eval.model and not spec.eval.endpoint:
        parts += map(
            sha256_of, sorted(find_model(spec.eval.model, spec.eval.step).glob("*.safetensors"))
        )
    return key_of(parts)


def finished_result(request: Request) -> Result | None:
    """The result, if `out` holds this very run and it has ended. Refuses another run's folder."""
    if not request.out.exists():
        return None
    with locked(request.out):
        identity = RunIdentity.of(request)
        if (earlier := _resumable(request, identity)) and (result := _ended(request.out)):
            # An ended run's speed must not be shown as that of a layout which never ran.
            if difference := earlier.changed_setting(identity.settings):
                raise _another_run(request, difference)
            return result
    return None


@contextmanager
def open_run_folder(request: Request) -> Iterator[str]:
    """Holds the folder for this process, and gives the run's id, which a resumed run keeps."""
    request.out.mkdir(parents=True, exist_ok=True)
    with locked(request.out):
        identity = RunIdentity.of(request)
        if earlier := _resumable(request, identity):
            identity = identity.model_copy(update={"id": earlier.id})
        else:
            _clear(request.out)
        verdict = request.out / VERDICT_FOLDER / VERDICT_FILE
        if verdict.exists():  # an earlier attempt's
            verdict.unlink()
            verdict.with_name(REPORT_FILE).unlink(missing_ok=True)
        (request.out / REPORT_FILE).unlink(missing_ok=True)
        write_atomically(request.out / IDENTITY_FILE, identity.model_dump_json(indent=1))
        write_atomically(request.out / CONFIG_FILE, request.spec.to_yaml())
        yield identity.id


@contextmanager
def locked(out: Path) -> Iterator[None]:
    lock = FileLock(out / _LOCK_FILE)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise BadInput(
            "out={} is in use by another seatrial. Wait for it, or choose another out.", out
        ) from None
    try:
        yield
    finally:
        lock.release()


def is_in_use(folder: Path) -> bool:
    """Whether a trial holds it. Unlike taking the lock, this works in a read-only folder."""
    try:
        descriptor = os.open(folder / _LOCK_FILE, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        # On NFS only a shared lock can be taken through a descriptor that is open for reading.
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


def _ended(out: Path) -> Result | None:
    result = Result.read(out) if (out / RESULT_FILE).exists() else None
    return result if result and result.status in ("ok", "diverged") else None


def _clear(out: Path) -> None:
    """Deletes what would mislead a new run, and nothing that the user has put there."""
    for stale in [
        *(f"{name}/attempts" for name in _OUR_FOLDERS),
        "train/profile",
        "train/injected",
        *(f"posttrain/{phase}" for phase in ("learnability", "sft", "reward", "dpo")),
        *(f"posttrain/probe_{name}" for name in ("logic", "cognition", "understanding")),
    ]:
        shutil.rmtree(out / stale, ignore_errors=True)
    of_training = (f"train/{name}" for name in (TIERS_FILE, KERNELS_FILE, "fingerprint.json"))
    for stale in (RECIPE_FILE, CHILD_RUNS_FILE, *of_training):
        (out / stale).unlink(missing_ok=True)


def _another_run(request: Request, difference: str) -> BadInput:
    return BadInput("out={} holds another run: {}. Choose another out.", request.out, difference)


def _resumable(request: Request, identity: RunIdentity) -> RunIdentity | None:
    """The earlier identity if it is this run's, or None if the folder holds nothing to lose."""
    out = request.out
    if not (earlier := RunIdentity.read(out)):
        if theirs := [
            name for name in (IDENTITY_FILE, *_OUR_FILES, *_OUR_FOLDERS) if (out / name).exists()
        ]:
            raise BadInput(
                "out={} has a {} that a run would overwrite. Choose another out.", out, theirs[0]
            )
        return None
    difference = earlier.difference_from(identity)
    if difference is None:
        return earlier
    saved_elsewhere = earlier.saves_elsewhere and (
        (out / RECIPE_FILE).exists() or any(out.glob(f"posttrain/*/{TIERS_FILE}"))
    )
    if (
        _ended(out)
        or saved_elsewhere
        or any(out.glob("train/checkpoints/step-*"))
        or any(out.glob("posttrain/*/checkpoints/step-*"))
    ):
        raise _another_run(request, difference)
    return None
