import pytest

from seatrial.compose import compose
from seatrial.core.errors import BadInput
from seatrial.stages.data.stage import prepare_data


@pytest.fixture
def setup(store, tmp_path):
    def make(*overrides):
        spec = compose(["data=random", "data.random_tokens=1000", *overrides])
        return spec.setup(prepare_data(spec.data, store, tmp_path))

    return make


def test_points_of_a_large_layout_take_one_rank_but_no_larger_a_micro_batch(setup):
    small = setup(
        "launcher=slurm", "parallel.dp=64", "parallel.tp=2", "train.global_batch=256"
    ).for_points()
    job = small.job("point", small.rung(32), 1, 1e-3)
    assert (job.layout.ranks, job.global_batch, job.micro_batch) == (1, 256, 4)


def test_only_a_long_run_is_compiled_unless_the_user_says(setup):
    shape = setup().shape(128)
    assert [setup().compiles(shape, steps) for steps in (10, 10**6)] == [False, True]
    assert setup("train.compile=true").compiles(shape, 10)
    assert not setup("parallel.zero=3").compiles(shape, 10**6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.seq_len=2000"], "too few for one sequence"),
        (["data.val_share=0.001", "parallel.sp=2"], "only 2 tokens"),
    ],
)
def test_a_split_too_small_to_use_is_refused(setup, overrides, message):
    with pytest.raises(BadInput, match=message):
        setup(*overrides)
