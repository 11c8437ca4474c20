"""Chooses a job's kernels: of each kind, the backend's first that every rank finds to be right."""

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from seatrial.backends.kernels.check import error_of, shortened
from seatrial.backends.kernels.plain import Kernels
from seatrial.backends.kernels.portable import portable_kernels
from seatrial.backends.kernels.spec import KINDS, PLAIN, Kernel, KernelSpec, Kind, Need
from seatrial.backends.protocol import Backend
from seatrial.core.errors import BadInput, RunFailed, first_line
from seatrial.core.events import Warned
from seatrial.core.messages import tr
from seatrial.core.spec import Record, Translatable, WithMessages
from seatrial.core.writing import read_record, write_atomically
from seatrial.distributed.mesh import Split
from seatrial.distributed.rank import Rank
from seatrial.files.visibility import refresh
from seatrial.training.job import TrainJob


class ChosenKernels(Record):
    """`kernels.json`. A resumed run takes the same ones, so that it keeps its bits."""

    format: Literal[1] = 1
    names: dict[str, str]
    is_compiled: bool
    """Other kernels suit a compiled run."""


class _Offers(Record):
    names: dict[str, list[str]]


class _Flaw(Record):
    is_wrong: bool
    """It ran, and gave other numbers."""
    reason: Translatable


class _Flaws(WithMessages):
    flaws: list[_Flaw | None]
    sizes: str
    """Uneven shards make ranks check at different ones."""


def offered_kernels(backend: Backend, need: Need) -> list[Kernel]:
    if own := getattr(backend, "kernels", None):  # optional, so not in the protocol
        return list(own(need))
    return list(portable_kernels(need, backend.capabilities.fused_optimizer))


def need_of(job: TrainJob, split: Split, is_compiled: bool) -> Need:
    shape, tensor = job.shape, split.tensor
    heads = shape.heads // tensor.size // split.ulysses.size
    kv_heads = shape.kv_heads // tensor.size // split.ulysses.size
    return Need(
        precision=job.precision,
        seq_len=job.seq_len,
        hidden=shape.hidden,
        ffn=len(tensor.share(shape.ffn)),
        vocab=len(tensor.share(shape.vocab)),
        heads=heads,
        kv_heads=kv_heads if kv_heads and heads % kv_heads == 0 else 1,
        head_size=shape.head_size,
        experts=shape.experts // split.expert.size,
        is_compiled=is_compiled,
        is_ragged=job.tuning is not None or job.document_end is not None,
    )


def choose_kernels(job: TrainJob, rank: Rank, need: Need) -> tuple[Kernels, KernelSpec]:
    """The functions, and their names. Every rank must call it, and all choose alike."""
    offered = {(one.kind, one.name): one for one in offered_kernels(rank.backend, need)}
    tried = _in_order(job, rank, [*offered], need)
    checked = [(kind, name) for kind, names in tried.items() for name in names if name != PLAIN]
    short = shortened(need)
    mine = _Flaws(flaws=[_flaw_of(offered[key], short, rank) for key in checked], sizes=repr(short))
    everyone = rank.gathered(mine)
    by_rank, sizes = [one.flaws for one in everyone], [one.sizes for one in everyone]
    flaws = dict(zip(checked, zip(*by_rank, strict=True), strict=True))
    kernels, chosen = Kernels(), {}
    for kind, names in tried.items():
        for name in names:
            if not any(found := flaws.get((kind, name), ())):
                chosen[kind] = name
                break
            _object(rank, kind, name, found, sizes, has_another=name != names[-1])
        if chosen[kind] != PLAIN:
            setattr(kernels, kind, offered[kind, chosen[kind]].function)
    if job.kernels_file and rank.index == 0:
        record = ChosenKernels(names=chosen, is_compiled=need.is_compiled)  # type: ignore[arg-type]
        write_atomically(job.kernels_file, record.model_dump_json())
    return kernels, KernelSpec(**chosen)


