"""`run.json`: what makes a run that run, so that another is never taken for it."""

import uuid
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from seatrial.core.files import sha256_of
from seatrial.core.secrets import redacted
from seatrial.core.spec import Record, changed
from seatrial.core.store import key_of
from seatrial.stages.data.corpus import Corpus, corpus_hash, find_corpora
from seatrial.stages.data.stage import files_hashes
from seatrial.stages.data.tokenizer import load_tokenizer
from seatrial.stages.evaluate.models import find_model
from seatrial.stages.evaluate.stage import exam_hash, load_exam
from seatrial.stages.posttrain.stage import inputs_hashes
from seatrial.stages.trial.spec import Request
from seatrial.stages.verdict.runs import BEFORE_THEY_WERE_KEYS

CLAIM_FILE = "run.json"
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

    @classmethod
    def of(cls, request: Request) -> "Claim":
        settings = {k: v for k, v in request.spec.settings.items() if not k.startswith(_FREE_KEYS)}
        return cls(
            id=uuid.uuid4().hex,
            command=request.command,
            settings=redacted(settings),
            inputs_hash=_inputs_hash(request),
            hashes_every_kind=True,
            saves_elsewhere=bool(request.spec.checkpoint.local),
        )

    @classmethod
    def read(cls, folder: Path) -> "Claim | None":
        try:
            return cls.model_validate_json((folder / CLAIM_FILE).read_bytes())
        except (OSError, ValidationError):
            return None

    @property
    def is_from_before(self) -> bool:
        return self.has_first_preset or "scaling.design" not in self.settings

    def difference_from(self, later: "Claim", request: Request) -> str | None:
        """Why the later claim, which is the request's, cannot resume this run."""
        if self.command != later.command:
            return f"it was `seatrial {self.command}`"
        recipe = {k: v for k, v in later.settings.items() if not k.startswith(_SPEED_KEYS)}
        if difference := self.changed_setting(recipe):
            return difference
        now = later.inputs_hash if self.hashes_every_kind else _inputs_hash(request, _FIRST_KINDS)
        return None if now == self.inputs_hash else "its input files have changed since"

    def changed_setting(self, now: dict[str, Any]) -> str | None:
        before = BEFORE_THEY_WERE_KEYS | self.settings
        changes = (key for key, value in now.items() if before.get(key, value) != value)
        return next((f"it had {key}={before[key]}, not {now[key]}" for key in changes), None)


def with_its_first_preset(request: Request) -> Request:
    """A run from before `scaling.design` goes on with the sizes that its preset had then."""
    claim = Claim.read(request.out)
    earlier = claim.settings if claim and claim.is_from_before else {}
    if earlier.get("preset_name") != request.spec.preset_name:
        return request
    kept = {key: earlier[key] for key in _RESIZED if key in earlier and not request.user_set(key)}
    return request.model_copy(update={"spec": changed(request.spec, kept)})


def _inputs_hash(request: Request, endings: tuple[str, ...] = ("",)) -> str:
    """Changes when any file that the user gave changes."""
    spec = request.spec
    parts = []
    if "data" in request.stages and (spec.data.path or spec.data.extra):
        files = find_corpora([spec.data.path, *spec.data.extra], spec.data.exclude).files
        parts.append(
            corpus_hash(Corpus([f for f in files if f.location.lower().endswith(endings)], []))
        )
    if "data" in request.stages and spec.data.tokenizer:
        parts.append(load_tokenizer(spec.data.tokenizer).tokenizer.to_str())
    if "data" in request.stages:
        parts += files_hashes(spec.data)
    if "posttrain" in request.stages:
        parts += inputs_hashes(spec.posttrain)
    if "eval" in request.stages and spec.eval.graph:
        parts.append(sha256_of(spec.eval.graph))
    if "scaling" in request.stages:
        parts += [sha256_of(one) for one in (spec.scaling.table, spec.scaling.predict) if one]
    parts += [key_of(arm.name, arm.changes) for arm in request.arms if not arm.is_shipped]
    if "eval" in request.stages and spec.eval.path:
        parts.append(exam_hash(load_exam(spec.eval, spec.store)))
    if "eval" in request.stages and spec.eval.model:
        parts += map(
            sha256_of, sorted(find_model(spec.eval.model, spec.eval.step).glob("*.safetensors"))
        )
    return key_of(parts)
