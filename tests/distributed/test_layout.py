import re
from itertools import combinations, pairwise

from hypothesis import given
from hypothesis import strategies as st

from rig.jobs import DENSE, MOE
from seatrial.core.errors import BadInput
from seatrial.distributed.layout import Layout, check_layout, micro_batch_for


@given(st.integers(1, 9), st.integers(1, 4), st.integers(1, 2000))
def test_no_other_cut_has_a_faster_slowest_stage(layers, pp, vocab):
    shape = DENSE.model_copy(update={"layers": max(layers, pp), "vocab": vocab})

    def slowest(counts):
        flops = [count * shape.block_flops(16, 0) for count in counts]
        return max([*flops[:-1], flops[-1] + 6 * shape.hidden * vocab])

    stages = Layout(pp=pp).stages(shape, 16)
    cuts = combinations(range(1, shape.layers), pp - 1)
    others = [[b - a for a, b in pairwise([0, *cut, shape.layers])] for cut in cuts]
    assert all(stages)
    assert [layer for stage in stages for layer in stage] == list(range(shape.layers))
    assert slowest([len(stage) for stage in stages]) == min(map(slowest, others))


SIZES = st.fixed_dictionaries({axis: st.integers(1, 6) for axis in ("dp", "tp", "pp", "sp", "ep")})


@given(SIZES, st.integers(0, 3), st.sampled_from([DENSE, MOE]), st.sampled_from(["fp32", "fp16"]))
def test_following_the_refusals_advice_ends_in_a_layout_that_works(sizes, zero, shape, precision):
    values = sizes | {"zero": zero}
    for _ in range(10):
        try:
            check_layout(Layout(**values), shape, 16, precision)
        except BadInput as refusal:
            key, value = re.findall(r"parallel\.(\w+)=(\d+)\.$", str(refusal))[0]
            values[key] = int(value)
        else:
            return
    raise AssertionError(f"the advice goes round in circles at {values}")


def test_a_pipeline_gets_several_micro_batches_for_each_stage():
    assert micro_batch_for(Layout(dp=2), 64, None) == 32
    assert micro_batch_for(Layout(dp=2, pp=2), 64, None) == 4
    assert micro_batch_for(Layout(pp=2, tp=2, tp_overlap=True), 8, None) == 2
