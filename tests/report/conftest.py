import shutil

import pytest

from rig.pages import REFERENCE
from seatrial.core.results import Result
from seatrial.report.page import write_page
from seatrial.report.verdict import write_verdict_page
from seatrial.stages.verdict.record import Verdict


@pytest.fixture(scope="package")
def pages(tmp_path_factory):
    """Of a copy of the reference results, by their folders' names."""
    copy = shutil.copytree(REFERENCE, tmp_path_factory.mktemp("pages") / "reference")
    runs = [file.parent for file in copy.glob("*/result.json")]
    verdict = copy / "ascend_sim/verdict"
    return {run.name: write_page(Result.read(run), run) for run in runs} | {
        "verdict": write_verdict_page(Verdict.read(verdict), verdict)
    }
