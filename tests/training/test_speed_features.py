"""What makes a run faster, or explains its speed, must not change what it trains."""

import pytest

from rig.jobs import run
from rig.layouts import job_named, worst_errors
from rig.oracle import train_plainly
from seatrial.core.events import Warned, read_events
from seatrial.launch.nodes import kept_warm
from seatrial.launch.spec import BackendSpec, Cluster
from seatrial.stages.train.metrics import final_findings

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("layout", ["dp=1", pytest.param("dp=2 zero=2", marks=pytest.mark.soak)])
def test_compiled_blocks_train_what_plain_torch_does(tokens, tmp_path, layout):
    job = job_named(f"dense {layout} compile=true", tokens, tmp_path, steps=8)
    history = run([job], tmp_path)[job.name]
    assert history.ready.compiled
    assert max(worst_errors(history, train_plainly(job, tmp_path / "plain"))) < 1e-4


def test_an_eager_run_does_not_pay_for_loading_the_compiler(plant, tokens, tmp_path):
    plant("no_compiler")
    jobs = [job_named(f"dense zero={zero}", tokens, tmp_path, steps=1) for zero in range(4)]
    histories = run(jobs, tmp_path, Cluster(BackendSpec(name="planted")))
    assert all(histories[job.name].steps for job in jobs)


def test_without_a_compiler_the_run_is_eager_and_says_so(tokens, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    job = job_named("dense compile=true", tokens, tmp_path, steps=8)
    with kept_warm():  # an agent that starts with these variables
        history = run([job], tmp_path)[job.name]
    assert (history.status, history.ready.compiled) == ("ok", False)
    assert ["eager" in e.message for e in read_events(tmp_path) if isinstance(e, Warned)] == [True]


def test_a_profile_splits_each_layouts_step_and_the_parts_make_up_the_step(tokens, tmp_path):
    cases = ["dense dp=2", "dense pp=2", "dense tp=2"]
    jobs = [job_named(c, tokens, tmp_path, steps=6, profile=tmp_path / f"{c} trace") for c in cases]
    histories = run(jobs, tmp_path)
    for job in jobs:
        metrics = final_findings(job, histories[job.name], tmp_path).metrics
        parts = [seconds for name, seconds in metrics.items() if name.startswith("profile/")]
        profiled = [step.seconds for step in histories[job.name].steps if step.profiled]
        assert len(parts) == 4
        assert min(parts) > 0
        assert sum(parts) == pytest.approx(sum(profiled) / 3, rel=0.2)
        assert len(list(job.profile.iterdir())) == 2 * 3
