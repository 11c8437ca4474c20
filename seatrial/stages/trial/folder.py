"""A run's folder: whose it is, and whether this command starts it, resumes it or finds it done."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import ValidationError

from seatrial.core.errors import BadInput
from seatrial.core.files import write_atomically
from seatrial.core.results import CONFIG_FILE, RECIPE_FILE, RESULT_FILE, Result
from seatrial.core.secrets import redacted
from seatrial.core.spec import Record, changed
from seatrial.stages.train.tiers import TIERS_FILE
from seatrial.stages.trial.preflight import inputs_hash
from seatrial.stages.trial.spec import Request

_CLAIM_FILE = "run.json"
_OUR_FOLDERS = (
    "doctor",
    "data",
    "scaling",
    "pilot",
    "plan",
    "train",
    "speedup",
    "eval",
    "posttrain",
)
_OUR_FILES = (RESULT_FILE, CONFIG_FILE, "report.html")
# Neither kind changes what is trained, so a resumed run may alter them.
_FREE_KEYS = (
    "home",
    "out",
    "ui.",
    "checkpoint.",
    "report.",
    "eval.batch_tokens",
    "eval.ranks",
    "data.workers",
    "data.scheduler",
    "data.strict",
    "compare.",
    "schedule.",
    "multirun.",
    "doctor.",
    "energy.",
    "faults.",
    "projection.",
    "device.",
    "scaling.devices",
    "pilot.gate",
    "pilot.max_miss",
)
_SPEED_KEYS = (
    *("plan.", "parallel.", "launcher."),
    *("train.micro_batch", "train.compile", "posttrain.micro_batch"),
)
_RESIZED = (
    *("data.vocab", "scaling.widths", "scaling.tokens", "scaling.candidates", "pilot.tokens"),
    *("train.budget_flops", "train.seq_len", "train.global_batch", "train.val_sequences"),
)
_FIRST_KINDS = (".txt", ".text", ".md", ".markdown", ".html", ".htm", ".xhtml", ".jsonl", ".ndjson")


class Claim(Record):
    format: Literal[1] = 1
    id: str
    command: str
    settings: dict[str, Any]
    inputs_hash: str
    saves_elsewhere: bool = False
    has_first_preset: bool = False
    hashes_every_kind: bool = False
    """Without it, only the corpus's files of `_FIRST_KINDS` are in the hash."""

    @property
    def is_from_before(self) -> bool:
        return self.has_first_preset or "scaling.design" not in self.settings


def with_its_first_preset(request: Request) -> Request:
    """A run from before `scaling.design` goes on with the sizes that its preset had then."""
    try:
        claim = Claim.model_validate_json((request.out / _CLAIM_FILE).read_bytes())
    except (OSError, ValidationError):
        return request
    earlier = claim.settings
    if not claim.is_from_before or earlier.get("preset_name") != request.spec.preset_name:
        return request
    kept = {key: earlier[key] for key in _RESIZED if key in earlier and not request.user_set(key)}
    return request.model_copy(update={"spec": changed(request.spec, kept)})


def finished_result(request: Request) -> Result | None:
    """The result, if `out` holds this very run and it has ended. Refuses another run's folder."""
    if not request.out.exists():
        return None
    with _locked(request):
        claim = _claim_for(request)
        if (earlier := _resumable(request, claim)) and (request.out / RESULT_FILE).exists():
            result = Result.read(request.out)
            if result.status in ("ok", "diverged"):
                # An ended run's speed must not be shown as that of a layout which never ran.
                if difference := _changed(earlier.settings, claim.settings):
                    raise _another_run(request, difference)
                return result
    return None


@contextmanager
def claimed(request: Request) -> Iterator[str]:
    """Holds the folder for this process, and gives the run's id, which a resumed run keeps."""
    request.out.mkdir(parents=True, exist_ok=True)
    with _locked(request):
        claim = _claim_for(request)
        if earlier := _resumable(request, claim):
            claim = claim.model_copy(
                update={"id": earlier.id, "has_first_preset": earlier.is_from_before}
            )
        else:
            # Only what would mislead this run, and nothing that the user has put there since.
            for stale in [
                *(f"{name}/attempts" for name in _OUR_FOLDERS),
                "train/profile",
                "train/injected",
                *(f"posttrain/{phase}" for phase in ("learnability", "sft", "reward", "dpo")),
            ]:
                shutil.rmtree(request.out / stale, ignore_errors=True)
            for stale in (RECIPE_FILE, f"train/{TIERS_FILE}", "train/fingerprint.json"):
                (request.out / stale).unlink(missing_ok=True)
        write_atomically(request.out / _CLAIM_FILE, claim.model_dump_json(indent=1))
        write_atomically(request.out / CONFIG_FILE, request.spec.to_yaml())
        yield claim.id


@contextmanager
def _locked(request: Request) -> Iterator[None]:
    lock = FileLock(request.out / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise BadInput(
            f"out={request.out} is in use by another seatrial. Wait for it, or choose another out."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _another_run(request: Request, difference: str) -> BadInput:
    return BadInput(f"out={request.out} holds another run: {difference}. Choose another out.")


def _claim_for(request: Request) -> Claim:
    settings = {k: v for k, v in request.spec.settings.items() if not k.startswith(_FREE_KEYS)}
    return Claim(
        id=uuid.uuid4().hex,
        command=request.command,
        settings=redacted(settings),
        inputs_hash=inputs_hash(request),
        hashes_every_kind=True,
        saves_elsewhere=bool(request.spec.checkpoint.local),
    )


def _resumable(request: Request, claim: Claim) -> Claim | None:
    """The earlier claim if it is for the same run, or None if the folder holds nothing to lose."""
    out = request.out
    try:
        earlier = Claim.model_validate_json((out / _CLAIM_FILE).read_bytes())
    except (OSError, ValidationError):
        if theirs := [
            name for name in (_CLAIM_FILE, *_OUR_FILES, *_OUR_FOLDERS) if (out / name).exists()
        ]:
            raise BadInput(
                f"out={out} has a {theirs[0]} that a run would overwrite. Choose another out."
            ) from None
        return None
    if not earlier.hashes_every_kind:
        claim = claim.model_copy(update={"inputs_hash": inputs_hash(request, _FIRST_KINDS)})
    difference = _difference(earlier, claim)
    if difference is None:
        return earlier
    ended = (out / RESULT_FILE).exists() and Result.read(out).status in ("ok", "diverged")
    saved_elsewhere = earlier.saves_elsewhere and (
        (out / RECIPE_FILE).exists() or any(out.glob(f"posttrain/*/{TIERS_FILE}"))
    )
    if (
        ended
        or saved_elsewhere
        or any(out.glob("train/checkpoints/step-*"))
        or any(out.glob("posttrain/*/checkpoints/step-*"))
    ):
        raise _another_run(request, difference)
    return None


def _difference(earlier: Claim, claim: Claim) -> str | None:
    if earlier.command != claim.command:
        return f"it was `seatrial {earlier.command}`"
    recipe = {k: v for k, v in claim.settings.items() if not k.startswith(_SPEED_KEYS)}
    if difference := _changed(earlier.settings, recipe):
        return difference
    if earlier.inputs_hash != claim.inputs_hash:
        return "its input files have changed since"
    return None


def _changed(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    before = {"posttrain.enabled": False, "eval.graph": None} | before  # older claims lack them
    changes = (key for key, value in now.items() if before.get(key, value) != value)
    return next((f"it had {key}={before[key]}, not {now[key]}" for key in changes), None)
