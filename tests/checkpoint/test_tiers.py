import hashlib
import shutil
import uuid

import fsspec
import pytest

from rig.drills import same_bits, supervised, train
from seatrial.checkpoint.durable import check_durable
from seatrial.checkpoint.manifest import Counters, Manifest, name_of, steps_in, verified
from seatrial.checkpoint.tiers import DurableTier
from seatrial.core.errors import BadInput, RunFailed

PART = "part-00000.safetensors"


def save(local, step):
    (folder := local / name_of(step)).mkdir(parents=True)
    (folder / PART).write_bytes(content := f"weights of {step}".encode())
    counters, sha = Counters(adam_steps=step, loss_scaler={}), hashlib.sha256(content).hexdigest()
    manifest = Manifest(step=step, counters=counters, sha256={PART: sha}).sealed()
    (folder / "checkpoint.json").write_text(manifest.model_dump_json())
    return folder


@pytest.fixture(params=["memory", "folder"])
def url(request, tmp_path):
    return f"memory://{uuid.uuid4().hex}" if request.param == "memory" else f"{tmp_path}/远程 [1]"


def copied(url, local, steps):
    tier = DurableTier(url, "run", local, keep=2)
    for step in steps:
        save(local, step)
        tier.offer(step)
        tier.finish()
    return tier


def test_it_keeps_the_newest_and_a_damaged_one_never_displaces_them(url, tmp_path):
    tier = copied(url, local := tmp_path / "local", [1, 2, 3])
    (save(local, 4) / PART).write_bytes(b"rot")
    tier.offer(4)
    tier.finish()
    assert tier.problems == ["step-00000004 has no durable copy: it is damaged."]
    system, root = fsspec.core.url_to_fs(url)
    whole = [path.split("/")[-2] for path in system.find(root) if path.endswith(".json")]
    assert whole == [name_of(2), name_of(3)]


def test_the_newest_whole_checkpoint_of_either_tier_ends_up_local(url, tmp_path):
    tier, notes = copied(url, local := tmp_path / "local", [1, 2]), []
    (local / name_of(2) / PART).write_bytes(b"rot")
    tier.restore(notes.append)
    assert verified(local / name_of(2), 2)
    shutil.rmtree(local)
    system, root = fsspec.core.url_to_fs(url)
    with system.open(f"{root}/run/{name_of(2)}/{PART}", "wb") as file:
        file.write(b"rot")
    tier.restore(notes.append)
    assert steps_in(local) == [1]
    assert [note.alarm for note in notes] == ["damaged_checkpoint", None] * 2


def test_a_tier_that_cannot_be_read_never_means_a_start_from_step_0(tmp_path):
    copied(str(durable := tmp_path / "durable"), local := tmp_path / "local", [1])
    tier, notes = DurableTier(str(durable), "run", local, keep=2), []
    shutil.rmtree(durable)
    durable.symlink_to(durable)  # as a stale mount does, it answers with an error
    assert not tier.restore(notes.append)
    assert "cannot be read" in notes[0].message  # the local one will do
    shutil.rmtree(local)
    with pytest.raises(RunFailed, match="not started from step 0"):
        tier.restore(notes.append)
    durable.unlink()  # and as one that is not mounted, it seems empty
    with pytest.raises(RunFailed, match="has saved before"):
        tier.restore(notes.append, had_saved=True)
    assert not tier.restore(notes.append)
    save(local, 2).joinpath(PART).write_bytes(b"rot")
    with pytest.raises(RunFailed, match="has saved before"):
        tier.restore(notes.append, had_saved=True)


def test_a_mount_that_vanishes_during_a_run_never_means_a_start_from_step_0(tmp_path):
    tier = copied(str(tmp_path / "durable"), tmp_path / "local", [1])
    for one in ("durable", "local"):
        shutil.rmtree(tmp_path / one)
    with pytest.raises(RunFailed, match="has saved before"):
        tier.restore(print)


@pytest.mark.parametrize("change", [('steps":7', 'steps":1'), ('"format":2', '"format":3')])
def test_a_changed_number_in_the_manifest_is_damage_too(tmp_path, change):
    manifest = save(tmp_path, 7) / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace(*change))
    assert verified(manifest.parent, 7) is None


def test_a_url_that_cannot_be_written_is_refused_without_its_password():
    with pytest.raises(BadInput, match=r"nothing://\*\*\*@bucket cannot be written"):
        check_durable("nothing://me:hunter2@bucket")


@pytest.mark.slow
def test_a_run_whose_local_tier_is_lost_resumes_from_the_durable_one(tokens, tmp_path):
    saving = {"durable": f"file://{tmp_path}/durable", "keep": 1}
    unbroken = supervised("dense", tokens, tmp_path / "unbroken")
    kill = ("kill_during_save", 12, 0)  # that save begins only once step 8's is whole
    job = supervised("dense", tokens, tmp_path / "run", kill, saving=saving, max_restarts=0)
    with pytest.raises(Exception, match="max_restarts"):
        train(job)
    shutil.rmtree(job.checkpointing.folder)
    assert train(job)["stability/resumed_from_step"] == 8
    train(unbroken)
    assert same_bits(job, unbroken)
    assert steps_in(tmp_path / "durable/run")[0] == 16
    assert "file://" not in (tmp_path / "run/attempts/1/jobs.json").read_text()


@pytest.mark.slow
def test_a_nodes_last_checkpoint_gets_the_copy_that_it_lacks_even_if_no_step_is_left(
    tokens, tmp_path
):
    saving = {"folder": tmp_path / "nvme", "per_node": True, "durable": str(tmp_path / "durable")}
    for name in ("first", "second"):
        shutil.rmtree(tmp_path / "durable", ignore_errors=True)
        metrics = train(supervised("dense", tokens, tmp_path / name, steps=4, saving=saving))
        assert verified(tmp_path / "durable/run" / name_of(4), 4)
    assert metrics["stability/resumed_from_step"] == 4


def test_a_tier_that_the_nodes_have_filled_since_is_not_taken_for_empty(tmp_path):
    tier = DurableTier(str(durable := tmp_path / "durable"), "run", tmp_path / "local", keep=2)
    assert not tier.restore(print)
    durable.symlink_to(durable)
    with pytest.raises(RunFailed, match="not started from step 0"):
        tier.restore(print, had_saved=True)