def _kinds_in(job: TrainJob) -> list[Kind]:
    shape = job.shape
    unused = {
        "fp8": job.precision != "fp8",
        "norm": shape.is_pangu,
        "rope": shape.is_pangu,
        "swiglu": not shape.is_gated,
        "masked_attention": not job.masks_attention,
        "loss": job.tuning is not None,
        "grouped_matmul": not shape.experts,
    }
    return [kind for kind in KINDS if not unused.get(kind)]


def _in_order(
    job: TrainJob, rank: Rank, own: list[tuple[Kind, str]], need: Need
) -> dict[Kind, list[str]]:
    """For each kind, the names that every rank has, in rank 0's order, up to the plain form."""
    before = _chosen_before(job.kernels_file, need) if rank.index == 0 else {}
    mine: dict[str, list[str]] = {}
    for kind in _kinds_in(job):
        names = [name for of_kind, name in own if of_kind == kind] + [PLAIN] * (kind != "fp8")
        mine[kind] = sorted(dict.fromkeys(names), key=before.get(kind, "").__ne__)
    everyone, tried = [one.names for one in rank.gathered(_Offers(names=mine))], {}
    for kind in _kinds_in(job):
        names = [name for name in everyone[0][kind] if all(name in one[kind] for one in everyone)]
        if not names:
            raise BadInput("This device has no {}. Set train.precision={}.", "fp8", "bf16")
        if (wanted := getattr(job.kernels, kind)) and wanted.lower() not in names:
            raise BadInput(
                "train.kernels.{}={} is not offered for this run. Set it to {}.",
                kind,
                wanted,
                tr(" or ").join(names),
            )
        last = names.index(PLAIN) + 1 if PLAIN in names else None
        tried[kind] = [wanted.lower()] if wanted else names[:last]
    return tried


def _chosen_before(file: Path | None, need: Need) -> dict[str, str]:
    if file is None:
        return {}
    refresh([file.parent])
    record = read_record(file, ChosenKernels)
    return record.names if record and record.is_compiled == need.is_compiled else {}


def _flaw_of(kernel: Kernel, need: Need, rank: Rank) -> _Flaw | None:
    rank.heartbeat.progress()
    try:
        error = error_of(kernel, need, rank.device)
    except Exception as failure:  # a vendor's library, in a version that lacks the operator
        traceback.print_exc()
        return _Flaw(is_wrong=False, reason=first_line(failure))
    if error <= 1:
        return None
    return _Flaw(is_wrong=True, reason=tr("its error is {:.3g} times what rounding allows", error))


def _object(
    rank: Rank,
    kind: Kind,
    name: str,
    by_rank: Sequence[_Flaw | None],
    sizes: list[str],
    has_another: bool,
) -> None:
    """A kernel that is wrong everywhere may be our fault. If only here and there, a device's."""
    flawed = {index: flaw for index, flaw in enumerate(by_rank) if flaw}
    right_at = {own for own, flaw in zip(sizes, by_rank, strict=True) if not flaw}
    index = max(flawed, key=lambda one: (flawed[one].is_wrong, sizes[one] in right_at))
    problem = tr(
        "The {} kernel {} failed its check on rank {}: {}.",
        kind,
        name,
        index,
        flawed[index].reason.rstrip(".") if not flawed[index].is_wrong else flawed[index].reason,
    )
    is_device = flawed[index].is_wrong and sizes[index] in right_at
    if not has_another:
        fix = "train.precision" if kind == "fp8" else f"train.kernels.{kind}"
        raise (RunFailed if is_device else BadInput)("{} Change {}.", problem, fix)
    message = tr("{} The run goes on without it, and may be slower.", problem)
    alarm: Literal["device_alarm"] | None = "device_alarm" if is_device else None
    rank.emit(Warned(message=message, alarm=alarm, rank=index if is_device else None))
