"""A run's folder: whose it is, and whether this command starts it, resumes it or finds it done."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from filelock import FileLock, Timeout

from seatrial.core.errors import BadInput
from seatrial.core.files import write_atomically
from seatrial.core.results import CONFIG_FILE, RECIPE_FILE, RESULT_FILE, Result
from seatrial.stages.train.tiers import TIERS_FILE
from seatrial.stages.trial.claim import CLAIM_FILE, Claim
from seatrial.stages.trial.spec import Request, Stage
from seatrial.stages.verdict.record import VERDICT_FILE, VERDICT_FOLDER

_OUR_FOLDERS = get_args(Stage)
_OUR_FILES = (RESULT_FILE, CONFIG_FILE, "report.html")


def finished_result(request: Request) -> Result | None:
    """The result, if `out` holds this very run and it has ended. Refuses another run's folder."""
    if not request.out.exists():
        return None
    with _locked(request):
        claim = Claim.of(request)
        if (earlier := _resumable(request, claim)) and (result := _ended(request.out)):
            # An ended run's speed must not be shown as that of a layout which never ran.
            if difference := earlier.changed_setting(claim.settings):
                raise _another_run(request, difference)
            return result
    return None


@contextmanager
def claimed(request: Request) -> Iterator[str]:
    """Holds the folder for this process, and gives the run's id, which a resumed run keeps."""
    request.out.mkdir(parents=True, exist_ok=True)
    with _locked(request):
        claim = Claim.of(request)
        if earlier := _resumable(request, claim):
            claim = claim.model_copy(
                update={"id": earlier.id, "has_first_preset": earlier.is_from_before}
            )
        else:
            _clear(request.out)
        if (
            verdict := request.out / VERDICT_FOLDER / VERDICT_FILE
        ).exists():  # an earlier attempt's
            verdict.unlink()
            verdict.with_name("report.html").unlink(missing_ok=True)
        write_atomically(request.out / CLAIM_FILE, claim.model_dump_json(indent=1))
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


def _ended(out: Path) -> Result | None:
    result = Result.read(out) if (out / RESULT_FILE).exists() else None
    return result if result and result.status in ("ok", "diverged") else None


def _clear(out: Path) -> None:
    """Only of what would mislead a new run, and of nothing that the user has put there since."""
    for stale in [
        *(f"{name}/attempts" for name in _OUR_FOLDERS),
        "train/profile",
        "train/injected",
        *(f"posttrain/{phase}" for phase in ("learnability", "sft", "reward", "dpo")),
    ]:
        shutil.rmtree(out / stale, ignore_errors=True)
    for stale in (RECIPE_FILE, f"train/{TIERS_FILE}", "train/fingerprint.json"):
        (out / stale).unlink(missing_ok=True)


def _another_run(request: Request, difference: str) -> BadInput:
    return BadInput(f"out={request.out} holds another run: {difference}. Choose another out.")


def _resumable(request: Request, claim: Claim) -> Claim | None:
    """The earlier claim if it is for the same run, or None if the folder holds nothing to lose."""
    out = request.out
    if not (earlier := Claim.read(out)):
        if theirs := [
            name for name in (CLAIM_FILE, *_OUR_FILES, *_OUR_FOLDERS) if (out / name).exists()
        ]:
            raise BadInput(
                f"out={out} has a {theirs[0]} that a run would overwrite. Choose another out."
            )
        return None
    difference = earlier.difference_from(claim, request)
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
