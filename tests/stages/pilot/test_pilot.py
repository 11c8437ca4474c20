import csv

import pytest

from seatrial.compose import compose
from seatrial.core.updates import PointEnded
from seatrial.stages.data.stage import prepare_data
from seatrial.stages.pilot.stage import run_pilots


@pytest.mark.slow
def test_the_best_pilot_wins_a_diverged_one_cannot_and_both_are_stored(store, tmp_path):
    spec = compose(
        [
            "data.vocab=300",
            "train.seq_len=32",
            "pilot.width=32",
            "pilot.tokens=4000",
            "pilot.lr_factors=[1e-3,1,1e30]",
        ]
    )
    setup = spec.setup(prepare_data(spec.data, store, tmp_path / "data"))

    def pilot(out):
        updates = []
        full = setup.shape(128)
        pilots = run_pilots(
            spec.pilot, spec.scaling, setup, full, store, tmp_path / out, updates.append
        )
        return pilots, [(u.status, u.reused) for u in updates if isinstance(u, PointEnded)]

    first, ends = pilot("first")
    assert ends == [("ok", False), ("ok", False), ("diverged", False)]
    slow, best, diverged = csv.DictReader(first.findings.files["pilot/runs"].read_text().split())
    assert first.best.loss == float(best["loss"]) < float(slow["loss"])
    assert diverged["loss"] == ""
    assert first.lr == 3e-3 < float(best["lr"])

    again, ends = pilot("again")
    assert ends == [("ok", True), ("ok", True), ("diverged", True)]
    assert again.best == first.best
    assert not (tmp_path / "again" / "attempts").exists()
