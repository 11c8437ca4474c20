"""The command on real ranks. Tests share the cores, so speed is left to `benchmarks/screen.py`."""

import csv

import pytest

from rig.cli import TINY_TRAINING, result_in, seatrial, without_services
from rig.hall import CHECKS, hall_of
from seatrial.stages.screen.record import Screen

pytestmark = pytest.mark.slow
BRIEF = ("screen.minutes=0.02", "screen.tolerance=0.5", "screen.memory_share=0.001")


@pytest.fixture
def command(tmp_path):
    (site := tmp_path / "site").mkdir()

    def command(name, out, *words):
        places = (f"home={tmp_path}/home", f"out={tmp_path / out}")
        return seatrial(name, *BRIEF, *places, *words, PYTHONPATH=without_services(site))

    return command


def failed_checks(folder):
    return {
        node.host: {one.check for one in node.findings if one.outcome == "fail"}
        for node in Screen.of_run(folder).having("fail")
    }


def test_each_culprit_is_named_and_a_second_screen_takes_only_the_repaired(command, tmp_path):
    faults = {1: "dead", 2: "miscomputes", 3: "stuck", 4: "throttled"}
    with hall_of(7, tmp_path) as hall:
        for node, fault in faults.items():
            hall.plant(node, fault)
        hall.limit(4, 40)
        usual = ("screen.hang_seconds=15", "screen.at_once=7")
        done = command("screen", "first", *hall.overrides(), *usual)
        assert done.returncode == 1, done.stderr
        found = failed_checks(tmp_path / "first")
        assert [*found] == [f"hall-{node}" for node in faults]
        assert all(found[f"hall-{node}"] & CHECKS[fault] for node, fault in faults.items())
        assert "FAIL hall-2 (device 0): " in done.stdout
        assert (tmp_path / "first/screen/exclude.txt").read_text().split() == [*found]

        hall.plant(1, "repaired")
        again = (f"screen.previous={tmp_path}/first", "screen.only=hall-1")
        done = command("screen", "second", *hall.overrides(), *usual, *again)
    assert (done.returncode, [*failed_checks(tmp_path / "second")]) == (1, [*found][1:])
    assert "hall-1 went from fail to" in done.stdout
    assert result_in(tmp_path / "second")["metrics"]["screen/nodes_earlier"] == 4


def test_this_machine_passes_and_one_below_its_datasheet_stops_a_trial(command, tmp_path):
    done = command("screen", "sound")
    assert (done.returncode, failed_checks(tmp_path / "sound")) == (0, {}), done.stderr
    result = result_in(tmp_path / "sound")
    with (tmp_path / "sound" / result["files"]["screen/nodes"]).open() as file:
        (row,) = csv.DictReader(file)
    assert all(
        float(row[x]) > 0 for x in ("matmul", "memory", "collectives", "training", "storage")
    )

    gate = ("screen.enabled=true", "device=h100", "launcher.ranks_per_node=1")
    done = command("train", "gated", *TINY_TRAINING, *gate)
    assert (done.returncode, result_in(tmp_path / "gated")["stopped_in"]) == (1, "screen")
    assert "add launcher.exclude=" in done.stderr
    assert not (tmp_path / "gated/train").exists()
