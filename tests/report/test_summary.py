import shlex
import shutil

import pytest
from rich.cells import cell_len

from rig.cli import seatrial
from rig.pages import REFERENCE
from seatrial.compose import compose
from seatrial.core.results import Result
from seatrial.report.summary import print_summary
from seatrial.stages.verdict.record import Verdict


def summary(capsys, folder, **changes):
    print_summary(Result.read(folder).model_copy(update=changes), folder)
    return capsys.readouterr().out.strip()


def widest(text, folder):
    return max(cell_len(line) for line in text.splitlines() if str(folder) not in line)


@pytest.mark.parametrize("name", ["demo", "ascend_sim", "corpus"])
def test_a_summary_leads_with_its_answer_and_fits_100_columns(capsys, name):
    text = summary(capsys, REFERENCE / name)
    assert text.splitlines()[1].startswith("Did it train correctly? ")
    assert widest(text, REFERENCE) <= 100
    assert all(one in " ".join(text.split()) for one in Result.read(REFERENCE / name).notices)


def test_chinese_is_wrapped_by_its_width_and_a_path_is_never_cut(capsys):
    chinese, path = "这句话没有任何标点" * 20, "/data/语料" * 20
    text = summary(capsys, REFERENCE / "demo", notices=[chinese, f"See {path} now."])
    assert (chinese in "".join(text.split()), path in text) == (True, True)
    assert widest(text.replace(path, ""), REFERENCE) <= 100


def test_the_answer_follows_the_runs_verdict_and_a_damaged_one_gives_none(capsys, tmp_path):
    folder = shutil.copytree(REFERENCE / "ascend_sim", tmp_path / "run")
    verdict, file = Verdict.of_run(folder), folder / "verdict/verdict.json"
    failed = [verdict.checks[0].ending("fail", "Layer 1 parts.")]
    file.write_text(verdict.model_copy(update={"checks": failed}).model_dump_json())
    assert "Did it train correctly? No. Layer 1 parts." in summary(capsys, folder)
    file.write_text("{")
    assert "Did it train correctly?" not in summary(capsys, folder)


@pytest.mark.slow
def test_a_plan_leads_with_its_days_and_a_shell_takes_its_wrapped_overrides(tmp_path):
    keys = ["model=llama3_1_8b", "device=h100", "plan.devices=16", "plan.tokens=300B"]
    done = seatrial("plan", *keys, "plan.layouts=1", "report.enabled=false", f"out={tmp_path}")
    days = Result.read(tmp_path).metrics["plan/days"]
    assert f"The run takes {days:.0f} (" in "".join(done.stdout.splitlines()[1:3])
    assert widest(done.stdout, tmp_path) <= 100
    (line,) = (x for x in done.stdout.replace("\\\n", "").splitlines() if "   parallel." in x)
    spec = compose(shlex.split(line))
    assert (spec.parallel.ranks, spec.train.precision) == (16, "bf16")
