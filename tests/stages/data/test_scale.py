"""Local processes and Dask give what one process does, whatever is killed on the way."""

import os
import signal
import subprocess

import psutil
import pyarrow.parquet as pq
import pytest

from rig.cli import alive, wait_for
from rig.data import json_lines, prose, write_files
from rig.preparing import SMALL_SHARD_BYTES, preparing
from seatrial.core.errors import BadInput
from seatrial.core.store import Store
from seatrial.core.updates import Progress
from seatrial.flows.servers import free_port
from seatrial.stages.data import corpus
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.data.stage import prepare_data

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    def texts(first):
        return (
            f"{prose(n % 900)}{'改' * (n % 3)}\n{prose(n % 7, 40)}"
            for n in range(first, first + 900)
        )

    files = {f"{domain}/x.jsonl": json_lines(texts(n * 700)) for n, domain in enumerate("ab")}
    return DataSpec(path=write_files(tmp_path_factory.mktemp("corpus"), files), vocab=300)


def outcome(spec, home, sink=lambda _: None, **changes):
    data = prepare_data(spec.model_copy(update=changes), Store(home), home / "out", sink)
    clean, dropped = (pq.read_table(data.findings.files[f"data/{n}"]) for n in ("clean", "dropped"))
    return data.account, clean.to_pylist(), dropped.sort_by("source").to_pylist()


@pytest.fixture(scope="module")
def alone(spec, tmp_path_factory):
    """In one process, with one shard and one partition."""
    found = outcome(spec, tmp_path_factory.mktemp("alone"), workers=1)
    assert set(found[0].dropped) == {"exact_duplicate", "near_duplicate"}
    return found


@pytest.fixture(autouse=True)
def _small_shards(alone, monkeypatch):
    monkeypatch.setattr(corpus, "SHARD_BYTES", SMALL_SHARD_BYTES)


def test_dask_outlives_a_worker(spec, alone, tmp_path):
    from distributed import LocalCluster

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(host="127.0.0.1", **options) as cluster:
        victims = [cluster.workers[0].pid]

        def kill_one(update):
            if isinstance(update, Progress) and update.done == 3 and victims:
                os.kill(victims.pop(), signal.SIGKILL)

        assert outcome(spec, tmp_path, kill_one, scheduler=cluster.scheduler_address) == alone
        assert not victims


def test_a_scheduler_that_does_not_answer_is_bad_input(spec, tmp_path, monkeypatch):
    monkeypatch.setattr("seatrial.stages.data.pool._CONNECT_SECONDS", 0.3)
    with pytest.raises(BadInput, match="does not answer"):
        outcome(spec, tmp_path, scheduler=f"tcp://127.0.0.1:{free_port()}")


def test_a_killed_run_leaves_no_process_and_redoes_only_unfinished_shards(spec, alone, tmp_path):
    def finished():
        return {
            file: file.stat().st_mtime_ns
            for file in tmp_path.glob("*/*/screened/0*/signatures.bin")
        }

    with subprocess.Popen(preparing(spec.model_copy(update={"workers": 2}), tmp_path)) as process:
        wait_for(finished)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    wait_for(lambda: not alive(children), seconds=20)
    before, seen = finished(), {}
    assert outcome(spec, tmp_path, lambda _: seen.update(finished()), workers=3) == alone
    assert len(children) >= 2
    assert before.items() <= seen.items()
    assert not list((tmp_path / "unfinished").iterdir())
