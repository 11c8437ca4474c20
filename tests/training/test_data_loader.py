import numpy as np
import pytest
import torch

from rig.jobs import tiny_job
from seatrial.stages.data.tokenizer import ShardWriter
from seatrial.training.data_loader import Batches
from seatrial.training.shuffle import order_of


@pytest.fixture
def counting(tmp_path):
    """Tokens 0 to 80 in three shards: 20 windows of 4, and so 5 batches an epoch."""
    writer = ShardWriter(tmp_path / "tokens", 100)
    for domain, ids in zip("abc", np.split(np.arange(81), [10, 11]), strict=True):
        writer.add("train", domain, ids)
    writer.add("val", "a", [90, 91, 92])
    writer.finish()
    return tiny_job(tmp_path / "tokens", seq_len=4, global_batch=4)


@pytest.mark.parametrize("shuffle", ["table", "computed"])
def test_an_epoch_has_every_window_once_and_the_next_has_another_order(counting, shuffle):
    batches = Batches(counting.model_copy(update={"shuffle": shuffle}))
    first, second = (torch.cat([batches.train(s) for s in range(at, at + 5)]) for at in (1, 6))
    assert sorted(first.tolist()) == [list(range(at, at + 5)) for at in range(0, 80, 4)]
    assert sorted(second.tolist()) == sorted(first.tolist())
    assert second.tolist() != first.tolist()


def test_a_run_stopped_at_step_7_of_12_goes_on_with_the_same_samples(counting):
    unbroken, resumed = Batches(counting), Batches(counting)
    expected = [unbroken.train(step).tolist() for step in range(1, 13)]
    assert [resumed.train(step).tolist() for step in range(8, 13)] == expected[7:]


def test_the_ranks_parts_make_up_the_global_batch(counting):
    batches = Batches(counting)
    assert torch.equal(torch.cat([batches.train(3, part, 2) for part in (0, 1)]), batches.train(3))


def test_a_validation_split_shorter_than_a_sequence_is_still_used(counting):
    assert Batches(counting).validation().tolist() == [[90, 91, 92]]


def test_a_mix_gives_each_domain_its_share_and_each_window_once_an_epoch(counting):
    job = counting.model_copy(update={"mix": {"a": 0.25, "c": 0.75}})
    firsts = torch.cat([Batches(job).train(step) for step in range(1, 7)])[:, 0].tolist()
    of_a, of_c = [one for one in firsts if one < 10], [one for one in firsts if one > 10]
    assert (len(of_a), len(of_c)) == (6, 18)
    assert len(set(of_c[:17])) == 17
    assert abs(of_a[0] - of_a[1]) == 4


@pytest.mark.parametrize("count", [1, 2, 3, 64, 65, 1000])
def test_a_computed_order_is_a_permutation(count):
    order = order_of(count, np.random.default_rng(0), "computed")
    assert sorted(map(order, range(count))) == [*range(count)]


def test_a_computed_order_of_a_trillion_samples_is_spread_evenly():
    order = order_of(10**12, np.random.default_rng(0), "computed")
    first = np.array([order(place) / 10**12 for place in range(2000)])
    assert np.histogram(first, 10, (0, 1))[0].tolist() == pytest.approx([200] * 10, abs=50)
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.08
