"""A spam or quality classifier: logistic regression on hashed 1- to 3-grams of characters."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from seatrial.core.errors import BadInput
from seatrial.core.messages import ngettext, tr
from seatrial.core.writing import draft_of, obey_umask
from seatrial.files.audit import Audit
from seatrial.files.names import column_name, columns_of
from seatrial.files.tables import read_table
from seatrial.stages.data.normalising import normalise
from seatrial.stages.data.signatures import characters_of, run_hashes

FEATURES = 2**20
_FORMAT = "seatrial-classifier-1"
_JUDGED_CHARS = 4000

_LEAST_EXAMPLES, _HELD_OUT_EVERY = 5, 5
_BAD_LABELS = ("spam", "bad", "low", "junk", "drop", "ad", "垃圾", "广告", "低质", "差")
_WEAK_PULL = 100.0


def features_of(text: str) -> NDArray[np.int64]:
    """A text's hashed n-grams. Each counts 1/√(their number), so that length does not decide."""
    characters = characters_of(text[:_JUDGED_CHARS].lower())
    hashes = np.concatenate([run_hashes(characters, length) for length in (1, 2, 3)])
    return np.unique((hashes >> np.uint64(32)).astype(np.int64) % FEATURES)


def chance_of_bad(weights: NDArray[np.float32], text: str) -> float:
    """The last weight is the bias."""
    found = features_of(text)
    logit = weights[found].sum(dtype=np.float64) / max(1, len(found)) ** 0.5 + weights[-1]
    return float(0.5 + 0.5 * np.tanh(logit / 2))


def save_classifier(weights: NDArray[np.float32], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({"weights": weights}, draft := draft_of(path), {"format": _FORMAT})
    draft.replace(path)
    obey_umask(path)


def load_classifier(path: Path) -> NDArray[np.float32]:
    try:
        with safe_open(path, "numpy") as file:
            if (file.metadata() or {}).get("format") != _FORMAT:
                raise ValueError(tr("it has another format"))
            if (weights := file.get_tensor("weights")).shape != (FEATURES + 1,):
                raise ValueError(tr("it has another size"))
            return weights
    except (OSError, ValueError, SafetensorError) as error:
        raise BadInput(
            "data.classifier={} cannot be loaded: {}. Make one with `seatrial classifier`.",
            path,
            error,
        ) from None


@dataclass(frozen=True)
class ClassifierReport:
    """The shares are of a fifth of the examples, judged by a classifier trained on the rest."""

    examples: int
    held_out: int
    bad_dropped: float
    good_dropped: float


def train_classifier(
    examples: Path, out: Path, bad_labels: Sequence[str] = (), audit: Audit | None = None
) -> ClassifierReport:
    """Without an `audit`, a bad row refuses the table."""
    if out.exists() and out.suffix != ".safetensors":
        raise BadInput("{} exists, and is no classifier. Give a new NAME.safetensors.", out)
    labels = _read(examples, audit or Audit(strict=True))
    names = Counter(labels.values())
    bad = set(map(_label, bad_labels)) or names.keys() & set(_BAD_LABELS)
    if not bad or bad - names.keys():
        listed = ", ".join(name for name, _ in names.most_common(20))
        raise BadInput(
            "{} has the labels {}. Say which to drop, with --drop LABEL.", examples, listed
        )
    good, spam = ([t for t in labels if (labels[t] in bad) == is_bad] for is_bad in (False, True))
    if min(len(good), len(spam)) < _LEAST_EXAMPLES:
        raise BadInput(
            ngettext(
                "{} has {} text to keep and {} to drop. Give at least {} of each.",
                "{} has {} texts to keep and {} to drop. Give at least {} of each.",
                len(good),
                examples,
                len(good),
                len(spam),
                _LEAST_EXAMPLES,
            )
        )
    held = [texts[::_HELD_OUT_EVERY] for texts in (good, spam)]
    trial = _fit(*([t for n, t in enumerate(one) if n % _HELD_OUT_EVERY] for one in (good, spam)))
    wrongly, rightly = (np.mean([chance_of_bad(trial, t) > 0.5 for t in texts]) for texts in held)
    save_classifier(_fit(good, spam), out)
    return ClassifierReport(len(labels), sum(map(len, held)), float(rightly), float(wrongly))


def _read(path: Path, audit: Audit) -> dict[str, str]:
    """Each text once, so that none is both trained on and held out."""
    labels, disputed = dict[str, str](), set[str]()
    for row in read_table(path, ["text", "label"], columns_of("classifier"), audit=audit):
        with audit.row():
            text, label = normalise(row.cells.get("text", "")), _label(row.cells.get("label", ""))
            if not (text and label):
                raise BadInput("{} needs a `text` and a `label`. Fill them in.", row.where)
            if text not in labels:
                labels[text] = label
            elif labels[text] == label or text in disputed:
                audit.note("left_out", "repeats", tr("rows that repeat an earlier text"), row.where)
            else:
                disputed.add(text)
                what = tr("rows that give one text different labels")
                audit.note("left_out", "disputed", what, row.where, count=2)
    audit.refuse_if_nothing_is_left(len(labels))
    return {text: label for text, label in labels.items() if text not in disputed}


def _label(typed: str) -> str:
    """Any label that is not known as bad is kept, so `spam.` must be `spam`."""
    return column_name(typed).rstrip(".。")


def _fit(good: list[str], bad: list[str]) -> NDArray[np.float32]:
    from scipy.sparse import csr_matrix
    from sklearn.linear_model import LogisticRegression

    rows = [features_of(text) for text in (*good, *bad)]
    sizes = np.array([len(row) for row in rows])
    used, columns = np.unique(np.concatenate(rows), return_inverse=True)
    table = csr_matrix((np.repeat(sizes**-0.5, sizes), columns, np.r_[0, sizes.cumsum()]))
    model = LogisticRegression(C=_WEAK_PULL, class_weight="balanced", max_iter=1000)
    model.fit(table, np.arange(len(rows)) >= len(good))
    weights = np.zeros(FEATURES + 1, np.float32)
    weights[used], weights[-1] = model.coef_[0], model.intercept_[0]
    return weights
