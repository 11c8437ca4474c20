"""Turns declared arms into variants, and prepares the data of those that change it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from seatrial.core.errors import BadInput
from seatrial.core.spec import changed
from seatrial.core.store import Store
from seatrial.core.updates import Notice, Progress, Sink, Update
from seatrial.stages.data.contamination import Probe
from seatrial.stages.data.held_out import HELD_OUT, held_out_and_their_copies
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.data.stage import PreparedData, prepare_data
from seatrial.stages.pilot.spec import Arm
from seatrial.stages.pilot.variants import Variant, arm_shape, section
from seatrial.stages.train.setup import Setup

_NOISE_NOTE = (
    "The noise arms are our reading of TeleAI's positive-incentive noise, whose recipe is not "
    "public: Gaussian noise in training, as a share of each token's root mean square."
)


def ablation_variants(
    arms: Sequence[Arm],
    width: int,
    setup: Setup,
    corpus: tuple[DataSpec, tuple[Probe, ...]] | None,
    store: Store,
    out: Path,
    sink: Sink,
) -> Iterator[Variant]:
    for arm in arms:
        if reason := _why_pointless(arm, width, setup, corpus is not None):
            sink(Notice(f"The ablation {arm.name} was passed over: {reason}"))
            continue
        if any(key.startswith("train.noise.") for key in arm.changes):
            sink(Notice(_NOISE_NOTE))
        data = None
        if corpus and (changes := section(arm.changes, "data")):
            spec = changed(corpus[0], changes)
            data = _prepared(spec, corpus[1], setup, store, out / "data" / arm.name, sink)
        about = " ".join(f"{key}={_as_typed(value)}" for key, value in arm.changes.items())
        yield Variant(arm.name, about, changes=arm.changes, data=data)


def _why_pointless(arm: Arm, width: int, setup: Setup, has_corpus: bool) -> str | None:
    if section(arm.changes, "data"):
        has_list = has_corpus and (setup.data.folder / HELD_OUT).exists()
        return None if has_list else "this data has no list of its held-out documents."
    usual, vocab = setup.rung(width), setup.data.index.vocab
    try:
        shape = arm_shape(arm.changes, setup.model, setup.train, width, vocab)
    except BadInput as error:
        return str(error)
    if shape.is_pangu:
        shape = shape.model_copy(update={"activation": usual.activation, "tied": usual.tied})
    is_same = shape == usual and changed(setup.train, section(arm.changes, "train")) == setup.train
    return "it is the baseline." if is_same else None


def _prepared(
    spec: DataSpec, exam: tuple[Probe, ...], setup: Setup, store: Store, out: Path, sink: Sink
) -> PreparedData:
    """With the trial's tokenizer, and without the trial's held-out documents."""

    def progress_alone(update: Update) -> None:
        if isinstance(update, Progress):
            sink(update)

    shared = {"tokenizer": str(setup.data.tokenizer), "enabled": True}
    withheld = held_out_and_their_copies(setup.data.folder)
    spec, launcher = spec.model_copy(update=shared), setup.cluster.launcher
    return prepare_data(spec, store, out, progress_alone, exam, launcher, withheld)


def _as_typed(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_typed, value))}]"
    return (
        "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )
