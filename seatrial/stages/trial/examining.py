"""A request's exams: of its final model, and on either side of post-training."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from seatrial.core.files import folder_in_one_piece
from seatrial.core.results import Findings
from seatrial.core.updates import Sink
from seatrial.stages.evaluate.models import find_model
from seatrial.stages.evaluate.stage import evaluate, load_exam
from seatrial.stages.trial.spec import Request

_ANSWERS = "answers"


def final_exam(request: Request, trained: Path | None, out: Path, sink: Sink) -> Findings:
    spec = request.spec
    exam = load_exam(spec.eval, spec.store, spec.data.seed)
    model = find_model(spec.eval.model or str(trained), spec.eval.step)
    if not (spec.eval.model or spec.eval.chat):
        _take_answers(request.out / "posttrain" / "after", out)
    return evaluate(spec.eval, exam, model, spec.cluster, out, sink, spec.parallel.ranks)


def exams_around_posttraining(
    request: Request, before: Path, after: Path, out: Path, sink: Sink
) -> Iterator[Findings]:
    """Each sitting's findings, as it ends."""
    if not request.examines_posttraining or after == before:
        return
    spec = request.spec
    exam = load_exam(spec.eval, spec.store, spec.data.seed)
    # The model may have had no chat template before.
    plain = spec.eval.model_copy(update={"chat": False, "graph": None, "model": None})
    for when, model in (("before", before), ("after", after)):
        found = evaluate(plain, exam, model, spec.cluster, out / when, sink, spec.parallel.ranks)
        yield found.within("eval/", f"posttrain/{when}/")


def _take_answers(sitting: Path, out: Path) -> None:
    """They are filed under a hash of model, exam and prompts, so only the same sitting's count."""
    for answers in sitting.glob(f"{_ANSWERS}/*"):
        if not (own := out / _ANSWERS / answers.name).exists():
            with folder_in_one_piece(own) as draft:
                shutil.copytree(answers, draft, dirs_exist_ok=True)
