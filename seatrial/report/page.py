"""A run's folder becomes one HTML file that needs no network and no script."""

import shlex
from contextlib import suppress
from pathlib import Path

from seatrial.core.errors import BadInput
from seatrial.core.files import write_atomically
from seatrial.core.results import Language, Result
from seatrial.report.answers import TONES, answers_of, predictions_of
from seatrial.report.evidence import Evidence
from seatrial.report.figures import caveats
from seatrial.report.rendering import render
from seatrial.report.sections import Section, sections_of
from seatrial.report.summary import REPORT_FILE
from seatrial.stages.verdict.record import Verdict

_STAGE_SECONDS = "/stage_seconds"


def write_page(result: Result, folder: Path, language: Language = "en") -> Path:
    """The page holds both languages, and opens in `language`."""
    verdict = None
    with suppress(BadInput):  # a damaged verdict must not cost the run its page
        verdict = Verdict.of_run(folder)
    answers = answers_of(result, verdict)
    answered = {figure.metric for answer in answers for figure in answer.figures}

    def place(section: Section) -> bool:
        """Post-training may first pre-train a model, which is not what was asked about."""
        return not (section.name == "posttraining" and not answers)

    html = render(
        "run.html.jinja",
        language=language,
        result=result,
        verdict=verdict,
        tones=TONES,
        caveats=caveats(result),
        answers=answers,
        predictions=list(predictions_of(result)) if answers else [],
        stages={
            name.removesuffix(_STAGE_SECONDS): seconds
            for name, seconds in result.metrics.items()
            if name.endswith(_STAGE_SECONDS)
        },
        sections=sorted(sections_of(Evidence(result, folder), answered), key=place),
        again=_without_out(result.command),
    )
    write_atomically(folder / REPORT_FILE, html)
    return folder / REPORT_FILE


def _without_out(command: str) -> str:
    """With its `out`, the command would find the run ended, and do nothing."""
    try:
        return shlex.join(word for word in shlex.split(command) if not word.startswith("out="))
    except ValueError:
        return command
